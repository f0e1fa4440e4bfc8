"""Summaries of `asm build` and `asm lines`."""

from tokenmill.asm.build_state import BuildSummary
from tokenmill.asm.instruction_lines import LinesSummary


def show_build(summary: BuildSummary) -> str:
    lines = [
        f"Wrote {summary.output}: {summary.records:,} records ({summary.records_with_c:,} with "
        f"their C), {summary.instructions:,} instructions.",
        f"Files: {summary.files:,} found, {summary.compiled:,} compiled "
        f"({summary.without_functions:,} define no function), {summary.failed:,} failed.",
    ]
    if summary.files_resumed:
        lines.append(f"An earlier run had done {summary.files_resumed:,} of them.")
    lines += (f"  {each.source_file} {each.reason}: {each.detail}" for each in summary.failures)
    if summary.failures_file:
        lines.append(f"All failures are listed in {summary.failures_file}.")
    return "\n".join(lines)


def show_lines(summary: LinesSummary) -> str:
    return (
        f"Wrote {summary.output}: {summary.instructions:,} instructions from "
        f"{summary.records.kept:,} records ({summary.records.rejected:,} rejected). Left out "
        f"{summary.other_lines:,} headings, blank lines and wrapped bytes."
    )
