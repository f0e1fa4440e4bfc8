"""Compute a value in a fork of the driver, while the driver does something else.

A thread would not do, since loading a tokenizer holds the GIL. It would also rule out forking the
workers.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tokenmill.runner.handles import can_fork, fork_worker, kill_fork, wait_for_fork

Result = TypeVar("Result")


def call_in_fork(function: Callable[[], Result], *, meanwhile: Callable[[], object]) -> Result:
    """Return `function()`, which a child process computes while this one calls `meanwhile()`.

    The result must be picklable, and `function` safe to repeat: if the child raises or dies, this
    process calls `function` itself, so that any error is raised here. It also does so if forking is
    not safe, and then skips `meanwhile`. The child never outlives this call or this process.
    """
    if not can_fork():
        return function()
    pid, requests, answers = fork_worker(lambda task, advance: function())
    try:
        with suppress(BrokenPipeError):
            pickle.dump(pickle.dumps(None), requests)  # the one task, which needs no content
            requests.flush()
        meanwhile()
        with suppress(EOFError, pickle.UnpicklingError):  # the child has died
            kind, value = pickle.load(answers)
            if kind == "result":
                result: Result = value
                return result
    finally:
        kill_fork(pid)
        wait_for_fork(pid)
        answers.close()
        with suppress(BrokenPipeError):
            requests.close()
    return function()
