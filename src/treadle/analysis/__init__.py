"""Count the work and the memory traffic of a program."""
