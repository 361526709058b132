"""Tensor expressions: declare what to compute, then schedule how."""

from treadle.autodiff import gradient, stop_gradient
from treadle.ir.ops import const, max_value, min_value
from treadle.schedule.schedule import Schedule, create_schedule
from treadle.schedule.stage import Stage
from treadle.te import schedule
from treadle.tensor.axis import reduce_axis, thread_axis
from treadle.tensor.declare import compute, placeholder, size_var, var
from treadle.tensor.einsum import einsum
from treadle.tensor.extern import ExternOp, extern
from treadle.tensor.intrinsic import TensorIntrin, decl_tensor_intrin
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor
from treadle.tensor.reduction import argmax, argmin, comm_reducer
from treadle.tensor.reduction import max_reducer as max
from treadle.tensor.reduction import min_reducer as min
from treadle.tensor.reduction import sum_reducer as sum
from treadle.tensor.scan import ScanOp, scan
from treadle.tensor.scatter import scatter
from treadle.tensor.tags import tag_scope
from treadle.tir import functions as _functions
from treadle.tir.functions import *  # noqa: F403

__all__ = [
    "ComputeOp",
    "ExternOp",
    "Operation",
    "PlaceholderOp",
    "ScanOp",
    "Schedule",
    "Stage",
    "Tensor",
    "TensorIntrin",
    "argmax",
    "argmin",
    "comm_reducer",
    "compute",
    "const",
    "create_schedule",
    "decl_tensor_intrin",
    "einsum",
    "extern",
    "gradient",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "reduce_axis",
    "scan",
    "scatter",
    "schedule",
    "size_var",
    "stop_gradient",
    "sum",
    "tag_scope",
    "thread_axis",
    "var",
]
__all__ += _functions.__all__
