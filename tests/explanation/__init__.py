"""Tests of `treadle.explain`."""
