"""Run tasks in worker processes on this machine.

Workers are fresh interpreters. Unlike `multiprocessing`, they never import the caller's script,
so it needs no `__main__` guard, and one that dies is replaced without disturbing the others.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tokenmill.errors import WorkerDied
from tokenmill.progress import Advance, warn
from tokenmill.run.worker import ATTEMPTS, thread_limits

Events = queue.SimpleQueue[tuple["_Worker", str, Any]]


class _Worker:
    def __init__(self, body: bytes, threads: int, events: Events) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from tokenmill.run.worker import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **thread_limits(threads), "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the driver, which then stops the workers
        )
        self._unsent = [body]
        self.task = -1
        self._listener = threading.Thread(target=self._listen, args=(events,), daemon=True)
        self._listener.start()

    def _listen(self, events: Events) -> None:
        pipe: Any = self.process.stdout
        try:
            with pipe:
                while True:
                    kind, value = pickle.load(pipe)
                    events.put((self, kind, value))
        except Exception:  # a message cut short fails in many ways
            events.put((self, "died", None))

    def give(self, index: int, task: Any) -> None:
        self.task = index
        pipe: Any = self.process.stdin
        with suppress(BrokenPipeError):  # its listener reports the death
            for message in [*self._unsent, pickle.dumps(task)]:
                pickle.dump(message, pipe)
            pipe.flush()
        self._unsent = []

    def stop(self) -> int:
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.stdin.close()  # type: ignore[union-attr]
        return self.process.wait()


def run_locally(
    body: Callable[[Any, Advance], Any], tasks: Sequence[Any], cores: int, on_progress: Advance
) -> Iterator[tuple[int, Any]]:
    count = min(cores, len(tasks))
    if count == 1:
        yield from ((index, body(task, on_progress)) for index, task in enumerate(tasks))
        return
    events: Events = queue.SimpleQueue()
    pickled, waiting, deaths = pickle.dumps(body), deque(range(len(tasks))), Counter[int]()
    workers: list[_Worker] = []

    def keep_busy(worker: _Worker) -> None:
        if waiting:
            worker.give(index := waiting.popleft(), tasks[index])
        else:
            workers.remove(worker)
            worker.stop()

    try:
        for _ in range(count):
            workers.append(_Worker(pickled, cores // count, events))
        for worker in workers:
            keep_busy(worker)
        while workers:
            worker, kind, value = events.get()
            if worker not in workers:
                continue
            if kind == "progress":
                on_progress(value)
            elif kind == "error":
                raise value
            elif kind == "result":
                index = worker.task
                keep_busy(worker)
                yield index, value
            else:
                status = worker.stop()
                deaths[worker.task] += 1
                if deaths[worker.task] == ATTEMPTS:
                    raise WorkerDied(ATTEMPTS)
                warn(f"A worker died (status {status}). Its task runs again.")
                waiting.appendleft(worker.task)
                workers.remove(worker)
                workers.append(_Worker(pickled, cores // count, events))
                keep_busy(workers[-1])
    finally:
        for worker in workers:
            worker.stop()
