"""Read plain text: one document, or many between separators, and huge ones in sections.

Sections are cut on a grid of byte positions, and each cut depends only on the text around it.
So readers that start at different points of a file find the same cuts.
"""

import re
from collections.abc import Iterable, Iterator

from tokenmill.core.decoding import check_encoding
from tokenmill.sources.formats.format import CanCut, Format, Part, PartStart, Records
from tokenmill.sources.options import ReadOptions, wrong_encoding
from tokenmill.sources.records import Record
from tokenmill.sources.streams import Stream

SECTION = 32 * 2**10
CONTEXT = 512
# Without a usable line end, a section still ends on a multiple of this.
LONGEST_SECTION = 512 * SECTION
_CUTS_TRIED = 32
_BLOCK = 2**18
_LINE_END = re.compile(rb"\r?\n")
_WORD_END = re.compile(rb"(?<=\S)\s")
_CHARACTER = re.compile(rb"[^\x80-\xbf]")


def separator_pattern(separator: str) -> re.Pattern[bytes]:
    """A line end in the separator matches CRLF too."""
    lines = separator.encode().replace(b"\r\n", b"\n").split(b"\n")
    return re.compile(rb"(?:\r\n|\n)".join(map(re.escape, lines)))


class _Window:
    """The stream from `start` on, read as far as it is looked at."""

    def __init__(self, stream: Stream, start: int, separator: str | None) -> None:
        if start:
            stream.reader.seek(stream.origin + start)
        self._read = stream.reader.read
        self._pattern = separator_pattern(separator) if separator else None
        self._margin = 2 * len((separator or "").encode())
        self._buffer = bytearray()
        self._start = self._searched = start
        self._at_end = False

    def _read_more(self) -> None:
        block = self._read(_BLOCK)
        self._buffer += block
        self._at_end = not block

    def forget(self, before: int) -> None:
        if before > self._start:
            del self._buffer[: before - self._start]
            self._start = before

    def slice(self, start: int, end: int) -> bytes:
        return bytes(self._buffer[max(start - self._start, 0) : end - self._start])

    def document_end(self, start: int, before: int) -> tuple[int, int | None] | None:
        """If the document ends before `before`: where, and where the next begins, if one does."""
        while True:
            held = self._start + len(self._buffer)
            self._searched = max(self._searched, start)
            found = self._pattern and self._pattern.search(
                self._buffer, self._searched - self._start
            )
            if found:
                self._searched = end = self._start + found.start()
                return (end, self._start + found.end()) if end < before else None
            self._searched = max(held - self._margin, start)
            if self._at_end:
                return (held, None) if held < before else None
            if self._searched >= before:
                return None
            self._read_more()


def _starts(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    step, size = max(step // SECTION, 1) * SECTION, stream.file.size - stream.origin
    starts, separator = [(0, False)], options.separator
    if separator and stream.file.is_remote:  # finding the documents would mean two downloads
        return starts
    for start, end in _document_ranges(stream, separator) if separator else [(0, size)]:
        if start >= starts[-1][0] + step:
            starts.append((start, False))
        if end - start > options.huge_document:
            first = (start // SECTION) * SECTION + SECTION + step
            starts += [(cut, True) for cut in range(first, end - SECTION, step)]
    return starts


def _document_ranges(stream: Stream, separator: str) -> Iterator[tuple[int, int]]:
    window = _Window(stream, 0, separator)
    start: int | None = 0
    while start is not None:
        scanned = start
        while (found := window.document_end(scanned, scanned + _BLOCK)) is None:
            scanned += _BLOCK
            window.forget(scanned)
        yield start, found[0]
        window.forget(found[0])
        start = found[1]


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    """Yield the documents and sections that begin in the byte range; return the lines passed."""
    if options.separator:
        check_encoding(stream.file.name, stream.head, options.encoding)
    start, end, inside = part.start, part.end, part.inside
    window = _Window(stream, start - 2 * CONTEXT * inside, options.separator)
    position: int | None = start
    context = b""
    line = 1
    if inside:  # the text up to the first cut belongs to the shard before
        cut, position, context = _section_end(window, start - 2 * CONTEXT, start, b"", can_cut)
    while position is not None and (end is None or position < end):
        whole_before = position + options.huge_document + 1
        found = None if context else window.document_end(position, whole_before)
        if found:
            (cut, following), next_context = found, b""
        else:
            cell = (position // SECTION + 1) * SECTION
            cut, following, next_context = _section_end(window, position, cell, context, can_cut)
        content = window.slice(position, cut)
        if context or next_context or content.strip() or not options.separator:
            record = Record({}, line, len(content), unfinished=bool(next_context))
            try:
                record.fields[options.text_field] = content.decode()
                record.context = _context_text(context)
            except UnicodeDecodeError:
                record.error = wrong_encoding()
            yield record
        line += content.count(b"\n") + window.slice(cut, following or cut).count(b"\n")
        position, context = following, next_context
        window.forget(cut - CONTEXT)
    return line - 1


def _context_text(context: bytes) -> str:
    return context.decode("utf-8", "ignore") or ("\n" if context else "")


def _section_end(
    window: _Window, position: int, cell: int, context: bytes, can_cut: CanCut
) -> tuple[int, int | None, bytes]:
    """The first cut from `cell` on, what begins there, and the context for it, if it goes on."""
    floor = position - len(context)
    while True:
        # No cut is made in a document's last cell, so that no section is a scrap.
        if found := window.document_end(position, cell + SECTION + CONTEXT):
            return *found, b""
        base = max(cell - CONTEXT, floor)
        text = window.slice(base, cell + SECTION + CONTEXT)
        cut = _find_cut(text, cell - base, can_cut, forced=cell % LONGEST_SECTION == 0)
        if cut is not None:
            return base + cut, base + cut, text[max(cut - CONTEXT, 0) : cut]
        cell += SECTION


def _find_cut(text: bytes, first: int, can_cut: CanCut, *, forced: bool) -> int | None:
    def candidates(pattern: re.Pattern[bytes]) -> Iterator[int]:
        matches = pattern.finditer(text, first, first + SECTION - 1)
        for _, match in zip(range(_CUTS_TRIED), matches, strict=False):
            yield from (match.end(), match.start()) if pattern is _LINE_END else (match.start(),)

    for pattern in (_LINE_END, _WORD_END, _CHARACTER) if forced else (_LINE_END,):
        for cut in candidates(pattern):
            after = text[cut : cut + CONTEXT].decode("utf-8", "ignore")
            if can_cut(_context_text(text[max(cut - CONTEXT, 0) : cut]), after):
                return cut
    return next(candidates(_CHARACTER), first) if forced else None


FORMAT = Format("plain text", (".txt", ".text", ".md", ".rst"), _read, _starts)
