"""The lines of JSON that `split` makes of a record: the record itself, or its pieces."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.records import PIECE_FIELDS, Record, content_hash

_encode = msgspec.json.Encoder(enc_hook=str).encode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def add_field(record: Record, name: str, value: str) -> None:
    """The record's own fields keep their spelling."""
    if name in record.fields:
        raise TokenmillError(f"A record has a field {name!r} already. Give --file-field another.")
    record.fields[name] = value
    if record.raw is not None:
        record.raw = record.raw.strip()[:-1] + b"," + _encode({name: value})[1:]


def whole_line(record: Record) -> bytes:
    """A line of the input keeps its own bytes, unless it may have escaped what is not ASCII."""
    if record.raw is None:
        return _json(record.fields) + b"\n"
    if b"\\u" in record.raw:
        return _encode(_spelled_fields(record)) + b"\n"
    return record.raw if record.raw.endswith(b"}\n") else record.raw.strip() + b"\n"


def piece_lines(record: Record, field: str) -> Callable[[int, int, int], bytes]:
    """Return a function from a piece's number, start and end to its line."""
    text = record.fields[field]
    names = list(PIECE_FIELDS)
    while not record.fields.keys().isdisjoint(names):
        names = [f"_{name}" for name in names]
    kept, document = _spelled_fields(record, but=field), content_hash(text).hex()

    def line(number: int, start: int, end: int) -> bytes:
        origin = dict(zip(names, (document, number, start), strict=True))
        return _encode({**kept, field: text[start:end], **origin}) + b"\n"

    return line


def _spelled_fields(record: Record, but: str | None = None) -> dict[str, msgspec.Raw | None]:
    """Each value as JSON. The input's spelling is kept if possible, so numbers lose no digit."""
    spelled = _members(record.raw) if record.raw else {}

    def spell(name: str) -> msgspec.Raw:
        if name in spelled and b"\\u" not in bytes(spelled[name]):
            return spelled[name]
        return msgspec.Raw(_json(record.fields[name]))

    return {name: None if name == but else spell(name) for name in record.fields}


def _json(value: Any) -> bytes:
    with suppress(UnicodeEncodeError):
        if b"null" not in (encoded := _encode(value)):
            return encoded
    # msgspec writes NaN as null, and refuses half of a surrogate pair.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    return text.encode("utf-8", "backslashreplace")


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)
