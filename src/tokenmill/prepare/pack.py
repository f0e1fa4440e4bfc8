"""Arrange shuffled documents in rows. Only spans move; no token is touched."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.permutation import derive_key, scramble
from tokenmill.store.buckets import join
from tokenmill.store.tables import Table

WINDOW = 2**17


class Packed(NamedTuple):
    """Spans in row order. `row_ends` counts, within them, the spans up to each finished row."""

    spans: Table
    row_ends: NDArray[np.int64]


def pack(documents: Iterable[Table], how: str, seq_len: int, seed: int) -> Iterator[Packed]:
    if how == "concat":
        return _concat(documents, seq_len)
    pieces = (piece for chunk in documents for piece in _cut(chunk, seq_len, None))
    if how == "none":
        return (Packed(chunk, np.arange(1, len(chunk) + 1)) for chunk in pieces)
    return (
        _best_fit(window, seq_len, derive_key("rows", seed, number))
        for number, window in enumerate(_windows(pieces))
    )


def _cut(spans: Table, seq_len: int, filled: int | None) -> Iterator[Table]:
    """Cut at the ends of rows. Spans follow on from `filled` tokens, or each begins a row."""
    lengths = spans["length"].astype(np.int64)
    lead = 0 * lengths if filled is None else (filled + lengths.cumsum() - lengths) % seq_len
    counts = -(-(lead + lengths) // seq_len)
    ends = counts.cumsum()
    # In slices, because a few long documents can make very many pieces.
    for first in range(0, int(ends[-1]) if len(ends) else 0, WINDOW):
        number = np.arange(first, min(first + WINDOW, ends[-1]))
        source = ends.searchsorted(number, "right")
        row_start = (number - (ends - counts)[source]) * seq_len - lead[source]
        start = np.maximum(row_start, 0)
        pieces = spans.take(source)
        pieces["length"] = np.minimum(row_start + seq_len, lengths[source]) - start
        pieces["start"] += start.astype(np.uint64)
        yield pieces


def _concat(documents: Iterable[Table], seq_len: int) -> Iterator[Packed]:
    filled, pieces = 0, None
    for chunk in documents:
        for pieces in _cut(chunk, seq_len, filled):
            fill = (filled + pieces["length"].cumsum(dtype=np.int64)) % seq_len
            filled = int(fill[-1])
            yield Packed(pieces, np.flatnonzero(fill == 0) + 1)
    if filled and pieces is not None:
        yield Packed(pieces[:0], np.zeros(1, np.int64))


def _windows(chunks: Iterable[Table]) -> Iterator[Table]:
    held: list[Table] = []
    for chunk in chunks:
        held.append(chunk)
        if sum(map(len, held)) >= WINDOW:
            joined = join(held)
            yield joined[:WINDOW]
            held = [joined[WINDOW:]]
    if sum(map(len, held)):
        yield join(held)


def _best_fit(pieces: Table, seq_len: int, key: int) -> Packed:
    lengths = pieces["length"].astype(np.int64)
    rows = np.empty(len(pieces), np.int64)
    rows[(-lengths).argsort(kind="stable")] = _best_fit_decreasing(lengths, seq_len)
    # The rows came out longest piece first, so they are shuffled again.
    row_keys = scramble(rows, key)
    order = row_keys.argsort(kind="stable")
    row_keys = row_keys[order]
    is_last = np.append(row_keys[1:] != row_keys[:-1], True)
    return Packed(pieces.take(order), np.flatnonzero(is_last) + 1)


def _best_fit_decreasing(lengths: NDArray[np.int64], seq_len: int) -> list[int]:
    """The row of each piece, longest piece first. Pieces of one length are placed in bulk."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    placed: list[int] = []
    opened = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            tightest = bisect_left(rooms, length)
            room = rooms[tightest] if tightest < len(rooms) else seq_len
            each = min(room // length, left)
            if room == seq_len:
                rows = list(range(opened, opened + left // each))
                opened += len(rows)
            else:
                candidates = rows_with_room[room]
                rows = candidates[-(left // each) :]
                del candidates[-len(rows) :]
                if not candidates:
                    del rows_with_room[room], rooms[tightest]
            placed += rows * each
            left -= len(rows) * each
            if room := room - length * each:
                if room not in rows_with_room:
                    insort(rooms, room)
                rows_with_room.setdefault(room, []).extend(rows)
    return placed
