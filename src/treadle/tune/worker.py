"""The main program of a worker process. It reads requests from one pipe, and answers on another.

It is run by its path, so the user's script is never imported, and Treadle is imported under the
machine's lock, where that disturbs no timing.
"""

import json
import os
import pickle
import queue
import resource
import runpy
import signal
import sys
import threading
import warnings
from typing import IO, Any


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the tuner ends, even by a kill. Then kill this process group."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def main(reading: int, writing: int, path: list[str]) -> None:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    replies = os.fdopen(writing, "wb")
    for each in (reading, writing):
        os.set_inheritable(each, False)
    # A fork that held the pipe open would hide this process's death from the tuner.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, writing, inheritable=False))
    threading.Thread(target=_listen, args=(os.fdopen(reading, "rb"), requests), daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")

    def send(kind: str, value: Any) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    locks = runpy.run_path(os.path.join(os.path.dirname(__file__), "locks.py"))
    with locks["machine_lock"](False):
        sys.path[:] = path
        from treadle.tune.evaluator import Evaluator

        evaluator = Evaluator(send)
    while True:
        method, args = pickle.loads(requests.get())
        send(*evaluator.answer(method, args))


if __name__ == "__main__":
    main(*json.loads(sys.argv.pop()))
