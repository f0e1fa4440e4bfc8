"""Find the texts that spell a special token, at the cost of searching for just one.

1. One pass over the batch's UTF-8 finds the bytes with which a token starts, usually only `<`.
2. The eight bytes at each such place are compared with the tokens' first eight, as integers.
3. Only a text that passes that is searched for the whole tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.long_texts import LONG_TEXT
from tokenmill.tokenizer.text_batch import TextBatch

_PREFIX_BYTES = 8
# Looking up this many bytes one by one first rules out most HTML tags cheaply.
_BYTES_LOOKED_UP = 4


class SpeltTokenFinder:
    """Finds which of a fixed set of tokens each text of a batch contains."""

    def __init__(self, tokens: Iterable[str]) -> None:
        """Prepare to search for the texts of `tokens`, such as `<|im_end|>`."""
        distinct = set(filter(None, tokens))
        self._longest = max(map(len, distinct), default=0)
        self._tokens_by_prefix: defaultdict[bytes, list[str]] = defaultdict(list)
        for token in distinct:
            self._tokens_by_prefix[token.encode()[:_PREFIX_BYTES]].append(token)
        self._patterns = {prefix: any_of(each) for prefix, each in self._tokens_by_prefix.items()}
        self._first_bytes = {prefix[0] for prefix in self._patterns}

        # For each position in a token, the bytes that some token allows there.
        self._is_allowed = np.zeros((_PREFIX_BYTES, 256), np.bool_)
        self._prefixes_by_length: defaultdict[int, list[int]] = defaultdict(list)
        for prefix in self._patterns:
            self._is_allowed[range(len(prefix)), list(prefix)] = True
            self._is_allowed[len(prefix) :] = True
            self._prefixes_by_length[len(prefix)].append(int.from_bytes(prefix, "little"))

    def find(self, texts: TextBatch) -> dict[int, set[str]]:
        """Return which of this finder's tokens each text contains, by the text's index.

        Texts that contain none are absent from the result.
        """
        found: defaultdict[int, set[str]] = defaultdict(set)
        if not texts.has_text_longer_than(LONG_TEXT):
            for index, token in self._matches(texts):
                found[index].add(token)
            return dict(found)
        # In overlapping slices, so that no huge text is copied whole.
        for index, text in enumerate(texts):
            for start in range(0, len(text), LONG_TEXT):
                window = TextBatch([text[start : start + LONG_TEXT + self._longest]])
                for _, token in self._matches(window):
                    found[index].add(token)
        return dict(found)

    def _matches(self, texts: TextBatch) -> Iterator[tuple[int, str]]:
        """Yield (index of a text, a token in it) once for each such pair, in no particular order.

        A token may be missed where it only occurs inside a longer one that starts the same way.
        """
        for prefix, offsets in self._prefix_offsets(texts):
            tokens = self._tokens_by_prefix[prefix]
            for index in texts.indices_at(offsets):
                if len(tokens) > 1:
                    matches = set(self._patterns[prefix].findall(texts[index]))
                    yield from ((index, token) for token in matches)
                elif tokens[0] in texts[index]:
                    yield index, tokens[0]

    def _prefix_offsets(self, texts: TextBatch) -> Iterator[tuple[bytes, NDArray[np.intp]]]:
        """Yield `(prefix, rising byte offsets)` for each token's prefix in `texts.joined`.

        A prefix is the first eight bytes of a token's UTF-8, or all of a shorter token.
        """
        content = texts.joined.ljust(_PREFIX_BYTES, b"\0")
        array = np.frombuffer(content, np.uint8)
        for first_byte in self._first_bytes:
            offsets = texts.offsets_of_byte(first_byte)
            for position in range(1, _BYTES_LOOKED_UP):
                following = array.take(offsets + position, mode="clip")
                offsets = offsets[self._is_allowed[position].take(following)]
            if not len(offsets):
                continue
            words = _words_at(content, offsets)
            for length, prefixes in self._prefixes_by_length.items():
                starts = words & np.uint64(256**length - 1)
                is_prefix = np.isin(starts, np.array(prefixes, np.uint64))
                for start in np.unique(starts[is_prefix]):
                    yield int(start).to_bytes(length, "little"), offsets[starts == start]


def _words_at(content: bytes, offsets: NDArray[np.intp]) -> NDArray[np.uint64]:
    """Return the eight bytes from each of `offsets` on, as little-endian integers.

    Bytes past the end count as zero. `content` must have at least eight bytes.
    """
    last_offset = len(content) - _PREFIX_BYTES
    words = np.ndarray((last_offset + 1,), "<u8", content, strides=(1,))
    inside = np.minimum(offsets, last_offset)
    shifted: NDArray[np.uint64] = words[inside] >> (8 * (offsets - inside)).astype(np.uint64)
    return shifted
