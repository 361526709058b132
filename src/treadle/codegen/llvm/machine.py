"""Optimises LLVM IR and compiles it to machine code, through the disk cache."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from treadle import cache
from treadle.codegen.llvm import standalone
from treadle.errors import ArgumentError, InternalError, Source
from treadle.forking import safe_lock
from treadle.target.cpu import Processor

# A target machine is not safe to use from two threads at once.
_lock = safe_lock()

initialise = functools.cache(standalone.initialise)


def feature_string(processor: Processor) -> str:
    features = [f"+{name}" for name in sorted(processor.features)]
    return ",".join(features + [f"-{name}" for name in sorted(processor.disabled)])


@functools.cache
def _target_machine(processor: Processor) -> Any:
    initialise()
    return standalone.new_machine(processor.name, feature_string(processor))


def compiler_key(processor: Processor | None) -> tuple[object, ...]:
    """The cache key of LLVM and its settings. None is any processor of this architecture."""
    return (
        cache.fingerprint(__file__, standalone.__file__),
        (llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple()),
        processor and (processor.name, feature_string(processor)),
    )


def plain_object(source: str) -> bytes:
    """Position-independent code for any processor of this architecture, without optimisation."""

    def make() -> bytes:
        with _lock:
            initialise()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                opt=0, reloc="pic", codemodel="small"
            )
            with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
                standalone.verify_for(machine, module)
                return bytes(machine.emit_object(module))

    return cache.remembered(("plain", compiler_key(None), source), make)


@dataclass(frozen=True)
class Attachment:
    """LLVM text to link into a module. It is known to compile, and defines `symbols`."""

    text: str
    symbols: tuple[str, ...]
    source: Source = field(compare=False)


class NativeCode:
    """A module of LLVM IR, optimised and compiled for one processor."""

    def __init__(
        self, source: str, processor: Processor, attachments: Sequence[Attachment] = ()
    ) -> None:
        self.processor, self.attachments = processor, attachments
        linked = tuple((each.text, each.symbols) for each in attachments)
        self.optimised_ir, self.object_file = cache.remembered(
            ("optimised", compiler_key(processor), source, linked), lambda: self._compile(source)
        )

    def _compile(self, source: str) -> tuple[str, bytes]:
        with _lock:
            machine = _target_machine(self.processor)
            # A context of its own frees the module's types and constants when it closes.
            with llvm.create_context() as context, self._parse(source, context) as module:
                for each in self.attachments:
                    self._attach(module, each, context)
                standalone.optimise(machine, module)
                return str(module), machine.emit_object(module)

    def _attach(self, module: Any, attachment: Attachment, context: Any) -> None:
        try:
            module.link_in(self._parse(attachment.text, context))
        except RuntimeError as error:
            raise ArgumentError(
                f"this code clashes with what another function imports: {error}",
                source=attachment.source,
                hint="build the two functions apart",
            ) from None
        for symbol in attachment.symbols:
            module.get_function(symbol).linkage = "internal"

    def assembly(self) -> str:
        with (
            _lock,
            llvm.create_context() as context,
            self._parse(self.optimised_ir, context) as module,
        ):
            return str(_target_machine(self.processor).emit_assembly(module))

    def _parse(self, source: str, context: Any) -> Any:
        machine = _target_machine(self.processor)
        try:
            module = llvm.parse_assembly(source, context)
            standalone.verify_for(machine, module)
        except RuntimeError as error:
            raise InternalError(f"LLVM rejected the generated code: {error}") from error
        return module
