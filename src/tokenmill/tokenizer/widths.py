"""Estimate where tokens lie in a text, since the fast engine gives no offsets."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.kinds import Kind, is_byte_level

# How the byte-level alphabet spells 0x80 to 0xBF, the bytes that start no character.
_CONTINUATIONS = dict.fromkeys([*range(0x122, 0x144), *range(0xA1, 0xC0)])


class TokenWidths:
    """How many characters start in each token, worked out as tokens are met."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._byte_level = is_byte_level(kind)
        self._widths = np.full(kind.vocab_size, -1, np.int32)
        known = {f"<0x{byte:02X}>": int(not 0x80 <= byte < 0xC0) for byte in range(256)}
        known |= {token: len(token) for token in kind.added_tokens}
        for token, width in {**known, kind.unknown_token() or "": 1}.items():
            if (token_id := kind.token_to_id(token)) is not None:
                self._widths[token_id] = width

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
        tokens = [token or "" for token in map(self._kind.id_to_token, ids)]
        if self._byte_level:
            tokens = [token.translate(_CONTINUATIONS) for token in tokens]
        self._widths[ids] = list(map(len, tokens))
