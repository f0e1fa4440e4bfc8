"""What a worker does for `split`: one shard's records to one part of the output."""

import gzip
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenmill.atomic import atomic_file
from tokenmill.checksums import FileInfo
from tokenmill.errors import RecordError
from tokenmill.prepare.chunk import Chunker, LimitTooSmallError, Span
from tokenmill.prepare.pieces import piece_lines, whole_line
from tokenmill.records import TEXT_FIELDS, Record, Rejection, utf8
from tokenmill.run.shards import ShardOutput
from tokenmill.sources.reader import RunEnded, ShardReader
from tokenmill.sources.streams import zstd
from tokenmill.tokenizer import Tokenizer


class SplitShard:
    """Parts are compressed one by one: gzip members and zstd frames can be joined as they are."""

    def __init__(self, chunking: dict[str, Any], field: str | None, compression: str) -> None:
        self._chunking, self._compression = chunking, compression
        self._names = (field,) if field else TEXT_FIELDS
        self._made: tuple[Tokenizer, Chunker] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None}

    def __call__(
        self, tokenizer: Tokenizer, reader: ShardReader, number: int, folder: Path
    ) -> ShardOutput:
        if self._made is None or self._made[0] is not tokenizer:
            self._made = tokenizer, Chunker(tokenizer, **self._chunking)
        chunker, counters, part = self._made[1], Counter[str](), folder / f"{number:05d}.part"
        with atomic_file(part) as file, _compressing(file, self._compression) as output:
            for batch in reader.batches():
                usable = self._usable(batch, reader)
                texts = [record.fields[field] for record, field in usable]
                for (record, field), spans in zip(usable, chunker.split(texts), strict=True):
                    try:
                        _write(record, field, spans, chunker.added, output.write, counters)
                    except RecordError as error:
                        reader.reject(record, error)
                    except LimitTooSmallError as error:
                        name = reader.files[record.file].name
                        raise RunEnded(Rejection(name, record.line, str(error))) from None
        return ShardOutput({part.name: FileInfo.of(part)}, dict(counters))

    def _usable(self, batch: list[Record], reader: ShardReader) -> list[tuple[Record, str]]:
        """Records with the name of their text. Neighbouring sections of a huge text are joined."""
        usable: list[tuple[Record, str]] = []
        for record in batch:
            try:
                field = record.text_field(self._names)
                if record.raw is None:  # the strict parser lets no broken Unicode through
                    utf8(record.fields[field])
                    utf8("".join(record.fields))
            except RecordError as error:
                reader.reject(record, error)
                continue
            if record.context and usable and _continues(usable[-1][0], record, field):
                first = usable.pop()[0]
                fields = {field: first.fields[field] + record.fields[field]}
                record = msgspec.structs.replace(record, fields=fields, line=first.line)
            usable.append((record, field))
        return usable


def _continues(before: Record, section: Record, field: str) -> bool:
    """A section between the two may have been rejected."""
    return before.unfinished and before.fields[field].endswith(section.context)


def _write(
    record: Record,
    field: str,
    spans: Iterator[Span],
    added: int,
    write: Callable[[bytes], object],
    counters: Counter[str],
) -> None:
    first, length = next(spans), len(record.fields[field])
    if first.end == length:
        if first.tokens == added:
            raise RecordError("no tokens", "the tokenizer drops all of it")
        write(whole_line(record))
        counters["unchanged"] += 1
        counters["tokens"] += first.tokens
        return
    line = piece_lines(record, field)
    counters["divided"] += 1
    for number, (start, end, tokens) in enumerate(chain([first], spans)):
        write(line(number, start, end))
        counters["pieces"] += 1
        counters["tokens"] += tokens
        counters["tokens_before_last"] += tokens if end < length else 0


def _compressing(file: BinaryIO, compression: str) -> AbstractContextManager[Any]:
    if compression == "gzip":
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    if compression == "zstd":
        checked: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
        return zstd.ZstdFile(file, "wb", options=checked)
    return nullcontext(file)
