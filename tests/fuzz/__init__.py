"""Random programs under random schedules, and kernels broken on purpose."""
