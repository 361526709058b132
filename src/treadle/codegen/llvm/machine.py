"""From LLVM IR to machine code."""

import functools
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from treadle.errors import InternalError
from treadle.target import Processor

# A target machine is not safe to use from two threads at once.
_lock = threading.RLock()
# A child forked in the middle of another thread's build would inherit LLVM half changed.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


@functools.cache
def _target_machine(processor: Processor) -> Any:
    initialise()
    features = [f"+{name}" for name in sorted(processor.features)]
    features += [f"-{name}" for name in sorted(processor.disabled)]
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=processor.name, features=",".join(features), opt=3, reloc="pic", codemodel="small"
    )


class NativeCode:
    """A module of LLVM IR, optimised and compiled for one processor."""

    def __init__(self, source: str, processor: Processor) -> None:
        self.processor = processor
        with _lock:
            machine = _target_machine(processor)
            # A context of its own gives the module's types and constants back when it closes.
            with llvm.create_context() as context, self._parse(source, context) as module:
                # Level 3 mostly adds copies of loops, which partitioning has made where they pay.
                options = llvm.create_pipeline_tuning_options(speed_level=2)
                builder = llvm.create_pass_builder(machine, options)
                builder.getModulePassManager().run(module, builder)
                self.optimised_ir = str(module)
                self.object_file: bytes = machine.emit_object(module)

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
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"LLVM rejected the generated code: {error}") from error
        return module
