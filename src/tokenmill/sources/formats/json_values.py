"""Parse JSON records, and say what is wrong with those that are not."""

import codecs
import json
import re
from typing import Any

import msgspec

from tokenmill.core.errors import RecordError
from tokenmill.sources.options import DEEPEST_NESTING, wrong_encoding
from tokenmill.sources.records import Record

decode = msgspec.json.Decoder().decode
CONTAINERS = frozenset((dict, list))
_FOREIGN = {
    ("//", "/*", "#"): "a comment",
    ("```",): "a Markdown fence",
    ("'", "“", "”"): "a single or curly quote",
    ("True", "False", "None"): "a Python constant",
}
_GAP = re.compile(r"[\s,]*")


MALFORMED = "malformed JSON"


def nested_too_deeply() -> RecordError:
    return RecordError("nested too deeply", f"the limit is {DEEPEST_NESTING} levels")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inner for item in items if type(item) in CONTAINERS]
        if not level:
            return
    raise nested_too_deeply()


def foreign_syntax(text: str) -> str | None:
    """What the text starts with, if that is something which people put in JSON files."""
    found = (what for start, what in _FOREIGN.items() if text.startswith(start))
    return next((f"{what}, which JSON does not allow" for what in found), None)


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
        raise nested_too_deeply() from None
    except ValueError as error:
        at, said = getattr(error, "pos", 0), str(getattr(error, "msg", error)).removesuffix(" at")
        if text.startswith(("}", "]"), at) and text[:at].rstrip().endswith(","):
            said = "a trailing comma, which JSON does not allow"
        raise RecordError(MALFORMED, foreign_syntax(text[at:]) or said) from None
    if len(values) != 1 and not (values and all(type(value) is dict for value in values)):
        raise RecordError(MALFORMED, "not one value")
    return values


def parse_value(raw: bytes) -> Any:
    """The one JSON value in a cell of a table."""
    try:
        value = decode(raw)
    except (ValueError, RecursionError):
        value, *more = _parse_leniently(raw)
        if more:
            raise RecordError(MALFORMED, "not one value") from None
    if type(value) in CONTAINERS and raw.count(b"{") + raw.count(b"[") > DEEPEST_NESTING:
        check_depth(value)
    return value


def is_message(value: Any) -> bool:
    keys = {str(key).casefold() for key in value} if type(value) is dict else set()
    return "role" in keys or keys >= {"from", "value"}


def as_fields(value: Any, text_field: str | None = None) -> dict[str, Any]:
    """The record that a JSON value stands for. A string is one only where `text_field` is given."""
    if type(value) is dict:
        return value
    if type(value) is list and any(map(is_message, value)):
        return {"messages": value}
    if type(value) is str and text_field:
        return {text_field: value}
    raise RecordError("not a JSON object", f"found {type(value).__name__}")


def parse_records(raw: bytes, line: int, size: int, text_field: str | None = None) -> list[Record]:
    try:
        try:
            values = [decode(raw)]
        except (ValueError, RecursionError):
            values = _parse_leniently(raw)
        values = [as_fields(value, text_field) for value in values]
        if raw.count(b"{") + raw.count(b"[") > DEEPEST_NESTING:
            for value in values:
                check_depth(value)
    except RecordError as error:
        return [Record({}, line, size, error=error)]
    return [Record(value, line, 0 if index else size) for index, value in enumerate(values)]
