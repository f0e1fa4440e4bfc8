"""Run tasks on this machine's cores. A worker that dies is replaced, and its task runs again."""

import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tokenmill.core.errors import WorkerDied
from tokenmill.core.memory import return_freed_memory
from tokenmill.core.progress import Advance, warn
from tokenmill.runner.handles import Events, Forked, Handle, InDriver, Spawned, can_fork
from tokenmill.runner.worker import ATTEMPTS, Body, thread_limits


@contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    """Binds the engines that start within the block, unless the user has set a limit."""
    limits = {
        name: value for name, value in thread_limits(threads).items() if name not in os.environ
    }
    os.environ.update(limits)
    try:
        yield
    finally:
        for name in limits:
            del os.environ[name]


def run_locally(
    body: Body,
    task_at: Callable[[int], Any],
    tasks: int,
    count: int,
    threads: int,
    on_progress: Advance,
    preload: Callable[[], object] | None,
) -> Iterator[tuple[int, Any]]:
    """Use `count` processes, each with `threads` threads for its engine."""
    with _limited_to(threads):
        if count == 1:
            yield from ((index, body(task_at(index), on_progress)) for index in range(tasks))
            return
        events: Events = queue.SimpleQueue()
        workers: dict[Handle, deque[int]] = {}
        turn = threading.Lock()
        try:
            if preload and threads == 1 and can_fork():
                # Loading a large tokenizer takes as long as encoding 200 MB, so it is done once.
                preload()
                return_freed_memory()
                workers[InDriver(body, events, turn)] = deque()
                while len(workers) < count and can_fork():
                    workers[Forked(body, events)] = deque()
            while len(workers) < count:
                workers[Spawned(body, threads, events)] = deque()
            spawn = partial(Spawned, body, threads, events)
            yield from _dispatch(task_at, tasks, workers, events, spawn, on_progress, turn)
        finally:
            for worker in workers:
                worker.stop()


def _dispatch(
    task_at: Callable[[int], Any],
    tasks: int,
    workers: dict[Handle, deque[int]],
    events: Events,
    new_worker: Callable[[], Handle],
    on_progress: Advance,
    turn: "threading.Lock",
) -> Iterator[tuple[int, Any]]:
    """`workers` holds those that are alive, each with the indices of the tasks that it was given.

    A driver that works too is slow to answer, so then a worker has its next task at hand. While it
    has the `turn`, the driver's own work waits.
    """
    waiting, deaths = deque(range(tasks)), Counter[int]()
    gives_ahead = any(isinstance(worker, InDriver) for worker in workers)

    def keep_busy(worker: Handle) -> None:
        given = workers.setdefault(worker, deque())
        while waiting and len(given) <= (gives_ahead and len(waiting) > 2 * len(workers)):
            given.append(waiting.popleft())
            with turn:
                worker.give(task_at(given[-1]))
        if not given:
            del workers[worker]
            worker.stop()

    for worker in list(workers):
        keep_busy(worker)
    while workers:
        worker, kind, value = events.get()
        if (given := workers.get(worker)) is None:
            continue
        if kind == "progress":
            on_progress(value)
        elif kind == "error":
            raise value
        elif kind == "result":
            index = given.popleft()
            keep_busy(worker)
            yield index, value
        else:
            del workers[worker]
            worker.stop()
            deaths[given[0]] += 1
            if deaths[given[0]] == ATTEMPTS:
                raise WorkerDied(ATTEMPTS)
            warn("A worker died. Its task runs again.")
            waiting.extendleft(reversed(given))
            keep_busy(new_worker())
