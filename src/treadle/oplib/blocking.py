"""Layouts whose axes are cut into blocks, such as NCHW16c, and moving pixels into channels."""

import re
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.ir.ops import cast
from treadle.oplib.checks import check_tensor, integer, require
from treadle.oplib.shapes import reshaped
from treadle.oplib.sizes import constant, divided
from treadle.oplib.stages import stage
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described, transposed


def layout_axes(layout: Any) -> dict[str, int]:
    """The letter of each dimension, with its block size if it is a small one, and else 1."""
    text = layout if isinstance(layout, str) else ""
    parts = re.findall(r"[A-Z]|[1-9]\d*[a-z]", text)
    axes = {each[-1]: int(each[:-1] or 1) for each in parts}
    if (
        "".join(parts) != layout
        or len(axes) < len(parts)
        or not {*"".join(axes).upper()} <= {*axes}
    ):
        raise ExpressionError(
            f"cannot read the layout {layout!r}",
            hint='give each axis a capital, and a block of it a size and a small letter: "NCHW16c"',
        )
    return axes


def relaid(x: Tensor, old_layout: str, new_layout: str) -> Tensor:
    """The same elements in another layout. A last block that they do not fill is padded with 0."""
    old, new = layout_axes(old_layout), layout_axes(new_layout)
    check_tensor(x, f"a tensor in the layout {old_layout}", len(old), len(old))
    sizes, letters = dict(zip(old, x.shape, strict=True)), set(filter(str.isupper, old))
    require(
        letters == set(filter(str.isupper, new)),
        f"the layouts {old_layout} and {new_layout} have different axes",
    )
    require(
        all(e.isupper() or is_same_size(sizes[e], old[e]) for e in old),
        f"{described(x)} does not have the blocks of the layout {old_layout}",
    )
    whole = {e: sizes[e] * old.get(e.lower(), 1) for e in old if e in letters}

    def element(*axes: Any) -> Any:
        own, read, inside = dict(zip(new, axes, strict=True)), {}, []
        for e, size in whole.items():
            before, after = old.get(e.lower(), 1), new.get(e.lower(), 1)
            index = own[e] * after + own.get(e.lower(), 0)
            read[e], read[e.lower()] = index // before, index % before
            inside += [index < size] * (constant(size % after) != 0)
        value = x(*[read[e] for e in old])
        return te.if_then_else(te.all(*inside), value, cast(0, x.dtype)) if inside else value

    def size_of(e: str) -> Any:
        block = new.get(e.lower(), 1)
        return (whole[e] + (block - 1)) // block if e.isupper() else block

    return stage("layout_transform", map(size_of, new), element, "injective")


def _moved(name: str, x: Tensor, sizes: dict[str, Any], old: str, new: str) -> Tensor:
    """Each word of `old` and `new` is a dimension, whose letters are its factors."""
    before, after = old.replace(" ", ""), new.replace(" ", "")
    parts = reshaped(x, [sizes[e] for e in before], f"{name}_parts")
    moved = transposed(parts, [before.index(e) for e in after])
    shape = [te.const(1) for _ in new.split()]
    for at, word in enumerate(new.split()):
        for letter in word:
            shape[at] *= sizes[letter]
    return reshaped(moved, shape, name)


def shuffled(name: str, x: Tensor, block: Any, layout: str, depth: str, to_space: bool) -> Tensor:
    """Move squares of pixels out of the channels, or into them.

    `layout` has the letters C, H and W. `depth` orders a channel's own index C, and its row y and
    column x in the square.
    """
    size = integer(block, f"the block size of {name}", 1)
    sizes = {**dict(zip(layout, x.shape, strict=True)), "y": size, "x": size}
    for letter, divisor in (
        {"C": size * size}.items() if to_space else zip("HW", [size] * 2, strict=True)
    ):
        message = f"{name} cannot divide axis {layout.index(letter)} of {described(x)} by {divisor}"
        x, sizes[letter] = divided(x, sizes[letter], divisor, message)
    deep = " ".join(layout).replace("C", depth)
    wide = " ".join(layout).replace("H", "Hy").replace("W", "Wx")
    return _moved(name, x, sizes, *((deep, wide) if to_space else (wide, deep)))


def _as_in_pytorch(name: str, x: Tensor, factor: Any) -> Tensor:
    check_tensor(x, f"input of {name}", 3, 13)
    layout = "0123456789"[: x.ndim - 3] + "CHW"
    return shuffled(name, x, factor, layout, "Cyx", name == "pixel_shuffle")


def pixel_shuffle(input: Tensor, upscale_factor: Any) -> Tensor:
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    return _as_in_pytorch("pixel_shuffle", input, upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: Any) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    return _as_in_pytorch("pixel_unshuffle", input, downscale_factor)
