"""Read CSV with a header row, divided by commas, semicolons, tabs or bars."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tokenmill.core.decoding import check_encoding
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.sources import options
from tokenmill.sources.formats.format import (
    CanCut,
    Format,
    Part,
    PartStart,
    Records,
    starts_between,
)
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions, UnreadableRest, too_large, wrong_encoding
from tokenmill.sources.records import Record
from tokenmill.sources.streams import Stream

_LINES_SNIFFED = 20
_NAME = re.compile(r"\s*(?:[\w.:-]++ ?){0,3}\s*")
_NO_DELIMITER = "\udc00"  # never read from a file, so a single column may hold commas


class _Lines:
    """The csv module's input, counted."""

    def __init__(self, stream: Stream) -> None:
        self._text = io.TextIOWrapper(stream.reader, "utf-8", "surrogateescape", newline="")
        self.count = self.position = self.record_start = 0
        self.broken = False
        self.of_record: list[str] = []
        self._put_back: list[str] = []

    def start_record(self) -> None:
        self.record_start, self.broken, self.of_record = self.position, False, []

    def keep_first_line(self) -> str:
        """Have the record's other lines read again: a stray quote may have swallowed them."""
        self._put_back += reversed(self.of_record)
        self.count -= len(self.of_record)
        self.position = self.record_start
        self.start_record()
        return next(self)

    def seek(self, origin: int, position: int) -> None:
        self._text.seek(origin + position)
        self.count, self.position = 0, position

    def release(self) -> None:
        self._text.detach()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self._put_back:
            line = self._put_back.pop()
        elif not (line := self._text.readline(options.LARGEST_RECORD + 1)):
            raise StopIteration
        self.of_record.append(line)
        self.count += 1
        try:
            self.position += len(line) if line.isascii() else len(line.encode())
        except UnicodeEncodeError:
            self.position += len(line.encode("utf-8", "surrogateescape"))
            self.broken = True
        if self.position - self.record_start > options.LARGEST_RECORD:
            raise too_large()
        return line


def _dialect(file: InputFile, head: bytes) -> tuple[dict[str, Any], bool]:
    """Return the csv module's settings, and whether a first line `sep=;` announced them."""
    text = head.decode("utf-8", "replace").lstrip("\r\n")
    if announced := re.match(r"sep=([,;\t|])[\r\n]", text):
        return {"delimiter": announced[1]}, True
    header = re.split("[\r\n]", re.sub('"[^"]*"', "", text), maxsplit=1)[0]
    best = max("\t,;|" if file.suffix == ".tsv" else ",;\t|", key=header.count)
    if best not in header:
        return {"delimiter": _NO_DELIMITER}, False
    padded = header.count(f"{best} ") == header.count(best)
    return {"delimiter": best, "skipinitialspace": padded}, False


def _first_rows(file: InputFile, head: bytes) -> Iterator[list[str]]:
    text = io.StringIO(head.decode("utf-8", "replace"), newline="")
    with suppress(csv.Error):
        yield from islice(csv.reader(text, **_dialect(file, head)[0]), _LINES_SNIFFED)


def looks_like_a_table(file: InputFile, head: bytes) -> bool:
    """For input with no suffix: whether a row of names stands above rows of as many cells."""
    names, *rows = [row for row in _first_rows(file, head) if row] or [[]]
    if len(names) < 2:
        return bool(rows) and ReadOptions().is_known_field(names[0])
    fitting = sum(len(row) == len(names) for row in rows)
    # Text that is indented by tabs has two cells in each row too.
    named = [name for name in names if name.strip()]
    is_header = len(named) > 1 or any(map(ReadOptions().is_known_field, named))
    return is_header and all(map(_NAME.fullmatch, names)) and 2 * fitting > len(rows)


def _title_lines(stream: Stream, reading: ReadOptions) -> int:
    """How many lines stand above the header.

    That is the first line to name a known field, if it is wider than all above it or follows a
    blank one. Otherwise it is a row of data, and the header is the first line.
    """
    widths: list[int] = []
    for line in stream.head.splitlines()[:_LINES_SNIFFED]:
        cells = [cell for row in _first_rows(stream.file, line) for cell in row if cell.strip()]
        if any(map(reading.is_known_field, cells)):
            apart = any(widths) and (not widths[-1] or max(widths) < len(cells))
            return len(widths) if apart else 0
        widths.append(len(cells))
    return 0


def _header(file: InputFile, rows: Iterator[list[str]], lines: _Lines) -> list[str]:
    try:
        names = [name.strip() for name in next((row for row in rows if any(row)), [])]
    except (csv.Error, UnreadableRest) as error:
        raise TokenmillError(
            f"The header of {file.name} cannot be read: {error}\n"
            "Check the quotes in its first line."
        ) from None
    if lines.broken:
        raise TokenmillError(f"The header of {file.name} is not UTF-8. Name its --encoding.")
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise TokenmillError(f"{file.name} has two columns named {twice!r}. Rename one.")
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _read_range(stream: Stream, start: int, end: int | None, reading: ReadOptions) -> Records:
    """Yield the rows in a byte range that begins and ends between two of them."""
    csv.field_size_limit(2**31 - 1)
    dialect, announced = _dialect(stream.file, stream.head)
    if titles := _title_lines(stream, reading):
        below = b"".join(stream.head.splitlines(keepends=True)[titles:])
        dialect = dialect if announced else _dialect(stream.file, below)[0]
    lines = _Lines(stream)
    try:
        for _ in range(titles):
            next(lines)
        if announced and not titles:
            next(line for line in lines if line.strip())
        rows = csv.reader(lines, strict=True, **dialect)
        names = _header(stream.file, rows, lines)
        if start:
            lines.seek(stream.origin, start)
        reported = start
        while end is None or lines.position < end:
            record = Record({}, lines.count + 1)
            lines.start_record()
            try:
                if (cells := _next_row(rows, lines, len(names), dialect["delimiter"])) is None:
                    break
                if _is_blank(cells, len(names)):
                    continue
                record.fields = _fields(names, cells, lines.broken)
            except RecordError as error:
                record.error = error
            record.size, reported = lines.position - reported, lines.position
            yield record
        return lines.count
    finally:
        lines.release()


def _next_row(
    rows: Iterator[list[str]], lines: _Lines, columns: int, delimiter: str
) -> list[str] | None:
    """Many tab-separated files never quote, so there a line that quotes badly is taken as it is."""

    def is_tabbed_row(line: str) -> bool:
        return delimiter == "\t" and line.count("\t") == columns - 1 and line[0] != "\t"

    try:
        cells = next(rows, None)
        if len(lines.of_record) < 2 or not all(map(is_tabbed_row, lines.of_record)):
            return cells
        line = lines.keep_first_line()
    except csv.Error as error:
        if not is_tabbed_row(line := lines.keep_first_line()):
            raise RecordError("malformed CSV", str(error)) from None
    return line.rstrip("\r\n").split("\t")


def _is_blank(cells: list[str], columns: int) -> bool:
    """Under a single heading, a cell that is there is a record, however empty."""
    return not any(map(str.strip, cells)) if columns > 1 else not cells


def _fields(names: list[str], cells: list[str], broken: bool) -> dict[str, str]:
    if broken:
        raise wrong_encoding()
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise RecordError("malformed CSV", f"{len(cells)} cell(s) under {len(names)} heading(s)")
    if len(names) > 1 and cells[1:] == names[1:] and cells[0].strip('\ufeff"') in (names[0], ""):
        raise RecordError("repeated header", "were several files joined?")
    return dict(zip(names, cells, strict=False))


def _read(stream: Stream, part: Part, reading: ReadOptions, can_cut: CanCut) -> Records:
    check_encoding(stream.file.name, stream.head, reading.encoding)
    return _read_range(stream, part.start, part.end, reading)


def _starts(stream: Stream, step: int, reading: ReadOptions) -> Iterable[PartStart]:
    return starts_between(stream, _read_range(stream, 0, None, reading), step)


FORMAT = Format("CSV", (".csv", ".tsv"), _read, _starts)
