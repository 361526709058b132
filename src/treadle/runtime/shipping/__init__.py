"""Saved modules: their format, and writing, linking and reading them."""
