"""A JSON file that is one object with the records in an array, such as {"data": [...]}."""

from typing import Any

from tokenmill.core.errors import RecordError
from tokenmill.sources.formats.format import Records
from tokenmill.sources.formats.json_values import as_fields, is_message
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.records import Record
from tokenmill.sources.streams import HEAD_BYTES, Stream

# Under any other key, an array of strings is more likely a record's tags than documents.
_USUAL_KEYS = frozenset(
    ("data", "rows", "records", "items", "examples", "documents", "texts", "sentences")
)


def _wrapped(fields: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """The records in the object, unless it is a record itself, or several arrays might be meant."""
    arrays = {key: value for key, value in fields.items() if value and type(value) is list}
    if any(map(options.is_known_field, fields)) or any(is_message(a[0]) for a in arrays.values()):
        return None
    found = [array for key, array in arrays.items() if key.casefold() in _USUAL_KEYS]
    found = found or [array for array in arrays.values() if type(array[0]) in (dict, list)]
    return found[0] if len(found) == 1 else None


def unwrapped(records: Records, stream: Stream, options: ReadOptions) -> Records:
    """The file's records, or those within its only one. Their lines are their places, from 1."""
    held: list[Record] = []
    try:
        held.append(next(records))
        if items := _wrapped(held[0].fields, options):
            held.append(next(records))
    except StopIteration as finished:
        lines: int = finished.value
        if held and items and not stream.reader.read(HEAD_BYTES).strip():
            field = options.text_field if type(items[0]) is str else None
            held = [
                _record(item, n, held[0].size // len(items), field)
                for n, item in enumerate(items, 1)
            ]
        yield from held
        return lines
    yield from held
    return (yield from records)


def _record(item: Any, line: int, size: int, text_field: str | None) -> Record:
    try:
        return Record(as_fields(item, text_field), line, size)
    except RecordError as error:
        return Record({}, line, size, error=error)
