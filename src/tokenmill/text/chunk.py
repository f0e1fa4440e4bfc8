"""Cut a text into pieces that each encode within a token limit.

For each piece:

1. Encode a *window* of the text that is a little longer than the piece can be.
2. Estimate from the window's tokens where the limit falls, and cut at the best boundary near there.
3. Count the tokens that the piece has on its own. Only that count decides whether it fits, because
   tokens change at a cut. Where a tokenizer is known to keep the tokens before the piece's last
   word, only the rest is encoded again. Otherwise the whole piece is.
4. If the piece does not fit, search for the longest one that does by counting alone.

Every function here that returns a `Search` is a generator, in which `ids = yield text` encodes a
text. That lets the searches in different texts share their calls to the tokenizer: see `lockstep`.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.text.boundaries import best_cut, first_word_start
from tokenmill.text.lockstep import Search, run_in_lockstep
from tokenmill.tokenizer import Encoded, Tokenizer
from tokenmill.tokenizer.byte_table import TokenEnds
from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.word_ends import last_word_end

# A text with more characters than this for each token of the limit is unlikely to fit, and is
# not encoded whole just to find that out.
_MOST_LIKELY_CHARACTERS_PER_TOKEN = 6
_USUAL_CHARACTERS_PER_TOKEN = 3.5


class Span(NamedTuple):
    """The piece `text[start:end]`. `tokens` includes the special tokens that the tokenizer adds."""

    start: int
    end: int
    tokens: int


class LimitTooSmallError(TokenmillError):
    """One character alone encodes to more tokens than a piece may have.

    Attributes:
        text_index: Which of the texts given to `Splitter.split` has that character.
    """

    text_index = 0


class _Window(NamedTuple):
    """The `ids` of `text[start:end]`, in which the piece that begins at `start` is looked for."""

    start: int
    end: int
    ids: NDArray[np.uint32]


def room_for_text(tokenizer: Tokenizer, max_tokens: int, overlap: int, reserve: int) -> int:
    """Return how many of a piece's `max_tokens` are left for its text.

    The rest go to `reserve` and to the special tokens that the tokenizer adds. Raises
    `TokenmillError` if an option is out of range, or if no more than `overlap` are left.
    """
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


# Cached, because `split_text` makes a splitter for each text.
@lru_cache(maxsize=8)
def _pattern_for(tokens: tuple[str, ...]) -> re.Pattern[str] | None:
    """Return a pattern that matches any of `tokens`, or None if there are none."""
    return any_of(tokens) if tokens else None


class Splitter:
    """Finds the pieces of texts. A text's pieces depend only on that text and on the options.

    Attributes:
        added: How many special tokens the tokenizer puts around each piece.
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
        """Prepare to cut texts into pieces of at most `max_tokens` tokens.

        That limit includes the special tokens that the tokenizer adds, and `reserve` tokens that
        are left free. Consecutive pieces share up to `overlap` tokens. With `parse_special`, text
        that spells a special token counts as that token. Raises `TokenmillError` if no more than
        `overlap` tokens are left for text.
        """
        self._room = room_for_text(tokenizer, max_tokens, overlap, reserve)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._overlap = overlap
        self._parse_special = parse_special
        self.added = max_tokens - reserve - self._room
        plain_specials = () if parse_special else tuple(tokenizer.special_tokens)
        self._special_tokens = _pattern_for(plain_specials)
        new_tokens = self._room - overlap
        # How many tokens a piece may give up to end at a better boundary.
        self._slack = max(new_tokens // 12, min(new_tokens // 2, 16))
        # The cut before a text's last piece moves earlier if that piece would have fewer tokens.
        self._shortest_last_piece = max(new_tokens // 10, min(new_tokens // 4, 16))

    def split(self, texts: Sequence[str]) -> list[list[Span]]:
        """Return the pieces of each text. No text may be empty. Many texts at once are faster.

        A piece is `(start, end, tokens)`: its character offsets, and its number of tokens including
        the special ones that the tokenizer adds.

        Raises:
            LimitTooSmallError: One character alone exceeds the limit. The error is about the first
                of the `texts` that has such a character.
        """
        longest_likely_to_fit = _MOST_LIKELY_CHARACTERS_PER_TOKEN * self._room
        short = [index for index, text in enumerate(texts) if len(text) <= longest_likely_to_fit]
        encoded = self._encode_batch([texts[index] for index in short])
        ids_by_index = {index: encoded.of(number) for number, index in enumerate(short)}

        searches = [
            self._spans_or_error(text, ids_by_index.get(index)) for index, text in enumerate(texts)
        ]
        pieces_of_texts = []
        for index, result in enumerate(run_in_lockstep(searches, self._encode_batch)):
            if isinstance(result, LimitTooSmallError):
                result.text_index = index
                raise result
            pieces_of_texts.append(result)
        return pieces_of_texts

    def _encode_batch(self, texts: list[str]) -> Encoded:
        return self._tokenizer.encode_batch(texts, parse_special=self._parse_special)

    def _count(self, text: str) -> Search[int]:
        """Count the tokens in `text`.

        If it contains the text of a special token, it is counted both with that token parsed and as
        plain text. The larger count is returned.
        """
        ids = yield text
        return max(len(ids), self._count_if_parsed(text))

    def _count_if_parsed(self, text: str) -> int:
        """Return the number of tokens in `text` if the special tokens that it spells are parsed.

        Other programs parse them by default, so a piece must fit either way. Returns 0 if the text
        spells no special token, or if the splitter parses them anyway.
        """
        if self._special_tokens and self._special_tokens.search(text):
            return len(self._tokenizer.encode_batch([text], parse_special=True).ids)
        return 0

    def _spans_or_error(
        self, text: str, all_ids: NDArray[np.uint32] | None
    ) -> Search[list[Span] | LimitTooSmallError]:
        """Return the pieces of `text`, or a `LimitTooSmallError` if one character does not fit.

        The error is returned and not raised, so that the batch's other texts are still searched.
        """
        try:
            return (yield from self._spans(text, all_ids))
        except LimitTooSmallError as error:
            return error

    def _spans(self, text: str, all_ids: NDArray[np.uint32] | None) -> Search[list[Span]]:
        """Return the pieces of the non-empty `text` in order, each as `(start, end, tokens)`.

        The offsets are in characters, and `tokens` includes the special ones that the tokenizer
        adds. `all_ids` are the whole text's ids without those, or None if it has not been encoded.
        Raises `LimitTooSmallError` at a character that alone exceeds the limit.
        """
        if all_ids is None:
            window = yield from self._window_at(text, 0, _USUAL_CHARACTERS_PER_TOKEN)
        else:
            window = _Window(0, len(text), all_ids)
        spans = []
        covered = 0
        while True:
            end, count = yield from self._piece(text, window, covered)
            has_new_text = end > covered
            if has_new_text:
                spans.append(Span(window.start, end, count + self.added))
            if end == len(text):
                return spans
            # Where the overlap left no room for new text, the piece is tried again without it.
            next_start = end
            if self._overlap and has_new_text:
                next_start = yield from self._overlap_start(text, window.start, end, count)
            covered = end
            characters_per_token = (window.end - window.start) / max(len(window.ids), 1)
            window = yield from self._window_at(text, next_start, characters_per_token)

    def _window_at(self, text: str, start: int, characters_per_token: float) -> Search[_Window]:
        """Encode `text` from the character `start` on, a little further than one piece can reach.

        Returns `(start, end, ids)` for the slice that was encoded, which stops early at the end of
        the text. `characters_per_token` is a first guess, and the slice grows if it was too low.
        """
        wanted_tokens = self._room + self._shortest_last_piece + 8
        size = 0
        while True:
            size = max(int(1.15 * wanted_tokens * characters_per_token), size + size // 2 + 1)
            end = min(start + size, len(text))
            ids = yield text[start:end]
            if end == len(text) or len(ids) >= wanted_tokens:
                return _Window(start, end, ids)
            characters_per_token = min(size / max(len(ids), 1), 8 * characters_per_token)

    def _piece(self, text: str, window: _Window, covered: int) -> Search[tuple[int, int]]:
        """Return the end and the token count of the piece that begins where `window` does.

        `window` is a slice of `text` with its ids, from `_window_at`. The end is a character
        offset, and the count excludes the special tokens that the tokenizer adds. `covered` is the
        end of the previous piece, or 0. An end of `covered` means that the overlap left no room for
        new text. Raises `LimitTooSmallError` if not even the first character fits.
        """
        start, window_end, ids = window
        window_tokens = len(ids)
        target = self._room
        if window_end == len(text):
            window_tokens = max(window_tokens, self._count_if_parsed(text[start:]))
            if window_tokens <= self._room:
                return window_end, window_tokens
            target = min(target, window_tokens - self._shortest_last_piece)

        if target <= len(ids):
            token_ends = self._tokenizer.byte_table.token_ends(ids, window_end - start)
            offsets = token_ends.offsets
            latest = start + int(offsets[target - 1])
            # A character belongs to the token in which it starts, and may run on past the target.
            if target < len(ids) and offsets[target] == offsets[target - 1]:
                latest -= 1
            earliest = start + int(offsets[max(target - self._slack - 1, 0)])
            earliest = max(earliest, covered + 1)
            if earliest <= latest < window_end:
                end = best_cut(text, start, earliest, latest)
                count = yield from self._count_prefix(text, window, token_ends, end)
                if end > covered and target - self._slack <= count <= target:
                    return end, count
        return (yield from self._piece_by_counting(text, window, covered, window_tokens, target))

    def _count_prefix(
        self, text: str, window: _Window, token_ends: TokenEnds, end: int
    ) -> Search[int]:
        """Count the tokens in `text[window.start : end]`, reusing the window's ids where possible.

        `token_ends` are those of the window's ids, and `end` must lie within the window. With most
        byte-level tokenizers, a cut cannot change the tokens before the last word end in front of
        it (see `tokenizer.word_ends`), so those are counted in the window.
        """
        piece = text[window.start : end]
        can_reuse_tokens = (
            self._tokenizer.file_kind.splits_at_word_ends
            # If nothing was normalized or dropped, the tokens' offsets are exact.
            and token_ends.add_up
            and unicodedata.is_normalized("NFC", text[window.start : window.end])
        )
        word_end = last_word_end(piece) if can_reuse_tokens else None
        if word_end is None:
            return (yield from self._count(piece))

        # With "right", a token that holds only the later bytes of a letter stays with that letter.
        tokens_before = int(token_ends.offsets.searchsorted(word_end, "right"))
        ids_after = yield piece[word_end:]
        return max(tokens_before + len(ids_after), self._count_if_parsed(piece))

    def _piece_by_counting(
        self, text: str, window: _Window, covered: int, window_tokens: int, target: int
    ) -> Search[tuple[int, int]]:
        """Find where the piece that starts at `window.start` ends, by encoding trial slices.

        Returns its end as a character offset, and its token count without added special tokens.
        `window_tokens` is the count of the whole window, and `target` the count to aim for.
        `covered` is the end of the previous piece, and `(covered, 0)` means that the overlap left
        no room for new text. Raises `LimitTooSmallError` if not even the first character fits.
        """
        start = window.start
        size = yield from _longest_within(
            lambda length: self._count(text[start : start + length]),
            window.end - start,
            window_tokens,
            target,
        )
        latest = max(start + size, covered + 1)
        while latest > covered:
            earliest = latest - (latest - start) * self._slack // target
            end = best_cut(text, start, max(earliest, covered + 1), latest)
            if end <= covered:
                break
            count = yield from self._count(text[start:end])
            if count <= self._room:
                return end, count
            latest = end - 1
        if start < covered:
            return covered, 0
        character_tokens = yield from self._count(text[start])
        needed = self._max_tokens - self._room + character_tokens
        raise LimitTooSmallError(
            f"--max-tokens {self._max_tokens} is too small for the one character {text[start]!r} "
            f"(U+{ord(text[start]):04X}) at position {start:,}. Raise it to {needed} or more."
        )

    def _overlap_start(self, text: str, start: int, end: int, count: int) -> Search[int]:
        """Return where the piece after `text[start:end]`, which has `count` tokens, is to begin.

        That is at most `overlap` tokens before `end`, and at the start of a word if one is near. It
        is a character offset, which is `end` itself if nothing fits in the overlap.
        """
        size = yield from _longest_within(
            lambda length: self._count(text[end - length : end]), end - start, count, self._overlap
        )
        earliest = end - size
        while earliest < end:
            halfway = end - 1 - (end - earliest) // 2
            next_start = first_word_start(text, start, earliest, halfway)
            if next_start >= end:
                break
            shared_tokens = yield from self._count(text[next_start:end])
            if shared_tokens <= self._overlap:
                return next_start
            earliest = next_start + 1
        return end


def _longest_within(
    count: Callable[[int], Search[int]], size: int, total: int, target: int
) -> Search[int]:
    """Search for the greatest length below `size` whose `count` is at most `target`.

    `count` gives the tokens in a slice of that many characters, and `total` is `count(size)`, which
    need not exceed `target`. The search stops once a count is within 1% of `target`. The result is
    0 if no length fits.

    Steps alternate between interpolation and bisection, in case the text is very uneven.
    """
    low = 0
    low_count = 0
    high = size
    high_count = max(total, target + 1)
    interpolate = True
    while high - low > 1 and low_count <= target - target // 100:
        share = (target + 0.5 - low_count) / (high_count - low_count) if interpolate else 0.5
        middle = min(max(low + int(share * (high - low)), low + 1), high - 1)
        middle_count = yield from count(middle)
        if middle_count <= target:
            low, low_count = middle, middle_count
        else:
            high, high_count = middle, middle_count
        interpolate = not interpolate
    return low
