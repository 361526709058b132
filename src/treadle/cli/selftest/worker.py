"""The process that runs checks. It answers each line of JSON with one."""

import faulthandler
import itertools
import json
import os
import resource
import signal
import sys
import traceback
from typing import Any

from treadle.cli.selftest import FAILED, PASSED, SKIPPED
from treadle.cli.selftest.checks import CHECKS
from treadle.cli.selftest.place import Place, Skip
from treadle.codegen import nvrtc
from treadle.errors import TreadleError
from treadle.runtime.cuda_driver import driver
from treadle.runtime.device import CPU, CUDA, Device, device, require

_QUOTED_FRAMES = 12


def _description(found: Device) -> str:
    if found.device_type != CUDA:
        return found.device_name
    try:
        compiler = "NVRTC {}.{}".format(*nvrtc.version())
    except TreadleError as error:
        compiler = error.message
    facts = f"compute capability {found.compute_version}", f"driver for CUDA {driver().version}"
    return ", ".join([found.device_name, *facts, compiler])


def survey(kind: str) -> dict[str, Any]:
    present, absence, is_exclusive = {}, "there is only one", False
    for number in itertools.count():
        found = device(kind, number)
        if found.device_type == CPU and number:
            break
        try:
            present[f"{kind}:{number}"] = _description(require(found))
            is_exclusive |= found._properties.is_exclusive
        except TreadleError as error:
            reason = error.message.partition(" is not available: ")[2] or error.message
            absence = f"{reason}; {error.hint}" if error.hint else reason
            # One GPU may be too old, and the next not.
            if "compute capability" not in reason:
                break
    checks = [name for name, each in CHECKS.items() if kind in each.kinds]
    return {"is_exclusive": is_exclusive, "present": present, "absence": absence, "checks": checks}


def verdict(name: str, check: str) -> tuple[str, str]:
    kind, _, number = name.partition(":")
    try:
        CHECKS[check].run(Place(device(kind, int(number))))
    except Skip as skip:
        return SKIPPED, str(skip)
    except Exception:
        return FAILED, traceback.format_exc(-_QUOTED_FRAMES)
    return PASSED, ""


def main() -> None:
    # Drivers print, and only answers may reach the pipe.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for line in sys.stdin:
        request = json.loads(line)
        # What earlier checks printed must not be quoted as the cause of a crash.
        if sys.stderr.seekable():
            os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))
        answer = survey(*request) if len(request) == 1 else verdict(*request)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
