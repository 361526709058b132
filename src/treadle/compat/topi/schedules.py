"""topi's `schedule_*` functions. For every operator and target, each is `autoschedule`."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle import te
from treadle.autoscheduler import autoschedule
from treadle.compat import arrays
from treadle.compat.building import build
from treadle.compat.targets import Target
from treadle.compat.testing.checks import assert_allclose
from treadle.compat.topi.convolutions import conv2d_nchw
from treadle.errors import ArgumentError
from treadle.oplib.checks import listed

# What `topi.testing` has of it.
__all__ = [
    "compare_numpy_tvm",
    "dispatch",
    "get_broadcast_schedule",
    "get_conv2d_nchw_implement",
    "get_elemwise_schedule",
    "get_injective_schedule",
    "get_reduce_schedule",
]

Scheduler = Callable[..., te.Schedule]


def _target_for(family: str | None) -> Target:
    """The enclosing target, unless it is a CPU where the family is a GPU's, or the reverse."""
    own = Target(family or "llvm")
    current = Target(Target.current() or own)
    if family is not None and current.kind.is_cpu != own.kind.is_cpu:
        return own
    # Scripts also print the schedules of GPUs that they cannot build for.
    return current if current.kind.is_cpu or current.kind.name == "cuda" else Target("opencl")


def scheduler(name: str, family: str | None) -> Scheduler:
    """`family` is "llvm" or "cuda", or None for `topi.generic`."""

    def schedule(outs: Any, layout: Any = None, auto_inline: Any = None) -> te.Schedule:
        """A schedule of all that these tensors need."""
        given = [
            each.output(0) if isinstance(each, te.Operation) else each for each in listed(outs)
        ]
        if not given or not all(isinstance(each, te.Tensor) for each in given):
            raise ArgumentError(f"topi's {name} takes a tensor or a list of them, not {outs!r}")
        if all(isinstance(each.op, te.PlaceholderOp) for each in given):
            return te.create_schedule([each.op for each in given])
        return autoschedule(given, _target_for(family))[0]

    schedule.__name__ = schedule.__qualname__ = name
    return schedule


def dispatch(target: Any, dispatch_map: Mapping[str, Any]) -> Any:
    """The entry for the first of the target's keys, or else the one for "generic"."""
    keys = [*Target(target).keys, "generic"]
    for key in keys:
        if key in dispatch_map:
            return dispatch_map[key]
    raise ArgumentError(f"the table has no entry for {target}", hint=f"add one of {keys}")


def get_injective_schedule(target: Any) -> Scheduler:
    return scheduler("schedule", "llvm" if Target(target).kind.is_cpu else str(Target(target)))


get_broadcast_schedule = get_elemwise_schedule = get_reduce_schedule = get_injective_schedule


def get_conv2d_nchw_implement(target: Any) -> tuple[Any, Scheduler]:
    return conv2d_nchw, get_injective_schedule(target)


def compare_numpy_tvm(
    inputs: Any, output: Any, target: Any, device: Any, compute: Any, schedule: Scheduler
) -> None:
    """Check that `compute`, under `schedule`, gives the array `output` for the arrays `inputs`."""
    declared = [te.placeholder(each.shape, str(each.dtype)) for each in inputs]
    with Target(target):
        result = compute(*declared)
        kernel = build(schedule([result]), [*declared, result])
    found = arrays.empty(output.shape, str(output.dtype), device)
    kernel(*[arrays.array(each, device) for each in inputs], found)
    assert_allclose(found.numpy(), output, rtol=1e-4, atol=1e-4)
