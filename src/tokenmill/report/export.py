"""What `export` wrote, and the trainer's settings, in the terminal."""

from tokenmill.exporters.export import ExportSummary
from tokenmill.report.table import table

_MOST_FILES_SHOWN = 12


def export_summary(summary: ExportSummary) -> str:
    state = " (already finished, so nothing was done)" if summary.reused else ""
    splits = [(name, split.documents, split.tokens) for name, split in summary.splits.items()]
    files = list(summary.files.items())
    if rest := files[_MOST_FILES_SHOWN:]:
        files[_MOST_FILES_SHOWN:] = [(f"{len(rest):,} more", sum(size for _, size in rest))]
    blocks = [
        f"Export     {summary.output}, for {summary.format}{state}",
        table([("split", "documents", "tokens"), *splits]),
        table([("file", "bytes"), *files]),
        "\n  ".join(["Trainer settings:", *summary.settings]),
        "\n".join(f"Note: {note}" for note in summary.notes),
    ]
    return "\n\n".join(filter(None, blocks))
