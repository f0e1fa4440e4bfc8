"""Look up the bytes of many token ids at once, and work out where the tokens lie in their text.

The fast engines give no offsets, so positions come from adding up the lengths of tokens.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.cache import ConversionCache

_NOT_LOOKED_UP = -1
# `bytes.join` takes 80 bytes of working memory for each part, so long arrays are joined in slices.
_IDS_JOINED_AT_ONCE = 2**14
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TokenEnds(NamedTuple):
    """Where each token of a text ends.

    Attributes:
        offsets: The character offset of each token's end.
        add_up: Whether the tokens have as many characters as the text. If not, the difference is
            spread evenly over the offsets.
    """

    offsets: NDArray[np.int64]
    add_up: bool


class TokenByteTable:
    """A table from token id to bytes, for arrays of ids. Each id is looked up when first seen.

    The bytes are those of the normalized text, including any dummy prefix (a leading space that the
    tokenizer adds), so they may differ from the text that was encoded.
    """

    def __init__(
        self,
        id_to_bytes: Callable[[int], bytes],
        vocab_size: int,
        unk_id: int | None,
        cache: ConversionCache | None = None,
    ) -> None:
        """Make a table from token id to bytes, which looks up each id when it is first needed.

        Args:
            id_to_bytes: Returns the bytes of one id.
            vocab_size: The largest id plus one.
            unk_id: The id of the unknown token, which counts as one character, or None.
            cache: Where to keep the number of characters in each token, for later processes.
        """
        self._id_to_bytes = id_to_bytes
        self._unk_id = unk_id
        self._cache = cache
        self._bytes = np.empty(vocab_size, object)
        self._byte_counts = np.full(vocab_size, _NOT_LOOKED_UP, np.int32)

    def bytes_of(self, ids: NDArray[np.uint32]) -> list[bytes]:
        """Return the bytes of each id."""
        self._look_up(ids)
        contents: list[bytes] = self._bytes[ids].tolist()
        return contents

    def joined_bytes(self, ids: NDArray[np.uint32]) -> bytes:
        """Return the bytes of all the ids, one after another."""
        slices = []
        for start in range(0, len(ids), _IDS_JOINED_AT_ONCE):
            contents = self.bytes_of(ids[start : start + _IDS_JOINED_AT_ONCE])
            slices.append(b"".join(contents))
        return b"".join(slices)

    def byte_offsets(self, ids: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Return where each token starts in `joined_bytes(ids)`, followed by the total length."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        offsets[1:] = self._look_up(ids)
        return offsets.cumsum(out=offsets)

    def token_ends(self, ids: NDArray[np.uint32], characters: int) -> TokenEnds:
        """Estimate the character offset at which each token ends in the text that gave `ids`.

        A character belongs to the token in which its first byte lies. Whatever a normalizer added
        or removed is spread evenly over the text, so check any offset that must be exact.

        The result's `offsets` has an exclusive end for each id. Its `add_up` is True if the tokens
        have exactly `characters` characters, so that nothing had to be spread.

        Args:
            ids: All the ids of one text.
            characters: The length of that text.
        """
        ends = self._character_counts.take(ids).astype(np.int64).cumsum()
        total = int(ends[-1]) if len(ends) else 0
        if total in (0, characters):
            return TokenEnds(ends, add_up=total == characters)
        return TokenEnds(ends * characters // total, add_up=False)

    def character_ends(self, ids: NDArray[np.uint32], characters: int) -> NDArray[np.int64]:
        """Return the estimated character offset of each token's end, as `token_ends` finds it."""
        return self.token_ends(ids, characters).offsets

    # `Tokenizer.widths.ends` is part of the released interface.
    ends = character_ends

    def _look_up(self, ids: NDArray[np.uint32]) -> NDArray[np.int32]:
        """Store the bytes of any `ids` not yet in the table, and return each id's byte count."""
        counts = self._byte_counts.take(ids)
        if counts.min(initial=0) != _NOT_LOOKED_UP:
            return counts
        new = np.flatnonzero(counts == _NOT_LOOKED_UP)
        for token_id in set(ids[new].tolist()):
            content = self._id_to_bytes(token_id)
            self._bytes[token_id] = content
            self._byte_counts[token_id] = len(content)
        counts[new] = self._byte_counts[ids[new]]
        return counts

    @cached_property
    def _character_counts(self) -> NDArray[np.int32]:
        """How many characters start in each token, by id.

        Counting takes half a second for a large vocabulary, so the result is cached on disk.
        """
        if self._cache:
            counts = self._cache.get("character-counts", kind=bytes, compute=self._count_characters)
        else:
            counts = self._count_characters()
        return np.frombuffer(counts, "<i4")

    def _count_characters(self) -> bytes:
        """Return how many characters start in each token, by id, as little-endian int32 bytes."""
        counts = np.empty(len(self._bytes), "<i4")
        for token_id in range(len(counts)):
            first_bytes = self._id_to_bytes(token_id).translate(None, _UTF8_CONTINUATION_BYTES)
            counts[token_id] = len(first_bytes)
        if self._unk_id is not None:
            counts[self._unk_id] = 1
        return counts.tobytes()
