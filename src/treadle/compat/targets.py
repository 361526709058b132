"""`tvm.target`, with the spellings and the attributes of every TVM release."""

import re
from collections.abc import Mapping
from typing import Any

import treadle.target as core
from treadle.errors import TargetError
from treadle.target import TargetKind

__all__ = ["Target", "TargetKind", "create", "cuda", "current_target", "stackvm"]

_ABSENT = (
    "aocl",
    "aocl_sw_emu",
    "hexagon",
    "metal",
    "nvptx",
    "opengl",
    "rocm",
    "sdaccel",
    "vulkan",
    "webgpu",
)
# What a tag such as "nvidia/nvidia-a100" contains, for the GPUs that NVRTC can compile for.
_ARCHITECTURES = {
    "t4|rtx-20": "sm_75",
    "a100|a30$": "sm_80",
    "a10$|a40$|rtx-30|rtx-a": "sm_86",
    "l4|rtx-40": "sm_89",
    "h100|h200": "sm_90",
}


def _option(name: str, value: Any) -> str:
    return f"-{name}={','.join(value) if isinstance(value, list | tuple) else value}"


def _text(given: Any) -> Any:
    if isinstance(given, Mapping):
        options = {name: value for name, value in given.items() if name not in ("kind", "host")}
        given = " ".join([str(given.get("kind")), *(_option(*each) for each in options.items())])
    if not isinstance(given, str):
        return given
    if given.startswith("nvidia/"):
        arch = next((arch for tag, arch in _ARCHITECTURES.items() if re.search(tag, given)), None)
        return f"cuda -arch={arch}" if arch else "cuda"
    given = re.sub(r"( -[\w-]+) +(?=\w)", r"\1=", given)
    return re.sub(" --?target=", " -mtriple=", given)


class Target(core.Target):
    """A target from a string, a dictionary of its options, or the tag of an NVIDIA GPU."""

    def __init__(self, target: Any, host: Any = None) -> None:
        if host is None and isinstance(target, Mapping):
            host = target.get("host")
        given = _text(target)
        name, *options = str(given).split() or [""]
        # A script that loops over targets may make each before it asks whether it exists.
        is_absent = name in _ABSENT
        stand_in = " ".join(["llvm", *options]) if is_absent else given
        super().__init__(stand_in, None if host is None else Target(host))
        if is_absent:
            self._text, self.kind = " ".join([name, *options]), TargetKind(name, 256, 1)

    @property
    def target_name(self) -> str:
        return self.kind.name

    @property
    def keys(self) -> list[str]:
        return self._listed("keys") or (["cpu"] if self.kind.is_cpu else [self.kind.name, "gpu"])

    @property
    def options(self) -> list[str]:
        return str(self).split()[1:]

    def _listed(self, option: str) -> list[str]:
        return list(filter(None, self.attrs.get(option, "").split(",")))

    arch = property(lambda self: self.attrs.get("arch", ""))
    device_name = property(lambda self: self.attrs.get("device", ""))
    libs = property(lambda self: self._listed("libs"))
    mattr = property(lambda self: self._listed("mattr"))
    mcpu = property(lambda self: self.attrs.get("mcpu", ""))
    model = property(lambda self: self.attrs.get("model", "unknown"))

    def with_host(self, host: Any = None) -> "Target":
        return Target(self, host)

    def __repr__(self) -> str:
        return str(self)


def create(target_str: Any) -> Target:
    return Target(target_str)


def current_target(allow_none: bool = True) -> core.Target | None:
    return Target.current(allow_none)


def _with_options(kind: str, options: Any) -> Target:
    if not isinstance(options, str | list | tuple | None):
        raise TargetError(f"the options of a target are a string or a list, not {options!r}")
    return Target(" ".join([kind, *([options] if isinstance(options, str) else options or ())]))


def cuda(model: str = "unknown", arch: Any = None, options: Any = None) -> Target:
    """The CUDA target. Before 0.8 the second parameter was `options`."""
    if arch is not None and not str(arch).startswith("sm_"):
        arch, options = None, arch
    named = [f"-model={model}"] * (model != "unknown") + [f"-arch={arch}"] * (arch is not None)
    return _with_options(" ".join(["cuda", *named]), options)


def stackvm(options: Any = None) -> Target:
    return _with_options("stackvm", options)
