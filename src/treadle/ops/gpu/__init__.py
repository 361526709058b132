"""Schedules for GPUs. Each module has `plan(problem, target)` and `program(plan)`."""
