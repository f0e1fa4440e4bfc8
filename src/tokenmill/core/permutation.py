"""Seeded hashing and shuffling in plain integer arithmetic, so that no library version moves it."""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 8
# Feistel networks on very few bits reach few of the possible orders.
_FEWEST_BITS = 6


def derive_key(purpose: str, *numbers: int) -> int:
    """A 64-bit key that is unrelated to those for other purposes or numbers."""
    return xxhash.xxh3_64_intdigest(":".join([purpose, *map(str, numbers)]).encode())


def scramble(values: ArrayLike, key: int) -> NDArray[np.uint64]:
    """A keyed one-to-one mixing of 64-bit values: two rounds of SplitMix64's finaliser."""
    mixed = np.array(values, np.uint64, ndmin=1)
    for _ in range(2):
        mixed += np.uint64(key)
        mixed ^= mixed >> np.uint64(30)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> np.uint64(27)
        mixed *= np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
    return mixed


def permute(positions: ArrayLike, size: int, key: int) -> NDArray[np.int64]:
    """Where a shuffle of `range(size)` sends each of `positions`, with no table of the rest.

    A Feistel network permutes the next power of two; values beyond `size` go through it again.
    """
    bits = max((size - 1).bit_length(), _FEWEST_BITS)
    round_keys = scramble(np.arange(_ROUNDS), key).tolist()
    values = np.array(positions, np.uint64, ndmin=1)
    pending = np.arange(len(values))
    while len(pending):
        moved, low_bits = values[pending], bits // 2
        for round_key in round_keys:
            high_bits = bits - low_bits
            low = moved & np.uint64(2**low_bits - 1)
            high = moved >> np.uint64(low_bits)
            high ^= scramble(low, round_key) & np.uint64(2**high_bits - 1)
            moved, low_bits = low << np.uint64(high_bits) | high, high_bits
        values[pending] = moved
        pending = pending[moved >= size]
    return values.astype(np.int64)
