"""Where a text may be cut, from a paragraph's end down to the gap between grapheme clusters."""

import regex

_CLOSERS = r"""[\p{Close_Punctuation}\p{Final_Punctuation}"']"""
_SPACE = r"[\s--[\xa0\u2007\u202f]]"  # no-break spaces hold their words together
_WIDE_STOP = r"[\p{Sentence_Terminal}--\p{ASCII}]"

# Each pattern's match ends at a cut. Repeats are bounded so that a search stays linear.
_PARAGRAPH = r"\n[ \t\r]{0,80}\n|\r\r|[\f\u2029]"
_LINE = r"[\n\r\v\x85\u2028]"
_SENTENCE = (
    rf"[\p{{Sentence_Terminal}}…]{_CLOSERS}{{0,4}}{_SPACE}{{1,4}}(?![\s\p{{Lowercase}}])"
    rf"|{_WIDE_STOP}{_CLOSERS}{{0,4}}(?![\s\p{{Sentence_Terminal}}]|{_CLOSERS})"
)
# Scripts without spaces have commas, or a mark of their own between words.
_WORD = rf"{_SPACE}|[\u200b\u0f0b[\p{{Terminal_Punctuation}}--\p{{ASCII}}]](?!\s|{_CLOSERS})"
_AFTER_PUNCTUATION = r"[\p{Punctuation}--[\p{Open_Punctuation}\p{Initial_Punctuation}'’]](?=\w)"

_BEST_FIRST = [
    regex.compile(pattern, regex.V1 | regex.REVERSE)
    for pattern in (_PARAGRAPH, _LINE, _SENTENCE, _WORD, _AFTER_PUNCTUATION)
]
_WORD_START = regex.compile(rf"(?:{_WORD})(?=\S)", regex.V1)
_CLUSTER = regex.compile(r"\X")
_CONTEXT = 96


def best_cut(text: str, start: int, earliest: int, latest: int) -> int:
    """The last boundary of the best kind from `earliest` to `latest`, in a piece from `start`.

    Failing that, the last gap between clusters; and `latest` itself if one cluster fills the piece.
    """
    for pattern in _BEST_FIRST:
        region = max(start, earliest - _CONTEXT), latest + 1
        for found in pattern.finditer(text, *region, overlapped=True):
            cut: int = found.end()
            if cut < earliest:
                break
            if cut <= latest and _cluster_around(text, start, cut)[0] == cut:
                return cut
    cut, _ = _cluster_around(text, start, latest)
    return cut if cut > start else latest


def first_start(text: str, start: int, earliest: int, latest: int) -> int:
    """The first word from `earliest` to `latest`, else the first cluster from `earliest` on."""
    for found in _WORD_START.finditer(text, earliest - 1, latest + 1):
        word: int = found.end()
        if _cluster_around(text, start, word)[0] == word:
            return word
    before, after = _cluster_around(text, start, earliest)
    return before if before == earliest else after


def _cluster_around(text: str, start: int, position: int) -> tuple[int, int]:
    """The span of the grapheme cluster that holds `text[position]`, looking back to `start`."""
    pair = text[position - 1 : position + 1]
    if position == len(text) or (pair.isascii() and pair != "\r\n"):
        return position, position + 1
    origin = max(start, position - _CONTEXT)
    # A scan that starts inside a cluster soon falls into step, except in a run of flags.
    if "\U0001f1e6" <= text[origin] <= "\U0001f1ff":
        origin = start
    while True:
        clusters = _CLUSTER.finditer(text[origin : position + _CONTEXT])
        before, after = next(c.span() for c in clusters if origin + c.end() > position)
        if before or origin == start:
            return origin + before, origin + after
        origin = start
