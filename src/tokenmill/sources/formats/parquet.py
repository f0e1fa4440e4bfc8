"""Read Parquet. A record's line is its row, counted from 1."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.sources.formats.format import CanCut, Format, Part, PartStart, Records
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.records import Record
from tokenmill.sources.streams import Stream

_BATCH_BYTES = 2**20
_MOST_BATCH_ROWS = 64  # a dictionary can make rows far larger than their group says
# A reader decodes its row group from the start, so more slices than this would waste time.
_MOST_SLICES_OF_A_GROUP = 8


@contextmanager
def _open(stream: Stream) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    if not stream.plain:
        raise TokenmillError(f"{stream.file.name} is Parquet inside an archive. Unpack it first.")
    try:
        yield pyarrow.parquet.ParquetFile(stream.reader, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise TokenmillError(
            f"{stream.file.name} is truncated or damaged Parquet: {error}"
        ) from None


def _groups(table: Any) -> Iterator[tuple[int, Any]]:
    """Each row group with the number of rows before it."""
    before = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        yield before, group
        before += group.num_rows


def _starts(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    """The rows at which shards begin."""
    starts, size = {0}, 0
    with _open(stream) as table:
        for before, group in _groups(table):
            if size >= step:
                starts.add(before)
                size = 0
            size += group.total_byte_size
            slices = min(group.total_byte_size // step, _MOST_SLICES_OF_A_GROUP)
            starts.update(before + group.num_rows * n // slices for n in range(1, slices))
    return [(start, False) for start in sorted(starts)]


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    with _open(stream) as table:
        columns = _columns(table.schema_arrow.names, options.columns)
        start, end = part.start, table.metadata.num_rows if part.end is None else part.end
        for index, (row, group) in enumerate(_groups(table)):
            if max(row, start) >= min(row + group.num_rows, end):
                continue
            batch_rows = min(
                _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1), _MOST_BATCH_ROWS
            )
            for batch in table.iter_batches(batch_rows or 1, [index], columns, use_threads=False):
                first, last = max(start, row), min(end, row + len(batch))
                if first < last:
                    yield from _records(batch.slice(first - row, last - first), first - start + 1)
                if (row := row + len(batch)) >= end:
                    break
    return end - start


def _columns(names: list[str], wanted: tuple[str, ...] | None) -> list[str] | None:
    """If none is found, all are read, so that the error can list them."""
    folded = {name.lstrip("_").casefold() for name in wanted or ()}
    return [name for name in names if name.strip().lstrip("_").casefold() in folded] or None


def _records(batch: Any, line: int) -> list[Record]:
    size = batch.nbytes // len(batch)
    try:
        return [Record(row, line + n, size) for n, row in enumerate(batch.to_pylist())]
    except (ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [_records(batch.slice(n, 1), line + n)[0] for n in range(len(batch))]
        reason = "broken Unicode" if isinstance(error, UnicodeError) else "unreadable value"
        return [Record({}, line, size, error=RecordError(reason, str(error)))]


FORMAT = Format("Parquet", (".parquet", ".pq"), _read, _starts, b"PAR1\x15", binary=True)
