"""Cut a text into slices that each encode within a token limit.

Token positions only suggest where to cut. Every slice is then encoded on its own, and that count
alone decides whether it fits.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.text.boundaries import best_cut, first_start
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.kinds.kind import any_of

# A text with more characters than this for each token of the limit is unlikely to fit, and is
# not encoded whole just to find that out.
_LIKELY_WIDTH = 6
_USUAL_WIDTH = 3.5


class Span(NamedTuple):
    """The piece `text[start:end]`. `tokens` counts the special tokens that the tokenizer adds."""

    start: int
    end: int
    tokens: int


class LimitTooSmallError(TokenmillError):
    """One character alone encodes to more tokens than a piece may have."""


def room_for_text(tokenizer: Tokenizer, max_tokens: int, overlap: int, reserve: int) -> int:
    """Check the options, and return how many tokens of a piece are left for its text."""
    require_range("--max-tokens", max_tokens, 1)
    require_range("--overlap", overlap, 0)
    require_range("--reserve", reserve, 0)
    added = len(tokenizer.prefix_ids) + len(tokenizer.suffix_ids)
    room = max_tokens - reserve - added
    limit = f"--max-tokens {max_tokens}"
    if room != max_tokens:
        limit += f", less {reserve} reserved and {added} that the tokenizer adds,"
    if room < 1:
        raise TokenmillError(f"{limit} leaves no room for text. Raise it, or lower --reserve.")
    if overlap >= room:
        raise TokenmillError(
            f"--overlap {overlap} must be below the limit: {limit} leaves {room} tokens for text."
        )
    return room


@lru_cache(maxsize=8)
def _any_of(tokens: tuple[str, ...]) -> re.Pattern[str] | None:
    """Remembered, because `split_text` makes a splitter for each text."""
    return any_of(tokens) if tokens else None


class Splitter:
    """A text's spans depend on that text and these options alone.

    `added` is how many special tokens the tokenizer puts around each piece.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_tokens: int,
        *,
        overlap: int = 0,
        reserve: int = 0,
        parse_special: bool = False,
    ) -> None:
        self._room = room_for_text(tokenizer, max_tokens, overlap, reserve)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._overlap = overlap
        self._parse_special = parse_special
        self.added = max_tokens - reserve - self._room
        self._specials = _any_of(() if parse_special else tuple(tokenizer.special_tokens))
        fresh = self._room - overlap
        # How many tokens a piece gives up for a better boundary, and the least a last piece gets.
        self._slack = max(fresh // 12, min(fresh // 2, 16))
        self._least_last = max(fresh // 10, min(fresh // 4, 16))

    def split(self, texts: Sequence[str]) -> list[Iterator[Span]]:
        """The spans of each text, found as they are taken. No text may be empty."""
        likely = [i for i, text in enumerate(texts) if len(text) <= _LIKELY_WIDTH * self._room]
        encoded = self._tokenizer.encode_batch(
            [texts[i] for i in likely], parse_special=self._parse_special
        )
        whole = {i: encoded.of(n) for n, i in enumerate(likely)}
        return [self._spans(text, whole.get(i)) for i, text in enumerate(texts)]

    def _encode(self, text: str) -> NDArray[np.uint32]:
        return self._tokenizer.encode_batch([text], parse_special=self._parse_special).ids

    def _count(self, text: str, length: int | None = None) -> int:
        """Other programs parse special tokens by default, so a piece must fit either way."""
        count = len(self._encode(text)) if length is None else length
        if self._specials and self._specials.search(text):
            return max(count, len(self._tokenizer.encode_batch([text], parse_special=True).ids))
        return count

    def _spans(self, text: str, whole: NDArray[np.uint32] | None) -> Iterator[Span]:
        start = covered = 0
        stop, ids = self._look_ahead(text, 0, _USUAL_WIDTH) if whole is None else (len(text), whole)
        while True:
            end, count = self._piece(text, start, covered, stop, ids)
            token_width = (stop - start) / max(len(ids), 1)
            if end > covered:
                yield Span(start, end, count + self.added)
            if end == len(text):
                return
            # Where the overlap leaves no room for the next character, it is given up.
            overlapping = self._overlap and end > covered
            start = self._overlap_start(text, start, end, count) if overlapping else end
            covered = end
            stop, ids = self._look_ahead(text, start, token_width)

    def _look_ahead(
        self, text: str, start: int, token_width: float
    ) -> tuple[int, NDArray[np.uint32]]:
        """Encode far enough to fill a piece, and to see whether only a scrap would be left."""
        wanted = self._room + self._least_last + 8
        size = 0
        while True:
            size = max(int(1.15 * wanted * token_width), size + size // 2 + 1)
            stop = min(start + size, len(text))
            ids = self._encode(text[start:stop])
            if stop == len(text) or len(ids) >= wanted:
                return stop, ids
            token_width = min(size / max(len(ids), 1), 8 * token_width)

    def _piece(
        self, text: str, start: int, covered: int, stop: int, ids: NDArray[np.uint32]
    ) -> tuple[int, int]:
        """The end and token count of the piece from `start`; `ids` are those of up to `stop`."""
        total, target = len(ids), self._room
        if stop == len(text):
            total = self._count(text[start:stop], total)
            if total <= self._room:
                return stop, total
            target = min(target, total - self._least_last)

        if target <= len(ids):
            ends = self._tokenizer.widths.ends(ids, stop - start)
            # A character belongs to the token in which it starts, and may run on past the target.
            straddles = target < len(ids) and ends[target] == ends[target - 1]
            latest = start + int(ends[target - 1]) - int(straddles)
            earliest = max(start + int(ends[max(target - self._slack - 1, 0)]), covered + 1)
            if earliest <= latest < stop:
                end = best_cut(text, start, earliest, latest)
                count = self._count(text[start:end])
                if end > covered and target - self._slack <= count <= target:
                    return end, count
        return self._search(text, start, covered, stop, total, target)

    def _search(
        self, text: str, start: int, covered: int, stop: int, total: int, target: int
    ) -> tuple[int, int]:
        """Find the piece by counting alone, where the estimate was off."""
        size = _longest(lambda n: self._count(text[start : start + n]), stop - start, total, target)
        latest = max(start + size, covered + 1)
        while latest > covered:
            earliest = latest - (latest - start) * self._slack // target
            end = best_cut(text, start, max(earliest, covered + 1), latest)
            if end <= covered:
                break
            count = self._count(text[start:end])
            if count <= self._room:
                return end, count
            latest = end - 1
        if start < covered:
            return covered, 0
        needed = self._max_tokens - self._room + self._count(text[start])
        raise LimitTooSmallError(
            f"--max-tokens {self._max_tokens} is too small for the one character {text[start]!r} "
            f"(U+{ord(text[start]):04X}) at position {start:,}. Raise it to {needed} or more."
        )

    def _overlap_start(self, text: str, start: int, end: int, count: int) -> int:
        """Where the next piece starts: at most `overlap` tokens before `end`, at a word if near."""
        size = _longest(
            lambda n: self._count(text[end - n : end]), end - start, count, self._overlap
        )
        earliest = end - size
        while earliest < end:
            shared = first_start(text, start, earliest, end - 1 - (end - earliest) // 2)
            if shared < end and self._count(text[shared:end]) <= self._overlap:
                return shared
            earliest = shared + 1
        return end


def _longest(count: Callable[[int], int], size: int, total: int, target: int) -> int:
    """A length below `size` whose count is at most `target`, and within 1% of it if possible.

    `total` is `count(size)`. Every other step halves the range, in case the text is very uneven.
    """
    low, low_count, high, high_count = 0, 0, size, max(total, target + 1)
    interpolate = True
    while high - low > 1 and low_count <= target - target // 100:
        before = high - low
        share = (target + 0.5 - low_count) / (high_count - low_count) if interpolate else 0.5
        middle = min(max(low + int(share * before), low + 1), high - 1)
        if (found := count(middle)) <= target:
            low, low_count = middle, found
        else:
            high, high_count = middle, found
        interpolate = not interpolate
    return low
