"""Schedules for the CPU. Each module has `plan`, `choices` and `program`."""
