"""Tests of the `tvm` namespace."""
