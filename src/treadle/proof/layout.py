"""The position of an access in its buffer: an index per dimension, or else a flat offset."""

from collections.abc import Collection, Mapping, Sequence

from treadle.proof.model import Access, Model
from treadle.proof.terms import Form

Places = Mapping[Access, tuple[Form, ...]]


def shape_of(access: Access, model: Model) -> list[Form]:
    return [model.outside.number(size) for size in access.buffer.shape]


def is_flat(access: Access) -> bool:
    return len(access.index) != len(access.buffer.shape)


def offset_of(access: Access, model: Model) -> Form:
    if is_flat(access):
        return access.index[0]
    offset, product = Form(), model.algebra.product
    if strides := access.buffer.strides:
        for index, stride in zip(access.index, strides, strict=True):
            offset += product(index, model.outside.number(stride))
        return offset
    for index, size in zip(access.index, shape_of(access, model), strict=True):
        offset = product(offset, size) + index
    return offset


def places_of(accesses: Sequence[Access], by_offset: Collection[Access], model: Model) -> Places:
    """For the accesses to one buffer: indices that are equal exactly where the elements are."""
    if any(each in by_offset for each in accesses):
        return {each: (offset_of(each, model),) for each in accesses}
    return {each: each.index for each in accesses}
