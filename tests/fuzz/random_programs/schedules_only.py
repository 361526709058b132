"""The schedules of the random cases, neither built nor run."""

import random

from .cases import scheduled_program
from .gpu_schedules import draw_gpu_schedule
from .programs import draw_program
from .scan_cases import _scheduled as scheduled_scan
from .schedules import draw_schedule
from .tile_cases import _scheduled as scheduled_tiles

FAMILIES = ("plain", "scan", "tensorize")


def draw_scheduled(seed, script, family, on_gpu):
    """Leaves `s` and `args` in the script. Gives the values of the first call, by name."""
    rng = random.Random(seed)
    if family == "plain":
        draw = draw_gpu_schedule if on_gpu else draw_schedule
        return scheduled_program(rng, script, draw_program(rng), draw)[2][0]
    if family == "scan":
        return scheduled_scan(rng, script, on_gpu)[2][0]
    return scheduled_tiles(rng, script, on_gpu)[0][2][0]
