"""Tests that run the manual, the examples and whole scripts."""
