"""What `split` did, in the terminal."""

from tokenmill.jobs.split import SplitSummary
from tokenmill.report.summary import engine_line, record_counts


def split_summary(summary: SplitSummary) -> str:
    state = " (already finished, so nothing was done)" if summary.reused else ""
    overlap = f", overlapping by up to {summary.overlap:,}" if summary.overlap else ""
    reserve = f", {summary.reserve:,} of them reserved" if summary.reserve else ""
    fill = f", {summary.fill:.1%} full but for each document's last" if summary.fill else ""
    lines = [
        f"Output     {summary.output}{state}",
        f"Limit      {summary.max_tokens:,} tokens{reserve}{overlap}",
        f"Tokenizer  {summary.tokenizer}",
        f"Engine     {engine_line(summary.engine, summary.checked_share)}",
        *([f"           after {summary.engine_fault}"] if summary.engine_fault else []),
        f"Records    {record_counts(summary.records)}",
        f"Unchanged  {summary.unchanged:,}",
        f"Divided    {summary.divided:,} into {summary.pieces:,} pieces{fill}",
        f"Written    {summary.unchanged + summary.pieces:,} lines, {summary.tokens:,} tokens",
    ]
    return "\n".join(lines)
