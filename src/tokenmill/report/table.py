"""Aligned columns of plain text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out `rows`, the first being the heading. Columns after the first align right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )
