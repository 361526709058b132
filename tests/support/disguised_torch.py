"""Makes the real PyTorch's CPU tensors pass for CUDA ones, for a driver that stands in for a GPU.

It cannot be undone, so it needs a process of its own.
"""

import contextlib
import ctypes

from support.mock_libraries import CUDA, capsule_fields, exchange_api
from treadle.runtime.dlpack import exchange_functions
from treadle.runtime.execution_engine import keep_forever, python_extension

# PyTorch's own function does the work, so a call costs what it would on a GPU.
_EXCHANGE = """
define i32 @read(ptr %object, ptr %tensor) {{
  %status = call i32 inttoptr (i64 {read} to ptr)(ptr %object, ptr %tensor)
  %device.at = getelementptr i8, ptr %tensor, i64 8
  store i32 2, ptr %device.at
  ret i32 %status
}}

define i32 @work_stream(i32 %type, i32 %device, ptr %out) {{
  %stream = load ptr, ptr inttoptr (i64 {stream} to ptr)
  store ptr %stream, ptr %out
  ret i32 0
}}
"""


def disguise_tensors(torch):
    """Gives the current stream, whose `value` may be set."""
    stream, export, move = ctypes.c_uint64(), torch.Tensor.__dlpack__, torch.Tensor.to
    source = _EXCHANGE.format(
        read=exchange_functions(torch.Tensor)[0], stream=ctypes.addressof(stream)
    )
    functions = python_extension(source, "read", "work_stream")
    torch.Tensor.__dlpack_c_exchange_api__, kept = exchange_api(*functions)
    keep_forever((kept, stream))

    def export_as_cuda(tensor, stream=None, max_version=None):
        tensor.__dlpack_device__ = lambda: (1, 0)
        capsule = export(tensor, max_version=max_version)
        del tensor.__dlpack_device__
        capsule_fields(capsule)[0] = CUDA
        return capsule

    torch.Tensor.__dlpack__, torch.Tensor.is_cpu = export_as_cuda, False
    torch.Tensor.__dlpack_device__ = lambda _: (CUDA, 0)
    torch.Tensor.to = lambda tensor, to: tensor.clone() if "cuda" in str(to) else move(tensor, to)
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    torch._C._cuda_getCurrentRawStream = lambda gpu: stream.value
    return stream


def put_on_mock(torch, mock):
    """Also give it streams and graphs. Its own operations run at once, and are never captured."""
    current, mock.gpus[0].is_the_host = disguise_tensors(torch), True

    class Stream:
        def __init__(self, device=None):
            self.cuda_stream = mock.new_stream()

    class Graph:
        def replay(self):
            mock.replay(self.handle, current.value)

    @contextlib.contextmanager
    def using(stream):
        before, current.value = current.value, stream.cuda_stream
        try:
            yield
        finally:
            current.value = before

    @contextlib.contextmanager
    def capturing(graph, stream):
        with using(stream), mock.capturing(current.value) as graph.handle:
            yield

    torch.cuda.Stream, torch.cuda.stream, torch.cuda.CUDAGraph = Stream, using, Graph
    torch.cuda.graph, torch.cuda.device = capturing, contextlib.nullcontext
    torch.cuda.synchronize = lambda device=None: None
