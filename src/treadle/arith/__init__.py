"""Reasoning about indices: linear forms, what is known of them, and their simplification."""
