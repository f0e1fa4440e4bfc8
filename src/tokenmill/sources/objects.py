"""Python objects as input: data sets, tables, frames, and iterables of texts or records.

Each is written to the spool as JSON Lines, so it gives the rows of a file of its records. None of
their libraries is imported: whoever has such an object has imported it already.
"""

import datetime
import decimal
import io
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats import FORMATS
from tokenmill.sources.formats.arrow_rows import Rows
from tokenmill.sources.input_file import InputFile, is_url
from tokenmill.sources.pipes import copy_open_file
from tokenmill.sources.splits import choose_splits
from tokenmill.sources.spool import Spool

_ITEMS_LOOKED_AT = 100
_BATCH_ROWS = 256
_LONGEST_NAME = 255
_SENTENCE = re.compile(r"""\s.*\w["')”]?[.!?]["')”]?\Z|[。！？]""")
_SUFFIXES = "|".join(re.escape(suffix) for each in FORMATS for suffix in each.suffixes)
_DATA_FILE = re.compile(rf"(?i)({_SUFFIXES})(\.\w+)?\Z")


class _Items:
    """An iterable that has been found to hold documents or records, and no paths."""

    def __init__(self, name: str, items: Iterable[Any]) -> None:
        self.name, self.items = name, items


def _is(value: object, module: str, *classes: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), c, ()) for c in classes))


def _is_table(value: object) -> bool:
    """A column has the interface for streams too, but no schema."""
    streams = hasattr(type(value), "__arrow_c_stream__") and hasattr(value, "schema")
    return streams or _is(value, "pyarrow.dataset", "Dataset")


def _is_source(value: object) -> bool:
    return (
        _is(value, "datasets", "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
        or _is(value, "pandas", "DataFrame")
        or isinstance(value, io.IOBase)
        or _is_table(value)
    )


def _is_prose(text: str) -> bool:
    """Whether nobody would have meant it as a path. A line of a list of files ends in a newline."""
    text = text.strip()
    if "\n" in text:
        return True
    too_long = len(text) > _LONGEST_NAME and max(map(len, text.split("/"))) > _LONGEST_NAME
    return not (is_url(text) and " " not in text) and (too_long or bool(_SENTENCE.search(text)))


def _is_like_a_path(text: str) -> bool:
    if _is_prose(text):
        return os.path.lexists(text)
    one_word = len(text.split()) == 1
    return bool(_DATA_FILE.search(text.strip()) or (one_word and "/" in text)) or (
        os.path.lexists(text)
    )


def sources_in(inputs: Any) -> list[Any]:
    """The paths, as strings, and the objects for `copy_object` that the user's argument stands for.

    Strings in a list are paths unless some are plainly prose and none is like a path. From any
    other iterable they are documents, unless some are like paths and none is prose.
    """
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if _is_source(inputs):
        return [inputs]
    kind = type(inputs).__name__
    indexed = hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__")
    if isinstance(inputs, Mapping | bytes) or not (isinstance(inputs, Iterable) or indexed):
        raise TokenmillError(
            f"An input cannot be of type {kind}. Give paths, a Dataset, a table, a DataFrame, or "
            "an iterable of texts or of records."
        )
    listed, rest = isinstance(inputs, list | tuple), iter(inputs)
    first: Sequence[Any] = inputs if listed else list(islice(rest, _ITEMS_LOOKED_AT))
    items = first if listed else chain(first, rest)
    if any(isinstance(each, os.PathLike | Iterator) or _is_source(each) for each in first):
        return [source for each in items for source in sources_in(each)]
    if first and all(isinstance(each, str) for each in first):
        prose, pathlike = any(map(_is_prose, first)), any(map(_is_like_a_path, first))
        if (pathlike or not prose) if listed else (pathlike and not prose):
            return list(map(str, items))
    if isinstance(inputs, Set):
        raise TokenmillError("A set has no order, so no run could be repeated. Sort it first.")
    return [_Items(kind, items)] if first or not listed else []


def copy_object(source: Any, spool: Spool, evaluation: bool) -> list[InputFile]:
    if isinstance(source, _Items):
        return [_copy(source.name, source.items, spool)]
    kind = type(source).__name__
    if isinstance(source, io.IOBase):
        file: Any = source
        like = str(getattr(source, "name", ""))
        return [copy_open_file(file, f"<{os.path.basename(like) or kind}>", like, spool)]
    if isinstance(source, Mapping):
        splits = {str(name): split for name, split in source.items()}
        chosen = choose_splits(list(splits), f"the {kind}", evaluation)
        return [_copy(f"{kind} {name}", _records(splits[name]), spool) for name in chosen]
    return [_copy(kind, _records(source), spool)]


def _records(source: Any) -> Iterator[Any]:
    if _is(source, "datasets", "IterableDataset"):
        yield from (_unpadded_row(row, source.features) for row in source.with_format(None))
    elif _is(source, "datasets", "Dataset") and source.format["type"] == "custom":
        yield from (_unpadded_row(row, source.features) for row in source)  # its transform counts
    elif _is(source, "datasets", "Dataset"):
        shown = None if source.format["output_all_columns"] else source.format["columns"]
        plain = source.with_format("arrow").select_columns(shown or source.column_names)
        yield from _arrow_records(plain.features.arrow_schema, plain.iter(_BATCH_ROWS))
    elif _is(source, "pandas", "DataFrame"):
        for start in range(0, len(source), _BATCH_ROWS):
            rows = source.iloc[start : start + _BATCH_ROWS].astype(object)
            yield from rows.where(rows.notna(), None).to_dict("records")
    elif _is(source, "pyarrow.dataset", "Dataset"):
        yield from _arrow_records(source.schema, source.to_batches())
    else:
        import pyarrow

        batches = pyarrow.RecordBatchReader.from_stream(source)
        yield from _arrow_records(batches.schema, batches)


def _arrow_records(schema: Any, batches: Iterable[Any]) -> Iterator[Any]:
    slices = (b.slice(n, _BATCH_ROWS) for b in batches for n in range(0, len(b), _BATCH_ROWS))
    for record in Rows(schema).read(slices, None):
        # The null that stands for a faulty row is rejected when the copy is read.
        yield None if record.error else record.fields


def _unpadded_row(row: Mapping[str, Any], features: Any) -> dict[str, Any]:
    return {key: _unpadded(value, (features or {}).get(key)) for key, value in row.items()}


def _unpadded(value: Any, feature: Any = None) -> Any:
    """Without the nulls that Arrow has put in its structs. Those of a JSON column are its own."""
    if _is(feature, "datasets", "Json"):
        return value
    if isinstance(value, list):
        return [_unpadded(each, getattr(feature, "feature", None)) for each in value]
    if isinstance(value, dict):
        inner = _unpadded_row(value, feature if isinstance(feature, dict) else None)
        return {key: each for key, each in inner.items() if each is not None}
    return value


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # pandas has arrays for lists where they came from Arrow
        return _unpadded(value.tolist())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    return {"Python type": type(value).__name__}  # never a string, which could pass for the text


def _copy(kind: str, items: Iterable[Any], spool: Spool) -> InputFile:
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_json).encode

    def lines() -> Iterator[bytes]:
        for number, item in enumerate(islice(items, spool.reading.limit), 1):
            item = item.as_py() if hasattr(item, "as_py") else item
            try:
                line = encode({spool.reading.text_field: item} if isinstance(item, str) else item)
            except (TypeError, ValueError, RecursionError) as error:
                raise TokenmillError(
                    f"Item {number:,} of the {kind} is no record: {error}."
                ) from None
            # Half of a surrogate pair gets JSON's escape, and is rejected as in a file.
            yield line.encode("utf-8", "backslashreplace") + b"\n"

    return spool.keep(f"<{kind}>", lines(), ".jsonl")
