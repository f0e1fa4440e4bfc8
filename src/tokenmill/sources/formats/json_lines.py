"""Read JSON Lines.

The file is read in blocks of whole lines, and each block is parsed in one of two ways:

- Line by line, into a `Record` each. A line that is not one plain, valid object goes on to the
  slower `parse_records`, which accepts more and words the errors.
- In bulk, if only one field's text is needed. A msgspec decoder is made for the keys of the first
  line, and is mapped over the lines until one differs. No Python code runs for each record.
"""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from types import GenericAlias
from typing import Annotated, Any

import msgspec

from tokenmill.sources import limits
from tokenmill.sources.formats.format import RecordGenerator
from tokenmill.sources.formats.json_values import (
    CONTAINER_TYPES,
    decode_strictly,
    parse_records,
)
from tokenmill.sources.limits import DEEPEST_NESTING, too_large_error
from tokenmill.sources.records import PIECE_FIELDS, BulkRecords, Record
from tokenmill.sources.streams import HEAD_BYTES, InputStream

# Each batch pushes the engine's word cache out of the CPU's caches, so few large ones are faster.
_BLOCK_BYTES = 2**22
# A `BulkRecords` of fewer records would save no time.
_FEWEST_BULK_RECORDS = 64
# A record with deeper values is parsed on its own, which also applies the limit on nesting.
_DEEPEST_BULK_NESTING = 6
# What a blank line may hold. The last is Ctrl-Z, with which some Windows tools end a file.
_BLANK_BYTES = b" \t\r\n\x1a"


def read_json_lines(
    stream: InputStream, start: int, end: int | None, bulk_field: str | None = None
) -> RecordGenerator:
    """Yield the records whose lines begin in a byte range, and return the number of those lines.

    The range may begin and end anywhere, and an `end` of None is the end of the file. The records'
    lines count from 1 within the range. A blank line gives no record, and a faulty one gives a
    record with an `error`. With `bulk_field`, many lines may come as one `BulkRecords` of that
    field's texts. A line that is too large gives a last record with an unrecoverable error.
    """
    position = _seek_to_line_start(stream, start, end) if start else 0
    block_bytes = _BLOCK_BYTES if bulk_field else HEAD_BYTES
    line_count = 0
    while end is None or position < end:
        block = stream.reader.read(block_bytes if end is None else min(block_bytes, end - position))
        if not block:
            break
        lines = io.BytesIO(block).readlines()
        last_line_start = lines.pop()
        position += len(block) - len(last_line_start)
        last_line = _finish_line(stream, last_line_start)
        if last_line is not None:
            lines.append(last_line)
            position += len(last_line)

        if bulk_field:
            yield from _parse_in_bulk(lines, line_count + 1, bulk_field)
        else:
            yield from _parse_each(lines, line_count + 1)
        line_count += len(lines)
        if last_line is None:
            yield Record({}, line_count + 1, error=too_large_error())
            return line_count + 1
    return line_count


def _seek_to_line_start(stream: InputStream, start: int, end: int | None) -> int:
    """Move the stream to the first line that begins at or after `start`, and return its position.

    `start` must be above 0. If no line begins before `end`, the search stops at or beyond `end`.
    """
    # Starting one byte early finds a line that begins exactly at `start`.
    position = start - 1
    stream.reader.seek(stream.bom_length + position)
    while end is None or position < end:
        skipped = stream.reader.readline(_BLOCK_BYTES)
        position += len(skipped)
        if not skipped or skipped.endswith(b"\n"):
            break
    return position


def _finish_line(stream: InputStream, line_start: bytes) -> bytes | None:
    """Read the rest of the line that begins with `line_start`, and return the whole line.

    `line_start` has the bytes that were read already. If it ends in a line end, nothing is read.
    The result includes the line end, and is None if it grows beyond the limit on a record, 512 MiB.
    """
    line = bytearray(line_start)
    while len(line) <= limits.LARGEST_RECORD and not line.endswith(b"\n"):
        block = stream.reader.readline(_BLOCK_BYTES)
        if not block:
            break
        line += block
    return bytes(line) if len(line) <= limits.LARGEST_RECORD else None


def _parse_each(lines: list[bytes], first_line: int) -> Iterator[Record]:
    """Yield the records of `lines`, which are numbered from `first_line`.

    A blank line gives none, and a faulty line gives a record with an `error`.
    """
    for line, raw in enumerate(lines, first_line):
        size = len(raw)
        try:
            fields = decode_strictly(raw)
        except (ValueError, RecursionError):
            if raw.removeprefix(codecs.BOM_UTF8).strip(_BLANK_BYTES):
                yield from parse_records(raw, line, size)
            continue
        # Each of the three tests proves that the record is not nested too deeply. They are inline,
        # with the cheapest first, for speed.
        if type(fields) is dict and (
            size <= 2 * DEEPEST_NESTING
            or CONTAINER_TYPES.isdisjoint(map(type, fields.values()))
            or raw.count(b"{") + raw.count(b"[") <= DEEPEST_NESTING
        ):
            yield Record(fields, line, size, raw)
        else:
            yield from parse_records(raw, line, size)


def _parse_in_bulk(lines: list[bytes], first_line: int, text_field: str) -> Iterator[Record]:
    """Yield the records of `lines`, which are numbered from `first_line`, in bulk where possible.

    Many consecutive lines with the same keys give one `BulkRecords` of their `text_field`. All
    other lines give ordinary records.
    """
    # A huge text is encoded in parts, which would slow down all the short ones in its batch. Only
    # a block's last line can be huge.
    ends_in_huge_line = bool(lines) and len(lines[-1]) > _BLOCK_BYTES
    end = len(lines) - 1 if ends_in_huge_line else len(lines)
    done = 0
    while end - done >= _FEWEST_BULK_RECORDS:
        bulk = _leading_bulk_records(lines, range(done, end), first_line + done, text_field)
        if bulk is None:
            yield from _parse_each(lines[done : done + _FEWEST_BULK_RECORDS], first_line + done)
            done += _FEWEST_BULK_RECORDS
        else:
            yield bulk
            done += len(bulk.texts)
    yield from _parse_each(lines[done:], first_line + done)


def _leading_bulk_records(
    lines: list[bytes], indices: range, first_line: int, text_field: str
) -> BulkRecords | None:
    """Return the leading lines at `indices` that have the first one's keys and a text, in bulk.

    The result's `texts` has each line's `text_field` as UTF-8, so their number is that of the lines
    used. `first_line` is the number of the first. Return None if there are fewer than 64 such
    lines, or if they are pieces from `tokenmill split`, which must be looked at one by one.
    """
    try:
        first_fields = decode_strictly(lines[indices.start])
    except (ValueError, RecursionError):
        return None
    if type(first_fields) is not dict or text_field not in first_fields:
        return None
    if any(key.endswith(PIECE_FIELDS[0]) for key in first_fields):
        return None

    keys = tuple(first_fields)
    nested_keys = tuple(key for key in keys if type(first_fields[key]) in CONTAINER_TYPES)
    text_of_row = attrgetter(_attribute_name(keys.index(text_field)))
    texts: list[bytes] = []
    with suppress(ValueError, RecursionError):
        # A slice of `lines` would take quadratic time where the keys often change.
        rows = map(_row_decoder(keys, nested_keys, text_field), map(lines.__getitem__, indices))
        # At the first line that differs, `extend` raises, and keeps the texts before it.
        texts.extend(map(str.encode, map(text_of_row, rows)))
    if len(texts) < _FEWEST_BULK_RECORDS:
        return None
    size = sum(map(len, lines[indices.start : indices.start + len(texts)]))
    return BulkRecords(first_fields, first_line, size, texts=texts)


def _attribute_name(key_index: int) -> str:
    """Return the attribute of a decoded row that holds a key, which need not be an identifier."""
    return f"f{key_index}"


def _json_type(depth: int) -> Any:
    """Return a msgspec type that accepts any JSON value nested at most `depth` levels deep."""
    scalar: Any = str | int | float | bool | None
    if depth == 0:
        return scalar
    item = _json_type(depth - 1)
    return scalar | GenericAlias(list, item) | GenericAlias(dict, (str, item))


@lru_cache(16)
def _row_decoder(
    keys: tuple[str, ...], nested_keys: tuple[str, ...], text_field: str
) -> Callable[[bytes], Any]:
    """Return a function that decodes a JSON object with exactly these `keys` into a struct.

    The function raises a ValueError unless `text_field` holds a non-empty string, and only the
    `nested_keys` hold lists or objects, at most 6 levels deep. The struct's attributes are `f0`,
    `f1` and so on, in the order of `keys`. `text_field` must be one of `keys`.
    """
    attributes: list[tuple[str, Any]] = []
    key_by_attribute = {}
    for index, key in enumerate(keys):
        value_type: Any
        if key == text_field:
            value_type = Annotated[str, msgspec.Meta(min_length=1)]
        elif key in nested_keys:
            value_type = _json_type(_DEEPEST_BULK_NESTING)
        else:
            value_type = _json_type(0)
        attribute = _attribute_name(index)
        attributes.append((attribute, value_type))
        key_by_attribute[attribute] = key
    row_type = msgspec.defstruct(
        "BulkRow", attributes, rename=key_by_attribute, forbid_unknown_fields=True, gc=False
    )
    return msgspec.json.Decoder(row_type).decode
