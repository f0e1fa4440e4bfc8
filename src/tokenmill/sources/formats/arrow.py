"""Read Arrow's stream and file (Feather) formats. A record's line is its row, counted from 1.

A part of a file is a range of its batches, and a part of a stream is a range of its bytes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats.arrow_rows import Rows
from tokenmill.sources.formats.format import CanCut, Format, Part, PartStart, Records
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.streams import Stream

_FILE_MAGIC = b"ARROW1\0\0"
_BATCH_ROWS = 64


@contextmanager
def _open(stream: Stream) -> Iterator[Any]:
    import pyarrow

    is_file = stream.head.startswith(_FILE_MAGIC)
    if is_file and not stream.plain:
        raise TokenmillError(f"{stream.file.name} is Arrow inside an archive. Unpack it first.")
    opener = pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream
    try:
        yield opener(stream.reader, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise TokenmillError(
            f"{stream.file.name} is truncated or damaged Arrow: {error}\nFetch or "
            "write it again. If it is text, name it with txt: in front."
        ) from None


def _starts(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    starts = [0]
    with _open(stream) as table:
        if stream.head.startswith(_FILE_MAGIC):
            count = table.num_record_batches
            starts += range(every := max(count * step // stream.file.size, 1), count, every)
        elif not stream.file.is_remote:  # that would mean downloading it twice
            for _ in table:
                if table.stats.num_dictionary_batches:  # a later batch needs what came before
                    return [(0, False)]
                if starts[-1] + step <= (position := stream.reader.tell()):
                    starts.append(position)
    return [(start, False) for start in starts]


def _batches(stream: Stream, table: Any, part: Part) -> Iterator[Any]:
    if stream.head.startswith(_FILE_MAGIC):
        yield from map(table.get_batch, range(table.num_record_batches)[part.start : part.end])
        return
    stream.expect(stream.file.size)
    if part.start:
        stream.reader.seek(part.start)
    for batch in table:
        yield batch
        if part.end is not None and stream.reader.tell() >= part.end:
            return
    if stream.reader.read(1):
        raise TokenmillError(f"{stream.file.name} has several Arrow streams. Give each on its own.")


def _read(stream: Stream, part: Part, options: ReadOptions, can_cut: CanCut) -> Records:
    lines = 0

    def slices() -> Iterator[Any]:
        nonlocal lines
        for whole in _batches(stream, table, part):
            batch = whole.select([n for n, f in enumerate(whole.schema) if f.name in rows.columns])
            batch.validate(full=True)  # damaged offsets would crash the process
            yield from (batch.slice(n, _BATCH_ROWS) for n in range(0, len(batch), _BATCH_ROWS))
            lines += len(batch)

    with _open(stream) as table:
        rows = Rows(table.schema, options.columns)
        yield from rows.read(slices(), options.bulk_field)
    return lines


FORMAT = Format(
    "Arrow",
    (".arrow", ".arrows", ".feather", ".ipc"),
    _read,
    _starts,
    _FILE_MAGIC + rb"|\xff\xff\xff\xff",
    binary=True,
)
