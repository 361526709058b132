"""Emits an exported library's CUDA launch code, which loads the driver at the first call."""

from collections.abc import Sequence

from llvmlite import ir

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.library.abi import Status
from treadle.codegen.library.devices import REPORT_BYTES, SESSION, Driver
from treadle.codegen.library.tensors import Placement
from treadle.codegen.library.writer import Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I32, I64, NULL, POINTER, Value, constant
from treadle.codegen.llvm.host import SHAPE_WORDS

_FUNCTIONS = (
    *("cuInit", "cuGetErrorName", "cuDeviceGet", "cuDeviceGetAttribute"),
    *("cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuFuncGetAttribute", "cuFuncSetAttribute"),
    *("cuMemAlloc", "cuMemFree", "cuMemAllocAsync", "cuMemFreeAsync", "cuMemcpyDtoH"),
    *("cuStreamSynchronize", "cuLaunchKernel"),
)
# Asking for functions by this version gives their signatures of that time, from any later driver.
API_VERSION, LEGACY_STREAMS = 12000, 1
OUT_OF_MEMORY = 2
# Attributes of a device, and then of a function.
_MOST_SHARED_BYTES, _HAS_MEMORY_POOLS = 97, 115
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES = 1, 8
_MOST_GPUS, LONGEST_EXTENT = 64, 2**31 - 1
_KERNEL = Record(symbol=POINTER, is_dynamic=I32)
_IMAGE = Record(contents=POINTER)


def launch_operands(
    b: Writer, words: Value, count: Value, is_dynamic: Value, pointers: Value
) -> tuple[list[Value], Value]:
    """cuLaunchKernel's seven sizes, and the largest of them before it was narrowed.

    It also fills `pointers` with the address of each parameter's word.
    """
    zero = constant(I64, 0)
    *extents, shared = (b.word(words, at) for at in range(SHAPE_WORDS))
    shared = b.select(b.test(is_dynamic, "!=", 0), b.intrinsic("smax", I64, shared, zero), zero)
    sizes, largest = [*extents, shared], zero
    for each in sizes:
        largest = b.intrinsic("smax", I64, largest, each)
    values = b.element(words, I64, SHAPE_WORDS)
    with b.counting(zero, b.sext(b.sub(count, i32(SHAPE_WORDS)), I64), "parameter") as at:
        b.store(b.element(values, I64, at), b.element(pointers, POINTER, at))
    return [b.trunc(each, I32) for each in sizes], largest


class CudaDriver(Driver):
    """It works in each GPU's primary context, as the CUDA runtime does."""

    placement = Placement("a CUDA GPU", (2, 13), is_aligned=True)

    def __init__(self, unit: Unit, code: DeviceCode, has_reports: bool) -> None:
        names = *_FUNCTIONS, *["cuMemAllocHost"] * has_reports
        super().__init__(unit, "libcuda.so.1", names, has_reports)
        # The driver takes a cubin only on a compatible GPU. The PTX is for later GPUs.
        images = [*code.cubins.values(), *[code.ptx.encode() + b"\0"] * bool(code.ptx)]
        self.data = {f"own.image{at}": each for at, each in enumerate(images)}
        self._images = unit.table(_IMAGE, [[unit.foreign(name)] for name in self.data])
        pairs = zip(code.symbols, code.kernels, strict=True)
        self._kernels = unit.table(
            _KERNEL, [(symbol, i32(each.dynamic_offsets is not None)) for symbol, each in pairs]
        )
        self._code = code
        self._gpu = Record(
            context=POINTER,
            module=POINTER,
            is_ready=I32,
            has_pools=I32,
            functions=ir.ArrayType(POINTER, len(code.kernels)),
        )

    def _describe(self, b: Writer, status: Value) -> Sequence[Value | str]:
        name = b.holding(None)
        self._call(b, "cuGetErrorName", status, name)
        text = b.load(name, typ=POINTER)
        text = b.select(b.test(text, "==", None), b.unit.value("an unknown error"), text)
        return text, " (", status, ")"

    def _start(self, b: Writer) -> None:
        library = self._open_library(b, "no NVIDIA driver was found")
        find, too_old = b.c("dlsym", POINTER, library, "cuGetProcAddress_v2"), "the NVIDIA driver "
        b.fail_if(b.test(find, "==", None), Status.NO_DRIVER, too_old, "is older than CUDA 12")
        for name in self._names:
            place = self._place_of(b, name)
            b.through(find, I32, name, place, i32(API_VERSION), LEGACY_STREAMS, b.slot(I32))
            is_missing = b.test(b.load(place, typ=POINTER), "==", None)
            b.fail_if(is_missing, Status.NO_DRIVER, too_old, "lacks ", name)
        status = self._call(b, "cuInit", i32(0))
        with b.when(b.test(status, "!=", 0)):
            self._say_failure(b, "cuInit", status)
            b.ret(i32(Status.NO_DRIVER))

    def _prepare(self, b: Writer, session: Value, device_id: Value) -> None:
        number = b.slot(I32)
        is_unknown = b.or_(
            b.icmp_unsigned(">=", device_id, i32(_MOST_GPUS)),
            b.test(self._call(b, "cuDeviceGet", number, device_id), "!=", 0),
        )
        b.fail_if(is_unknown, Status.WRONG_DEVICE, "there is no CUDA GPU with the id ", device_id)
        gpus = self._unit.variable("gpus", self._gpu.type, _MOST_GPUS)
        gpu, device = b.row(gpus, self._gpu, b.sext(device_id, I64)), b.load(number, typ=I32)
        b.put(session, SESSION, loaded=gpu)
        with b.when(b.test(b.get(gpu, self._gpu, "context"), "==", None)):
            self._must(b, "cuDevicePrimaryCtxRetain", b.place(gpu, self._gpu, "context"), device)
        self._must(b, "cuCtxPushCurrent", b.get(gpu, self._gpu, "context"))
        with b.when(b.test(b.get(gpu, self._gpu, "is_ready"), "==", 0)):
            status = b.run(self._define_loading(), gpu, device, b.message)
            with b.when(b.test(status, "!=", 0)):
                self.close(b)
                b.ret(status)
            b.put(gpu, self._gpu, is_ready=i32(1))

    def close(self, b: Writer) -> None:
        self._call(b, "cuCtxPopCurrent", b.slot(POINTER))

    def _function(self, b: Writer, gpu: Value, kernel: Value) -> Value:
        return b.element(b.place(gpu, self._gpu, "functions"), POINTER, kernel)

    def _define_loading(self) -> Writer:
        b = self._unit.function("load", POINTER, I32, POINTER)
        gpu, device, _ = b.args
        most, static = b.slot(I32), b.slot(I32)
        pools = b.place(gpu, self._gpu, "has_pools")
        self._must(b, "cuDeviceGetAttribute", pools, i32(_HAS_MEMORY_POOLS), device)
        self._must(b, "cuDeviceGetAttribute", most, i32(_MOST_SHARED_BYTES), device)
        if not self._code.kernels:
            return b.succeed()
        with b.when(b.test(b.get(gpu, self._gpu, "module"), "==", None)):
            b.put(gpu, self._gpu, module=self._load_module(b))
        with b.counting(constant(I64, 0), constant(I64, len(self._code.kernels)), "kernel") as at:
            row, place = b.row(self._kernels, _KERNEL, at), self._function(b, gpu, at)
            module, symbol = b.get(gpu, self._gpu, "module"), b.get(row, _KERNEL, "symbol")
            self._must(b, "cuModuleGetFunction", place, module, symbol)
            # A launch gets more than 48 KB only if its function has opted in.
            with b.when(b.test(b.get(row, _KERNEL, "is_dynamic"), "!=", 0)):
                function = b.load(place, typ=POINTER)
                self._must(b, "cuFuncGetAttribute", static, i32(_STATIC_SHARED_BYTES), function)
                room = b.sub(b.load(most, typ=I32), b.load(static, typ=I32))
                self._must(b, "cuFuncSetAttribute", function, i32(_MOST_DYNAMIC_SHARED_BYTES), room)
        return b.succeed()

    def _load_module(self, b: Writer) -> Value:
        module, last = b.slot(POINTER), b.holding(i32(-1))
        with b.counting(constant(I64, 0), constant(I64, len(self.data)), "image") as at:
            status = b.load(last, typ=I32)
            with b.when(b.and_(b.test(status, "!=", 0), b.test(status, "!=", OUT_OF_MEMORY))):
                image = b.get(b.row(self._images, _IMAGE, at), _IMAGE, "contents")
                b.store(self._call(b, "cuModuleLoadData", module, image), last)
        status = b.load(last, typ=I32)
        with b.when(b.test(status, "!=", 0)):
            if self.data:
                self._say_failure(b, "cuModuleLoadData", status)
                held = f"; the library has code for {', '.join(self._code.cubins)}"
            else:
                held = "the library was saved without NVRTC, so it has no code for any GPU"
            b.fail(Status.DRIVER_ERROR, held)
        return b.load(module, typ=POINTER)

    def _has_pools(self, b: Writer, session: Value) -> Value:
        return b.test(b.get(b.get(session, SESSION, "loaded"), self._gpu, "has_pools"), "!=", 0)

    def _allocate(self, b: Writer, session: Value, size: Value) -> None:
        address, size = b.slot(POINTER), b.intrinsic("smax", I64, size, constant(I64, 1))

        def obtain(name: str, *stream: Value) -> None:
            status = self._call(b, name, address, size, *stream)
            with b.when(b.and_(b.test(status, "!=", 0), b.test(status, "!=", OUT_OF_MEMORY))):
                self._say_failure(b, name, status)
            b.ret(b.select(b.test(status, "==", 0), b.load(address, typ=POINTER), NULL))

        with b.when(self._has_pools(b, session)):
            obtain("cuMemAllocAsync", b.get(session, SESSION, "stream"))
        obtain("cuMemAlloc")

    def _free(self, b: Writer, session: Value, address: Value) -> None:
        """A driver that fails here fails the caller's next use of the stream too."""
        stream = b.get(session, SESSION, "stream")
        with b.when(self._has_pools(b, session)):
            self._call(b, "cuMemFreeAsync", address, stream)
            b.ret_void()
        self._call(b, "cuStreamSynchronize", stream)
        self._call(b, "cuMemFree", address)

    def _launch(self, b: Writer, session: Value, kernel: Value, words: Value, count: Value) -> None:
        kernel = b.sext(kernel, I64)
        is_dynamic = b.get(b.row(self._kernels, _KERNEL, kernel), _KERNEL, "is_dynamic")
        most = max(
            (len(each.buffers) + len(each.scalars) for each in self._code.kernels), default=0
        )
        pointers = b.slot(POINTER, most + 1)
        sizes, largest = launch_operands(b, words, count, is_dynamic, pointers)
        too_large = "no GPU allows a launch with the size ", largest
        b.fail_if(b.test(largest, ">", LONGEST_EXTENT), Status.DRIVER_ERROR, *too_large)
        function = b.load(self._function(b, b.get(session, SESSION, "loaded"), kernel), typ=POINTER)
        stream = b.get(session, SESSION, "stream")
        self._must(b, "cuLaunchKernel", function, *sizes, stream, pointers, None)

    def _read(self, b: Writer, session: Value, address: Value, into: Value, size: Value) -> None:
        self.wait(b, session)
        self._must(b, "cuMemcpyDtoH", into, address, size)

    def wait(self, b: Writer, session: Value) -> None:
        self._must(b, "cuStreamSynchronize", b.get(session, SESSION, "stream"))

    def _new_report(self, b: Writer, session: Value) -> Value:
        """Page-locked host memory, which kernels on any stream reach at the same address."""
        place = b.holding(None)
        with b.when(b.test(self._call(b, "cuMemAllocHost", place, REPORT_BYTES), "==", 0)):
            self.clear_report(b, session, b.load(place, typ=POINTER))
        return b.load(place, typ=POINTER)

    def read_report(self, b: Writer, session: Value, memory: Value, into: Value) -> None:
        b.c("memcpy", POINTER, into, memory, REPORT_BYTES)

    def clear_report(self, b: Writer, session: Value, memory: Value) -> None:
        b.c("memset", POINTER, memory, i32(0), REPORT_BYTES)
