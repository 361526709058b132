"""Tests of declaring tensors."""
