"""Arrange shuffled documents in rows. Only spans move; no token is read.

- `concat` lays the documents end to end, and cuts them wherever a row ends.
- `none` gives each document a row of its own, or several if it is longer than a row.
- `best-fit` works on a window of documents at a time:
    1. A document that is longer than a row is cut into full rows and a remainder.
    2. The pieces are placed longest first, each in the row where it leaves the least room.
    3. If much padding remains, full rows of the overlong documents are cut up to fill the gaps.
    4. The rows are shuffled.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.permutation import derive_key, scramble
from tokenmill.dataset.tables import SPAN, Table, concatenate

# How many pieces are packed together, which bounds the memory.
WINDOW = 2**17
# Above this share of padding, documents that are longer than a row are cut further to fill gaps.
_TOLERATED_PADDING = 0.005
# As a share of a row. Filling a narrower gap would cut off a piece with almost no context.
_SMALLEST_GAP_FILLED = 1 / 32


class Packed(NamedTuple):
    """Some spans in row order.

    `row_ends` has, for each row that ends here, the index in `spans` after its last span. With
    `concat`, a row may have begun in an earlier `Packed`.
    """

    spans: Table
    row_ends: NDArray[np.int64]


class _RowSizedSpans(NamedTuple):
    """Spans that each fit a row. `overlong` marks those cut from documents longer than a row."""

    spans: Table
    overlong: NDArray[np.bool_]


def pack(documents: Iterable[Table], how: str, seq_len: int, seed: int) -> Iterator[Packed]:
    """Lazily arrange documents in rows of at most `seq_len` tokens.

    Each result has some `spans` in row order, and in `row_ends` the index after the last span of
    each row that ends there. With `concat`, a row may go on in the next result.

    Args:
        documents: Arrays of `SPAN` entries, one entry for each document, already shuffled.
        how: `concat` lays the documents end to end, and cuts them wherever a row ends. `best-fit`
            fills rows with whole documents, and `none` gives each its own row. Those two cut only a
            document that is longer than a row.
        seq_len: The tokens in a row.
        seed: The seed with which `best-fit` shuffles its rows.
    """
    if how == "concat":
        return _pack_end_to_end(documents, seq_len)
    chunks = (pieces for chunk in documents for pieces in _cut_at_row_ends(chunk, seq_len, None))
    if how == "none":
        return (Packed(pieces.spans, np.arange(1, len(pieces.spans) + 1)) for pieces in chunks)
    return (
        _pack_best_fit(window, seq_len, derive_key("rows", seed, number))
        for number, window in enumerate(_windows(chunks))
    )


def _cut_at_row_ends(spans: Table, seq_len: int, filled: int | None) -> Iterator[_RowSizedSpans]:
    """Cut `spans` wherever they cross the end of a row, and yield the pieces in order, in chunks.

    If `filled` is a number, the spans follow one another, starting in a row that already has that
    many tokens. If it is None, each span starts a new row. Each chunk has the pieces' `spans`, and
    an `overlong` flag for each, which is True if it comes from a span of more than `seq_len`
    tokens.
    """
    lengths = spans["length"].astype(np.int64)
    if filled is None:
        first_columns = np.zeros_like(lengths)
    else:
        first_columns = (filled + lengths.cumsum() - lengths) % seq_len
    piece_counts = -(-(first_columns + lengths) // seq_len)
    piece_ends = piece_counts.cumsum()
    piece_starts = piece_ends - piece_counts
    total = int(piece_ends[-1]) if len(piece_ends) else 0
    # In chunks, because a few long documents can make very many pieces.
    for first in range(0, total, WINDOW):
        numbers = np.arange(first, min(first + WINDOW, total))
        owners = piece_ends.searchsorted(numbers, "right")
        # Where each piece's row starts, counted from the start of the piece's document.
        row_starts = (numbers - piece_starts[owners]) * seq_len - first_columns[owners]
        offsets = np.maximum(row_starts, 0)
        pieces = spans.take(owners)
        pieces["length"] = np.minimum(row_starts + seq_len, lengths[owners]) - offsets
        pieces["start"] += offsets.astype(np.uint64)
        yield _RowSizedSpans(pieces, lengths[owners] > seq_len)


def _pack_end_to_end(documents: Iterable[Table], seq_len: int) -> Iterator[Packed]:
    """Lay documents end to end in rows of `seq_len` tokens, cutting them wherever a row ends.

    `documents` are arrays of `SPAN` entries. Each result has some `spans`, and in `row_ends` the
    index after the last span of each row that ends there. A row may go on in the next result. Only
    the last row can be short. It is then ended by a result with no spans and `row_ends` of [0].
    """
    filled = 0
    for chunk in documents:
        for pieces, _ in _cut_at_row_ends(chunk, seq_len, filled):
            end_columns = (filled + pieces["length"].cumsum(dtype=np.int64)) % seq_len
            filled = int(end_columns[-1])
            yield Packed(pieces, np.flatnonzero(end_columns == 0) + 1)
    if filled:
        yield Packed(np.empty(0, SPAN), np.zeros(1, np.int64))  # ends the last, partial row


def _windows(chunks: Iterable[_RowSizedSpans]) -> Iterator[_RowSizedSpans]:
    """Regroup chunks of at most `WINDOW` pieces into exactly that many each, except the last."""
    spans = np.empty(0, SPAN)
    overlong = np.empty(0, np.bool_)
    for chunk in chunks:
        spans = concatenate([spans, chunk.spans])
        overlong = np.append(overlong, chunk.overlong)
        if len(spans) >= WINDOW:
            yield _RowSizedSpans(spans[:WINDOW], overlong[:WINDOW])
            spans = spans[WINDOW:]
            overlong = overlong[WINDOW:]
    if len(spans):
        yield _RowSizedSpans(spans, overlong)


def _pack_best_fit(window: _RowSizedSpans, seq_len: int, key: int) -> Packed:
    """Pack spans into rows of `seq_len` tokens by best-fit decreasing, and shuffle the rows.

    `window` must not be empty, and each of its spans must fit a row. Those marked `overlong` may be
    cut further to fill gaps. `key` seeds the shuffle. The result has the `spans` in row order, and
    in `row_ends` the index after each row's last span.
    """
    lengths = window.spans["length"].astype(np.int64)
    longest_first = _stable_order(seq_len - lengths)
    rows = np.empty(len(lengths), np.int64)
    rows[longest_first] = _best_fit_decreasing(lengths, seq_len)
    pieces, rows = _fill_gaps(window, rows, seq_len)

    # The rows came out longest piece first, so they are shuffled again.
    shuffled_row_numbers = scramble(np.arange(rows.max() + 1), key).argsort().argsort()
    rows = shuffled_row_numbers[rows]
    order = _stable_order(rows)
    rows = rows[order]
    ends_its_row = np.append(rows[1:] != rows[:-1], True)
    return Packed(pieces.take(order), np.flatnonzero(ends_its_row) + 1)


def _fill_gaps(window: _RowSizedSpans, rows: Table, seq_len: int) -> tuple[Table, Table]:
    """Cut up full rows of documents that are longer than a row, to fill other rows' padding.

    `rows` has the row number of each of the window's spans. Returns the new spans and the row
    number of each, in no particular order. The numbers of the rows that were cut up no longer
    occur.

    This helps where there are too few short pieces. The widest gaps are filled first, and only
    until the padding is tolerable, so that cuts stay few.
    """
    pieces = window.spans
    gaps = seq_len - np.bincount(rows, pieces["length"]).astype(np.int64)
    wide_count = (gaps > _SMALLEST_GAP_FILLED * seq_len).sum()
    widest_rows = (-gaps).argsort(kind="stable")[:wide_count]
    excess_padding = gaps.sum() - _TOLERATED_PADDING * pieces["length"].sum()
    rows_to_cut = min(math.ceil(excess_padding / seq_len), gaps[widest_rows].sum() // seq_len)
    full_pieces = np.flatnonzero(window.overlong & (pieces["length"] == seq_len))
    to_cut = full_pieces[: max(rows_to_cut, 0)]
    if not len(to_cut):
        return pieces, rows

    # Lay those pieces end to end, and cut wherever one of them or one of the gaps ends.
    total = len(to_cut) * seq_len
    gap_ends = gaps[widest_rows].cumsum()
    starts = np.union1d(np.arange(0, total, seq_len), gap_ends[gap_ends < total])
    fillers = pieces.take(to_cut[starts // seq_len])
    fillers["start"] += (starts % seq_len).astype(np.uint64)
    fillers["length"] = np.diff(starts, append=total)
    filler_rows = widest_rows[gap_ends.searchsorted(starts, "right")]

    new_pieces = concatenate([np.delete(pieces, to_cut), fillers])
    new_rows = np.append(np.delete(rows, to_cut), filler_rows)
    return new_pieces, new_rows


def _stable_order(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a stable argsort of values below 2**31.

    Sorting each value with its index in the low bits is several times as fast as NumPy's.
    """
    return np.sort(values << 32 | np.arange(len(values))) & 0xFFFFFFFF


def _best_fit_decreasing(lengths: NDArray[np.int64], seq_len: int) -> list[int]:
    """Assign pieces to rows of `seq_len` tokens by best-fit decreasing, and return their rows.

    `lengths` may be in any order, and each must be from 1 to `seq_len`. The result has a row number
    for each piece, from the longest piece to the shortest, and so is not ordered like `lengths`.
    """
    rows_by_room: dict[int, list[int]] = {}
    sorted_rooms: list[int] = []
    assigned_rows: list[int] = []
    row_count = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, unplaced in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while unplaced:
            tightest = bisect_left(sorted_rooms, length)
            room = sorted_rooms[tightest] if tightest < len(sorted_rooms) else seq_len
            per_row = min(room // length, unplaced)
            rows_needed = unplaced // per_row
            if room == seq_len:
                rows = list(range(row_count, row_count + rows_needed))
                row_count += rows_needed
            else:
                candidates = rows_by_room[room]
                rows = candidates[-rows_needed:]
                del candidates[-len(rows) :]
                if not candidates:
                    del rows_by_room[room]
                    del sorted_rooms[tightest]
            assigned_rows += rows * per_row
            unplaced -= len(rows) * per_row
            room_left = room - length * per_row
            if room_left:
                if room_left not in rows_by_room:
                    insort(sorted_rooms, room_left)
                rows_by_room.setdefault(room_left, []).extend(rows)
    return assigned_rows
