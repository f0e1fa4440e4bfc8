"""The regular expressions with which byte-level tokenizers split text into words.

A tiktoken rank file or a merges.txt does not include its pattern, so the user names one.
"""

import re
from collections.abc import Sequence

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.files.pretokenizers import GPT2, is_always_split

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# White space up to its last line end; or all but the space before a word; or any white space.
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WHITE_SPACE_AT_END = r"\s+(?![\s\S])"
# The optional space or punctuation mark that starts a word.
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"


def _cl100k_style(digits: str, white_space: str = _WHITE_SPACE) -> str:
    """Return a pattern that keeps consecutive letters together, and groups digits by `digits`."""
    word = rf"{_WORD_LEAD}\p{{L}}+"
    punctuation = rf"{_PUNCTUATION}[\r\n]*"
    return "|".join([_CONTRACTIONS, word, digits, punctuation, white_space])


def _o200k_style(*, letter_filter: str = "", after_punctuation: str = "") -> str:
    """Return a regex that splits text into words as OpenAI's o200k tokenizer does.

    A new word also starts where lower case turns into upper case.

    Args:
        letter_filter: An intersection such as `&&[^a]`, appended inside the classes of letters.
        after_punctuation: The characters, besides line ends, that join preceding punctuation.
    """
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{letter_filter}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{letter_filter}]"
    lower_case_word = rf"{_WORD_LEAD}{upper}*{lower}+{_CONTRACTIONS}?"
    upper_case_word = rf"{_WORD_LEAD}{upper}+{lower}*{_CONTRACTIONS}?"
    punctuation = rf"{_PUNCTUATION}[\r\n{after_punctuation}]*"
    return "|".join([lower_case_word, upper_case_word, r"\p{N}{1,3}", punctuation, _WHITE_SPACE])


PATTERNS = {
    "gpt2": GPT2,
    # tiktoken's own cl100k keeps the white space at a text's end together; Llama 3's does not.
    "cl100k": _cl100k_style(r"\p{N}{1,3}", white_space=f"{_WHITE_SPACE_AT_END}|{_WHITE_SPACE}"),
    "llama3": _cl100k_style(r"\p{N}{1,3}"),
    "o200k": _o200k_style(after_punctuation="/"),
    "qwen2": _cl100k_style(r"\p{N}"),
    "nanochat": _cl100k_style(r"\p{N}{1,2}"),
    "kimi": r"[\p{Han}]+|" + _o200k_style(letter_filter=r"&&[^\p{Han}]"),
}
_PATTERN_ALIASES = {"r50k": "gpt2", "p50k": "gpt2"}

# One element of a regular expression. Escapes and classes are matched whole, so that a `$` or a
# brace inside one is left alone.
_REGEX_ELEMENT = r"""
    (?P<atom>
        \\[pP]\{[^}]*\}                         # a Unicode property
      | \\.                                     # another escape
      | \[\^?(?:\\.|\[[^\]]*\]|[^\]\\])*\]      # a character class, perhaps with inner ones
      | [^$(){}]                                # a single character
    )
    (?:(?P<count>\{\d*,?\d*\})\+)?              # a possessive count, such as {1,3}+
  | \$
"""

_TOKENS_SAMPLED = 4000
_TOLERATED_SHARE_OF_SPLIT_TOKENS = 0.002
# A token may be only the start of a word, as `'r` is of `'re` and `'l` is of `'ll`.
_WORD_ENDINGS = ("", "e", "l")


def pattern_name(given: str) -> str | None:
    """Return the key in `PATTERNS` for a name such as `cl100k_base`, or None if it has none."""
    name = given.lower().removesuffix("_base")
    return name if name in PATTERNS else _PATTERN_ALIASES.get(name)


def from_tiktoken_regex(regex: str) -> str:
    """Translate a tiktoken split pattern so that `tokenizers` splits in the same places.

    Two things mean something else in `tokenizers`. There, `$` matches at the end of every line, and
    `{1,3}+` repeats the repetition instead of being possessive.
    """

    def translate(element: re.Match[str]) -> str:
        if element["atom"] and element["count"]:
            return f"(?>{element['atom']}{element['count']})"
        if element[0] == "$":
            return r"(?![\s\S])"
        return element[0]

    return re.sub(_REGEX_ELEMENT, translate, regex, flags=re.VERBOSE)


def token_contradicting_pattern(regex: str, tokens: Sequence[bytes]) -> str | None:
    """Return a token that shows that a vocabulary was not trained with the split pattern `regex`.

    BPE never merges across a split, so the right pattern leaves nearly all tokens whole. `tokens`
    has the bytes of each token, and a sample of a few thousand is tested.

    Returns:
        The text of a token that `regex` always splits, or None if there are few or no such tokens.

    Raises:
        TokenmillError: `regex` is not a valid regular expression.
    """
    from tokenizers import Regex, pre_tokenizers

    try:
        splitter = pre_tokenizers.Split(Regex(regex), "isolated")
    except Exception as error:  # The library raises plain Exception.
        raise TokenmillError(
            f"--pattern is neither a regular expression ({error}) nor one of {', '.join(PATTERNS)}."
        ) from None

    step = max(len(tokens) // _TOKENS_SAMPLED, 1)
    decoded = [token.decode(errors="replace") for token in tokens[::step]]
    texts = [text for text in decoded if "\ufffd" not in text]
    split_texts = [
        text for text in texts if text.strip() and is_always_split(text, splitter, _WORD_ENDINGS)
    ]
    if len(split_texts) > _TOLERATED_SHARE_OF_SPLIT_TOKENS * len(texts):
        return split_texts[0]
    return None
