"""Checks and times each formula beside its peers, and draws the chart."""

import functools
import math
import statistics
import time

import formulas
import numpy as np
import torch
from timing import in_turn

import treadle
from treadle.target.cpu import host_processor

ALL = [each for each in vars(formulas).values() if hasattr(each, "inputs")]


def _arrays(formula, resize=lambda size: size, device="cpu"):
    torch.manual_seed(0)
    made = (torch.randn([*map(resize, e)]) if isinstance(e, tuple) else e() for e in formula.inputs)
    return [each.to(device) for each in made]


def _doubled(arrays):
    return [each.double() if each.is_floating_point() else each for each in arrays]


def _gradients(function, arrays, head):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in arrays]
    wanted = [each for each in leaves if each.requires_grad]
    return lambda: torch.autograd.grad(function(*leaves), wanted, head)


def _against_pytorch(formula, bound, device):
    torch.compiler.reset()
    arrays, compiled = _arrays(formula, device=device), torch.compile(formula.torch, dynamic=False)
    functions = {"Treadle": treadle.jit(formula), "eager": formula.torch, "compiled": compiled}
    calls = {name: bound(each, arrays) for name, each in functions.items()}
    return calls, bound(formula.torch, _doubled(arrays))()


def forward(formula, device="cpu"):
    return _against_pytorch(formula, lambda each, arrays: functools.partial(each, *arrays), device)


def train(formula, device="cpu"):
    result = formula.torch(*_arrays(formula, device=device))
    if not result.is_floating_point():
        return None
    head = torch.randn_like(result)
    return _against_pytorch(formula, lambda each, arrays: _gradients(each, arrays, head), device)


def stencils(formula):
    from stencil_peers import peers_of

    arrays = [each.numpy() for each in _arrays(formula)]
    if not (peers := peers_of(formula.__name__, arrays)):
        return None
    calls = {"Treadle": functools.partial(treadle.jit(formula), *arrays), **peers}
    return calls, formula.torch(*_doubled(_arrays(formula)))


def is_right(got, exact):
    for ours, theirs in zip(
        *(e if isinstance(e, tuple) else [e] for e in (got, exact)), strict=True
    ):
        found = ours if torch.is_tensor(ours) else torch.tensor(np.asarray(ours))
        # Rounding can flip a comparison, and so move a few elements of a gradient.
        share = 3e-3 if isinstance(got, tuple) or found.dtype == torch.float16 else 1e-5
        if not (found.double() - theirs).norm() <= share * theirs.double().norm():
            return False
    return True


def _check(name, formula, got, exact):
    if not is_right(got, exact):
        raise SystemExit(f"{name} is wrong on {formula.__name__}")


def _race(formula, calls, exact, rounds):
    """Gives the speed-up, and the seconds of each contestant's first call."""
    waits = {}
    for name, call in calls.items():
        start = time.perf_counter()
        got, waits[name] = call(), time.perf_counter() - start
        _check(name, formula, got, exact)
    times = in_turn(calls, rounds)
    ratio = statistics.median(min(peers) / own for own, *peers in zip(*times.values(), strict=True))
    figures = ", ".join(f"{name} {statistics.median(e) * 1e3:.3g}" for name, e in times.items())
    line = f"{formula.__name__:22}{ratio:6.2f}x; first call {waits['Treadle']:.2f} s; ms: {figures}"
    print(line, flush=True)
    return ratio, waits


def _summary(title, ratios):
    worst, mean = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    print(f"{title}: geometric mean {mean:.2f}x, least {ratios[worst]:.2f}x ({worst})")


def _prime_below(size):
    """Short dimensions, such as a window's, stay as they are."""
    primes = (n for n in range(size, 0, -1) if all(n % e for e in range(2, math.isqrt(n) + 1)))
    return next(primes) if size >= 100 else size


def sizes(chosen, rounds):
    """Times are scaled by the number of elements, or of terms in a product."""
    ratios = {"symbolic": {}, "prime": {}}
    for formula in (e for e in chosen if all(isinstance(each, tuple) for each in e.inputs)):
        plain, prime = _arrays(formula), _arrays(formula, _prime_below)
        calls = {
            "constant": functools.partial(treadle.jit(formula), *plain),
            "symbolic": functools.partial(treadle.jit(formula, dynamic=True), *plain),
            "prime": functools.partial(treadle.jit(formula), *prime),
        }
        for name, call in calls.items():
            _check(name, formula, call(), formula.torch(*_doubled(call.args)))
        lengths = {size for shape in formula.inputs for size in shape}
        most = {n: max(shape.count(n) for shape in formula.inputs) for n in lengths}
        work = {"symbolic": 1, "prime": math.prod((_prime_below(n) / n) ** most[n] for n in most)}
        times = {name: statistics.median(each) for name, each in in_turn(calls, rounds).items()}
        for name, own in ratios.items():
            own[formula.__name__] = times["constant"] * work[name] / times[name]
        figures = ", ".join(f"{name} {own[formula.__name__]:.2f}x" for name, own in ratios.items())
        print(f"{formula.__name__:22}{figures}", flush=True)
    for name, own in ratios.items():
        _summary(name, own)


def chosen_formulas(known, options):
    if unknown := set(options.names) - {each.__name__ for each in known}:
        raise SystemExit(f"there is no formula called {', '.join(sorted(unknown))}")
    return [each for each in known if each.__name__ in options.names or not options.names]


def run(options):
    chosen = chosen_formulas(ALL, options)
    print(machine := f"{host_processor().name}, {options.threads} threads")
    if options.section == "sizes":
        sizes(chosen, options.rounds)
        return
    for compiler in treadle.jit, torch.compile:  # Their start-up is no formula's time.
        compiler(lambda x: x * 3)(torch.ones(5))
    ratios, waits = {}, []
    for formula in chosen:
        if contest := globals()[options.section](formula):
            ratios[formula.__name__], wait = _race(formula, *contest, options.rounds)
            waits.append(wait)
    _summary("against the fastest peer", ratios)
    for name in waits[0].keys() & {"Treadle", "compiled"}:
        own = [each[name] for each in waits]
        print(f"first call, {name}: median {statistics.median(own):.2f} s, most {max(own):.2f} s")
    if options.chart:
        _draw(ratios, machine, options.chart)


def _draw(ratios, machine, path):
    from matplotlib.figure import Figure

    names = sorted(ratios, key=ratios.get, reverse=True)
    figure = Figure((10, 4.6), layout="constrained")
    axes, mean = figure.subplots(), statistics.geometric_mean(ratios.values())
    labels = [each.replace("_", " ") for each in names]
    axes.bar(labels, [ratios[each] - 1 for each in names], 0.75, 1, color="#1b4a7a")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(mean, color="#c2571a", linewidth=1, label=f"geometric mean, {mean:.2f}x")
    axes.set_yscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_yticks(ticks, [f"{each}x" for each in ticks])
    axes.minorticks_off()
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.margins(x=0.01)
    axes.set_title(f"Plain formulas against the faster of PyTorch and torch.compile ({machine})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
