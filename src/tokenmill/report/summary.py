"""A dataset's summary in the terminal."""

from typing import TYPE_CHECKING

from tokenmill.jobs.summary import DatasetSummary
from tokenmill.records import RecordCounts
from tokenmill.report.table import table
from tokenmill.tokenizer.engines import FAST_ENGINE

if TYPE_CHECKING:
    from tokenmill.jobs.verify import Verified


def record_counts(counts: RecordCounts) -> str:
    line = f"{counts.read:,} read, {counts.kept:,} kept, {counts.rejected:,} rejected"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.reasons.items())
    return f"{line} ({reasons})" if reasons else line


def engine_line(name: str, checked_share: float) -> str:
    if FAST_ENGINE not in name:
        return f"{name}, the reference"
    return f"{name}, {checked_share:.2%} of the text checked against the reference"


def split_table(summary: DatasetSummary) -> list[tuple[object, ...]]:
    splits = [
        (name, split.documents, split.tokens, split.trained_tokens, split.rows, padding)
        for name, split in sorted(summary.splits.items())
        for padding in [f"{split.padding / max(split.rows * summary.seq_len, 1):.2%}"]
    ]
    return [("split", "documents", "tokens", "trained", "rows", "padding"), *splits]


def dataset_summary(summary: DatasetSummary) -> str:
    state = " (already finished, so nothing was done)" if summary.reused else ""
    lines = [
        f"Dataset    {summary.output}{state}",
        f"Each row   {summary.seq_len:,} tokens, packing {summary.pack}, {summary.dtype} ids",
        f"Tokenizer  {summary.tokenizer}",
        f"Engine     {engine_line(summary.engine, summary.checked_share)}",
        *([f"           after {summary.engine_fault}"] if summary.engine_fault else []),
        f"Records    {record_counts(summary.records)}",
        *(
            f"           {name.replace('_', ' ')}: {count:,}"
            for name, count in summary.counters.items()
            if count
        ),
        "",
        table(split_table(summary)),
    ]
    if summary.sources:
        sources = [
            (s.name, f"{s.weight:g}", s.tokens, f"{s.share:.2%}", f"{s.epochs:.2f}", s.withheld)
            for s in summary.sources
        ]
        lines += [
            "",
            table([("source", "weight", "tokens", "share", "epochs", "withheld"), *sources]),
        ]
    return "\n".join(lines)


def verified(result: "Verified") -> str:
    line = (
        f"{result.dataset} is whole: {result.files:,} files, {result.bytes:,} bytes, "
        f"{result.documents:,} documents, {result.tokens:,} tokens."
    )
    return f"{line} Every document has the reference's ids." if result.retokenized else line
