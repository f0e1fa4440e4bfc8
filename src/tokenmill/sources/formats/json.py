"""Read JSON: detect its layout from the first bytes, and call the reader for that layout.

A file may have a record on each line, one array of records, pretty-printed records one after
another, or one object with the records in an array. The content decides, since suffixes often lie.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from tokenmill.core.decoding import check_encoding
from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats.format import (
    CanCut,
    Format,
    Part,
    PartStart,
    RecordGenerator,
    part_starts_by_scanning,
)
from tokenmill.sources.formats.json_lines import read_json_lines
from tokenmill.sources.formats.json_stream import read_json_stream
from tokenmill.sources.formats.json_values import describe_foreign_syntax, is_message
from tokenmill.sources.formats.json_wrapped import unwrap_records
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.streams import InputStream

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_OBJECTS_SNIFFED = 50
_LONGEST_LINE_SHOWN = 60
_PREAMBLE = re.compile(
    r"""
    (?: [^\s\[{"] [^\n{]*+ \n \s*+ ){1,20}+   # lines that cannot start JSON, and have no brace
    (?: \[ | \{\s*\n )                        # then an array, or a pretty-printed object
    """,
    re.VERBOSE,
)
_MAGIC = (
    rb'\s*(\[\s*){0,2}\{\s*"'  # an object's first key, inside up to two arrays
    rb'|\s*\[\s*"(?:[^"\\]|\\.)*+"\s*[,\]]'  # or an array whose first item is a string
)


def _value_end(text: str, start: int = 0) -> int | None:
    """Return the index just after the JSON value at `start`, or None if it is not valid.

    The value must begin exactly at `start`, with no white space before it. Text may follow it.
    """
    try:
        _, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return end


def _starts_with_message(line: str) -> bool:
    """Return True if the JSON array in `line` has a chat message as its first item.

    `line` must start with `[`, and may be cut off. A message is an object with `role`, or with
    `from` and `value`.
    """
    try:
        first_item, _ = json.JSONDecoder().raw_decode(line[1:].lstrip())
    except (ValueError, RecursionError):
        return bool(re.match(r'\[\s*\{\s*"(role|from)"', line))
    return is_message(first_item)


def _is_json_lines(stream: InputStream) -> bool:
    """Return True if the stream's head shows a record on each line.

    Return False for one array of records, and for objects that span several lines. A first line
    that holds a whole array is a record if more lines follow, or if it is a conversation in a file
    named like `.jsonl`. Nothing is consumed.
    """
    return _head_is_json_lines(stream.head, stream.file.suffix)


@lru_cache(1)  # a worker asks again for each part of a large file
def _head_is_json_lines(head_bytes: bytes, suffix: str) -> bool:
    """Return True if a file with these first bytes and this suffix is read as JSON Lines."""
    head = head_bytes.decode("utf-8", "replace").lstrip()
    first_line, _, rest = head.partition("\n")
    if first_line.startswith("["):
        # This is either the file's one array, or a line that holds a conversation's messages.
        array_ends_on_line = _value_end(first_line) is not None
        if array_ends_on_line and rest.strip():
            return True
        # A file may have only one conversation, and a long one runs past the head.
        may_be_one_line = array_ends_on_line or "\n" not in head
        is_named_json_lines = suffix in _JSON_LINES_SUFFIXES
        return may_be_one_line and is_named_json_lines and _starts_with_message(first_line)
    if first_line.strip() == "{" and rest.lstrip().startswith('"'):
        return False
    for brace in islice(re.finditer(r"(?m)^\{", head), _OBJECTS_SNIFFED):
        end = _value_end(head, brace.start())
        if end and "\n" in head[brace.start() : end]:
            return False
    return True


def _may_be_wrapped(stream: InputStream) -> bool:
    """Return True if the file's name and head allow for one object with the records inside it."""
    return stream.file.suffix not in _JSON_LINES_SUFFIXES and stream.head.lstrip().startswith(b"{")


def _is_line_delimited(stream: InputStream) -> bool:
    """Return True if any range of the file's lines can be read without seeing the others."""
    # Whether a long first line is a wrapper depends on whether any record follows it.
    if _may_be_wrapped(stream) and b"\n" not in stream.head.strip():
        return False
    return _is_json_lines(stream)


def _refuse_preamble(stream: InputStream) -> None:
    """Raise a TokenmillError if other text stands before an array or a pretty-printed object.

    Before JSON Lines, such a line is only one rejected record. Here it would hide the layout.
    """
    head = stream.head.decode("utf-8", "replace").lstrip()
    if _PREAMBLE.match(head):
        what = describe_foreign_syntax(head) or "text that is not JSON"
        first_line = head.splitlines()[0][:_LONGEST_LINE_SHOWN]
        raise TokenmillError(
            f"{stream.file.name} starts with {what}: {first_line!r}. "
            "Remove all that stands before and after the JSON."
        )


def _read(
    stream: InputStream, part: Part, options: ReadOptions, can_cut: CanCut
) -> RecordGenerator:
    """Return a generator of the records of `part`, in whichever layout the file has.

    `part` is a range of bytes, and lines count from 1 at its start. A faulty record is yielded with
    its `error` set. The generator returns the number of lines that it passed. `can_cut` is not
    used.

    Raises:
        TokenmillError: The file has another encoding, or text before its JSON.
    """
    check_encoding(stream.file.name, stream.head, options.encoding)
    _refuse_preamble(stream)
    if _is_json_lines(stream):
        records = read_json_lines(stream, part.start, part.end, options.bulk_field)
    else:
        records = read_json_stream(stream, part.start, part.end, options.text_field)
    if part.start == 0 and _may_be_wrapped(stream):
        return unwrap_records(records, stream, options)
    return records


def _part_starts(stream: InputStream, part_bytes: int, options: ReadOptions) -> Iterable[PartStart]:
    """Return byte positions about `part_bytes` apart, at which parts of the file begin.

    The first is 0. JSON Lines is divided anywhere, even within a line. Other layouts are parsed,
    which consumes `stream`, to find boundaries of records. They stay one part if the file is
    remote.
    """
    if _is_json_lines(stream):
        size = stream.file.size - stream.bom_length
        return [PartStart(position) for position in range(0, size, part_bytes)]
    records = read_json_stream(stream, 0, None, options.text_field)
    return part_starts_by_scanning(stream, records, part_bytes)


FORMAT = Format(
    title="JSON Lines, JSON",
    suffixes=(*_JSON_LINES_SUFFIXES, ".json"),
    read=_read,
    part_starts=_part_starts,
    magic=_MAGIC,
    is_line_delimited=_is_line_delimited,
)
