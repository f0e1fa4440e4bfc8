"""A corpus as short passages: a seeded sample of bounded size, and a held-out share."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.sources.corpus import Corpus

_PASSAGE_LENGTH = 2000
_LONGEST_LINE = 50_000
_BATCH_LENGTH = 500_000


class Passages(NamedTuple):
    passages: list[str]
    bytes_read: int
    bytes_kept: int


def corpus_texts(corpus: Corpus) -> Iterator[str]:
    """What `pretrain` reads, and also the listings of `asm build` and of the benchmark."""
    return corpus.texts(fields=("text", "content", "asm", "input_asm_prompt"))


def cut_passages(text: str, length: int = _PASSAGE_LENGTH) -> Iterator[str]:
    """Cut at line ends. Only a very long line is cut inside, before a space if it has one."""
    start = 0
    while start < len(text):
        limit = start + max(_LONGEST_LINE, 2 * length)
        end = text.find("\n", start + length, limit) + 1
        if not end and limit < len(text):
            end = text.find(" ", start + length, limit)
            end = end if end > 0 else start + length
        yield text[start : end or len(text)]
        start = end or len(text)


def sample_passages(texts: Iterable[str], *, sample_mb: float, seed: int) -> Passages:
    """Keep a uniform sample of at most `sample_mb` megabytes, in the corpus's order."""
    require_range("--sample-mb", sample_mb, 0.1)
    draw = random.Random(seed).random
    kept: list[tuple[float, int, int, str]] = []
    bytes_read = bytes_kept = 0
    floor = 0.0
    for text in texts:
        for passage in cut_passages(text):
            size = len(passage.encode())
            bytes_read += size
            if (priority := draw()) >= floor:
                heapq.heappush(kept, (priority, bytes_read, size, passage))
                bytes_kept += size
                while bytes_kept > sample_mb * 1e6 and len(kept) > 1:
                    floor, _, size, _ = heapq.heappop(kept)
                    bytes_kept -= size
    if not kept:
        raise TokenmillError("The input has no text. Check its path, and --field.")
    return Passages(
        [entry[3] for entry in sorted(kept, key=lambda e: e[1])], bytes_read, bytes_kept
    )


def hold_out(passages: list[str], share: float, seed: int) -> tuple[list[str], list[str]]:
    """The passages to learn from, and those held out. Copies of one stay on one side."""
    sides: tuple[list[str], list[str]] = ([], [])
    for passage in passages:
        held = xxhash.xxh3_64_intdigest(passage.encode(), seed % 2**64) < share * 2**64
        sides[held].append(passage)
    return sides if sides[0] else (passages, [])


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    length = 0
    for text in texts:
        batch.append(text)
        length += len(text)
        if length >= _BATCH_LENGTH:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def spread(passages: Sequence[str], count: int) -> list[str]:
    """At most `count` of them, evenly spaced."""
    return list(passages[:: max(len(passages) // count, 1)][:count])
