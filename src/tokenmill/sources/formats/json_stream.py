"""Read JSON that is one array, or many pretty-printed records."""

import json
import re

from tokenmill.sources import options
from tokenmill.sources.formats.format import Records
from tokenmill.sources.formats.json_values import MALFORMED, nested_too_deeply, parse_records
from tokenmill.sources.options import DEEPEST_NESTING, UnreadableRest, too_large
from tokenmill.sources.records import Record
from tokenmill.sources.streams import Stream

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_OPENING = re.compile(rb'\{\s*"\w+"')
_BLOCK = 2**20
_SPACE = re.compile(rb"(?:[\s,\x1a]|\xef\xbb\xbf)*+")
_SCALAR = re.compile(rb"(?:%b|[^,\]\n])[^,\]{\n]*+" % _STRING.replace(b'^"', b'^\\n"'))
_STRING_ITEM = re.compile(_STRING + rb"[ \t\r]*+(?=[,\]\n])")


def _balanced(depth: int) -> bytes:
    nested = rb"|[{\[]%b[}\]]" % _balanced(depth - 1) if depth else b""
    return rb'(?:[^"{}\[\]]++|%b%b)*+' % (_STRING, nested)


_BALANCED = re.compile(_balanced(4), re.DOTALL)


def _value_end(buffer: bytearray, start: int) -> int | None:
    """Where the value at `start` ends, going by brackets and quotes; None if that is not seen."""
    if buffer[start] not in b"{[":
        scalar = _SCALAR.match(buffer, start)
        end = scalar.end() if scalar else start + 1
        if (item := _STRING_ITEM.match(buffer, start)) and item.end() == end:
            return end
        whole = end < len(buffer) and (buffer[start] != ord('"') or buffer.find(b"\n", end) >= 0)
        return end if whole else None
    depth, position = 1, start + 1
    while depth:
        position = _BALANCED.match(buffer, position).end()  # type: ignore[union-attr]
        if position == len(buffer) or buffer[position] == ord('"'):
            return None
        depth += 1 if buffer[position] in b"{[" else -1
        position += 1
        if depth > 100 * DEEPEST_NESTING:
            raise UnreadableRest(*nested_too_deeply().args)
    return position


def _is_malformed(raw: bytes) -> bool:
    """Whatever else is wrong with it, such as its Unicode."""
    error = parse_records(raw.decode("utf-8", "replace").encode(), 0, 0)[0].error
    return error is not None and error.reason == MALFORMED


def read_json_stream(stream: Stream, start: int, end: int | None, text_field: str) -> Records:
    """Yield the values in a byte range that begins and ends between two of them."""
    in_array = bool(start) and stream.head.lstrip().startswith(b"[")
    if start:
        stream.reader.seek(stream.origin + start)
    # Only in an array of strings: elsewhere a string is a scrap of a damaged record.
    strings_under = text_field if re.match(rb'\s*\[\s*"', stream.head) else None
    scanner = _Scanner(stream, None if end is None else end - start, strings_under)
    while scanner.skip_space():
        if scanner.take(b"]" if in_array else b"["):
            in_array = not in_array
            continue
        try:
            yield from scanner.next_records()
        except UnreadableRest as error:
            yield Record({}, scanner.line, error=error)
            return scanner.line
    if in_array and end is None:
        unclosed = UnreadableRest("truncated file", "its array is never closed. Write it again.")
        yield Record({}, scanner.line, error=unclosed)
    return scanner.line - 1


class _Scanner:
    def __init__(self, stream: Stream, length: int | None, text_field: str | None) -> None:
        self._read, self._left, self._text_field = stream.reader.read, length, text_field
        self._buffer = bytearray()
        self._position = self._unreported = 0
        self._indent: bytes | None = None
        self._damaged = False
        self.line = 1

    def _read_more(self) -> bool:
        del self._buffer[: self._position]
        self._position = 0
        # Doubling keeps rescans of a long record linear; small reads keep memory to one copy.
        before = len(self._buffer)
        target = min(2 * before, options.LARGEST_RECORD) + _BLOCK
        while len(self._buffer) < target and self._left != 0:
            if not (block := self._read(min(_BLOCK, self._left or _BLOCK))):
                break
            self._buffer += block
            self._left = None if self._left is None else self._left - len(block)
        return len(self._buffer) > before

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count(b"\n", self._position, position)
        self._unreported += position - self._position
        self._position = position

    def skip_space(self) -> bool:
        self._indent = None
        while True:
            space = _SPACE.match(self._buffer, self._position)
            _, newline, indent = bytes(space[0]).rpartition(b"\n")  # type: ignore[index]
            if newline or self._indent is not None:
                self._indent = (indent if newline else (self._indent or b"") + indent)[:256]
            self._move_to(space.end())  # type: ignore[union-attr]
            if self._position < len(self._buffer):
                return True
            if not self._read_more():
                return False

    def take(self, bracket: bytes) -> bool:
        if found := self._buffer.startswith(bracket, self._position):
            self._move_to(self._position + 1)
        return found

    def next_records(self) -> list[Record]:
        end = self._certain_damage() or self._end_by_brackets()
        raw = bytes(self._buffer[self._position : end])
        records = parse_records(raw, self.line, 0, self._text_field)
        if records[0].error and _is_malformed(raw):
            end, self._damaged = self._end_of_damage(end), True
        self._move_to(end)
        records[0].size, self._unreported = self._unreported, 0
        return records

    def _end_by_brackets(self) -> int:
        while (end := _value_end(self._buffer, self._position)) is None:
            if len(self._buffer) - self._position > options.LARGEST_RECORD:
                if (end := self._certain_damage(always=True)) is None:
                    raise too_large()
                break
            if not self._read_more():
                scalar = _SCALAR.match(self._buffer, self._position)
                nested = self._buffer[self._position] in b"{["
                return len(self._buffer) if nested or not scalar else scalar.end()
        return end

    def _certain_damage(self, *, always: bool = False) -> int | None:
        """Once brackets have misled, try the layout first, or each scan would run to the end."""
        if not (always or self._damaged) or not (end := self._next_by_layout(len(self._buffer))):
            return None
        text = self._buffer[self._position : end + 1].decode("utf-8", "replace")
        try:
            json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError as error:
            return end if error.pos < len(text) else None
        except (ValueError, RecursionError):
            pass
        return None

    def _opening(self) -> bytes:
        """The record up to its first key. No string can hold that, since its quotes are escaped."""
        found = _OPENING.match(self._buffer, self._position)
        return bytes(found[0]) if found else b""

    def _next_by_layout(self, before: int) -> int | None:
        """Where another record opens at this one's indentation."""
        if self._indent is None and b"\n" in (opening := self._opening()):
            marker, lead = opening, 0
        else:
            marker = b"\n" + (self._indent or b"") + b"{"
            lead = len(marker) - 1
        found = self._buffer.find(marker, self._position + 1, before + len(marker))
        return found + lead if 0 <= found <= before - lead else None

    def _end_of_damage(self, end: int) -> int:
        """A lost quote or brace swallows the records after it; the layout shows where they are."""
        if (following := self._next_by_layout(end)) is not None:
            end = following
        elif end == len(self._buffer):
            end = max(self._buffer.rfind(b"\n]", self._position + 1), 0) or end
        opening = self._opening()
        if opening and (again := self._buffer.find(opening, self._position + 1, end)) >= 0:
            if b"\n" in opening:
                return again
            if _value_end(self._buffer, self._position) != end and following is None:
                raise UnreadableRest(
                    MALFORMED, "a lost quote or bracket hides the records after it. Mend it."
                )
        return end
