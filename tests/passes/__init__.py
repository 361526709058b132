"""Tests of the passes over loop IR."""
