"""A local worker process, from the inside."""

import gc
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tokenmill.core.progress import Advance

Body = Callable[[Any, Advance], Any]

ATTEMPTS = 3
LEAN_SETTINGS = {
    # The idle threads of NumPy and of Arrow would slow the start, and keep workers from forking.
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # Arrow's own pool keeps tens of megabytes in each worker.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def thread_limits(threads: int) -> dict[str, str]:
    """Native engines start a thread for each core unless these say otherwise."""
    return {
        "RAYON_NUM_THREADS": str(threads),
        "FASTOKENS_BPE_THREADS": str(threads),
        "TOKENIZERS_PARALLELISM": str(threads > 1).lower(),
        **LEAN_SETTINGS,
    }


def serve(body: Body | None = None) -> NoReturn:
    """Take tasks on standard input, after the body if none is given; answer on standard output."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(100_000)  # records are many, short-lived and free of cycles
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the driver dies, however it dies, so no worker outlives it.
        try:
            while True:
                messages.put(pickle.load(requests))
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
    while True:
        try:
            body = body or pickle.loads(messages.get())
            task = pickle.loads(messages.get())
            answer("result", body(task, lambda amount: answer("progress", amount)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer("error", error)
