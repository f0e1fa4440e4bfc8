"""Run tasks on this machine's cores. A worker that dies is replaced, and its task runs again."""

import os
import queue
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tokenmill.core.errors import WorkerDied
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


def _return_freed_memory() -> None:
    """Parsing a tokenizer leaves hundreds of freed megabytes that glibc would keep."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def run_locally(
    body: Body,
    tasks: Sequence[Any],
    count: int,
    threads: int,
    on_progress: Advance,
    preload: Callable[[], object] | None,
) -> Iterator[tuple[int, Any]]:
    """Use `count` processes, each with `threads` threads for its engine."""
    with _limited_to(threads):
        if count == 1:
            yield from ((index, body(task, on_progress)) for index, task in enumerate(tasks))
            return
        events: Events = queue.SimpleQueue()
        workers: dict[Handle, int] = {}
        try:
            if preload and threads == 1 and can_fork():
                # Loading a large tokenizer takes as long as encoding 200 MB, so it is done once.
                preload()
                _return_freed_memory()
                workers[InDriver(body, events)] = -1
                while len(workers) < count and can_fork():
                    workers[Forked(body, events)] = -1
            while len(workers) < count:
                workers[Spawned(body, threads, events)] = -1
            yield from _dispatch(
                tasks, workers, events, lambda: Spawned(body, threads, events), on_progress
            )
        finally:
            for worker in workers:
                worker.stop()


def _dispatch(
    tasks: Sequence[Any],
    workers: dict[Handle, int],
    events: Events,
    new_worker: Callable[[], Handle],
    on_progress: Advance,
) -> Iterator[tuple[int, Any]]:
    """`workers` holds those that are alive, each with the index of its task."""
    waiting, deaths = deque(range(len(tasks))), Counter[int]()

    def keep_busy(worker: Handle) -> None:
        if waiting:
            workers[worker] = waiting.popleft()
            worker.give(tasks[workers[worker]])
        else:
            del workers[worker]
            worker.stop()

    for worker in list(workers):
        keep_busy(worker)
    while workers:
        worker, kind, value = events.get()
        if (index := workers.get(worker)) is None:
            continue
        if kind == "progress":
            on_progress(value)
        elif kind == "error":
            raise value
        elif kind == "result":
            keep_busy(worker)
            yield index, value
        else:
            del workers[worker]
            worker.stop()
            deaths[index] += 1
            if deaths[index] == ATTEMPTS:
                raise WorkerDied(ATTEMPTS)
            warn("A worker died. Its task runs again.")
            waiting.appendleft(index)
            keep_busy(new_worker())
