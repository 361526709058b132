"""Runs TVM's `tvm_callback_cuda_postproc` and `_compile` hooks on CUDA source, at `build`."""

import contextlib
import inspect
import re
from dataclasses import replace
from typing import Any

from treadle.codegen.device_code import DeviceCode
from treadle.errors import ArgumentError, TargetError, warn
from treadle.runtime.device import cuda
from treadle.runtime.registry import Function, get_global_func
from treadle.target import Target

_POSTPROC, _COMPILE = "tvm_callback_cuda_postproc", "tvm_callback_cuda_compile"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def _call(callback: Function, code: DeviceCode) -> Any:
    """A callback takes the text, and may take the target."""
    with code.target:
        try:
            inspect.signature(callback).bind(code.source, code.target)
        except (TypeError, ValueError):
            return callback(code.source)
        return callback(code.source, code.target)


def _words(source: str) -> list[str]:
    return _COMMENT.sub(" ", source).split()


def has_callbacks(target: Target) -> bool:
    names = (_POSTPROC, _COMPILE) if target.kind.name == "cuda" else ()
    return any(get_global_func(each, allow_missing=True) for each in names)


def apply_callbacks(code: DeviceCode) -> DeviceCode:
    """`code` with the text that the first callback returns, which the second is then shown."""
    if code.target.kind.name != "cuda":
        return code
    if postproc := get_global_func(_POSTPROC, allow_missing=True):
        source = _call(postproc, code)
        if not isinstance(source, str):
            raise ArgumentError(
                f"{_POSTPROC} returned {type(source).__name__}, not the text to compile",
                hint="end it with `return code`",
            )
        if _words(source) != _words(code.source) and not cuda().exist:
            warn(
                f"{_POSTPROC} changed the CUDA text, but there is no GPU to run it on: the "
                "simulator runs the kernel as it was scheduled"
            )
        code = replace(code, source=source)
    if compiler := get_global_func(_COMPILE, allow_missing=True):
        # A GPU gets NVRTC's cubin all the same, since a driver refuses PTX newer than itself. And
        # building needs no compiler, so it is no error that the callback finds none.
        with contextlib.suppress(TargetError):
            _call(compiler, code)
    return code
