"""Run tasks on this machine's cores. A worker that dies is replaced, and its task runs again.

Workers start in one of three ways:

1. If one process is enough, the driver runs the tasks itself.
2. If the tasks have something to preload and forking is safe, the driver loads it once and forks.
   If there are only a few workers, a thread in the driver is then one of them.
3. Otherwise each worker is a fresh interpreter.
"""

import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenmill.core.errors import WorkerDied
from tokenmill.core.memory import return_freed_memory
from tokenmill.core.progress import Advance, warn
from tokenmill.runner.handles import (
    EventQueue,
    ForkedWorker,
    SpawnedWorker,
    ThreadWorker,
    WorkerHandle,
    can_fork,
)
from tokenmill.runner.worker import MAX_ATTEMPTS, Body, worker_environment

# With more workers than this, the driver only hands out tasks. An engine in one of its threads
# would hold the GIL for a batch at a time, while the others wait for their next task.
_MOST_WORKERS_WITH_DRIVER = 8


def run_locally(
    body: Body,
    task_at: Callable[[int], Any],
    *,
    task_count: int,
    processes: int,
    threads: int,
    on_progress: Advance,
    preload: Callable[[], object] | None,
) -> Iterator[tuple[int, Any]]:
    """Run `body` on local workers, and yield each task's index and result as it finishes.

    With one process, the tasks run in the calling thread. Closing the generator stops the workers.
    An exception in `body` is raised here, and so is `WorkerDied` if one task keeps killing workers.

    Args:
        body: Takes a task and a function to report progress to. With several processes, it must be
            picklable, and so must the tasks and their results.
        task_at: Takes an index from 0, and returns that task. It is called again for a retry.
        task_count: The number of tasks.
        processes: The number of workers.
        threads: The number of threads that each worker's tokenizer engine may use.
        on_progress: Called in the driver with the amounts that `body` reports.
        preload: Loads what the tasks need, so that forked workers share it. It is called only if
            workers can be forked, so `body` must not rely on it. With None, none is forked.
    """
    with limit_threads(threads):
        if processes == 1:
            for index in range(task_count):
                yield index, body(task_at(index), on_progress)
            return
        pool = _WorkerPool(body, task_at, task_count, threads)
        try:
            pool.start(processes, preload)
            yield from pool.results(on_progress)
        finally:
            pool.stop()


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Limit tokenizer engines that start within the block to `threads` threads.

    It sets environment variables of this process, and removes them afterwards. Any that the user
    has set are left alone.
    """
    added = {
        name: value for name, value in worker_environment(threads).items() if name not in os.environ
    }
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class _WorkerPool:
    """The local workers of one `run_locally` call, and the tasks that each has been given."""

    def __init__(
        self, body: Body, task_at: Callable[[int], Any], task_count: int, threads: int
    ) -> None:
        """Queue `task_count` tasks for `body`. No worker exists until `start`.

        `task_at(index)` returns a task, and a worker calls `body(task, advance)`, where
        `advance(amount)` reports progress. Each worker's tokenizer engine may use `threads`
        threads.
        """
        self._body = body
        self._task_at = task_at
        self._threads = threads
        self._events: EventQueue = queue.SimpleQueue()
        self._waiting = deque(range(task_count))
        # For each living worker, the indices of its unfinished tasks. It is running the first.
        self._assigned: dict[WorkerHandle, deque[int]] = {}
        # Workers that ran out of tasks. They free their memory in parallel, and are joined last.
        self._stopped: list[WorkerHandle] = []
        self._deaths_by_task = Counter[int]()
        # While the driver holds this lock to prepare and send a task, a `ThreadWorker` pauses.
        self._driver_lock = threading.Lock()
        self._driver_is_a_worker = False

    def start(self, count: int, preload: Callable[[], object] | None) -> None:
        """Start `count` workers.

        If `preload` is given, each worker has one thread and forking is safe, `preload` is called
        here. The workers are then forks that inherit what it loaded, and if they are few, one is a
        thread of this process. Otherwise all are new processes, and `preload` is not called.
        """
        if preload and self._threads == 1 and can_fork():
            # Loading a large tokenizer takes as long as encoding 200 MB, so it is done once.
            preload()
            return_freed_memory()
            if count <= _MOST_WORKERS_WITH_DRIVER:
                self._assigned[ThreadWorker(self._body, self._events, self._driver_lock)] = deque()
                self._driver_is_a_worker = True
            while len(self._assigned) < count and can_fork():
                self._assigned[ForkedWorker(self._body, self._events)] = deque()
        while len(self._assigned) < count:
            self._spawn()

    def results(self, on_progress: Advance) -> Iterator[tuple[int, Any]]:
        """Hand out all the tasks, and yield each one's index and result as it finishes.

        Call `start` first. `on_progress` gets the amounts that the tasks report. A task's exception
        is raised here, and so is `WorkerDied` if one task keeps killing workers.
        """
        for worker in list(self._assigned):
            self._keep_busy(worker)
        while self._assigned:
            worker, kind, value = self._events.get()
            if worker not in self._assigned:
                continue  # it was stopped on purpose
            if kind == "progress":
                on_progress(value)
            elif kind == "error":
                raise value
            elif kind == "result":
                index = self._assigned[worker].popleft()
                self._keep_busy(worker)
                yield index, value
            else:
                self._replace(worker)

    def stop(self) -> None:
        """Stop every worker that is still alive, and wait until all are gone."""
        for worker in self._assigned:
            worker.stop()
        for worker in (*self._assigned, *self._stopped):
            worker.join()

    def _spawn(self) -> WorkerHandle:
        """Add a worker in a fresh interpreter to the pool, and return it."""
        worker = SpawnedWorker(self._body, self._threads, self._events)
        self._assigned[worker] = deque()
        return worker

    def _tasks_per_worker(self) -> int:
        """Return how many tasks a worker should hold, counting the one that it is running: 1 or 2.

        If this process runs tasks too, it is slow to hand out the next, so workers hold one in
        reserve. Near the end they do not, so that no task is queued at a busy worker while another
        is idle.
        """
        many_are_waiting = len(self._waiting) > 2 * len(self._assigned)
        return 2 if self._driver_is_a_worker and many_are_waiting else 1

    def _keep_busy(self, worker: WorkerHandle) -> None:
        """Give the worker waiting tasks, or stop it if it has nothing left to do.

        It gets tasks until it holds one, or two if it should have one in reserve. A worker that
        then holds none is also removed from the pool.
        """
        assigned = self._assigned[worker]
        while self._waiting and len(assigned) < self._tasks_per_worker():
            index = self._waiting.popleft()
            assigned.append(index)
            with self._driver_lock:
                worker.submit(self._task_at(index))
        if not assigned:
            del self._assigned[worker]
            worker.stop()
            self._stopped.append(worker)

    def _replace(self, dead_worker: WorkerHandle) -> None:
        """Queue a dead worker's unfinished tasks again, warn, and start a new worker.

        Raises `WorkerDied` instead if the task that it was running has now killed `MAX_ATTEMPTS`
        workers.
        """
        unfinished = self._assigned.pop(dead_worker)
        dead_worker.stop()
        dead_worker.join()
        fatal_task = unfinished[0]
        self._deaths_by_task[fatal_task] += 1
        if self._deaths_by_task[fatal_task] == MAX_ATTEMPTS:
            raise WorkerDied(MAX_ATTEMPTS)
        warn("A worker died. Its task runs again.")
        self._waiting.extendleft(reversed(unfinished))
        self._keep_busy(self._spawn())
