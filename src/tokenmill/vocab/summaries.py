"""Text that the summaries of the tokenizer commands share."""

from collections.abc import Sequence

from tokenmill.sources.accounting import RecordCounts


def growth_line(output: str, *, base_vocab_size: int, new_tokens: int, vocab_size: int) -> str:
    """Return the line that says which folder was written, and how its vocabulary has grown."""
    return (
        f"Wrote {output}: {base_vocab_size:,} tokens and {new_tokens:,} new ones make "
        f"{vocab_size:,}."
    )


def input_line(records: RecordCounts, bytes_read: int, bytes_sampled: int) -> str:
    """Return a summary's line on how many records and bytes were read, and how many sampled.

    The sample is only mentioned if `bytes_sampled` differs from `bytes_read`.
    """
    read = (
        f"Read {records.read:,} records ({records.rejected:,} rejected) with {bytes_read:,} bytes"
    )
    if bytes_sampled == bytes_read:
        return f"{read} of text."
    return f"{read} of text, and sampled {bytes_sampled:,}; --sample-mb sets how much."


def check_lines(text_name: str, changed: float | None, libraries: Sequence[str]) -> list[str]:
    """Return the lines that say how a new tokenizer was checked.

    `changed` is the share of tokens that change in the general text called `text_name`, or None if
    that was not measured. `libraries` are those that read the tokenizer back.
    """
    checked = f"Read back and checked with {', '.join(libraries)}."
    if changed is None:
        return [checked]
    return [f"Tokens changed in general text ({text_name}): {changed:.3%}.", checked]


def first_tokens(tokens: Sequence[str], limit: int) -> str:
    """Join the first `limit` tokens with spaces, and end with an ellipsis if there are more."""
    shown = " ".join(tokens[:limit])
    return f"{shown} ..." if len(tokens) > limit else shown
