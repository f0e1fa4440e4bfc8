"""Batch the tokenizer calls that `split` makes while it looks for the cuts in many documents.

A call to a tokenizer has a fixed cost, about that of encoding a few thousand characters. Finding a
text's pieces takes several calls for each piece, and each depends on the one before. But different
texts are independent, so their searches can share calls.

The search for one text's cuts is a generator. Where it would call the tokenizer, it yields the
text to encode, and is sent that text's ids:

    def count_tokens(text: str) -> Search[int]:
        ids = yield text
        return len(ids)

One search calls another with `yield from`.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer import Encoded

Result = TypeVar("Result")

# A generator that yields each text that it needs encoded, is sent its ids, and returns a result.
Search: TypeAlias = Generator[str, NDArray[np.uint32], Result]


def run_in_lockstep(
    searches: Sequence[Search[Result]], encode_batch: Callable[[list[str]], Encoded]
) -> list[Result]:
    """Run new `searches` to their ends, and return their results in the same order.

    Each round calls `encode_batch` once, with the next text of every unfinished search. An
    exception in any search ends them all.
    """
    results: dict[int, Result] = {}
    # What to send to each unfinished search, by its index. Sending None starts a generator.
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while True:
        requests: dict[int, str] = {}
        for index, reply in replies.items():
            try:
                requests[index] = searches[index].send(reply)
            except StopIteration as finished:
                results[index] = finished.value
        if not requests:
            return [results[index] for index in range(len(searches))]

        ids, offsets = encode_batch(list(requests.values()))
        replies = {}
        for index, (start, end) in zip(requests, pairwise(offsets.tolist()), strict=True):
            replies[index] = ids[start:end]
