"""Running the `treadle` command, and Python, in a process of their own."""

import os
import subprocess
import sys
import textwrap


def python(*words, cwd=None, stdin=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env={**os.environ, **variables},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def treadle_command(*words, **options):
    return python("-m", "treadle", *words, **options)


def script(folder, text, name="script.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path
