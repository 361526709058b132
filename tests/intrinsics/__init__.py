"""Tests of the ready tensor intrinsics."""
