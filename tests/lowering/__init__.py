"""Tests of lowering schedules to loop IR."""
