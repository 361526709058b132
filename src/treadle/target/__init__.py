"""Compilation targets: parsing a target string, and the machine that it describes."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, replace

from treadle import forking  # noqa: F401  Its handlers must be there before any thread loads LLVM.
from treadle.errors import TargetError
from treadle.target.cpu import IS_X86, Caches, Processor, processor_named
from treadle.target.gpu import Gpu, cuda_gpu, opencl_gpu

__all__ = ["Target", "TargetKind", "cuda"]


@dataclass(frozen=True)
class TargetKind:
    """A family of targets, with the limits that all its members share."""

    name: str
    max_num_threads: int
    thread_warp_size: int

    @property
    def is_cpu(self) -> bool:
        return self.name in ("llvm", "c")

    def __str__(self) -> str:
        return self.name


_KINDS = {
    kind.name: kind
    for kind in (
        TargetKind("llvm", 1, 1),
        TargetKind("c", 1, 1),
        TargetKind("cuda", 1024, 32),
        TargetKind("opencl", 256, 1),
    )
}
_HOST_ALIASES = ("stackvm", "cpu")
_entered: ContextVar[tuple[Target, ...]] = ContextVar("entered targets", default=())


class Target:
    """A machine to compile for, such as "llvm" (this machine) or "llvm -mcpu=skylake-avx512"."""

    def __init__(self, target: str | Target, host: str | Target | None = None) -> None:
        if not isinstance(target, str | Target):
            raise TargetError(f'a target is a string such as "llvm", not {type(target).__name__}')
        name, *options = str(target).split() or [""]
        name = "llvm" if name in _HOST_ALIASES else name
        if name not in _KINDS:
            raise TargetError(f"unknown target {name!r}", hint=f"use one of {', '.join(_KINDS)}")
        for option in options:
            if not option.startswith("-"):
                raise TargetError(
                    f"cannot read {option!r} in the target {str(target)!r}",
                    hint='options look like "llvm -mcpu=core-avx2"',
                )
        self._text = " ".join([name, *options])
        self.kind = _KINDS[name]
        self.attrs = dict(option.lstrip("-").partition("=")[::2] for option in options)
        inherited = target.host if isinstance(target, Target) else None
        self.host: Target | None = inherited if host is None else Target(host)

    @property
    def max_num_threads(self) -> int:
        return self.kind.max_num_threads

    @property
    def thread_warp_size(self) -> int:
        return self.kind.thread_warp_size

    @property
    def machine(self) -> Processor | Gpu:
        """All that the compiler knows of the machine."""
        return self.processor if self.kind.is_cpu else self.gpu

    @property
    def processor(self) -> Processor:
        """The CPU that an "llvm" or "c" target describes."""
        architecture = self.attrs.get("mtriple", "").partition("-")[0]
        if architecture not in ("", *(("x86_64", "amd64") if IS_X86 else ("aarch64", "arm64"))):
            raise TargetError(
                f"cannot compile for {self.attrs['mtriple']}: cross-compilation is not supported",
                hint="leave out -mtriple to compile for this machine",
            )
        named = processor_named(self.attrs.get("mcpu", "native"), self.attrs.get("mattr", ""))
        private = self._count("l2-cache-bytes") or named.caches.private
        caches = Caches(private, self._count("l3-cache-bytes") or named.caches.shared)
        return replace(named, caches=caches, cores=self._count("num-cores") or named.cores)

    @property
    def gpu(self) -> Gpu:
        """The GPU that a "cuda" or "opencl" target describes."""
        named = opencl_gpu() if self.kind.name == "opencl" else cuda_gpu(self.attrs.get("arch"))
        return replace(named, multiprocessors=self._count("num-sms") or named.multiprocessors)

    def _count(self, option: str) -> int:
        """The value of an integer option, or zero if it is absent."""
        text = self.attrs.get(option, "0")
        if not text.isdecimal():
            raise TargetError(
                f"-{option} must be a whole number, not {text!r}", hint=f"write -{option}=N"
            )
        return int(text)

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost enclosing `with Target(...)`."""
        if entered := _entered.get():
            return entered[-1]
        if allow_none:
            return None
        raise TargetError("there is no current target", hint='use `with Target("llvm"):`')

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Target({self._text!r})"


def cuda(arch: str | None = None) -> Target:
    """The CUDA target, for an architecture such as "sm_80" if one is given."""
    return Target(f"cuda -arch={arch}" if arch else "cuda")
