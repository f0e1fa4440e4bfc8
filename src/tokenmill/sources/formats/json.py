"""JSON: a record on each line, or an array, or pretty-printed records one after another."""

import json
import re
from collections.abc import Iterable

from tokenmill.core.decoding import check_encoding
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
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.streams import Stream

_LINES_SNIFFED = 50


def _value_end(text: str, start: int = 0) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _is_lines(stream: Stream) -> bool:
    head = stream.head.decode("utf-8", "replace").lstrip()
    first, _, rest = head.partition("\n")
    if first.startswith("["):
        return bool(_value_end(first) and rest.strip())
    if first.strip() == "{" and rest.lstrip().startswith('"'):
        return False
    for _, opening in zip(range(_LINES_SNIFFED), re.finditer(r"(?m)^\{", head), strict=False):
        end = _value_end(head, opening.start())
        if end and "\n" in head[opening.start() : end]:
            return False
    return True


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    check_encoding(stream.file.name, stream.head, options.encoding)
    read = read_json_lines if _is_lines(stream) else read_json_stream
    return read(stream, part.start, part.end)


def _starts(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    if _is_lines(stream):
        return [(start, False) for start in range(0, stream.file.size - stream.origin, step)]
    return starts_between(stream, read_json_stream(stream, 0, None), step)


FORMAT = Format(
    "JSON Lines, JSON", (".jsonl", ".ndjson", ".json"), _read, _starts, rb'\s*(\[\s*)?\{\s*"'
)
