"""Tests of the schedule API."""
