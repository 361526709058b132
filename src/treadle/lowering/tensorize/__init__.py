"""Replacing the inner loops of a stage by a tensor intrinsic."""
