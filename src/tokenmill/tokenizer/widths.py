"""Estimate where tokens lie in a text, since the fast engine gives no offsets."""

import re

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.core import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# How the byte-level alphabet spells 0x80 to 0xBF, the bytes that start no character.
_CONTINUATIONS = dict.fromkeys([*range(0x122, 0x144), *range(0xA1, 0xC0)])


class TokenWidths:
    """How many characters start in each token, worked out as tokens are met."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._widths = np.full(tokenizer.vocab_size, -1, np.int32)
        self._added = set(tokenizer.added_tokens)
        self._byte_level = None not in map(tokenizer.token_to_id, "ĠĊĢłŃ")

    def ends(self, ids: NDArray[np.uint32], characters: int) -> NDArray[np.int64]:
        """Where each token ends in a text of that many characters.

        What a normaliser added or removed is spread evenly, so check whatever must be exact.
        """
        widths = self._widths[ids]
        if widths.min(initial=0) < 0:
            unmet = np.unique(ids[widths < 0])
            self._widths[unmet] = [self._width(token_id) for token_id in unmet.tolist()]
            widths = self._widths[ids]
        ends = widths.cumsum(dtype=np.int64)
        total = int(ends[-1]) if len(ends) else 0
        return ends if total in (0, characters) else ends * characters // total

    def _width(self, token_id: int) -> int:
        token = self._tokenizer.id_to_token(token_id) or ""
        if token_id == self._tokenizer.unk_id:
            return 1
        if byte := _BYTE_TOKEN.fullmatch(token):
            return int(not 0x80 <= int(byte[1], 16) < 0xC0)
        if self._byte_level and token not in self._added:
            return len(token.translate(_CONTINUATIONS))
        return len(token)
