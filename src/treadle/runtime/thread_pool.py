"""Compiles and loads the thread pool in `thread_pool.ll`, with its platform-specific parts."""

import ctypes
import functools
import platform
from pathlib import Path

from treadle.codegen.llvm.machine import plain_object
from treadle.forking import safe_lock
from treadle.runtime.execution_engine import LoadedCode, keep_forever

EXPORTS = ("treadle_parallel_for", "treadle_pool_configure")
_USABLE_CPUS = "treadle_usable_cpus"

_LINUX = """
@clock_monotonic = private constant i32 1
@sc_nprocessors_onln = private constant i32 84
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_setaffinity_np(ptr, i64, ptr)
declare i32 @sched_getcpu()
define private i32 @current_cpu() {
  %cpu = call i32 @sched_getcpu()
  ret i32 %cpu
}
define private i32 @read_affinity(ptr %mask, i64 %bytes) {
  %error = call i32 @sched_getaffinity(i32 0, i64 %bytes, ptr %mask)
  ret i32 %error
}
define private void @write_affinity(ptr %thread, ptr %mask, i64 %bytes) {
  call i32 @pthread_setaffinity_np(ptr %thread, i64 %bytes, ptr %mask)
  ret void
}
"""

_MACOS = """
@clock_monotonic = private constant i32 6
@sc_nprocessors_onln = private constant i32 58
define private i64 @read_quota() {
  ret i64 -1
}
define private i32 @current_cpu() {
  ret i32 -1
}
define private i32 @read_affinity(ptr %mask, i64 %bytes) {
  ret i32 -1
}
define private void @write_affinity(ptr %thread, ptr %mask, i64 %bytes) {
  ret void
}
"""

# glibc's pthread_atfork is a statically linked wrapper around this function.
_GLIBC_FORK = """
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
define private void @on_fork_in_child(ptr %handler) {
  call i32 @__register_atfork(ptr null, ptr null, ptr %handler, ptr null)
  ret void
}
"""

_POSIX_FORK = """
declare i32 @pthread_atfork(ptr, ptr, ptr)
define private void @on_fork_in_child(ptr %handler) {
  call i32 @pthread_atfork(ptr null, ptr null, ptr %handler)
  ret void
}
"""

_ENDS_WITH_ITS_LIBRARY = """
@on_unload = internal global ptr @end_workers, section ".fini_array", align 8
"""

# Kernels obey MXCSR. The C library, which they may call, also reads the x87 control word.
_X86 = """
define private void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}
define private void @save_float_mode(ptr %mode) {
  call void @llvm.x86.sse.stmxcsr(ptr %mode)
  call void asm sideeffect "fnstcw 4($0)", "r,~{memory}"(ptr %mode)
  ret void
}
define private void @load_float_mode(ptr %mode) {
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
  call void asm sideeffect "fldcw 4($0)", "r,~{memory}"(ptr %mode)
  ret void
}
"""

_AARCH64 = """
define private void @relax() {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}
define private void @save_float_mode(ptr %mode) {
  %fpcr = call i64 @llvm.aarch64.get.fpcr()
  store i64 %fpcr, ptr %mode
  ret void
}
define private void @load_float_mode(ptr %mode) {
  %fpcr = load i64, ptr %mode
  call void @llvm.aarch64.set.fpcr(i64 %fpcr)
  ret void
}
"""

# The C library's `femode_t` takes at most eight bytes.
_OTHER_PROCESSOR = """
declare i32 @fegetmode(ptr)
declare i32 @fesetmode(ptr)
define private void @relax() {
  ret void
}
define private void @save_float_mode(ptr %mode) {
  call i32 @fegetmode(ptr %mode)
  ret void
}
define private void @load_float_mode(ptr %mode) {
  call i32 @fesetmode(ptr %mode)
  ret void
}
"""

_PROCESSORS = {"x86_64": _X86, "aarch64": _AARCH64, "arm64": _AARCH64}

_lock = safe_lock()


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _source(for_library: bool) -> str:
    """The pool as a complete module of LLVM IR for this system."""
    # In a library the linker supplies pthread_atfork, which also forgets the handler at dlclose.
    lacks_atfork = not for_library and hasattr(ctypes.CDLL(None), "__register_atfork")
    return "".join(
        [
            _text("thread_pool.ll"),
            _MACOS if platform.system() == "Darwin" else _LINUX + _text("cpu_quota.ll"),
            _GLIBC_FORK if lacks_atfork else _POSIX_FORK,
            _ENDS_WITH_ITS_LIBRARY * for_library,
            _PROCESSORS.get(platform.machine(), _OTHER_PROCESSOR),
        ]
    )


def object_file(for_library: bool = False) -> bytes:
    """The pool as position-independent code for any processor of this architecture."""
    # Optimising would compile five times slower, and cache misses dominate a launch anyway.
    return plain_object(_source(for_library))


@functools.cache
def _load() -> LoadedCode:
    code = LoadedCode(object_file(), [*EXPORTS, _USABLE_CPUS])
    # Workers run this code until the process ends, so it must outlive even the interpreter.
    keep_forever(code)
    return code


def symbols() -> dict[str, int]:
    """The addresses of the pool's functions, by name. The first call compiles them."""
    with _lock:
        code = _load()
    return {name: code.address(name) for name in EXPORTS}


def usable_cpus() -> int:
    """The default number of threads: the CPUs in this thread's affinity, up to the CPU quota.

    The quota is that of the process's control groups, as a container sets it, rounded up.
    """
    with _lock:
        address = _load().address(_USABLE_CPUS)
    return int(ctypes.CFUNCTYPE(ctypes.c_int64)(address)())
