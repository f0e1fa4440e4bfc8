"""The marker tokens with which code models are trained, and how to find them in a tokenizer."""

from collections.abc import Sequence

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import as_list
from tokenmill.tokenizer import Tokenizer

_CODE_LLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>")
_CODE_LLAMA_END_OF_MIDDLE = "▁<EOT>"

# Each family's tokens that come before the prefix, before the suffix and before the middle.
_FIM_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek-Coder
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _CODE_LLAMA,
)
_OTHER_MARKERS = (
    _CODE_LLAMA_END_OF_MIDDLE,
    "<|fim_pad|>",
    "<fim_pad>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<repo_name>",
    "<file_sep>",
)


def choose_fim_tokens(tokenizer: Tokenizer, chosen: str | Sequence[str] | None) -> list[str]:
    """Return the texts of the prefix, suffix and middle markers: `chosen`, or the tokenizer's own.

    `chosen` has three tokens or ids, as a sequence or separated by commas. Raises `TokenmillError`
    if they are not three tokens of the tokenizer, or if none are chosen and it has no known ones.
    """
    if not chosen:
        return _own_fim_tokens(tokenizer)
    names = as_list(chosen)
    if len(names) == 1:
        names = [name.strip() for name in names[0].split(",")]
    if len(names) != len(_CODE_LLAMA):
        raise TokenmillError(
            f"--fim-tokens takes three tokens, as PREFIX,SUFFIX,MIDDLE, and got {len(names)}. "
            "Give a token that contains a comma by its id."
        )
    return [tokenizer.find_token("--fim-tokens", name) for name in names]


def _own_fim_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the texts of the tokenizer's prefix, suffix and middle markers, in that order.

    They are those of the first known model family of which it has all three. Raises
    `TokenmillError` if there is none.
    """
    for family in _FIM_FAMILIES:
        if all(tokenizer.token_to_id(token) is not None for token in family):
            return list(family)
    additions = " ".join(f"--special '{token}'" for token in _FIM_FAMILIES[0])
    raise TokenmillError(
        f"{tokenizer.name} has no fill-in-the-middle tokens of a known name. Name three of its "
        "tokens with --fim-tokens PREFIX,SUFFIX,MIDDLE, or add them with: "
        f"tokenmill tokenizer extend TOKENIZER -o DIR {additions}"
    )


def end_of_middle_id(tokenizer: Tokenizer, fim_tokens: Sequence[str]) -> int | None:
    """Return the id that the family of `fim_tokens` puts after the middle, if it has its own."""
    if tuple(fim_tokens) == _CODE_LLAMA:
        return tokenizer.token_to_id(_CODE_LLAMA_END_OF_MIDDLE)
    return None


def known_marker_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of all the FIM and repository markers of known names in the tokenizer."""
    tokens = [token for family in (*_FIM_FAMILIES, _OTHER_MARKERS) for token in family]
    return [token_id for token_id in map(tokenizer.token_to_id, tokens) if token_id is not None]


def markers_matched_in_text(tokenizer: Tokenizer) -> frozenset[str]:
    """Return the known markers that any text can produce, as they are added but not special."""
    known = {token for family in (*_FIM_FAMILIES, _OTHER_MARKERS) for token in family}
    return frozenset(known.intersection(tokenizer.added_tokens) - set(tokenizer.special_tokens))
