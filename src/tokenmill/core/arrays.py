"""NumPy helpers that several packages use."""

from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)

# From this mean length on, copying slices in a Python loop is faster than a boolean mask.
_SHORTEST_SLICE_COPIED = 400


def concatenate_ranges(
    starts: NDArray[np.signedinteger], counts: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return the concatenation of `range(start, start + count)` for each start and count.

    The starts `[10, 50]` and the counts `[3, 2]` give `[10, 11, 12, 50, 51]`.
    """
    # Each number differs from its own index in the result by an amount that is fixed for its range.
    shifts: NDArray[np.intp] = (starts - counts.cumsum() + counts).repeat(counts)
    return shifts + np.arange(len(shifts))


def sparse_nonzero(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return `np.flatnonzero(mask)`, in about half its time if few values are True."""
    groups_of_eight = np.packbits(mask)
    groups = np.flatnonzero(groups_of_eight != 0)
    bits = np.flatnonzero(np.unpackbits(groups_of_eight[groups]).view(np.bool_))
    positions: NDArray[np.intp] = groups[bits >> 3] * 8 + (bits & 7)
    return positions


def delete_at(array: NDArray[Scalar], positions: NDArray[np.int64]) -> NDArray[Scalar]:
    """Return a copy of the one-dimensional `array` without its values at the rising `positions`."""
    if len(positions) * _SHORTEST_SLICE_COPIED > len(array):
        return np.delete(array, positions)
    bounds = [-1, *positions.tolist(), len(array)]
    return np.concatenate([array[before + 1 : after] for before, after in pairwise(bounds)])


def with_gaps(array: NDArray[Scalar], gaps: NDArray[np.int64]) -> NDArray[Scalar]:
    """Return a longer copy of `array`, in which the positions `gaps` are left for the caller.

    `gaps` are rising positions in the result, and the values there are undefined. `[7, 8, 9]` with
    the gaps `[0, 3]` gives `[?, 7, 8, ?, 9]`.
    """
    result = np.empty(len(array) + len(gaps), array.dtype)
    if len(gaps) * _SHORTEST_SLICE_COPIED > len(array):
        is_filled = np.ones(len(result), np.bool_)
        is_filled[gaps] = False
        result[is_filled] = array
        return result
    bounds = [-1, *gaps.tolist(), len(result)]
    for gaps_passed, (before, after) in enumerate(pairwise(bounds)):
        start = before + 1
        result[start:after] = array[start - gaps_passed : after - gaps_passed]
    return result
