"""Arrange shuffled documents in rows. Only spans move; no token is read.

- `concat` lays the documents end to end, and cuts them wherever a row ends.
- `none` gives each document a row of its own, or several if it is longer than a row.
- `best-fit` works on a window of documents at a time:
    1. A document that is longer than a row is cut into full rows and a remainder.
    2. The pieces are placed longest first, each in the row where it leaves the least room.
    3. If much padding remains, full rows of the overlong documents are cut up to fill the gaps.
    4. The rows are shuffled.

Windows do not depend on each other, so several threads can each cut and pack one.
"""

import math
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.permutation import derive_key, scramble
from tokenmill.core.thread_map import thread_map
from tokenmill.dataset.tables import SPAN, Table, concatenate, take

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


class _WindowPart(NamedTuple):
    """A range of the pieces that some documents will be cut into, wherever they cross a row's end.

    Attributes:
        spans: The documents, as `SPAN` entries.
        first_columns: Where in its row each document starts.
        piece_ends: For each document, how many pieces it and those before it give.
        pieces: The numbers of the pieces that belong to the window. It is not empty.
    """

    spans: Table
    first_columns: NDArray[np.int64]
    piece_ends: NDArray[np.int64]
    pieces: range


class _Window(NamedTuple):
    """Up to `WINDOW` consecutive pieces that are not cut yet. Windows are numbered from 0."""

    number: int
    parts: list[_WindowPart]


class _RowSizedSpans(NamedTuple):
    """Spans that each fit a row.

    Attributes:
        spans: The spans.
        overlong: Whether each was cut from a document that is longer than a row.
        ends_a_row: Whether each reaches the end of the row for which it was cut.
    """

    spans: Table
    overlong: NDArray[np.bool_]
    ends_a_row: NDArray[np.bool_]


def pack(
    documents: Iterable[Table], how: str, seq_len: int, seed: int, threads: int = 1
) -> Iterator[Packed]:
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
        threads: How many windows to pack at once. It does not change the result.
    """
    if how == "concat":
        return _pack_end_to_end(documents, seq_len, threads)

    def pack_window(window: _Window) -> Packed:
        pieces = _cut_at_row_ends(window, seq_len)
        if how == "none":
            return Packed(pieces.spans, np.arange(1, len(pieces.spans) + 1))
        return _pack_best_fit(pieces, seq_len, derive_key("rows", seed, window.number))

    return thread_map(pack_window, _windows(documents, seq_len, end_to_end=False), threads)


def _windows(documents: Iterable[Table], seq_len: int, *, end_to_end: bool) -> Iterator[_Window]:
    """Regroup arrays of `SPAN` entries into windows of exactly `WINDOW` pieces, except the last.

    The pieces are only counted, so that the cutting is left to the threads. With `end_to_end`, each
    document follows the one before in its row, and otherwise each starts a new row.
    """
    window_number = 0
    parts: list[_WindowPart] = []
    room = WINDOW
    filled = 0  # the tokens in the last row so far
    for spans in documents:
        if not len(spans):
            continue
        lengths = spans["length"].astype(np.int64)
        first_columns = np.zeros(len(spans), np.int64)
        if end_to_end:
            ends = filled + lengths.cumsum()
            first_columns = _columns(ends - lengths, seq_len)
            filled = int(ends[-1]) % seq_len
        piece_counts = first_columns + lengths
        piece_counts += seq_len - 1  # so that the division rounds up
        piece_counts //= seq_len
        piece_ends = piece_counts.cumsum()

        piece_count = int(piece_ends[-1])
        first_piece = 0
        while first_piece < piece_count:
            pieces = range(first_piece, min(first_piece + room, piece_count))
            parts.append(_WindowPart(spans, first_columns, piece_ends, pieces))
            first_piece = pieces.stop
            room -= len(pieces)
            if room == 0:
                yield _Window(window_number, parts)
                window_number += 1
                parts = []
                room = WINDOW
    if parts:
        yield _Window(window_number, parts)


def _columns(positions: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    """Return `positions % seq_len`, by a division, which NumPy does several times as fast."""
    return positions - positions // seq_len * seq_len


def _cut_at_row_ends(window: _Window, seq_len: int) -> _RowSizedSpans:
    """Cut a window's documents wherever they cross the end of a row, and return its pieces."""
    parts = [_cut_part(part, seq_len) for part in window.parts]
    return _RowSizedSpans(
        spans=concatenate([part.spans for part in parts]),
        overlong=np.concatenate([part.overlong for part in parts]),
        ends_a_row=np.concatenate([part.ends_a_row for part in parts]),
    )


def _cut_part(part: _WindowPart, seq_len: int) -> _RowSizedSpans:
    """Cut `part.spans` at the ends of rows, and return the pieces numbered `part.pieces`."""
    first, last = part.pieces[0], part.pieces[-1]
    first_owner, last_owner = part.piece_ends.searchsorted([first, last], "right")
    # The index of each piece's document, which goes up wherever a document has ended.
    steps = np.bincount(part.piece_ends[first_owner:last_owner] - first, minlength=len(part.pieces))
    steps[0] += first_owner
    owners = steps.cumsum()

    # Each piece starts as a copy of its whole document. Only those that cross a row's end change.
    pieces = take(part.spans, owners)
    overlong = pieces["length"] > seq_len
    end_columns = part.first_columns.take(owners)
    end_columns += pieces["length"]
    ends_a_row = end_columns >= seq_len
    cut = np.flatnonzero(end_columns > seq_len)

    cut_owners = owners[cut]
    lengths = pieces["length"][cut].astype(np.int64)
    piece_starts = np.where(cut_owners > 0, part.piece_ends[cut_owners - 1], 0)
    # Where each piece's row starts and ends, counted from the start of the piece's document.
    row_starts = (first + cut - piece_starts) * seq_len - part.first_columns[cut_owners]
    row_ends = row_starts + seq_len
    offsets = np.maximum(row_starts, 0)
    pieces["length"][cut] = np.minimum(row_ends, lengths) - offsets
    pieces["start"][cut] += offsets.astype(np.uint64)
    ends_a_row[cut] = row_ends <= lengths
    return _RowSizedSpans(pieces, overlong, ends_a_row)


def _pack_end_to_end(documents: Iterable[Table], seq_len: int, threads: int) -> Iterator[Packed]:
    """Lay documents end to end in rows of `seq_len` tokens, cutting them wherever a row ends.

    `documents` are arrays of `SPAN` entries. Each result has some `spans`, and in `row_ends` the
    index after the last span of each row that ends there. A row may go on in the next result. Only
    the last row can be short. It is then ended by a result with no spans and `row_ends` of [0].
    """
    windows = _windows(documents, seq_len, end_to_end=True)
    is_inside_row = False
    for pieces in thread_map(partial(_cut_at_row_ends, seq_len=seq_len), windows, threads):
        is_inside_row = not pieces.ends_a_row[-1]
        yield Packed(pieces.spans, np.flatnonzero(pieces.ends_a_row) + 1)
    if is_inside_row:
        yield Packed(np.empty(0, SPAN), np.zeros(1, np.int64))


def _pack_best_fit(window: _RowSizedSpans, seq_len: int, key: int) -> Packed:
    """Pack spans into rows of `seq_len` tokens by best-fit decreasing, and shuffle the rows.

    `window` must not be empty, and each of its spans must fit a row. Those marked `overlong` may be
    cut further to fill gaps. `key` seeds the shuffle. The result has the `spans` in row order, and
    in `row_ends` the index after each row's last span.
    """
    lengths = window.spans["length"].astype(np.int64)
    longest_first = _stable_order(seq_len - lengths)
    rows = np.empty(len(lengths), np.int64)
    rows[longest_first] = _best_fit_decreasing(lengths.take(longest_first), seq_len)
    pieces, rows = _fill_gaps(window, rows, seq_len)

    # The rows came out longest piece first, so they are shuffled again.
    shuffled_row_numbers = scramble(np.arange(rows.max() + 1), key).argsort().argsort()
    rows = shuffled_row_numbers.take(rows)
    spans_per_row = np.bincount(rows)
    row_ends = spans_per_row[spans_per_row > 0].cumsum()
    return Packed(take(pieces, _stable_order(rows)), row_ends)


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
    fillers = take(pieces, to_cut[starts // seq_len])
    fillers["start"] += (starts % seq_len).astype(np.uint64)
    fillers["length"] = np.diff(starts, append=total)
    filler_rows = widest_rows[gap_ends.searchsorted(starts, "right")]

    uncut = np.delete(np.arange(len(pieces)), to_cut)
    new_pieces = concatenate([take(pieces, uncut), fillers])
    new_rows = np.append(rows.take(uncut), filler_rows)
    return new_pieces, new_rows


def _stable_order(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a stable argsort of values from 0 to 2**32. There must be at least one.

    Sorting each value with its index in the low bits is several times as fast as NumPy's argsort,
    and faster still if both fit in 32 bits.
    """
    index_bits = (len(values) - 1).bit_length()
    fits_32_bits = int(values.max()).bit_length() + index_bits <= 32
    packed: Table = values.astype(np.uint32 if fits_32_bits else np.uint64)
    packed <<= index_bits
    packed |= np.arange(len(values), dtype=packed.dtype)
    packed.sort()
    packed &= 2**index_bits - 1
    return packed.astype(np.int64)


def _best_fit_decreasing(lengths: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    """Assign pieces to rows of `seq_len` tokens by best-fit decreasing, and return each one's row.

    `lengths` must be in decreasing order, and each from 1 to `seq_len`. The loop takes one step for
    all pieces of one length that go to rows with the same room, since it holds the GIL.
    """
    # Unlike lists, arrays are copied and handed to NumPy with no work for each element.
    rows_by_room: dict[int, array[int]] = {}
    sorted_rooms: list[int] = []
    assigned_rows = array("q")
    row_count = 0
    run_starts = np.flatnonzero(np.diff(lengths, prepend=0))
    run_sizes = np.diff(run_starts, append=len(lengths))
    for length, unplaced in zip(lengths[run_starts].tolist(), run_sizes.tolist(), strict=True):
        while unplaced:
            tightest = bisect_left(sorted_rooms, length)
            room = sorted_rooms[tightest] if tightest < len(sorted_rooms) else seq_len
            per_row = min(room // length, unplaced)
            rows_needed = unplaced // per_row
            if room == seq_len:
                rows = array("q", range(row_count, row_count + rows_needed))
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
                if room_left in rows_by_room:
                    rows_by_room[room_left] += rows
                else:
                    rows_by_room[room_left] = rows
                    insort(sorted_rooms, room_left)
    return np.frombuffer(assigned_rows, np.int64)
