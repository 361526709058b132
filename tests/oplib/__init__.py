"""Tests of `treadle.oplib`."""
