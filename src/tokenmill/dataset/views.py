"""What `inspect` found, in the terminal, or as a page."""

import re
from itertools import groupby

from tokenmill.core.page import Html, bar_chart, coloured_tokens, html_table, page, tag
from tokenmill.core.progress import Styled, printable
from tokenmill.core.table import table
from tokenmill.dataset.inspection import Inspection, LengthBin, ShownPiece, ShownRow

_LONGEST_BAR = 40
_OPEN, _CLOSE = "⟦", "⟧"
_MISLEADING = re.compile(f"[{_OPEN}{_CLOSE}\u2028\u2029]")


def overview(inspection: Inspection) -> str:
    lines = [inspection.summary.describe()]
    if bins := inspection.lengths:
        tallest = max(each.documents for each in bins)
        counts = table([("tokens", "documents"), *((_span(b), b.documents) for b in bins)])
        bars = ["", *("█" * -(-each.documents * _LONGEST_BAR // tallest) for each in bins)]
        lines += ["", f"Document lengths in {inspection.split}"]
        lines += [f"{a}  {b}".rstrip() for a, b in zip(counts.split("\n"), bars, strict=True)]
    if inspection.rejections:
        lines += ["", "Rejected, for example"]
        lines += [_one_line(str(rejection)) for rejection in inspection.rejections]
    if inspection.html:
        lines += ["", f"Wrote {inspection.html}"]
    return "\n".join(lines)


def row_text(inspection: Inspection, *, colour: bool) -> str:
    """Safe to print as it is. Every line of a user's text is behind a bar, to show whose it is."""
    [row] = inspection.rows
    legend = _paint("trained", True, False) if colour else f"{_OPEN}trained{_CLOSE}"
    lines = [f"{_row_title(row, inspection.split)}. Key: {legend}"]
    for piece in row.pieces:
        text = ""
        for (trained, control), run in groupby(
            piece.tokens, lambda token: (token.trained, token.control and colour)
        ):
            words = printable("".join(token.text for token in run))
            words = _MISLEADING.sub(lambda found: ascii(found[0])[1:-1], words)
            if colour:
                parts = words.replace("\n", "↵\n").split("\n")
                text += "\n".join(_paint(part, trained, control) for part in parts)
            else:
                text += f"{_OPEN}{words}{_CLOSE}" if trained else words
        lines += ["", _one_line(_piece_title(piece)), *(f"│ {line}" for line in text.split("\n"))]
    return Styled("\n".join(lines))


def _paint(text: str, trained: bool, control: bool) -> str:
    return f"\x1b[{'32' if trained else '2'}{';4' if control else ''}m{text}\x1b[0m" if text else ""


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _span(lengths: LengthBin) -> str:
    least, most = lengths.least, lengths.most
    return f"{most:,}" if least == most else f"{least:,}-{most:,}"


def _row_title(row: ShownRow, split: str) -> str:
    tokens = sum(piece.length for piece in row.pieces)
    return (
        f"Row {row.index} of {split}: {tokens:,} tokens in {len(row.pieces):,} piece(s), "
        f"{row.trained_tokens:,} trained, then {row.padding:,} of padding"
    )


def _piece_title(piece: ShownPiece) -> str:
    extent = f"{piece.length:,} tokens"
    if piece.length < piece.of:
        extent = f"tokens {piece.start + 1:,} to {piece.start + piece.length:,} of {piece.of:,}"
    return f"{piece.file}, line {piece.line}: {extent}"


def dataset_page(inspection: Inspection) -> Html:
    summary = inspection.summary
    lengths = [(f"≤{each.most:,}", each.documents) for each in inspection.lengths]
    body = [
        tag(
            "p",
            f"Made by {summary.command} with {summary.tokenizer}: rows of {summary.seq_len:,} "
            f"tokens, packing {summary.pack}. Records: {summary.records.describe()}.",
        ),
        html_table(summary.split_table()),
        tag("p", "; ".join(summary.findings()).capitalize()),
    ]
    plots = [
        tag(
            "div",
            tag("h2", f"Document lengths in {inspection.split}"),
            bar_chart(lengths, x_label="tokens", y_label="documents"),
        )
    ]
    if counts := summary.splits.get(inspection.split):
        untrained = counts.tokens - counts.trained_tokens
        uses = [("trained", counts.trained_tokens), ("not trained", untrained)]
        chart = bar_chart([*uses, ("padding", counts.padding)], x_label="use", y_label="tokens")
        plots.append(tag("div", tag("h2", "What the rows hold"), chart))
    body.append(tag("div", *plots, class_="columns"))
    if reasons := summary.records.reasons:
        body += [
            tag("h2", "Rejected records"),
            html_table([("reason", "records"), *reasons.items()]),
        ]
        examples = tag("ul", *(tag("li", str(each)) for each in inspection.rejections))
        body.append(tag("details", tag("summary", "The first few of each"), examples))
    if inspection.rows:
        key = coloured_tokens([" trained ", " not trained "], styles=["marked", "muted"])
        body += [tag("h2", "Sample rows"), key]
    for row in inspection.rows:
        body.append(tag("h3", _row_title(row, inspection.split)))
        for piece in row.pieces:
            tokens = coloured_tokens(
                [token.text for token in piece.tokens],
                styles=["marked" if token.trained else "muted" for token in piece.tokens],
                titles=[" ".join(map(str, token.ids)) for token in piece.tokens],
            )
            body.append(tag("p", tag("small", _piece_title(piece)), style="margin: .6rem 0 0"))
            body.append(tokens)
    return page(f"Dataset {summary.output}", *body)
