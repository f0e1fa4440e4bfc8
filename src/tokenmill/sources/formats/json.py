"""JSON: a record on each line, or an array, or pretty-printed records one after another."""

import json
import re
from collections.abc import Iterable

from tokenmill.core.decoding import check_encoding
from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats.format import (
    CanCut,
    Format,
    Part,
    PartStart,
    Records,
    starts_between,
)
from tokenmill.sources.formats.json_lines import read_json_lines
from tokenmill.sources.formats.json_stream import read_json_stream
from tokenmill.sources.formats.json_values import foreign_syntax, is_message
from tokenmill.sources.formats.json_wrapped import unwrapped
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.streams import Stream

_LINES = (".jsonl", ".ndjson")
_LINES_SNIFFED = 50
_PREAMBLE = re.compile(r'(?:[^\s\[{"][^\n{]*+\n\s*+){1,20}+(?:\[|\{\s*\n)')


def _value_end(text: str, start: int = 0) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _opens_with_a_message(line: str) -> bool:
    try:
        return is_message(json.JSONDecoder().raw_decode(line[1:].lstrip())[0])
    except (ValueError, RecursionError):
        return bool(re.match(r'\[\s*\{\s*"(role|from)"', line))


def _is_lines(stream: Stream) -> bool:
    head = stream.head.decode("utf-8", "replace").lstrip()
    first, _, rest = head.partition("\n")
    if first.startswith("["):
        ends = _value_end(first)
        # A long conversation runs past the head, and a file may have only one.
        whole_line = ends or "\n" not in head
        if whole_line and stream.file.suffix in _LINES and _opens_with_a_message(first):
            return True
        return bool(ends and rest.strip())
    if first.strip() == "{" and rest.lstrip().startswith('"'):
        return False
    for _, opening in zip(range(_LINES_SNIFFED), re.finditer(r"(?m)^\{", head), strict=False):
        end = _value_end(head, opening.start())
        if end and "\n" in head[opening.start() : end]:
            return False
    return True


def _refuse_preamble(stream: Stream) -> None:
    """A line before JSON Lines costs that line, but before an array it hides what the file is."""
    head = stream.head.decode("utf-8", "replace").lstrip()
    if _PREAMBLE.match(head):
        what = foreign_syntax(head) or "text that is not JSON"
        raise TokenmillError(
            f"{stream.file.name} starts with {what}: {head.splitlines()[0][:60]!r}. "
            "Remove all that stands before and after the JSON."
        )


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    check_encoding(stream.file.name, stream.head, options.encoding)
    _refuse_preamble(stream)
    if _is_lines(stream):
        records = read_json_lines(stream, part.start, part.end, options.bulk_field)
    else:
        records = read_json_stream(stream, part.start, part.end, options.text_field)
    if part.start or stream.file.suffix in _LINES or not stream.head.lstrip().startswith(b"{"):
        return records
    return unwrapped(records, stream, options)


def _starts(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    if _is_lines(stream):
        return [(start, False) for start in range(0, stream.file.size - stream.origin, step)]
    return starts_between(stream, read_json_stream(stream, 0, None, options.text_field), step)


FORMAT = Format(
    "JSON Lines, JSON",
    (*_LINES, ".json"),
    _read,
    _starts,
    rb'\s*(\[\s*){0,2}\{\s*"|\s*\[\s*"(?:[^"\\]|\\.)*+"\s*[,\]]',
    is_lines=_is_lines,
)
