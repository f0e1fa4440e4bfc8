"""Read JSON Lines, and JSON that is one array or many pretty-printed records."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from tokenmill.errors import RecordError
from tokenmill.records import Record
from tokenmill.sources import options
from tokenmill.sources.options import DEEPEST_NESTING, UnreadableRest, too_large, wrong_encoding
from tokenmill.sources.streams import Stream

_BLOCK = 2**20
_decode = msgspec.json.Decoder().decode
_CONTAINERS = frozenset((dict, list))
_GAP = re.compile(r"[\s,]*")


def _nested_too_deeply() -> RecordError:
    return RecordError("nested too deeply", f"the limit is {DEEPEST_NESTING} levels")


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inner for item in items if type(item) in _CONTAINERS]
        if not level:
            return
    raise _nested_too_deeply()


def _parse_leniently(raw: bytes) -> list[Any]:
    """Take what Python writes (NaN), and what `cat` makes of files without a final newline."""
    try:
        text = raw.removeprefix(codecs.BOM_UTF8).decode()
        values, position = [], len(text) - len(text.lstrip())
        while position < len(text):
            value, position = json.JSONDecoder().raw_decode(text, position)
            values.append(value)
            position = _GAP.match(text, position).end()  # type: ignore[union-attr]
    except UnicodeDecodeError:
        raise wrong_encoding() from None
    except RecursionError:
        raise _nested_too_deeply() from None
    except ValueError as error:
        raise RecordError("malformed JSON", str(getattr(error, "msg", error))) from None
    if len(values) != 1 and not (values and all(type(value) is dict for value in values)):
        raise RecordError("malformed JSON", "not one value")
    return values


def _parse(raw: bytes, line: int, size: int) -> list[Record]:
    try:
        try:
            values = [_decode(raw)]
        except (ValueError, RecursionError):
            values = _parse_leniently(raw)
        for value in values:
            if type(value) is not dict:
                raise RecordError("not a JSON object", f"found {type(value).__name__}")
            if raw.count(b"{") + raw.count(b"[") > DEEPEST_NESTING:
                _check_depth(value)
    except RecordError as error:
        return [Record({}, line, size, error=error)]
    return [Record(value, line, 0 if index else size) for index, value in enumerate(values)]


def _read_line(stream: Stream, start: bytes) -> bytearray | None:
    """Finish a long line in one buffer, or give up at the limit."""
    line = bytearray(start)
    while not line.endswith(b"\n") and (block := stream.reader.readline(_BLOCK)):
        line += block
        if len(line) > options.LARGEST_RECORD:
            return None
    return line


def read_json_lines(stream: Stream, start: int, end: int | None) -> Generator[Record, None, int]:
    """Yield the records whose lines begin in the byte range, and return the number of lines."""
    readline = stream.reader.readline
    position = start
    if start:
        stream.reader.seek(stream.origin + start - 1)
        position -= 1
        while (end is None or position < end) and (skipped := readline(_BLOCK)):
            position += len(skipped)
            if skipped.endswith(b"\n"):
                break
    line = 0
    while (end is None or position < end) and (raw := readline(_BLOCK)):
        line += 1
        size = len(raw)
        if size == _BLOCK:
            if (whole := _read_line(stream, raw)) is None:
                yield Record({}, line, error=too_large())
                break
            raw, size = bytes(whole), len(whole)
            del whole
        position += size
        try:
            fields = _decode(raw)
        except (ValueError, RecursionError):
            if raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
                yield from _parse(raw, line, size)
            continue
        if type(fields) is dict and (
            size <= 2 * DEEPEST_NESTING
            or _CONTAINERS.isdisjoint(map(type, fields.values()))
            or raw.count(b"{") + raw.count(b"[") <= DEEPEST_NESTING
        ):
            yield Record(fields, line, size, raw)
        else:
            yield from _parse(raw, line, size)
    return line


_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SPACE = re.compile(rb"(?:[\s,\x1a]|\xef\xbb\xbf)*+")
_SCALAR = re.compile(rb"(?:%b|[^,\]\n])[^,\]{\n]*+" % _STRING.replace(b'^"', b'^\\n"'))


def _balanced(depth: int) -> bytes:
    nested = rb"|[{\[]%b[}\]]" % _balanced(depth - 1) if depth else b""
    return rb'(?:[^"{}\[\]]++|%b%b)*+' % (_STRING, nested)


_BALANCED = re.compile(_balanced(4), re.DOTALL)


def _value_end(buffer: bytearray, start: int) -> int | None:
    """Where the value at `start` ends, going by brackets and quotes; None if that is not seen."""
    if buffer[start] not in b"{[":
        scalar = _SCALAR.match(buffer, start)
        end = scalar.end() if scalar else start + 1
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
            raise UnreadableRest(*_nested_too_deeply().args)
    return position


def read_json_stream(stream: Stream, start: int, end: int | None) -> Generator[Record, None, int]:
    """Yield the values in a byte range that begins and ends between two of them."""
    in_array = bool(start) and stream.head.lstrip().startswith(b"[")
    if start:
        stream.reader.seek(stream.origin + start)
    scanner = _Scanner(stream, None if end is None else end - start)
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
    def __init__(self, stream: Stream, length: int | None) -> None:
        self._read, self._left = stream.reader.read, length
        self._buffer = bytearray()
        self._position = self._unreported = 0
        self._indent: bytes | None = None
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

    def next_records(self) -> Iterator[Record]:
        while (end := _value_end(self._buffer, self._position)) is None:
            if len(self._buffer) - self._position > options.LARGEST_RECORD:
                if (end := self._next_record_line(len(self._buffer))) is None:
                    raise too_large()
                break
            if not self._read_more():
                scalar = _SCALAR.match(self._buffer, self._position)
                nested = self._buffer[self._position] in b"{["
                end = len(self._buffer) if nested or not scalar else scalar.end()
                break
        records = _parse(bytes(self._buffer[self._position : end]), self.line, 0)
        if (error := records[0].error) and error.reason == "malformed JSON":
            # A lost quote or brace swallows the records after it; the layout shows where they are.
            end = self._next_record_line(end) or end
        self._move_to(end)
        records[0].size, self._unreported = self._unreported, 0
        return iter(records)

    def _next_record_line(self, before: int) -> int | None:
        marker = b"\n" + (self._indent or b"") + b"{"
        found = self._buffer.find(marker, self._position + 1, before + len(marker))
        if found < 0 and before == len(self._buffer):
            found = self._buffer.rfind(b"\n]", self._position + 1)
        return found if found >= 0 else None
