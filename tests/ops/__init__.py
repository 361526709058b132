"""Tests of the ready operators."""
