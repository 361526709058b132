"""Schedules for GPUs. Each module has `plan`, `choices` and `program`."""
