"""Ready operators, each a te program with a schedule for the CPU and one for GPUs."""

from treadle.ops.dense import conv2d, layer_norm, matmul, softmax
from treadle.ops.matrices import CSR, csr
from treadle.ops.problems import Program
from treadle.ops.sparse import sddmm, spmm

__all__ = ["CSR", "Program", "conv2d", "csr", "layer_norm", "matmul", "sddmm", "softmax", "spmm"]
