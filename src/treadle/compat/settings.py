"""The flags of `treadle run`, passed to the script and its children in an environment variable."""

import json
import os
from dataclasses import asdict, dataclass

# `startup/sitecustomize.py` reads it too.
VARIABLE = "TREADLE_RUN"


@dataclass(frozen=True)
class Settings:
    # A child that belongs to another Python environment is left alone.
    prefix: str = ""
    simulate: bool = False
    checked: bool = False
    verify: bool = True
    # The path of the page, and its title.
    explain: tuple[str, str] | None = None

    def encoded(self) -> str:
        return json.dumps(asdict(self))


def inherited() -> Settings:
    return Settings(**json.loads(os.environ.get(VARIABLE) or "{}"))
