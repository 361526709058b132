"""Programs that round, under the usual random schedules. NumPy still gives every bit.

Each stage rounds once. One multiplies and the next adds, which a fused multiply-add across the two
would show. The terms of the sum are whole, and their total is exact in float32 but not in float16.
"""

import random

import numpy as np

from .cases import Outcome, check_on_cpu, recording, scheduled_program
from .gpu_cases import PRELUDE, check_on_gpu, gpu_flags
from .gpu_schedules import draw_gpu_schedule
from .language import Axis, Const, Load, Program, Reduction, Stage, Tensor, Var, apply
from .schedules import draw_schedule

LENGTHS = {"rows": (1, 3, 8), "columns": (2, 7, 19), "depth": (29, 70, 131), "taps": (1, 2, 3)}


def _values(rng, dtype, lengths):
    rows, columns, depth, taps = lengths.values()
    data = np.random.default_rng(rng.getrandbits(32))
    x, w = data.integers(0, 16, (rows, depth, taps)), data.integers(0, 16, (depth, columns))
    u, v = data.uniform(-60, 60, (2, rows, columns + 1)).astype(dtype)
    total, product = (x.sum(axis=2) @ w).astype(dtype), u * v
    pair = product[:, :-1] - product[:, 1:]
    tensors = {"x": x.astype(dtype), "w": w.astype(dtype), "u": u, "v": v}
    return (
        lengths | tensors | {"total": total, "product": product, "pair": pair, "out": total + pair}
    )


def draw_rounding_program(rng):
    dtype = rng.choice(["float16", "float16", "float32"])
    lengths = {name: rng.choice(choices) for name, choices in LENGTHS.items()}
    variables = [Var(name) for name in ("rows", "depth") if rng.random() < 0.3]
    rows, columns, depth, taps = (
        Var(name) if Var(name) in variables else Const(length) for name, length in lengths.items()
    )
    x, w = Tensor("x", (rows, depth, taps), dtype), Tensor("w", (depth, columns), dtype)
    u, v, product = (Tensor(name, (rows, columns + 1), dtype) for name in ("u", "v", "product"))
    total, pair, out = (Tensor(name, (rows, columns), dtype) for name in ("total", "pair", "out"))
    i, j, k, p = map(Var, "ijkp")

    def stage(tensor, operator, left, right, reduction=None):
        axes = Axis(i, tensor.shape[0]), Axis(j, tensor.shape[1])
        return Stage(tensor.name, (tensor,), axes, (apply(operator, left, right),), reduction)

    over = Reduction("sum", (Axis(k, depth), Axis(p, taps)))
    stages = [
        stage(total, "*", Load(x, (i, k, p)), Load(w, (k, j)), over),
        stage(product, "*", Load(u, (i, j)), Load(v, (i, j))),
        stage(pair, "-", Load(product, (i, j)), Load(product, (i, j + 1))),
        stage(out, "+", Load(total, (i, j)), Load(pair, (i, j))),
    ]
    inputs, results = [x, w, u, v], [out]
    if rng.random() < 0.3:
        inputs, results, stages = [x, w], [total], stages[:1]
    calls = [_values(rng, dtype, lengths)]
    return Program(variables, inputs, stages, stages[-1:], inputs + results, calls)


def run_rounding_case(seed, log=None):
    with recording(seed, log, ["--rounding"]) as script:
        rng = random.Random(seed)
        case = scheduled_program(rng, script, draw_rounding_program(rng), draw_schedule)
        return Outcome(check_on_cpu(rng, script, *case), script.text)


def run_gpu_rounding_case(seed, log=None, *, opencl=False, nvrtc=False):
    with recording(seed, log, ["--rounding", *gpu_flags(opencl, nvrtc)]) as script:
        rng = random.Random(seed)
        script.run(PRELUDE)
        case = scheduled_program(rng, script, draw_rounding_program(rng), draw_gpu_schedule)
        return Outcome(check_on_gpu(script, *case, opencl, nvrtc), script.text)
