"""Tests of arrays, devices, calls and saved modules."""
