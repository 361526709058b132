"""Rare schedules that the fuzzer found, each saved as a script that checks itself."""
