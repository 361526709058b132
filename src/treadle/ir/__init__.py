"""The intermediate representation: immutable expressions, statements and buffers."""

# `expr` and `ops` refer to each other. Loading them in this order lets either be imported first.
from treadle.ir import expr, ops

__all__ = ["expr", "ops"]
