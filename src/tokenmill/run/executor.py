"""Run one body over many tasks, here or on Ray."""

import os
from collections.abc import Callable, Generator, Sequence
from typing import Literal, TypeVar, get_args

from tokenmill.errors import require_choice, require_extra, require_range
from tokenmill.progress import Advance

Task = TypeVar("Task")
Result = TypeVar("Result")
ExecutorChoice = Literal["local", "ray"]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_executor(workers: int | None, executor: ExecutorChoice) -> None:
    require_choice("--executor", executor, get_args(ExecutorChoice))
    if workers is not None:
        require_range("--workers", workers, 1)
    if executor == "ray":
        require_extra("ray", "ray")


def run_tasks(
    body: Callable[[Task, Advance], Result],
    tasks: Sequence[Task],
    *,
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    on_progress: Advance = lambda amount: None,
    preload: Callable[[], object] | None = None,
) -> Generator[tuple[int, Result], None, None]:
    """Yield each task's index and result as it finishes. Closing the generator stops the workers.

    `body` is pickled once for each worker, so what it caches lasts from task to task. A task whose
    worker dies is run again, and so must be safe to repeat. `preload` fills those caches, for
    when local workers can inherit them.
    """
    check_executor(workers, executor)
    if not tasks:
        return
    if executor == "ray":
        from tokenmill.run.ray import run_on_ray

        yield from run_on_ray(body, tasks, workers, on_progress)
    else:
        from tokenmill.run.local import run_locally

        yield from run_locally(body, tasks, workers or usable_cores(), on_progress, preload)
