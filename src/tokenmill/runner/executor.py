"""Run one function over many tasks in parallel, on this machine or on Ray."""

import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Literal, TypeVar, get_args

import msgspec

from tokenmill.core.cpus import usable_cpus
from tokenmill.core.errors import require_choice, require_extra, require_range
from tokenmill.core.progress import Advance
from tokenmill.runner.local import limit_threads, run_locally
from tokenmill.runner.ray import run_on_ray
from tokenmill.runner.threads import run_in_threads

TaskInput = TypeVar("TaskInput")
TaskResult = TypeVar("TaskResult")
ExecutorChoice = Literal["local", "ray"]


class Workers(msgspec.Struct, frozen=True):
    """Where tasks run, and how many at once. None of this changes a result.

    Attributes:
        count: The value of `--workers`. None means every usable core, or the whole Ray cluster.
        executor: The value of `--executor`.
        most_processes: The most local processes that this amount of work is worth starting. Any
            cores beyond them are used as threads of the tokenizer's engine.
        preload: A function that loads what the tasks need, such as a tokenizer. The driver calls
            it before it forks workers, which then inherit the result. Without it, none is forked.
        in_threads: Whether to use threads of the driver in place of processes. Nothing then needs
            to be picklable.
    """

    count: int | None = None
    executor: ExecutorChoice = "local"
    most_processes: int = sys.maxsize
    preload: Callable[[], object] | None = None
    in_threads: bool = False

    def __post_init__(self) -> None:
        """Raise TokenmillError for an unknown executor, a `count` below 1, or a missing Ray."""
        require_choice("--executor", self.executor, get_args(ExecutorChoice))
        if self.count is not None:
            require_range("--workers", self.count, 1)
        if self.executor == "ray":
            require_extra("ray", "ray")

    @property
    def cores(self) -> int:
        """The number of local cores to use: `count`, or else all that this process may use."""
        return self.count or usable_cpus()

    def local_processes(self, task_count: int) -> int:
        """Return how many local processes run this many tasks. They share the cores equally."""
        return min(self.cores, self.most_processes, task_count)

    def preload_early(self, task_count: int) -> None:
        """Call `preload` now, if the workers for this many tasks would be forked from the driver.

        `run_tasks` calls it again, and it must then find its work done.
        """
        processes = self.local_processes(task_count)
        is_forked = self.executor == "local" and processes > 1 and self.cores // processes == 1
        if self.preload and is_forked:
            with limit_threads(1):
                self.preload()


def run_tasks(
    body: Callable[[TaskInput, Advance], TaskResult],
    tasks: Sequence[TaskInput],
    workers: Workers,
    on_progress: Advance = lambda amount: None,
    prepare: Callable[[TaskInput], TaskInput] = lambda task: task,
) -> Generator[tuple[int, TaskResult], None, None]:
    """Call `body` on every task in parallel, and yield each task's index and result as it finishes.

    Closing the generator stops the workers. An exception in `body` is raised here.

    With `workers.in_threads`, nothing needs to be picklable, and all tasks are prepared before the
    first starts. Closing the generator then leaves the running tasks to finish.

    Args:
        body: Takes a task and a function to report progress to. It must be picklable, and safe to
            repeat, since a task whose worker dies is run again.
        tasks: The inputs of `body`, which must be picklable.
        workers: Where to run them.
        on_progress: Called in the driver with the amounts that `body` reports.
        prepare: Called in the driver once for each task, in order, shortly before a worker takes
            it. Its result is what `body` gets.

    Raises:
        WorkerDied: If one task kills several workers.
    """
    if not tasks:
        return

    @cache  # a task that is retried must not be prepared again
    def task_at(index: int) -> TaskInput:
        return prepare(tasks[index])

    if workers.in_threads:
        prepared = [task_at(index) for index in range(len(tasks))]
        yield from run_in_threads(body, prepared, workers.cores, on_progress)
        return
    if workers.executor == "ray":
        yield from run_on_ray(
            body, task_at, task_count=len(tasks), workers=workers.count, on_progress=on_progress
        )
        return
    processes = workers.local_processes(len(tasks))
    yield from run_locally(
        body,
        task_at,
        task_count=len(tasks),
        processes=processes,
        threads=workers.cores // processes,
        on_progress=on_progress,
        preload=workers.preload,
    )
