"""What the checks share: a device, with ways to build for it and to compare with NumPy."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import nd, te
from treadle.driver.build import build
from treadle.frontend.arrays import target_for
from treadle.runtime.device import CPU, CUDA, Device
from treadle.runtime.module import Module


class Skip(Exception):
    """Why a check cannot run here."""


def bind(stage: Any, **loops: Any) -> None:
    """As in `bind(stage, blockIdx_x=outer)`."""
    for tag, loop in loops.items():
        stage.bind(loop, te.thread_axis(tag.replace("_", ".")))


def agree(what: str, got: Any, expected: Any, tolerance: float = 0) -> None:
    """`tolerance` is a share of the largest expected magnitude."""
    values = np.asarray(got.cpu() if hasattr(got, "cpu") else got)
    if not tolerance:
        np.testing.assert_array_equal(values, expected, what, verbose=False)
        return
    most = tolerance * float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(values.astype("float64"), expected, 0, most, False, what, False)


class Place:
    def __init__(self, device: Device) -> None:
        self.device, self.target = device, target_for(device)
        self.is_cpu, self.rng = device.device_type == CPU, np.random.default_rng(0)

    def normal(self, *shape: int, dtype: str = "float32") -> Any:
        return self.rng.standard_normal(shape).astype(dtype)

    def array(self, values: Any) -> Any:
        return nd.array(values, self.device)

    def blank(self, *shape: int, dtype: str = "float32") -> Any:
        """An output, with values that show where nothing was written."""
        return self.array(np.full(shape, 91, dtype))

    def build(self, schedule: Any, args: Sequence[Any]) -> Module:
        return build(schedule, args, self.target)

    def elementwise(self, args: Sequence[Any]) -> Module:
        """With a thread, or on the CPU a lane, for each element of each stage."""
        schedule = te.create_schedule([each.op for each in args if isinstance(each, te.Tensor)])
        for stage in schedule.stages:
            if isinstance(stage.op, te.ComputeOp):
                outer, inner = stage.split(stage.fuse(*stage.op.axis), 8 if self.is_cpu else 64)
                if self.is_cpu:
                    stage.parallel(outer)
                    stage.vectorize(inner)
                else:
                    bind(stage, blockIdx_x=outer, threadIdx_x=inner)
        return self.build(schedule, args)

    def torch(self) -> tuple[Any, str]:
        """PyTorch, and its name for the device."""
        if importlib.util.find_spec("torch") is None:
            raise Skip("PyTorch is not installed")
        torch = importlib.import_module("torch")
        if self.device.device_type != CUDA:
            return torch, "cpu"
        if not torch.cuda.is_available():
            raise Skip(f"PyTorch {torch.__version__} cannot use CUDA")
        return torch, f"cuda:{self.device.device_id}"
