"""A tokenizer in the form that a fast engine loads, and the workloads that decide the engine."""

from typing import Literal

import msgspec

# How much a job has to encode, and where. This decides which engine finishes first.
# - `tiny`: So little that the reference is done before another engine has loaded.
# - `divided`: Divided among processes, or little enough that loading takes much of the time. This
#   suits gigatoken, which loads sooner.
# - `undivided`: Any amount in one process, where only fastokens' own threads can use the cores.
Workload = Literal["tiny", "divided", "undivided"]

DummyPrefix = Literal["never", "first", "always"]


class FastSpec(msgspec.Struct, frozen=True):
    """A tokenizer rewritten for one fast engine, with the work that is left to `FastEngine`.

    Attributes:
        content: A tokenizer.json, or a tiktoken rank file if `tiktoken_scheme` is set.
        engine: The library that loads `content`.
        dummy_prefix: Whether to put a space before each text that is not empty. `first` means
            unless the text starts with a space or an added token, as in Metaspace's scheme.
        first_placeholder_id: The first of the made-up ids that stand for several real ones.
        placeholder_expansions: The real ids for each made-up id, in order.
        fallback: The complete tokenizer, if `content` lacks some rare tokens for the sake of speed.
        fallback_marker_id: A made-up id, which shows that a line must be encoded by `fallback`.
        line_continuations: The characters that follow a newline inside some token. For `fallback`,
            a line that starts with one of them is kept together with the line before it.
        divider_id: For gigatoken, the made-up id of the `DIVIDER` between texts.
        needs_nfc: For gigatoken, whether texts must first be normalized to NFC.
        swaps_punctuation: For gigatoken, whether texts must first go through `swap_punctuation`.
        tiktoken_scheme: For a rank file, gigatoken's name for the split pattern.
        added_token_ids: For a rank file, the id of each added token.
    """

    content: bytes
    engine: Literal["fastokens", "gigatoken"] = "fastokens"
    dummy_prefix: DummyPrefix = "never"
    first_placeholder_id: int = 0
    placeholder_expansions: list[list[int]] = []
    fallback: "FastSpec | None" = None
    fallback_marker_id: int = 0
    line_continuations: str = ""
    divider_id: int = 0
    needs_nfc: bool = False
    swaps_punctuation: bool = False
    tiktoken_scheme: str | None = None
    added_token_ids: dict[str, int] = {}
