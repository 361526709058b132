"""`te.compute`, `extern` and `scan`, with numbers in `attrs` as IR constants, as in TVM."""

import functools
from collections.abc import Callable
from typing import Any

from treadle import te
from treadle.compat.objects import convert

__all__ = ["compute", "extern", "scan"]


def _converting(declare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(declare, assigned=("__name__", "__qualname__", "__doc__"))
    def converting(*args: Any, **options: Any) -> Any:
        made = declare(*args, **options)
        op = (made[0] if isinstance(made, tuple | list) else made).op
        op.attrs = convert(op.attrs)
        return made

    return converting


compute, extern, scan = _converting(te.compute), _converting(te.extern), _converting(te.scan)
