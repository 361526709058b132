"""From a schedule to a loop nest, and from a loop nest to what a target can run."""
