"""`lower`, `verify` and `build`. `pipeline` holds the steps that they share."""
