"""Normalize the arguments that several tokenizer commands take."""

from collections.abc import Sequence


def without_repeats(texts: Sequence[str]) -> list[str]:
    """Return the first occurrence of each text, in order."""
    return list(dict.fromkeys(texts))
