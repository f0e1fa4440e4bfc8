"""Estimate where tokens lie in a text, since the fast engine gives no offsets."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TokenWidths:
    """How many characters start in each token, worked out as tokens are met."""

    def __init__(self, spell: Callable[[int], bytes], vocab_size: int, unk_id: int | None) -> None:
        self._spell = spell
        self._widths = np.full(vocab_size, -1, np.int32)
        if unk_id is not None:
            self._widths[unk_id] = 1

    def ends(self, ids: NDArray[np.uint32], characters: int) -> NDArray[np.int64]:
        """Where each token ends in a text of that many characters.

        What a normaliser added or removed is spread evenly, so check whatever must be exact.
        """
        widths = self._widths.take(ids)
        if len(unmet := np.flatnonzero(widths < 0)):
            self._learn(list(set(ids[unmet].tolist())))
            widths[unmet] = self._widths[ids[unmet]]
        ends = widths.astype(np.int64).cumsum()
        total = int(ends[-1]) if len(ends) else 0
        return ends if total in (0, characters) else ends * characters // total

    def _learn(self, ids: list[int]) -> None:
        self._widths[ids] = [len(self._spell(i).translate(None, _CONTINUATION_BYTES)) for i in ids]
