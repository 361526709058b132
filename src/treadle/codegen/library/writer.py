"""A builder for writing a library's small C-like functions as LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from treadle.codegen.library.abi import MESSAGE_BYTES, Status
from treadle.codegen.llvm.builder import I8, I32, I64, NULL, POINTER, Builder, Type, Value, constant

# A Python int is 64 bits wide, a string is a C string, and None is a null pointer.
Operand = Value | int | str | None


def i32(number: int) -> Value:
    return constant(I32, int(number))


class Record:
    """A struct with named fields."""

    def __init__(self, **fields: Type) -> None:
        self.names, self.type = list(fields), ir.LiteralStructType(list(fields.values()))


class Unit:
    """One LLVM module. Its private names have a dot, which no name in the C interface has."""

    def __init__(self) -> None:
        self.module = ir.Module("library", ir.Context())
        self._texts: dict[str, Value] = {}

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, str):
            if operand not in self._texts:
                data = bytearray(operand.encode(errors="replace") + b"\0")
                self._texts[operand] = self.constant(ir.ArrayType(I8, len(data))(data))
            return self._texts[operand]
        if isinstance(operand, int):
            return constant(I64, int(operand))
        return NULL if operand is None else operand

    def _global(self, of_type: Type, name: str, linkage: str) -> Value:
        variable = ir.GlobalVariable(self.module, of_type, name)
        variable.type, variable.linkage, variable.align = POINTER, linkage, 8
        return variable

    def constant(self, contents: Value) -> Value:
        variable = self._global(contents.type, self.module.get_unique_name("own.data"), "private")
        variable.initializer, variable.global_constant = contents, True
        return variable

    def variable(self, name: str, of_type: Type, count: int = 1) -> Value:
        """Zeroed memory that lasts as long as the library."""
        variable = self._global(ir.ArrayType(of_type, count), f"own.{name}", "internal")
        variable.initializer = ir.Constant(variable.value_type, None)
        return variable

    def foreign(self, symbol: str) -> Value:
        """Data that is added to the object file afterwards."""
        return self._global(I8, symbol, "external")

    def table(self, record: Record, rows: Sequence[Sequence[Operand]]) -> Value:
        made = [record.type([self.value(each) for each in row]) for row in rows]
        return self.constant(ir.ArrayType(record.type, len(made))(made or None))

    def function(self, name: str, *parameters: Type, result: Type = I32) -> Writer:
        """A private function."""
        writer = self.public(self.module.get_unique_name(f"own.{name}"), parameters, result)
        writer.function.linkage = "internal"
        return writer

    def public(self, name: str, parameters: Sequence[Type], result: Type = I32) -> Writer:
        function = ir.Function(self.module, ir.FunctionType(result, parameters), name)
        function.attributes.add("nounwind")
        return Writer(self, function)


class Writer(Builder):
    """Builds one function. `message` is the error buffer, by default its last parameter."""

    def __init__(self, unit: Unit, function: Value) -> None:
        super().__init__(function.append_basic_block("entry"))
        self.unit, self.args = unit, function.args
        self.message = self.args[-1] if self.args else None

    def slot(self, of_type: Type, count: int = 1) -> Value:
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        slot = self.stack_slot(of_type, count)
        self.position_at_end(block)
        return slot

    def holding(self, operand: Operand) -> Value:
        """A new variable with this first value."""
        value = self.unit.value(operand)
        self.store(value, slot := self.slot(value.type))
        return slot

    def row(self, table: Value, record: Record, index: Value | int) -> Value:
        return self.element(table, record.type, index)

    def place(self, base: Value, record: Record, name: str) -> Value:
        address = self.field(base, record.type, record.names.index(name))
        address.type = POINTER
        return address

    def get(self, base: Value, record: Record, name: str) -> Value:
        of_type = record.type.elements[record.names.index(name)]
        return self.load(self.place(base, record, name), typ=of_type)

    def put(self, base: Value, record: Record, **fields: Operand) -> None:
        for name, operand in fields.items():
            self.store(self.unit.value(operand), self.place(base, record, name))

    def word(self, words: Value, index: Value | int) -> Value:
        return self.load(self.element(words, I64, index), typ=I64)

    def test(self, left: Value, relation: str, right: Value | int | None) -> Value:
        """A signed comparison."""
        if right is None or isinstance(right, int):
            right = constant(left.type, right if right is None else int(right))  # type: ignore[arg-type]
        return self.icmp_signed(relation, left, right)

    def c(self, name: str, result: Type, *operands: Operand) -> Value:
        """Call the C library."""
        return self.external(name, result, *map(self.unit.value, operands))

    def through(self, pointer: Value, result: Type, *operands: Operand) -> Value:
        values = [self.unit.value(each) for each in operands]
        # llvmlite reads the signature of an indirect call from the callee's type.
        callee = self.freeze(pointer)
        callee.type = ir.PointerType(ir.FunctionType(result, [each.type for each in values]))
        return self.call(callee, values)

    def run(self, helper: Writer, *operands: Operand) -> Value:
        return self.call(helper.function, [self.unit.value(each) for each in operands])

    def require(self, helper: Writer, *operands: Operand) -> None:
        """Call a function that takes the message last, and return its status unless it is zero."""
        status = self.run(helper, *operands, self.message)
        with self.when(self.test(status, "!=", 0)):
            self.ret(status)

    def say(self, *parts: Value | str) -> None:
        """Append Python strings, C strings and integers to the error message."""
        pattern, values = "", []
        for part in parts:
            value = self.unit.value(part)
            pattern += "%s" if value.type == POINTER else "%lld"
            values.append(value if value.type == POINTER else self.sext(value, I64))
        snprintf = self.module.globals.get("snprintf") or ir.Function(
            self.module, ir.FunctionType(I32, [POINTER, I64, POINTER], var_arg=True), "snprintf"
        )
        used = self.c("strlen", I64, self.message)
        room = self.sub(constant(I64, MESSAGE_BYTES), used)
        end = self.element(self.message, I8, used)
        self.call(snprintf, [end, room, self.unit.value(pattern), *values])

    def fail(self, status: Status, *parts: Value | str) -> None:
        self.say(*parts)
        self.ret(i32(status))

    def fail_if(self, condition: Value, status: Status, *parts: Value | str) -> None:
        with self.when(condition):
            self.fail(status, *parts)

    def succeed(self) -> Writer:
        self.ret(i32(Status.OK))
        return self
