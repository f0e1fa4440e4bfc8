"""Rules that say which tokens an extension may add.

A rule takes a candidate token's bytes, and returns True to allow the token. `Domain` chooses the
rules that apply. Those for assembly are in `listings/x86_tokens.py`.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from tokenmill.tokenizer.files.pretokenizers import is_always_split

TokenRule = Callable[[bytes], bool]

# Text that could be part of an ordinary sentence.
_PROSE = re.compile(
    r"""
    (?: [^\W\d_]                                # a letter
      | [\s.,;:!?'"()*’‘“”—–-]                  # white space or a sentence's punctuation
      | (?<![\w.:-])\d{1,4}(?![\w:-]|\.\d)      # a short number that is no part of a date or id
    )*
    """,
    re.VERBOSE,
)
# Words joined by punctuation without a space, as in `pool.get(Pool`, which prose does not have.
_JOINED_WORDS = re.compile(r"[a-z][.:(][A-Za-z]")
# The fewest characters in a distinctive token: in any, and in one that reads as prose.
_MIN_DISTINCTIVE_LENGTH = 6
_MIN_PHRASE_LENGTH = 24

_MAX_WORD_LENGTH = 32
# The Unicode categories that may share a word: letters with their accents, digits, punctuation with
# symbols, and spaces.
_CATEGORY_GROUPS = ({"L", "M"}, {"N"}, {"P", "S"}, {"Z"})

# What might follow a token and pull its last characters into one pre-token, as in `'r` + `e`.
_CONTINUATIONS = ("", "e", "l", "A", "\n")


def has_no_digit(token: bytes) -> bool:
    """Return True if the token has no digit, in any script."""
    return not any(map(str.isdigit, token.decode(errors="ignore")))


def has_no_match(pattern: Any) -> TokenRule:
    """Return a function that is True for token bytes in which `pattern` finds no match.

    `pattern` is a compiled `str` pattern of `re` or `regex`. Empty matches do not count, and bytes
    that are not valid UTF-8 are skipped.
    """

    def rule(token: bytes) -> bool:
        return not any(match[0] for match in pattern.finditer(token.decode(errors="ignore")))

    return rule


def is_distinctive(token: bytes) -> bool:
    """Return True if the token is unlikely to occur outside its domain.

    Without the white space at its ends, it must have at least 6 characters, with a letter or a
    digit among them. If it reads as prose it needs 24. Otherwise it must have more than just
    letters and digits.
    """
    text = token.decode(errors="ignore").strip()
    if len(text) < _MIN_DISTINCTIVE_LENGTH or not any(map(str.isalnum, text)):
        return False
    if _PROSE.fullmatch(text) and not _JOINED_WORDS.search(text):
        return len(text) >= _MIN_PHRASE_LENGTH
    return not text.isalnum()


def stays_in_a_word(token: bytes) -> bool:
    """Return True if the token, after a leading space, is short and has one class of character.

    Short means at most 32 characters. The classes are letters, digits, punctuation with symbols,
    and spaces. A single character always passes. SentencePiece trains with such a rule, because its
    models have no pre-tokenizer that would keep merges within words.
    """
    text = token.decode(errors="ignore")
    if len(text) == 1:
        return True
    word = text.removeprefix(" ")
    if len(word) > _MAX_WORD_LENGTH:
        return False
    categories = {unicodedata.category(character)[0] for character in word}
    return any(categories <= group for group in _CATEGORY_GROUPS)


def crosses_a_boundary(pre_tokenizer: Any) -> TokenRule:
    """Return a function that is True for token bytes that `pre_tokenizer` would always split.

    `pre_tokenizer` is the base tokenizer's, as an object of the `tokenizers` library. Such a token
    can occur only in the lines that the extended tokenizer keeps whole, so other text keeps its
    ids.
    """

    def rule(token: bytes) -> bool:
        """Return True if the base's pre-tokenizer splits this token, whatever text follows it."""
        text = token.decode(errors="ignore")
        return bool(text) and is_always_split(text, pre_tokenizer, _CONTINUATIONS)

    return rule
