"""The devices that Treadle has no target for. Their `.exist` is false."""

import functools

from treadle.compat.devices import device

__all__ = ["ext_dev", "hexagon", "metal", "mtl", "opengl", "rocm", "vpi", "vulkan", "webgpu"]

ext_dev, hexagon, metal, opengl, rocm, vpi, vulkan, webgpu = (
    functools.partial(device, name)
    for name in ("ext_dev", "hexagon", "metal", "opengl", "rocm", "vpi", "vulkan", "webgpu")
)
mtl = metal
