"""Summaries of `tokenizer train`, `merge` and `extend`."""

from tokenmill.vocab.extension import ExtendSummary
from tokenmill.vocab.merging import MergeSummary
from tokenmill.vocab.training import TrainSummary


def show_trained(summary: TrainSummary) -> str:
    return (
        f"Wrote {summary.output}: a {summary.kind} tokenizer of {summary.vocab_size:,} tokens.\n"
        f"Special tokens: {' '.join(summary.special_tokens)}\n{_input(summary)}"
    )


def show_merged(summary: MergeSummary) -> str:
    lines = [_growth(summary)]
    if summary.unreachable:
        pieces = " ".join(summary.unreachable[:50]) + (" ..." if summary.unreachable[50:] else "")
        lines.append(f"{len(summary.unreachable):,} of them can never be produced: {pieces}")
    return "\n".join(lines + _assurances(summary))


def show_extended(summary: ExtendSummary) -> str:
    lines = [_growth(summary), _input(summary)]
    if summary.line_coverage is not None:
        lines.append(f"{summary.line_coverage:.1%} of the lines have the domain's form.")
    if held := summary.held_out:
        lines.append(
            f"On {held.bytes:,} held-out bytes: {held.base_tokens:,} tokens become "
            f"{held.tokens:,}, a saving of {held.saving:.1%}."
        )
    else:
        lines.append("No text was held out, so no saving is reported. Give more, or raise --val.")
    return "\n".join(lines + _assurances(summary))


def _growth(summary: ExtendSummary | MergeSummary) -> str:
    return (
        f"Wrote {summary.output}: {summary.base_vocab_size:,} tokens and "
        f"{summary.new_tokens:,} new ones make {summary.vocab_size:,}."
    )


def _input(summary: ExtendSummary | TrainSummary) -> str:
    records = summary.records
    read = (
        f"Read {records.read:,} records ({records.rejected:,} rejected) "
        f"with {summary.bytes_read:,} bytes of text"
    )
    if summary.bytes_sampled == summary.bytes_read:
        return f"{read}."
    return f"{read}, and sampled {summary.bytes_sampled:,}; --sample-mb sets how much."


def _assurances(summary: ExtendSummary | MergeSummary) -> list[str]:
    lines = [f"Read back and checked with {', '.join(summary.checked_with)}."]
    if summary.changed is not None:
        lines.insert(0, f"Tokens changed in {summary.general_text}: {summary.changed:.3%}.")
    return lines
