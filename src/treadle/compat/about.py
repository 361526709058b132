"""TVM's version and build information: `tvm.__version__`, `libinfo` and the LLVM version."""

import os

# The last release that has the API.
VERSION = "0.19.0"
FOLDERS = [os.path.dirname(__file__)]
LOCATION = os.path.join(FOLDERS[0], "__init__.py")


def _llvm_version() -> tuple[int, ...]:
    import llvmlite.binding as llvm

    return tuple(llvm.llvm_version_info)


def llvm_version_major(allow_none: bool = False) -> int:
    return _llvm_version()[0]


def libinfo() -> dict[str, str]:
    """The options that TVM would have been built with, to do what Treadle does."""
    return {
        "LLVM_VERSION": ".".join(map(str, _llvm_version())),
        **dict.fromkeys(("USE_LLVM", "USE_CUDA", "USE_OPENCL"), "ON"),
        **dict.fromkeys(("USE_METAL", "USE_MICRO", "USE_ROCM", "USE_RPC", "USE_VULKAN"), "OFF"),
    }
