"""The helpers for flat arrays agree with NumPy's own, slower functions."""

import numpy as np
import pytest

from tokenmill.core.arrays import delete_at, sparse_nonzero, with_gaps


@pytest.mark.parametrize("length", [0, 1, 7, 8, 5003])
@pytest.mark.parametrize("density", [0, 0.001, 0.3, 1])
@pytest.mark.parametrize("marks_both_ends", [False, True])
def test_finding_deleting_and_reopening_positions(length, density, marks_both_ends):
    chance = np.random.default_rng(length)
    array = chance.integers(2**32, size=length, dtype=np.uint32)
    mask = chance.random(length) < density
    if marks_both_ends:
        mask[:2] = mask[-1:] = True

    positions = sparse_nonzero(mask)
    assert positions.tolist() == np.flatnonzero(mask).tolist()
    remaining = delete_at(array, positions)
    assert remaining.tolist() == array[~mask].tolist()
    restored = with_gaps(remaining, positions)
    restored[positions] = array[positions]
    assert restored.dtype == array.dtype
    assert restored.tolist() == array.tolist()
