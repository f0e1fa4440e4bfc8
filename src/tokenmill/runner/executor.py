"""Run one body over many tasks, here or on Ray."""

import os
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Literal, TypeVar, get_args

import msgspec

from tokenmill.core.errors import require_choice, require_extra, require_range
from tokenmill.core.progress import Advance
from tokenmill.runner.local import run_locally
from tokenmill.runner.ray import run_on_ray

Given = TypeVar("Given")
Returned = TypeVar("Returned")
ExecutorChoice = Literal["local", "ray"]


class Workers(msgspec.Struct, frozen=True):
    """Where tasks run, and how many at once. None of this changes a result.

    `most_processes` is as many as the work is worth starting. `preload` fills the work's caches,
    for when local workers can inherit them.
    """

    count: int | None = None
    executor: ExecutorChoice = "local"
    most_processes: int = sys.maxsize
    preload: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        require_choice("--executor", self.executor, get_args(ExecutorChoice))
        if self.count is not None:
            require_range("--workers", self.count, 1)
        if self.executor == "ray":
            require_extra("ray", "ray")

    @property
    def cores(self) -> int:
        """As many as were asked for, else all that this process may use."""
        if self.count or not hasattr(os, "sched_getaffinity"):
            return self.count or os.cpu_count() or 1
        return len(os.sched_getaffinity(0))


def run_tasks(
    body: Callable[[Given, Advance], Returned],
    tasks: Sequence[Given],
    workers: Workers,
    on_progress: Advance = lambda amount: None,
    prepare: Callable[[Given], Given] = lambda task: task,
) -> Generator[tuple[int, Returned], None, None]:
    """Yield each task's index and result as it finishes. Closing the generator stops the workers.

    A task whose worker dies is run again, and so must be safe to repeat. `prepare` is called once
    for each task, in order, shortly before a worker takes it.
    """
    if not tasks:
        return
    task_at = cache(lambda index: prepare(tasks[index]))
    if workers.executor == "ray":
        yield from run_on_ray(body, task_at, len(tasks), workers.count, on_progress)
    else:
        count = min(workers.cores, workers.most_processes, len(tasks))
        threads = workers.cores // count
        yield from run_locally(
            body, task_at, len(tasks), count, threads, on_progress, workers.preload
        )
