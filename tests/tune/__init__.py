"""Tests of the autotuner."""
