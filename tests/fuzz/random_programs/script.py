"""Source text that is run as it is written, so a reproduction cannot differ from the case."""

import linecache
from pathlib import Path

import numpy as np


class Script:
    def __init__(self, filename, log=None):
        self.filename, self.log = filename, log
        self.lines, self.names = [], {}

    @property
    def text(self):
        return "".join(self.lines)

    def __getitem__(self, name):
        return self.names[name]

    def write(self, text):
        """Add text without running it."""
        self.lines += [line + "\n" for line in text.split("\n")]
        linecache.cache[self.filename] = (len(self.text), None, self.lines, self.filename)
        if self.log:
            Path(self.log).write_text(self.text)

    def run(self, statement):
        # The padding makes tracebacks and Treadle's messages name the right line of `text`.
        padded = "\n" * len(self.lines) + statement
        self.write(statement)
        exec(compile(padded, self.filename, "exec"), self.names)

    def provide(self, name, arrays):
        """Define a dictionary of arrays, which the logged script loads from a file beside it."""
        self.write(f'{name} = np.load(Path(__file__).with_suffix(".npz"))')
        self.names[name] = arrays
        if self.log:
            np.savez(Path(self.log).with_suffix(".npz"), **arrays)

    def call(self, name, arguments):
        """Call from a frame named for this script, which the traceback of a crash will show."""
        code = compile("\n" * (len(self.lines) - 1) + f"{name}(*arguments)", self.filename, "exec")
        exec(code, self.names, {"arguments": arguments})

    def strike_last_line(self, reason):
        self.write(f"# refused: {self.lines.pop().rstrip()}: {reason.splitlines()[0]}")

    def close(self):
        linecache.cache.pop(self.filename, None)
