"""The driver's handle on a local worker: a fresh interpreter, a fork, or a thread of its own."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from tokenmill.runner.worker import Body, serve, thread_limits

# A worker, then "progress", "result", "error" or "died", then the value.
Events = queue.SimpleQueue[tuple["Handle", str, Any]]


class _Piped:
    def __init__(self, requests: IO[bytes], answers: IO[bytes], events: Events) -> None:
        self._requests = requests
        self._listener = threading.Thread(target=self._listen, args=(answers, events), daemon=True)
        self._unsent: list[bytes] = []

    def _listen(self, answers: IO[bytes], events: Events) -> None:
        try:
            with answers:
                while True:
                    kind, value = pickle.load(answers)
                    events.put((self, kind, value))
        except Exception:  # a message cut short fails in many ways
            events.put((self, "died", None))

    def give(self, task: Any) -> None:
        if self._listener.ident is None:  # not earlier, since a thread would rule out forking
            self._listener.start()
        with suppress(BrokenPipeError):  # the listener reports the death
            for message in [*self._unsent, pickle.dumps(task)]:
                pickle.dump(message, self._requests)
            self._requests.flush()
        self._unsent = []

    def stop(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()


class Spawned(_Piped):
    """Unlike `multiprocessing`, it never imports the caller's script, which needs no guard."""

    def __init__(self, body: Body, threads: int, events: Events) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {serve.__module__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **thread_limits(threads), "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the driver, which then stops the workers
        )
        pipes: Any = self._process.stdin, self._process.stdout
        super().__init__(pipes[0], pipes[1], events)
        self._unsent = [pickle.dumps(body)]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        super().stop()


def can_fork() -> bool:
    """A lock held by another thread would stay locked in the child, so there must be none."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


class Forked(_Piped):
    """Starts with all that the driver has loaded, and shares its memory."""

    def __init__(self, body: Body, events: Events) -> None:
        (requests_in, requests_out), (answers_in, answers_out) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                os.dup2(requests_in, 0)
                os.dup2(answers_out, 1)
                # The driver's lock and pipes must close when the driver dies.
                os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
                serve(body)
            finally:
                os._exit(1)
        os.close(requests_in)
        os.close(answers_out)
        super().__init__(os.fdopen(requests_out, "wb"), os.fdopen(answers_in, "rb"), events)

    def stop(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        super().stop()


class _Stopped(BaseException):
    pass


class InDriver:
    """Puts what the driver has loaded to work. It stops at its next report of progress.

    There it also waits while the driver has the `turn`: an engine that holds the interpreter would
    otherwise delay each of the driver's reads and writes by a whole batch.
    """

    def __init__(self, body: Body, events: Events, turn: "threading.Lock") -> None:
        self._body, self._events, self._turn = body, events, turn
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._stopping = False

    def _advance(self, amount: int) -> None:
        if self._stopping:
            raise _Stopped
        with self._turn:
            self._events.put((self, "progress", amount))

    def _work(self) -> None:
        try:
            for task in iter(self._tasks.get, None):
                self._events.put((self, "result", self._body(task, self._advance)))
        except BaseException as error:
            self._events.put((self, "error", error))

    def give(self, task: Any) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._tasks.put(task)

    def stop(self) -> None:
        self._stopping = True
        self._tasks.put(None)
        if self._thread.ident is not None:
            self._thread.join()


Handle = _Piped | InDriver
