"""What `count` returns, and how it is printed."""

import math
from collections.abc import Sequence

import msgspec

from tokenmill.core.table import table
from tokenmill.dataset.field_report import FieldReport
from tokenmill.dataset.lengths import LengthBin
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.text.lengths import PERCENTILES, RowFit

_LONGEST_BAR = 30
_LONGEST_NAME_SHOWN = 24


class LongestDocument(msgspec.Struct):
    """An input's longest document: its `tokens`, and the `file` and `line` of its record."""

    tokens: int
    file: str
    line: int


class SourceCount(msgspec.Struct, kw_only=True):
    """The count of one input, or of all together.

    `tokens` are those that a dataset would hold, EOS included. `bytes` are those of the text, and
    `file_bytes` those of the files as they are stored. `documents` are texts or conversations, and
    `percentiles` and `lengths` describe their lengths in tokens. If only `sampled` records were
    tokenized, `tokens` is within `tokens_error` of the truth with 95% confidence. `longest` is
    the longest document that was tokenized, or None if there is none.
    """

    name: str
    records: RecordCounts
    sampled: int | None
    documents: int
    bytes: int
    file_bytes: int
    tokens: int
    tokens_error: int
    trained_tokens: int
    percentiles: dict[int, int]
    lengths: list[LengthBin]
    longest: LongestDocument | None = None


class Counted(SourceCount, kw_only=True):
    """The result of `count`: the total over all inputs.

    `sources` has each input's own count, and `rows` says how the documents would fit in rows of the
    usual lengths. `guesses` has what reading had to guess about the input.
    """

    tokenizer: str
    chat: bool
    sources: list[SourceCount]
    rows: list[RowFit]
    fields: FieldReport
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the result as the command prints it."""
        lines = [f"Tokenizer  {self.tokenizer}", f"Records    {self.records.describe()}"]
        lines += [f"{heading:<11}{text}" for heading, text in self.fields.lines()]
        lines += guess_lines(self.guesses)
        for source in self.sources:
            if longest := source.longest:
                lines.append(
                    f"Longest    {longest.file}, line {longest.line}: {longest.tokens:,} tokens"
                )
        if self.sampled is not None:
            lines.append(
                f"Estimated  from {self.sampled:,} records: {self.tokens:,} ± "
                f"{self.tokens_error:,} tokens, with 95% confidence"
            )
        counts = [*self.sources, self] if len(self.sources) > 1 else self.sources
        tables = [self._totals_table(counts), self._histogram_table(counts), self._rows_table()]
        return "\n\n".join(["\n".join(lines), *map(table, tables)])

    def _totals_table(self, counts: list[SourceCount]) -> list[Sequence[object]]:
        """Return a heading, and a row of totals and percentiles for each of `counts`."""
        is_estimate = self.sampled is not None
        heading = ["source", "conversations" if self.chat else "documents", "bytes", "tokens"]
        if is_estimate:
            heading.append("±")
        if self.chat:
            heading.append("trained")
        heading += [f"p{percentile}" for percentile in PERCENTILES[:-1]]
        rows: list[Sequence[object]] = [[*heading, "longest"]]
        for count in counts:
            row: list[object] = [count.name, count.documents, count.bytes, count.tokens]
            if is_estimate:
                row.append(count.tokens_error)
            if self.chat:
                row.append(count.trained_tokens)
            row += [count.percentiles.get(percentile, "") for percentile in PERCENTILES]
            rows.append(row)
        return rows

    def _histogram_table(self, counts: list[SourceCount]) -> list[Sequence[object]]:
        """Return a heading, and a row for each bin of lengths, with a column for each of `counts`.

        The last of `counts` must be the total, which is also drawn as a bar.
        """
        columns = [{each.most: each.documents for each in count.lengths} for count in counts]
        tallest = max(columns[-1].values(), default=0) or 1
        names = [_shortened(count.name) for count in counts]
        rows: list[Sequence[object]] = [["tokens", *names, ""]]
        for each in self.lengths:
            bar = "█" * math.ceil(_LONGEST_BAR * each.documents / tallest)
            documents = [column.get(each.most, 0) for column in columns]
            rows.append([f"{each.least:,}-{each.most:,}", *documents, bar.ljust(_LONGEST_BAR)])
        return rows

    def _rows_table(self) -> list[Sequence[object]]:
        """Return a heading, and a table row for each of the usual values of `--seq-len`.

        Each has the documents that are too long, all their tokens, their tokens past that length,
        and the share of padding without and with packing.
        """
        lost = ("tokens lost", "if truncated") if self.chat else ("their tokens", "past the row")
        rows: list[Sequence[object]] = [("--seq-len", "too long", *lost, "padding", "if packed")]
        for fit in self.rows:
            row = (
                fit.seq_len,
                _with_share(fit.too_long, self.documents),
                _with_share(fit.tokens_rejected, self.tokens),
                _with_share(fit.tokens_cut, self.tokens),
                f"{fit.padding:.1%}",
                f"{fit.packed_padding:.1%}",
            )
            rows.append(row)
        return rows


def _shortened(name: str) -> str:
    """Return `name`, or an ellipsis and its end if it is too long for a column's heading."""
    if len(name) <= _LONGEST_NAME_SHOWN:
        return name
    return "…" + name[-(_LONGEST_NAME_SHOWN - 1) :]


def _with_share(count: int, total: int) -> str:
    return f"{count:,} ({count / max(total, 1):.1%})"
