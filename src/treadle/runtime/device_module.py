"""The device code of a GPU module as `imported_modules[0]`, for reading and saving."""

from __future__ import annotations

from treadle.codegen import nvrtc
from treadle.codegen.device_code import DeviceCode
from treadle.errors import ArgumentError
from treadle.forking import cached_property
from treadle.runtime import files
from treadle.runtime.device import default_arch


class DeviceModule:
    """The CUDA or OpenCL source of a module's kernels."""

    def __init__(self, code: DeviceCode) -> None:
        self._code = code
        self.type_key = code.target.kind.name
        self._is_cuda = self.type_key == "cuda"

    @cached_property
    def _binary(self) -> nvrtc.CudaBinary:
        if self._code.cubins:
            return nvrtc.CudaBinary(self._code.ptx, next(iter(self._code.cubins.values())), "")
        arch = self._code.target.attrs.get("arch") or default_arch()
        return nvrtc.compile_cuda(self._code.source, arch)

    def get_source(self, fmt: str = "") -> str:
        """CUDA C++ ("cu", the default) or what NVRTC makes of it ("ptx"), or OpenCL C ("cl")."""
        if fmt not in (("", "cu", "ptx") if self._is_cuda else ("", "cl")):
            raise ArgumentError(
                f"a module for {self.type_key} has no source format {fmt!r}",
                hint='use "cu" or "ptx"' if self._is_cuda else 'use "cl"',
            )
        return self._binary.ptx if fmt == "ptx" else self._code.source

    def save(self, file_name: files.Path, fmt: str = "") -> None:
        """Write "cu", "ptx" or "cubin" for CUDA, or "cl". Without `fmt` the suffix chooses."""
        formats = ("cu", "ptx", "cubin") if self._is_cuda else ("cl",)
        hint = "use .cu, .ptx or .cubin" if self._is_cuda else "use .cl"
        fmt = files.chosen_format(file_name, fmt, formats, hint)
        files.write(file_name, self._contents(fmt))

    def _contents(self, fmt: str) -> bytes:
        return self._binary.cubin if fmt == "cubin" else self.get_source(fmt).encode()

    def _is_code_of(self, own: DeviceModule) -> bool:
        return self._code.source == own._code.source

    def __repr__(self) -> str:
        return f"<treadle {self.type_key} code with {', '.join(self._code.symbols)}>"


class DeviceFile(DeviceModule):
    """What `DeviceModule.save` wrote. It is never run: `import_module` only compares it."""

    def __init__(self, name: str, fmt: str, data: bytes) -> None:
        self._name, self._format = name, fmt
        self._data = data if fmt == "cubin" else data.replace(b"\r\n", b"\n")
        self._is_cuda, self.type_key = fmt != "cl", "opencl" if fmt == "cl" else "cuda"

    def _contents(self, fmt: str) -> bytes:
        if fmt != self._format:
            raise ArgumentError(
                f"{self._name!r} holds {self._format}, and no {fmt}",
                hint="use imported_modules[0] of the host's module",
            )
        return self._data

    def get_source(self, fmt: str = "") -> str:
        usual = "ptx" if self._format == "cubin" else self._format
        return self._contents(fmt or usual).decode(errors="replace")

    def _is_code_of(self, own: DeviceModule) -> bool:
        return own.type_key == self.type_key and own._contents(self._format) == self._data

    def __repr__(self) -> str:
        return f"<treadle {self.type_key} code from {self._name}>"
