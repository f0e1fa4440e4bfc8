"""Which tokens an extension may add. Each rule looks at a token's bytes."""

import unicodedata
from collections.abc import Callable
from typing import Any

from tokenmill.vocab.x86 import TELLTALE

Rule = Callable[[bytes], bool]

_LONGEST_WORD = 32
# What might follow a token and pull its last characters into one pre-token, as in `'r` + `e`.
_CONTINUATIONS = ("", "e", "l", "A", "\n")


def _text(token: bytes) -> str:
    return token.decode(errors="ignore")


def has_no_digit(token: bytes) -> bool:
    return not any(map(str.isdigit, _text(token)))


def looks_like_assembly(token: bytes) -> bool:
    return TELLTALE.search(_text(token)) is not None


def stays_in_a_word(token: bytes) -> bool:
    """SentencePiece's habit, since it has no pre-tokenizer: letters, digits or marks, not a mix."""
    word = _text(token).removeprefix(" ")
    classes = {unicodedata.category(character)[0] for character in word}
    within = ({"L", "M"}, {"N"}, {"P", "S"}, {"Z"})
    return len(word) <= _LONGEST_WORD and (
        len(_text(token)) == 1 or any(classes <= c for c in within)
    )


def crosses_a_boundary(pre_tokenizer: Any) -> Rule:
    """A token that the base's pre-tokenizer always cuts can fire only behind the gate."""

    def rule(token: bytes) -> bool:
        text = _text(token)
        return bool(text) and all(
            pre_tokenizer.pre_tokenize_str(text + more)[0][1][1] < len(text)
            for more in _CONTINUATIONS
        )

    return rule
