"""TVM compatibility: running programs written for any TVM release up to 0.19."""

import sys

from treadle.compat import devices, members
from treadle.compat.importer import PACKAGES, Importer, is_ours
from treadle.driver import options
from treadle.errors import TreadleError

__all__ = ["install"]


def install(simulate: bool | None = None) -> None:
    """Make `import tvm` and `import topi` load Treadle, in this process. It may be called again.

    `simulate=True` makes `tvm.cuda(0)` the simulator, False makes it the GPU again, and the
    default leaves it as it is.
    """
    for name in PACKAGES:
        if (module := sys.modules.get(name)) is not None and not is_ours(module):
            origin = getattr(module, "__file__", None)
            raise TreadleError(
                f"a real {name} is already imported{f', from {origin}' if origin else ''}, so "
                "Treadle cannot take its place",
                hint=f"restart Python, and call treadle.compat.install() before `import {name}`",
            )
    members.add_members()
    # A tuner's workers must be able to import what a template does.
    options.preparations[__name__] = install
    sys.meta_path[:] = [Importer(), *(x for x in sys.meta_path if not isinstance(x, Importer))]
    if simulate is not None:
        devices.simulate(simulate)
