"""Passes that rewrite loop IR, one to a file. `pipeline` lists them in order."""
