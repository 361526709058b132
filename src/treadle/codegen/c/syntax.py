"""C expressions as text, parenthesised where precedence or readability needs it."""

from dataclasses import dataclass
from enum import IntEnum, auto

from treadle.ir.dtypes import DType


class Binding(IntEnum):
    """The precedence of an expression's outermost operator, lowest first."""

    CHOICE = auto()
    OR = auto()
    AND = auto()
    BITS = auto()
    COMPARISON = auto()
    SUM = auto()
    PRODUCT = auto()
    PREFIX = auto()
    ATOM = auto()


_BINDINGS = {
    symbol: binding
    for binding, symbols in [
        (Binding.OR, "||"),
        (Binding.AND, "&&"),
        (Binding.BITS, "& | ^ << >>"),
        (Binding.COMPARISON, "< <= > >= == !="),
        (Binding.SUM, "+ -"),
        (Binding.PRODUCT, "* / %"),
    ]
    for symbol in symbols.split()
}


@dataclass(frozen=True, slots=True)
class Code:
    """An expression. `dtype` is its type in C, which may be wider than its node's."""

    text: str
    dtype: DType
    binding: Binding = Binding.ATOM
    # The value of a literal.
    constant: float | None = None
    # Set if the text is computed unsigned in order to wrap, and must be cast back to this dtype.
    wraps_to: DType | None = None

    def at_least(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def infix(symbol: str, a: Code, b: Code, dtype: DType) -> Code:
    binding = _BINDINGS[symbol]
    left, right = int(binding), binding + 1
    if binding is Binding.BITS:
        left = right = Binding.PREFIX
    elif binding is Binding.COMPARISON:
        left = right
    elif binding is Binding.AND:
        right = left
    elif binding is Binding.OR:
        left, right = (binding if side.binding is binding else Binding.BITS for side in (a, b))
    return Code(f"{a.at_least(left)} {symbol} {b.at_least(right)}", dtype, binding)


def prefix(symbol: str, a: Code, dtype: DType) -> Code:
    """A unary operator, or a cast."""
    operand = f"({a.text})" if a.text.startswith("-") else a.at_least(Binding.PREFIX)
    return Code(symbol + operand, dtype, Binding.PREFIX)


def call(function: str, dtype: DType, *arguments: Code) -> Code:
    return Code(f"{function}({', '.join(each.text for each in arguments)})", dtype)


def choice(condition: Code, yes: Code, no: Code, dtype: DType) -> Code:
    text = f"{condition.at_least(Binding.OR)} ? {yes.at_least(Binding.OR)} : {no.text}"
    return Code(text, dtype, Binding.CHOICE)
