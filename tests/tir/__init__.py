"""Tests of the IR builder."""
