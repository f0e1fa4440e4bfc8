"""Apply a function to a stream of items in several threads, in order and in bounded memory.

This suits work that releases the GIL: reading files, hashing, and NumPy on large arrays.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Lazily yield `function(item)` for each of `items`, in order, using up to `threads` threads.

    Unlike `Executor.map`, this takes only `threads` items ahead of the result that is being used.
    `items` is iterated in the calling thread, and an exception in `function` is raised there. With
    `threads=1`, no thread is started.

    The threads end when the iterator is used up or dropped. That waits for the items that were
    already taken, even after an error or Ctrl-C, so no call of `function` should take long.
    """
    if threads == 1:
        yield from map(function, items)
        return
    started: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
