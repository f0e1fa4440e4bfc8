"""The driver's handle on a local worker: a fresh interpreter, a fork, or a thread in the driver.

Every kind has `submit(task)`, `stop()` and `join()`. All workers report to one queue of
`WorkerEvent`s, which the driver reads in `local`. The other end of a process's pipes is
`worker.serve`.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import IO, Any, Literal, NamedTuple

from tokenmill.runner.worker import Body, serve, worker_environment


class WorkerEvent(NamedTuple):
    """A message from a worker to the driver.

    Attributes:
        worker: The worker that it is from.
        kind: What has happened.
        value: The amount of progress, the task's result, the exception, or None for a death.
    """

    worker: "WorkerHandle"
    kind: Literal["progress", "result", "error", "died"]
    value: Any


EventQueue = queue.SimpleQueue[WorkerEvent]


class _ProcessWorker(ABC):
    """A worker process that is sent pickled tasks through one pipe, and answers through another."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes], events: EventQueue) -> None:
        self._requests = requests
        self._listener = threading.Thread(target=self._listen, args=(answers, events), daemon=True)
        self._unsent: list[bytes] = []  # pickles to send before the first task

    def _listen(self, answers: IO[bytes], events: EventQueue) -> None:
        """Read the worker's pickled messages from the pipe `answers`, and put them on `events`.

        It blocks until the pipe ends, so run it in a thread. Its last event has the kind "died",
        even if the worker was stopped on purpose.
        """
        try:
            with answers:
                while True:
                    kind, value = pickle.load(answers)
                    events.put(WorkerEvent(self, kind, value))
        except Exception:  # a message that is cut short fails in many ways
            events.put(WorkerEvent(self, "died", None))

    def submit(self, task: Any) -> None:
        """Send the worker a task. Its result arrives later, as an event.

        `task` must be picklable. A dead worker raises nothing here, and gives a "died" event
        instead.
        """
        if self._listener.ident is None:  # not earlier, since a thread would rule out forking
            self._listener.start()
        with suppress(BrokenPipeError):  # the listener reports the death
            # A pickle is wrapped in another, so that the worker can receive it without loading it.
            for message in [*self._unsent, pickle.dumps(task)]:
                pickle.dump(message, self._requests)
            self._requests.flush()
        self._unsent = []

    def stop(self) -> None:
        """Close the pipe to the worker."""
        with suppress(BrokenPipeError):
            self._requests.close()

    @abstractmethod
    def join(self) -> None:
        """Wait for the worker's process to exit, after `stop` has killed it."""


class SpawnedWorker(_ProcessWorker):
    """A worker in a fresh Python interpreter, which gets the body as a pickle.

    Unlike `multiprocessing`, it never imports the user's script, which therefore needs no
    `if __name__ == "__main__"` guard.
    """

    def __init__(self, body: Body, threads: int, events: EventQueue) -> None:
        """Start a new Python process that will call `body` on each task that is submitted.

        It is called as `body(task, advance)`, where `advance(amount)` reports progress, and must be
        picklable. The process's tokenizer engines may use `threads` threads. Its progress, results,
        errors and death are put on `events`.
        """
        environment = {
            **os.environ,
            **worker_environment(threads),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {serve.__module__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            process_group=0,  # Ctrl-C is for the driver, which then stops the workers
        )
        assert self._process.stdin and self._process.stdout
        super().__init__(self._process.stdin, self._process.stdout, events)
        self._unsent = [pickle.dumps(body)]

    def stop(self) -> None:
        """Kill the process, without waiting for it."""
        self._process.kill()
        super().stop()

    def join(self) -> None:
        """Wait for the worker's process to exit, after `stop` has killed it."""
        self._process.wait()


def can_fork() -> bool:
    """Return True if forking is safe, which is on Linux while this process has only one thread.

    A lock that another thread held would stay locked forever in the child.
    """
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def fork_worker(body: Body) -> tuple[int, IO[bytes], IO[bytes]]:
    """Fork a child that runs `worker.serve(body)`, and return its pid and the pipes to and from it.

    The caller must check `can_fork` first. Only the parent returns from this call.
    """
    requests_read, requests_write = os.pipe()
    answers_read, answers_write = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver
            os.dup2(requests_read, 0)
            os.dup2(answers_write, 1)
            # The driver's lock and pipes must close when the driver dies.
            highest_descriptor = max(map(int, os.listdir("/proc/self/fd")))
            os.closerange(3, highest_descriptor + 1)
            serve(body)
        finally:
            os._exit(1)
    os.close(requests_read)
    os.close(answers_write)
    return pid, os.fdopen(requests_write, "wb"), os.fdopen(answers_read, "rb")


def kill_fork(pid: int) -> None:
    """Kill a child from `fork_worker`, without waiting for it."""
    # If the user's program ignores SIGCHLD, a child that has ended is already gone.
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def wait_for_fork(pid: int) -> None:
    """Wait until a killed child from `fork_worker` is gone."""
    # If the user's program ignores SIGCHLD, the wait ends with this error.
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


class ForkedWorker(_ProcessWorker):
    """A worker that is a fork of the driver, and so shares all that the driver has loaded."""

    def __init__(self, body: Body, events: EventQueue) -> None:
        """Fork this process, so that the child calls `body` on each task that is submitted.

        It is called as `body(task, advance)`, where `advance(amount)` reports progress. The child's
        progress, results, errors and death are put on `events`. The caller must check `can_fork`
        first. Only the parent returns from this call.
        """
        self._pid, requests, answers = fork_worker(body)
        super().__init__(requests, answers, events)

    def stop(self) -> None:
        """Kill the process, without waiting for it."""
        kill_fork(self._pid)
        super().stop()

    def join(self) -> None:
        """Wait for the worker's process to exit, after `stop` has killed it."""
        wait_for_fork(self._pid)


class _StopThread(BaseException):
    """Unwinds a `ThreadWorker`'s task. It is not an `Exception`, so that no task can catch it."""


class ThreadWorker:
    """A worker that is a thread of the driver, and so uses what the driver has already loaded.

    A thread cannot be interrupted, so it stops or pauses only when its task reports progress.
    """

    def __init__(self, body: Body, events: EventQueue, driver_lock: "threading.Lock") -> None:
        """Set up a thread that calls `body` on each task, and reports to `events`.

        It calls `body(task, advance)`, where `advance(amount)` reports progress. The thread starts
        with the first task. Its calls of `advance` wait while the main thread holds `driver_lock`.
        An engine that holds the GIL would otherwise delay each of the main thread's reads and
        writes by a whole batch.
        """
        self._body = body
        self._events = events
        self._driver_lock = driver_lock
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._stopping = False

    def _advance(self, amount: int) -> None:
        """Report progress once the driver's lock is free, or end the task after `stop`."""
        if self._stopping:
            raise _StopThread
        with self._driver_lock:
            self._events.put(WorkerEvent(self, "progress", amount))

    def _work(self) -> None:
        """Run the queued tasks, and put each result on the event queue. This is the thread's loop.

        It ends when the task queue gives None, or after it has reported a task's exception.
        """
        try:
            for task in iter(self._tasks.get, None):
                result = self._body(task, self._advance)
                self._events.put(WorkerEvent(self, "result", result))
        except BaseException as error:
            self._events.put(WorkerEvent(self, "error", error))

    def submit(self, task: Any) -> None:
        """Queue a task. Its result arrives later, as an event."""
        if self._thread.ident is None:  # not earlier, since a thread would rule out forking
            self._thread.start()
        self._tasks.put(task)

    def stop(self) -> None:
        """Ask the thread to stop, without waiting for it."""
        self._stopping = True
        self._tasks.put(None)

    def join(self) -> None:
        """Wait until the stopped thread has ended."""
        if self._thread.ident is not None:
            self._thread.join()


WorkerHandle = _ProcessWorker | ThreadWorker
