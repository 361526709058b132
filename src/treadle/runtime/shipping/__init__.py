"""Saved modules: their file format, and writing and linking them."""
