"""Select documents by their length, and check that those selected fit the rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.build.context_limit import context_limit_note
from tokenmill.build.options import RowOptions
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import OptionGroup
from tokenmill.core.quantities import parse_count
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table


class LengthLimits(OptionGroup, frozen=True, kw_only=True):
    """The least and the most tokens in a training document, inclusive. None means no limit."""

    min_tokens: int | None = None
    max_tokens: int | None = None

    @classmethod
    def parse(cls, min_tokens: int | str | None, max_tokens: int | str | None) -> "LengthLimits":
        """Return the limits for `--min-tokens` and `--max-tokens`, which are both inclusive.

        Each is a number, a text such as "8k", or None for no limit. Raises `TokenmillError` if one
        is invalid, or if the least is above the most.
        """
        least = None if min_tokens is None else parse_count("--min-tokens", min_tokens)
        most = None if max_tokens is None else parse_count("--max-tokens", max_tokens)
        if least and most and least > most:
            raise TokenmillError(f"--min-tokens {least} is above --max-tokens {most}. Swap them.")
        return cls(min_tokens=least, max_tokens=most)

    def admit(self, lengths: Table) -> NDArray[np.bool_]:
        """Return whether each of `lengths` is within the limits."""
        is_within: NDArray[np.bool_] = lengths >= (self.min_tokens or 0)
        if self.max_tokens:
            is_within &= lengths <= self.max_tokens
        return is_within


def selected_spans(split: Dataset, limits: LengthLimits, seq_len: int) -> Iterator[Table]:
    """Yield the documents of `split` that `limits` select, as chunks of `SPAN` entries.

    A training document is selected if its length is within `limits`, whatever `seq_len` is.

    Validation keeps its documents, so that losses stay comparable. It loses a document only if that
    is outside `limits`, is longer than the row length `seq_len`, and is also of a kind that is
    never cut: a conversation, a preference pair or a fill-in-the-middle sample.
    """
    for spans in split.document_spans():
        if limits == LengthLimits():
            yield spans
            continue
        lengths = split.document_lengths(spans)
        is_selected = limits.admit(lengths)
        if split.split == "val":
            is_selected |= (lengths <= seq_len) | ~_is_never_cut(split, spans)
        yield spans.compress(is_selected)


def _is_never_cut(split: Dataset, spans: Table) -> NDArray[np.bool_]:
    """Return whether each span is a conversation, a pair or a FIM sample, which must fit a row."""
    shard_is_never_cut = np.array([shard.is_never_cut for shard in split.manifest.shards], np.bool_)
    is_never_cut: NDArray[np.bool_] = shard_is_never_cut[spans["shard"]]
    return is_never_cut


def require_fit(selections: list[tuple[Dataset, LengthLimits]], rows: RowOptions) -> None:
    """Raise `TokenmillError` if `rows` would cut a conversation, a pair or a FIM sample.

    It also raises for preference pairs unless `rows.pack` is "none". `selections` must not be
    empty. Each is a dataset opened on one split, with the limits that select its documents. If the
    rows are too short, the error advises a length that all of those documents fit.
    """
    lengths = [_longest_uncut(split, limits, rows.seq_len) for split, limits in selections]
    longest = max(lengths)
    split, _ = selections[lengths.index(longest)]
    folder = split.folder
    note = context_limit_note(split.load_tokenizer(), longest) if longest > rows.seq_len else ""
    if split.manifest.paired:
        if rows.pack != "none":
            raise TokenmillError(f"{folder} holds pairs, which are not packed. Use --pack none.")
        if longest > rows.seq_len:
            raise TokenmillError(
                f"{folder} has a prompt and answer of {longest:,} tokens. Use --seq-len "
                f"{longest} or more, or run preference again with the shorter length." + note
            )
    elif split.manifest.has_fim:
        if longest and rows.pack == "concat":
            raise TokenmillError(
                f"--pack concat would cut the fill-in-the-middle samples of {folder}. "
                "Use --pack best-fit."
            )
        if longest > rows.seq_len:
            raise TokenmillError(
                f"{folder} has a sample of {longest:,} tokens, and those of --fim are never cut "
                f"in two. Use --seq-len {longest} or more, or build it again with the shorter "
                "length." + note
            )
    elif longest and rows.pack == "concat":
        raise TokenmillError(
            f"--pack concat would cut the conversations of {folder}. Use --pack best-fit."
        )
    elif longest > rows.seq_len:
        raise TokenmillError(
            f"{folder} has a conversation of {longest:,} tokens, and none is ever cut in "
            f"two. Use --seq-len {longest} or more, or run sft again with the shorter length."
            + note
        )


def _longest_uncut(split: Dataset, limits: LengthLimits, seq_len: int) -> int:
    """Return the length in tokens of the split's longest document that must not be cut, or 0.

    Those are conversations, fill-in-the-middle samples, and preference pairs, whose longer side
    counts. A training document counts only if it is within `limits`. A validation document counts
    if it is within `limits` or has at most `seq_len` tokens.
    """
    longest = 0
    if any(shard.is_never_cut for shard in split.manifest.shards):
        for spans in selected_spans(split, limits, seq_len):
            lengths = split.document_lengths(spans[_is_never_cut(split, spans)])
            longest = int(lengths.max(initial=longest))
    return longest
