"""Divide the input into shards. The plan depends on the input alone, never on the workers."""

from collections.abc import Iterable
from itertools import pairwise

import msgspec

from tokenmill.records import Record
from tokenmill.sources.csv_records import read_csv
from tokenmill.sources.files import InputFile
from tokenmill.sources.json_stream import read_json_stream
from tokenmill.sources.options import ReadOptions, UnreadableRest
from tokenmill.sources.parquet_records import parquet_starts
from tokenmill.sources.sniff import sniff
from tokenmill.sources.streams import open_stream
from tokenmill.sources.text_records import text_starts

SMALLEST_SHARD = 4 * 2**20
LARGEST_SHARD = 256 * 2**20
_SHARDS_AIMED_AT = 256
_USUAL_COMPRESSION = 4
_COST_OF_A_FILE = 4096


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """The records of one file that begin in a range of bytes (of rows, for Parquet).

    `size` is its share of the file's stored bytes; `inside` says that it begins in a huge document.
    """

    file: int
    size: int
    start: int = 0
    end: int | None = None
    inside: bool = False


Shard = list[Part]


def plan_shards(files: list[InputFile], options: ReadOptions) -> list[Shard]:
    """A shard is several whole files, or one part of a large file."""
    if options.limit:
        return [[Part(index, file.size) for index, file in enumerate(files)]]
    total = sum(file.size for file in files)
    shard_bytes = min(max(total // _SHARDS_AIMED_AT, SMALLEST_SHARD), LARGEST_SHARD)
    shards: list[Shard] = []
    room = 0
    for index, file in enumerate(files):
        cost = _COST_OF_A_FILE + file.size * (_USUAL_COMPRESSION if file.is_named_compressed else 1)
        if file.size > shard_bytes:
            shards += [[part] for part in _parts(index, file, options, shard_bytes)]
            room = 0
            continue
        if cost > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(Part(index, file.size))
        room -= cost
    return shards


def _parts(index: int, file: InputFile, options: ReadOptions, shard_bytes: int) -> list[Part]:
    starts = [(0, False)] if file.is_named_compressed else _starts(file, options, shard_bytes)
    sizes = [file.size * n // len(starts) for n in range(len(starts) + 1)]
    ends = [start for start, _ in starts[1:]] + [None]
    return [
        Part(index, last - first, start, end, inside)
        for (start, inside), end, (first, last) in zip(starts, ends, pairwise(sizes), strict=True)
    ]


def _starts(file: InputFile, options: ReadOptions, shard_bytes: int) -> list[tuple[int, bool]]:
    with open_stream(file, options.encoding) as stream:
        layout, size = sniff(file, stream), file.size - stream.origin
        starts: Iterable[int] = [0]
        if not stream.plain:
            pass
        elif layout == "parquet":
            starts = parquet_starts(file, stream, shard_bytes)
        elif layout == "json-lines":
            starts = range(0, size, shard_bytes)
        elif layout == "text" and not (options.separator and file.is_remote):
            return text_starts(stream, size, options, shard_bytes)
        elif file.is_remote:
            pass  # finding where its records begin would mean downloading it twice
        elif layout == "csv":
            starts = _record_starts(read_csv(file, stream, 0, None), shard_bytes)
        else:
            starts = _record_starts(read_json_stream(stream, 0, None), shard_bytes)
        return [(start, False) for start in starts]


def _record_starts(records: Iterable[Record], shard_bytes: int) -> list[int]:
    starts, position = [0], 0
    for record in records:
        if isinstance(record.error, UnreadableRest):
            break
        position += record.size
        if position - starts[-1] >= shard_bytes and not record.error:
            starts.append(position)
    return starts
