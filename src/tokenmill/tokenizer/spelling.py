"""The bytes that each token stands for."""

import re

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.core import Tokenizer
from tokenmill.tokenizer.spm_json import SPACE

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SLICE = 2**14
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_LEVEL_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(_INVISIBLE)
}


class Spelling:
    """Worked out as tokens are met. Tokens spell the normalised text, dummy prefix included."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bytes = np.empty(tokenizer.vocab_size, object)
        self._widths = np.full(tokenizer.vocab_size, -1, np.int32)
        self._added = set(tokenizer.added_tokens)
        self._byte_level = tokenizer.is_byte_level
        self._word_pieces = tokenizer.token_to_id("##s") is not None and not self._byte_level

    def positions(self, ids: NDArray[np.uint32]) -> NDArray[np.int64]:
        """The byte at which each token starts, and then the total."""
        self._learn(ids)
        positions = np.zeros(len(ids) + 1, np.int64)
        positions[1:] = self._widths[ids]
        return positions.cumsum(out=positions)

    def spell(self, ids: NDArray[np.uint32]) -> list[bytes]:
        self._learn(ids)
        spelled: list[bytes] = self._bytes[ids].tolist()
        return spelled

    def joined(self, ids: NDArray[np.uint32]) -> bytes:
        """In slices, because joining takes 80 bytes of working memory for each part."""
        slices = (ids[start : start + _SLICE] for start in range(0, len(ids), _SLICE))
        return b"".join([b"".join(self.spell(part)) for part in slices])

    def _learn(self, ids: NDArray[np.uint32]) -> None:
        for token_id in np.unique(ids[self._widths[ids] < 0]).tolist():
            self._bytes[token_id] = spelled = self._spell(token_id)
            self._widths[token_id] = len(spelled)

    def _spell(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id) or ""
        if token in self._added:
            return token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        if self._byte_level and all(character in _BYTE_LEVEL_ALPHABET for character in token):
            return bytes(map(_BYTE_LEVEL_ALPHABET.__getitem__, token))
        if self._word_pieces:
            token = token.removeprefix("##")
        return token.replace(SPACE, " ").encode()
