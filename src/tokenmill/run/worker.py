"""The process at the other end of a local worker's pipes."""

import os
import pickle
import queue
import sys
import threading
import traceback
from typing import Any

ATTEMPTS = 3


def thread_limits(threads: int) -> dict[str, str]:
    """Native engines start a thread for each core unless these say otherwise."""
    names = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")
    return {**dict.fromkeys(names, str(threads)), "OPENBLAS_NUM_THREADS": "1"}


def serve() -> None:
    """Read a pickled body and then tasks from standard input; answer on standard output."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the driver dies, however it dies, so no worker outlives it.
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    def answer(kind: str, value: Any) -> None:
        message = pickle.dumps((kind, value))
        try:
            answers.write(message)
            answers.flush()
        except BrokenPipeError:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    pickled_body, body = requests.get(), None
    while True:
        task = requests.get()
        try:
            body = body or pickle.loads(pickled_body)
            answer("result", body(pickle.loads(task), lambda amount: answer("progress", amount)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer("error", error)
