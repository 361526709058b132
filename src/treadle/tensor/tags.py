"""`te.tag_scope`: one tag for all the operations that are declared within a scope."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from treadle.errors import ExpressionError

_current: ContextVar[str] = ContextVar("tag", default="")


@contextlib.contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Tags each operation that is declared inside. Use it with `with`, or as a decorator."""
    token = _current.set(resolved_tag(tag))
    try:
        yield
    finally:
        _current.reset(token)


def resolved_tag(own: str) -> str:
    scoped = _current.get()
    if own and scoped:
        raise ExpressionError(
            f"the tag {own!r} is given inside a tag_scope for {scoped!r}",
            hint="an operation has one tag, so leave out one of the two",
        )
    return own or scoped
