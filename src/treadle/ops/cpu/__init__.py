"""Schedules for the CPU. Each module has `plan(problem, target)` and `program(plan)`."""
