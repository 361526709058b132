"""Source in the C family: one printer, and a thin dialect for each language."""
