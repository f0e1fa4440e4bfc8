"""Lines that the summaries of `tokenizer train`, `merge` and `extend` share."""

from collections.abc import Sequence

from tokenmill.sources.records import RecordCounts


def growth_line(output: str, base_vocab_size: int, new_tokens: int, vocab_size: int) -> str:
    return (
        f"Wrote {output}: {base_vocab_size:,} tokens and {new_tokens:,} new ones make "
        f"{vocab_size:,}."
    )


def input_line(records: RecordCounts, bytes_read: int, bytes_sampled: int) -> str:
    read = (
        f"Read {records.read:,} records ({records.rejected:,} rejected) with {bytes_read:,} bytes"
    )
    if bytes_sampled == bytes_read:
        return f"{read} of text."
    return f"{read} of text, and sampled {bytes_sampled:,}; --sample-mb sets how much."


def check_lines(general_text: str, changed: float | None, libraries: Sequence[str]) -> list[str]:
    checked = f"Read back and checked with {', '.join(libraries)}."
    if changed is None:
        return [checked]
    return [f"Tokens changed in {general_text}: {changed:.3%}.", checked]
