"""Building blocks for the pre-tokenizer of a tokenizer.json."""

from collections.abc import Iterable
from typing import Any

from tokenmill.tokenizer.files.spec import Spec

# These use look-arounds, because regex engines disagree about the meaning of `^` and `$`.
LINE_START = r"(?<![^\n])"
# A format string, for a pattern that must match the whole text.
WHOLE_TEXT = r"(?<![\s\S]){}(?![\s\S])"

# GPT-2's split pattern, which is built into the ByteLevel stage. It matches a contraction; letters,
# digits or punctuation, each with an optional space in front; or white space.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# One pattern with the effect of two stages: isolating every digit, and then GPT-2's pattern.
DIGITS_THEN_GPT2 = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
)


def split_stage(regex: str) -> Spec:
    """Return a pre-tokenizer stage that makes each match of `regex` a word of its own."""
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def is_always_split(text: str, pre_tokenizer: Any, continuations: Iterable[str]) -> bool:
    """Return True if `pre_tokenizer` cuts inside `text`, whichever of `continuations` follows it.

    `pre_tokenizer` is an object of the `tokenizers` library, and `text` must not be empty. What
    follows matters because a text may be only the start of a word, as `'r` is of `'re`.
    """
    for continuation in continuations:
        _, (_, first_word_end) = pre_tokenizer.pre_tokenize_str(text + continuation)[0]
        if first_word_end >= len(text):
            return False
    return True
