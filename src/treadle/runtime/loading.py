"""`load_module`, which imports the reader of saved modules only when it is called."""

from typing import Any

from treadle.runtime import files


def load_module(path: files.Path, fmt: str = "") -> Any:
    """The `Module` in a .so, .o or .tar that Treadle wrote. No linker is needed.

    A device's own file (.ptx, .cubin, .cu or .cl) gives a `DeviceModule`, for `import_module`.
    `fmt` stands in for its suffix. A module is a program, so load only what you trust.
    """
    from treadle.runtime.module_reader import load  # Most programs never read a module.

    return load(path, fmt)
