"""Turn the rows of an Arrow table back into the JSON objects that they came from.

Arrow gives every struct of a column the keys of all, padded with nulls, and `datasets` stores a
value that has no single type as JSON text. Either would change a tool call if it were taken as it
is. So each column gets a converter, built once from the schema, that undoes both.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenmill.core.errors import RecordError
from tokenmill.sources.formats.json_values import parse_value
from tokenmill.sources.options import UNREAD
from tokenmill.sources.records import BulkRecords, Record

# About how much text one `BulkRecords` holds.
_BULK_BYTES = 2**22
# For each of Arrow's types of string, the type of bytes that has the same layout.
_BINARY_TYPE_OF = {"string": "binary", "large_string": "large_binary", "string_view": "binary_view"}

# Converts a value from Arrow that is not null. None stands for leaving the value as it is.
ValueConverter = Callable[[Any], Any] | None


class ArrowRowReader:
    """Makes records from the batches of one Arrow or Parquet table.

    Attributes:
        columns: The columns that the caller should load. The others hold `UNREAD` in each record.
    """

    def __init__(self, schema: Any, needed_fields: tuple[str, ...] | None = None) -> None:
        """Prepare for a table with the pyarrow `schema`.

        `needed_fields` are names or dotted paths. If it is None or matches no column, all columns
        are needed.
        """
        names: list[str] = schema.names
        self.columns = [name for name in names if _is_needed(name, needed_fields)] or names
        self._unread_row = dict.fromkeys(names, UNREAD)
        features = _hugging_face_features(schema)
        self._converters = {
            field.name: _converter_for(field, features.get(field.name)) for field in schema
        }

    def read(self, batches: Iterable[Any], bulk_field: str | None) -> Iterator[Record]:
        """Yield the rows of consecutive small Arrow `batches` as records, numbered from 1.

        The batches must have exactly the reader's `columns`. `bulk_field` is the text's field if
        the caller needs no other, or else None. If it is the only column that is read, many rows
        may come as one `BulkRecords`, which has a list of their `texts`. A row that cannot be
        decoded is a record with an `error`.
        """
        in_bulk = self.columns == [bulk_field] and not self._converters[self.columns[0]]
        groups = _grouped_for_bulk(batches) if in_bulk else ([batch] for batch in batches)
        line = 1
        for group in groups:
            bulk = self._bulk_records(group, line) if in_bulk else None
            if bulk is not None:
                yield bulk
                line += len(bulk.texts)
                continue
            for batch in group:
                yield from self._records(batch, line)
                line += len(batch)

    def _bulk_records(self, batches: list[Any], first_line: int) -> BulkRecords | None:
        """Return the rows of single-column `batches` as one record with a list of `texts`.

        `first_line` is the number of the first row. Return None if there is no row, or if any is
        not a valid, non-empty string.
        """
        texts: list[bytes] = []
        for batch in batches:
            values = _utf8_values(batch.column(0))
            if values is None:
                return None
            texts += values
        if not texts or not all(texts):
            return None
        size = sum(batch.nbytes for batch in batches)
        first_fields = self._unread_row | {self.columns[0]: texts[0].decode()}
        return BulkRecords(first_fields, first_line, size, texts=texts)

    def _records(self, batch: Any, first_line: int) -> list[Record]:
        """Return one record for each row of `batch`, with lines counted from `first_line`.

        A row that cannot be decoded gives a record with an `error`, and does not affect the others.
        """
        row_bytes = batch.nbytes // max(len(batch), 1)
        rows = [self._unread_row.copy() for _ in range(len(batch))]
        try:
            for name, column in zip(batch.column_names, batch.columns, strict=True):
                values = column.to_pylist()
                converter = self._converters[name]
                if converter:
                    values = [_convert(converter, value) for value in values]
                for row, value in zip(rows, values, strict=True):
                    row[name] = value
            return [Record(row, line, row_bytes) for line, row in enumerate(rows, first_line)]
        except (ValueError, OverflowError, RecordError) as error:
            if len(batch) <= 1:
                return [Record({}, first_line, row_bytes, error=_as_record_error(error))]
        # Decode the rows one at a time, to find the faulty ones.
        return [
            self._records(batch.slice(index, 1), first_line + index)[0]
            for index in range(len(batch))
        ]


def slices_of(batch: Any, row_count: int) -> Iterator[Any]:
    """Yield an Arrow batch or table in consecutive slices of at most `row_count` rows."""
    for start in range(0, len(batch), row_count):
        yield batch.slice(start, row_count)


def _utf8_values(array: Any) -> list[Any] | None:
    """Return each string of an Arrow `array` as UTF-8 bytes, with None for a null.

    Return None instead if it is not a plain array of strings, or if one of them is not valid UTF-8.
    """
    import pyarrow

    binary_type = _BINARY_TYPE_OF.get(str(array.type))
    if binary_type is None:
        return None
    try:
        array.validate(full=True)  # reading Parquet does not check the UTF-8
    except pyarrow.ArrowInvalid:
        return None
    values: list[Any] = array.view(binary_type).to_pylist()
    return values


def _as_record_error(error: Exception) -> RecordError:
    """Return the reason for rejecting a row whose decoding raised `error`."""
    if isinstance(error, RecordError):
        return error
    reason = "broken Unicode" if isinstance(error, UnicodeError) else "unreadable value"
    return RecordError(reason, str(error))


def _grouped_for_bulk(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield consecutive Arrow `batches` in lists of at least 4 MiB, except for the last list."""
    group = []
    group_bytes = 0
    for batch in batches:
        group.append(batch)
        group_bytes += batch.nbytes
        if group_bytes >= _BULK_BYTES:
            yield group
            group = []
            group_bytes = 0
    if group:
        yield group


def _is_needed(column: str, paths: tuple[str, ...] | None) -> bool:
    """Return True if one of the dotted `paths` is `column` or leads into it.

    Letter case and leading underscores are ignored. The result is False if `paths` is None.
    """
    prefix = f"{column.strip().lstrip('_').casefold()}."
    return any(f"{path.lstrip('_').casefold()}.".startswith(prefix) for path in paths or ())


def _hugging_face_features(schema: Any) -> dict[str, Any]:
    """Return the description of each column that `datasets` left in the schema, or `{}`."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _convert(converter: ValueConverter, value: Any) -> Any:
    """Return `converter(value)`, or `value` itself if either is None."""
    if converter is None or value is None:
        return value
    return converter(value)


def _converter_for(field: Any, feature: Any) -> ValueConverter:
    """Return the function that restores a value of the pyarrow `field`, or None if none is needed.

    At any depth, it drops the null keys of structs, turns maps into dicts, and parses JSON text.
    `feature` is the field's description from `_hugging_face_features`, or None.
    """
    from pyarrow import types

    arrow_type = getattr(field.type, "storage_type", field.type)
    if not isinstance(feature, dict):
        feature = {}

    if types.is_struct(arrow_type):
        converters = {
            child.name: _converter_for(child, feature.get(child.name)) for child in arrow_type
        }
        return lambda struct: {
            key: _convert(converters[key], value)
            for key, value in struct.items()
            if value is not None
        }
    if types.is_map(arrow_type):
        value_converter = _converter_for(arrow_type.item_field, None)
        return lambda pairs: {key: _convert(value_converter, value) for key, value in pairs}
    if hasattr(arrow_type, "value_field"):  # a list of any kind
        item_converter = _converter_for(arrow_type.value_field, feature.get("feature"))
        if item_converter is None:
            return None
        return lambda items: [_convert(item_converter, item) for item in items]
    if _holds_json_text(field, feature):
        return lambda text: parse_value(text.encode())
    return None


def _holds_json_text(field: Any, feature: dict[str, Any]) -> bool:
    """Return True if Arrow's `field`, or its `feature` in `datasets`, marks its strings as JSON."""
    return (
        getattr(field.type, "extension_name", None) == "arrow.json"
        # Before version 19, pyarrow has no such type, and leaves its name in the metadata.
        or (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.json"
        or feature.get("_type") == "Json"
    )
