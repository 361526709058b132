"""Checks, times and prints each workload, and draws the chart of the ratios."""

import functools
import statistics

import numpy as np
import scipy.sparse
import torch
import workloads
from overheads import overheads
from timing import in_turn, peak_bandwidth, peak_flops

import treadle
from treadle import ops
from treadle.target.cpu import host_processor


def _as_numpy(result):
    if isinstance(result, ops.CSR):
        return result.values.numpy()
    if scipy.sparse.issparse(result):
        return result.data
    if isinstance(result, torch.Tensor):
        return (result.values() if result.is_sparse_csr else result).cpu().numpy()
    return result


def _on_the_cpu(work):
    tensors = map(workloads.as_tensor, work.inputs)
    own = functools.partial(work.treadle, *work.inputs)
    return {"Treadle": own, "PyTorch": functools.partial(work.pytorch, *tensors), **work.others}


def _on_the_gpu(work):
    def finished(function, *arguments):
        result = function(*arguments)
        torch.cuda.synchronize()
        return result

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    tensors = [workloads.as_tensor(each, "cuda") for each in work.inputs]
    # A sparse matrix is checked once, as it moves to the GPU.
    own = [ops.csr(each) if each.is_sparse_csr else each for each in tensors]
    return {
        "Treadle": functools.partial(finished, work.treadle, *own),
        "PyTorch": functools.partial(finished, work.pytorch, *tensors),
    }


def _measure(work, calls, rounds, peaks):
    """Prints a line. Gives the speed-up over the fastest peer, and over the fastest but Halide."""
    for name, call in calls.items():
        error = np.linalg.norm((_as_numpy(call()) - work.expected).ravel())
        if not error <= 1e-5 * np.linalg.norm(work.expected.ravel()):
            raise SystemExit(f"{name} is wrong on {work.name}")
    times = in_turn(calls, rounds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min((name for name in calls if name != "Treadle"), key=medians.get)
    ratios = [theirs / ours for theirs, ours in zip(times[best], times["Treadle"], strict=True)]
    ratio, share = statistics.median(ratios), ""
    if peaks:
        rate = work.flops / peaks[0] if work.flops else work.bytes / peaks[1]
        share = f"{rate / medians['Treadle']:5.0%} of peak {'FLOP/s' if work.flops else 'bytes/s'}"
    figures = ", ".join(f"{name} {seconds * 1e3:.3g}" for name, seconds in medians.items())
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"  {work.name:28}{ratio:6.2f}x {spread}{share}; ms: {figures}", flush=True)
    library = min(seconds for name, seconds in medians.items() if name not in ("Treadle", "Halide"))
    return ratio, library / medians["Treadle"]


def _section(title, works, calls_of, rounds, peaks):
    print(f"{title}, as a speed-up over the fastest peer")
    ratios, others = zip(*(_measure(e, calls_of(e), rounds, peaks) for e in works), strict=True)
    for label, each in (("", ratios), ("without Halide: ", others)):
        mean = statistics.geometric_mean(each)
        print(f"  {label}geometric mean {mean:.2f}x, least {min(each):.2f}x")
    return ratios


def run(sections, options):
    peaks = peak_flops(options.threads), peak_bandwidth()
    machine = f"{host_processor().name}, {options.threads} threads"
    print(f"{machine}: {peaks[0] / 1e9:.1f} GFLOP/s and {peaks[1] / 1e9:.1f} GB/s at most")
    has_gpu, ratios = torch.cuda.is_available() and treadle.cuda().exist, {}
    for name in sections:
        if name == "overheads":
            print("overheads")
            overheads(options.rounds)
            continue
        works = functools.partial(getattr(workloads, name), options.matrices)
        ratios[name] = _section(name, works(), _on_the_cpu, options.rounds, peaks)
        if has_gpu:
            title = f"{name} on {torch.cuda.get_device_name()}"
            ratios[f"{name}, GPU"] = _section(title, works(), _on_the_gpu, options.rounds, None)
    if options.chart and ratios:
        _draw(ratios, machine, options.chart)


def _draw(ratios, machine, path):
    from matplotlib.figure import Figure

    figure = Figure((7.5, 1.2 + 0.38 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    means = [statistics.geometric_mean(each) for each in ratios.values()]
    labels = [f"{name}  {mean:.2f}x" for name, mean in zip(ratios, means, strict=True)]
    axes.barh(labels, means, 0.6, color="#a9c7e8", label="geometric mean")
    points = [(ratio, row) for row, each in enumerate(ratios.values()) for ratio in each]
    axes.scatter(*zip(*points, strict=True), 14, color="#1b4a7a", zorder=3, label="one shape")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the fastest of NumPy, SciPy, PyTorch and Halide")
    axes.set_title(f"treadle.ops in float32 ({machine})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
