"""Find the positions that no token of a byte-level tokenizer can span or look across.

A *word end* is the position between a letter and a following space, line end, or punctuation mark
such as a comma. With a known split pattern, a text that is cut at a word end has the same ids as
its two halves have when each is encoded alone, because of three facts:

1. In each of `split_patterns.PATTERNS`, a match that holds a letter goes on only with letters,
   combining marks or an apostrophe. So a match ends at a word end, as it would at the text's end.
2. No pattern looks behind, and none looks ahead past a letter. So the matches on one side of a word
   end do not depend on the other side. The model then encodes each match on its own.
3. NFC never joins one of those spaces or punctuation marks to the character before it.
"""

import unicodedata

import regex

from tokenmill.tokenizer.files.pretokenizers import split_stage
from tokenmill.tokenizer.files.spec import Spec, pretokenizer_stages
from tokenmill.tokenizer.files.split_patterns import PATTERNS

# `\p{L}` would not do, since the tokenizer's regex library may be too old to know a new letter.
# These are letters in every version of Unicode since 3.2.
_LETTERS = (
    "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u017f"  # Latin
    "\u03b1-\u03c9"  # Greek
    "\u0410-\u044f"  # Cyrillic
    "\u05d0-\u05ea"  # Hebrew
    "\u0621-\u063a\u0641-\u064a"  # Arabic
    "\u0905-\u0939"  # Devanagari
    "\u0e01-\u0e2e"  # Thai
    "\u3041-\u3096\u30a1-\u30fa"  # hiragana and katakana
    "\u4e00-\u9fa5"  # Chinese characters
    "\uac00-\ud7a3"  # Hangul
)
_AFTER_A_WORD = ' \t\r\n.,;:()"，。、'

_WORD_END = regex.compile(f"[{_LETTERS}][{_AFTER_A_WORD}]", regex.REVERSE)

_KNOWN_SPLIT_STAGES = [split_stage(pattern) for pattern in PATTERNS.values()]
# With one of these flags, an added token's match depends on the text around it.
_CONTEXT_FLAGS = ("lstrip", "rstrip", "single_word")


def last_word_end(text: str) -> int | None:
    """Return the character offset of the last word end inside `text`, or None if it has none."""
    match = _WORD_END.search(text)
    return match.start() + 1 if match else None


def always_splits_at_word_ends(pre_tokenizer: Spec | None, added_tokens: list[Spec]) -> bool:
    """Return True if the text on each side of a word end is certain to be encoded independently.

    The arguments are those parts of a tokenizer.json. The caller must also check that the tokenizer
    adds no prefix space, and has no normalizer other than NFC. False only means that it is unknown.
    """
    if any(map(_may_cross_a_word_end, added_tokens)):
        return False

    # A stage that isolates digits cuts in more places, and never looks past a letter.
    stages = [stage for stage in pretokenizer_stages(pre_tokenizer) if stage["type"] != "Digits"]
    stage_types = [stage["type"] for stage in stages]
    if stage_types == ["ByteLevel"]:
        has_gpt2_pattern: bool = stages[0].get("use_regex", True)
        return has_gpt2_pattern
    if stage_types == ["Split", "ByteLevel"]:
        return stages[0] in _KNOWN_SPLIT_STAGES
    return False


def _may_cross_a_word_end(added_token: Spec) -> bool:
    """Return True if an entry of `added_tokens` may match across a word end, or look across one.

    A word end lies between a letter and a following space or punctuation mark, as in `a, b`.
    """
    content = added_token["content"]
    if any(added_token.get(flag) for flag in _CONTEXT_FLAGS):
        return True
    # The normalizer may be applied to the token too, which then matches other text than its own.
    if not unicodedata.is_normalized("NFC", content):
        return True
    return last_word_end(content) is not None
