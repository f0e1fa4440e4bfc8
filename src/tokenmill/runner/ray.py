"""Run tasks on a Ray cluster. Results are small: each task writes its own files."""

import logging
import os
import pickle
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError, WorkerDied
from tokenmill.core.progress import Advance
from tokenmill.runner.worker import ATTEMPTS, thread_limits

_LEAST_IN_FLIGHT = 64
_last_body: dict[str, Any] = {}


def _run(
    body_reference: list[Any], task: bytes, environment: dict[str, str]
) -> tuple[Any, int, Exception | None]:
    """The reference comes in a list so that Ray does not fetch the body for every task."""
    import ray

    os.environ.update(environment)
    amounts: list[int] = []
    try:
        if (key := body_reference[0].hex()) not in _last_body:
            _last_body.clear()
            _last_body[key] = pickle.loads(ray.get(body_reference[0]))
        return _last_body[key](pickle.loads(task), amounts.append), sum(amounts), None
    except (TokenmillError, OSError) as error:  # Ray would wrap these in a traceback
        return None, 0, error


@contextmanager
def _cluster() -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield Ray, and the environment for its tasks.

    The caller's connection comes first, then RAY_ADDRESS or `ray start`, then a private cluster.
    """
    system = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    started = Path(os.environ.get("RAY_TMPDIR", system), "ray", "ray_current_cluster")
    address = os.environ.get("RAY_ADDRESS")
    private = address == "local" or not (address or started.exists())
    if private and "ray" not in sys.modules:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # means: bind to loopback
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "warning")
    import ray

    environment = thread_limits(1)
    if ray.is_initialized():
        yield ray, environment
        return
    with tempfile.TemporaryDirectory() as empty_home:
        home = str(Path.home())
        if private:
            # Even with usage statistics off, a head node asks cloud metadata servers where it is,
            # unless it finds this file in its home folder.
            Path(empty_home, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ["HOME"], environment["HOME"] = empty_home, home
        try:
            ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            raise TokenmillError(f"Cannot reach Ray: {error} Check RAY_ADDRESS.") from None
        finally:
            os.environ["HOME"] = home
        try:
            yield ray, environment
        finally:
            ray.shutdown()


def run_on_ray(
    body: Callable[[Any, Advance], Any],
    task_at: Callable[[int], Any],
    tasks: int,
    workers: int | None,
    on_progress: Advance,
) -> Iterator[tuple[int, Any]]:
    with _cluster() as (ray, environment):
        # With any retries of its own, Ray would try without end what its memory monitor kills.
        remote, deaths = ray.remote(num_cpus=1, max_retries=0)(_run), Counter[int]()
        body_reference = [ray.put(pickle.dumps(body))]
        waiting = list(reversed(range(tasks)))
        running: dict[Any, int] = {}
        # Waiting tasks are what makes an autoscaling cluster grow.
        most = workers or max(2 * int(ray.cluster_resources().get("CPU", 0)), _LEAST_IN_FLIGHT)
        try:
            while waiting or running:
                while waiting and len(running) < most:
                    index = waiting.pop()
                    task = pickle.dumps(task_at(index))
                    running[remote.remote(body_reference, task, environment)] = index
                [finished], _ = ray.wait(list(running))
                index = running.pop(finished)
                try:
                    result, amount, error = ray.get(finished)
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError:
                    deaths[index] += 1
                    if deaths[index] == ATTEMPTS:
                        raise WorkerDied(ATTEMPTS) from None
                    waiting.append(index)
                    continue
                if error:
                    raise error
                on_progress(amount)
                yield index, result
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
