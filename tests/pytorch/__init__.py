"""Tests of `treadle.torch`. A folder called `torch` would hide PyTorch: tests/ is on the path."""
