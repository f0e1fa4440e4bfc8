"""The ids of many texts in one flat array."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Encoded(NamedTuple):
    """Text `i` has the ids `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> "Encoded":
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(lists), np.uint32, int(offsets[-1])), offsets)

    @classmethod
    def join(cls, parts: Sequence["Encoded"]) -> "Encoded":
        lengths = np.concatenate([[0], *(part.lengths for part in parts)])
        return cls(np.concatenate([part.ids for part in parts]), lengths.cumsum())

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def of(self, index: int) -> NDArray[np.uint32]:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def equals(self, other: "Encoded") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.offsets, other.offsets)

    def holding(self, token_id: int) -> list[int]:
        """The indices of the texts that have this id."""
        before = np.flatnonzero(self.ids == token_id).searchsorted(self.offsets)
        return [*np.flatnonzero(np.diff(before)).tolist()]

    def differences(self, other: "Encoded") -> list[int]:
        """The indices of the texts that have other ids there."""
        if self.equals(other):
            return []
        return [n for n in range(len(self.lengths)) if not np.array_equal(self.of(n), other.of(n))]

    def with_others(self, indices: Sequence[int], others: "Encoded") -> "Encoded":
        """The texts at `indices`, which rise, get the ids of those in `others`."""
        lengths, parts, start = self.lengths, [], 0
        lengths[list(indices)] = others.lengths
        for number, index in enumerate(indices):
            parts += [self.ids[start : self.offsets[index]], others.of(number)]
            start = self.offsets[index + 1]
        return Encoded(np.concatenate([*parts, self.ids[start:]]), np.append(0, lengths.cumsum()))

    def replace(
        self, places: NDArray[np.int64], table: "Encoded", entries: NDArray[np.uint32]
    ) -> "Encoded":
        """Put the ids of `table.of(entries[i])` where the id at `places[i]` is; `places` rises."""
        if not len(places):
            return self
        lengths = table.lengths[entries]
        grown = np.append(0, (lengths - 1).cumsum())
        within = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        ids = np.insert(self.ids, places.repeat(lengths - 1), 0)
        targets = (places + grown[:-1]).repeat(lengths) + within
        ids[targets] = table.ids[table.offsets[entries].repeat(lengths) + within]
        return Encoded(ids, self.offsets + grown[places.searchsorted(self.offsets)])
