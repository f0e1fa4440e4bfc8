"""Read Parquet. A record's line is its row, counted from 1."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats.arrow_rows import Rows
from tokenmill.sources.formats.format import CanCut, Format, Part, PartStart, Records
from tokenmill.sources.options import ReadOptions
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
    source: Any = stream.reader
    # Each read of a remote file is a request, so those are large, and of just the bytes needed.
    source, size = (source.raw, 2**23) if stream.file.is_remote else (source, 2**20)
    try:
        yield pyarrow.parquet.ParquetFile(source, buffer_size=size, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise TokenmillError(
            f"{stream.file.name} is truncated or damaged Parquet: {error}\nFetch or write it again."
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
    most_slices = 1 if stream.file.is_remote else _MOST_SLICES_OF_A_GROUP
    with _open(stream) as table:
        for before, group in _groups(table):
            if size >= step:
                starts.add(before)
                size = 0
            size += group.total_byte_size
            slices = min(group.total_byte_size // step, most_slices)
            starts.update(before + group.num_rows * n // slices for n in range(1, slices))
    return [(start, False) for start in sorted(starts)]


def _batches(table: Any, start: int, end: int, columns: list[str]) -> Iterator[Any]:
    for index, (row, group) in enumerate(_groups(table)):
        if max(row, start) >= min(row + group.num_rows, end):
            continue
        batch_rows = min(
            _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1), _MOST_BATCH_ROWS
        )
        for batch in table.iter_batches(batch_rows or 1, [index], columns, use_threads=False):
            first, last = max(start, row), min(end, row + len(batch))
            if first < last:
                yield batch.slice(first - row, last - first)
            if (row := row + len(batch)) >= end:
                break


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    with _open(stream) as table:
        rows = Rows(table.schema_arrow, options.columns)
        start, end = part.start, table.metadata.num_rows if part.end is None else part.end
        yield from rows.read(_batches(table, start, end, rows.columns), options.bulk_field)
    return end - start


FORMAT = Format("Parquet", (".parquet", ".pq"), _read, _starts, b"PAR1\x15", binary=True)
