"""Machine code without its LLVM source, as a saved module holds it."""

from collections.abc import Mapping

from treadle.codegen.llvm.machine import NativeCode
from treadle.target.cpu import Processor


class SavedCode(NativeCode):
    """Its processor has just the features that the code may use."""

    def __init__(
        self, object_file: bytes, processor: Processor, imports: Mapping[str, int] | None = None
    ) -> None:
        self.object_file, self.processor, self.attachments = object_file, processor, ()
        # The addresses of symbols that loading would not find by itself.
        self.imports = imports or {}
