"""Stages, the relations between their axes, and the primitives that change them."""
