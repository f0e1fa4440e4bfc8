"""Aligned columns of plain text."""

from collections.abc import Mapping, Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out `rows`, the first being the heading. Columns after the first align right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def reuse_note(reused: bool) -> str:
    """What a summary's first line ends with."""
    return " (already finished, so nothing was done)" if reused else ""


def count_list(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
