"""What a worker does for `split`: cut one shard's records, and write its part of the output."""

import gzip
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import msgspec

from tokenmill.build.shard_task import ProcessShard
from tokenmill.core.counters import Counters
from tokenmill.core.errors import RecordError
from tokenmill.core.options import OptionGroup
from tokenmill.runner.receipts import TaskFiles
from tokenmill.sources.accounting import Rejection
from tokenmill.sources.archives import zstd
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard
from tokenmill.sources.reader import FatalRecord, ShardReader
from tokenmill.sources.records import TEXT_FIELDS, Record, utf8
from tokenmill.text.chunk import LimitTooSmallError, Span, Splitter
from tokenmill.text.encoder import no_tokens_error
from tokenmill.text.pieces import add_field, piece_line_maker, whole_line
from tokenmill.tokenizer import Tokenizer


class SplitCounters(Counters):
    """What `split` counts for its summary.

    Attributes:
        unchanged: Records that fit the limit, and were written whole.
        divided: Records that were cut.
        pieces: The pieces that those gave.
        tokens: The tokens of all lines.
        tokens_before_last: The tokens of the pieces that are not their record's last.
    """

    unchanged: int = 0
    divided: int = 0
    pieces: int = 0
    tokens: int = 0
    tokens_before_last: int = 0


class SplitShardResult(msgspec.Struct):
    """The result of cutting one shard. `fields` counts the records by the field with their text."""

    counters: SplitCounters
    fields: dict[str, int]


class SplitShard(OptionGroup, frozen=True, kw_only=True):
    """The `ShardWork` of `split`, with the options that decide a shard's lines.

    The fields are the public options, except for `compression`, which is "gzip", "zstd" or "none".
    Shards are compressed one by one, since gzip members and zstd frames can be joined as they are.
    """

    max_tokens: int
    overlap: int
    reserve: int
    parse_special: bool
    field: str | None
    compression: str
    file_field: str | None

    def extra_dependencies(self, shard: Shard, files: list[InputFile]) -> list[str] | None:
        """Return the names of the shard's files if its lines hold them, or else None."""
        return [files[part.file].name for part in shard] if self.file_field else None

    def start(self, tokenizer: Tokenizer) -> ProcessShard[SplitShardResult]:
        """Make the splitter, and return the function that cuts one shard with it."""
        splitter = Splitter(
            tokenizer,
            self.max_tokens,
            overlap=self.overlap,
            reserve=self.reserve,
            parse_special=self.parse_special,
        )
        return partial(self._cut, splitter)

    def _cut(self, splitter: Splitter, reader: ShardReader, files: TaskFiles) -> SplitShardResult:
        """Cut `reader`'s records, write them to the task's `lines` file, and return the counts.

        A record that fits is written whole, and one without a usable text is passed to
        `reader.reject`. Raises `FatalRecord` if one character alone does not fit the limit.
        """
        counters = SplitCounters()
        fields = Counter[str]()
        with files.create("lines") as file, _compressing(file, self.compression) as output:
            for batch in reader.batches():
                usable = self._usable_records(batch, reader)
                fields.update(field for _, field in usable)
                spans_of_records = _split_records(usable, splitter, reader)
                for (record, field), spans in zip(usable, spans_of_records, strict=True):
                    try:
                        _write_record(record, field, spans, splitter.added, output.write, counters)
                    except RecordError as error:
                        reader.reject(record, error)
        return SplitShardResult(counters, dict(fields))

    def _usable_records(self, batch: list[Record], reader: ShardReader) -> list[tuple[Record, str]]:
        """Return `(record, name of its text's field)` for each record of `batch` that has a text.

        The others, and those with broken Unicode, are passed to `reader.reject`. The `--file-field`
        is added to the records in place. Neighbouring sections of a huge text are joined into one
        new record, so the result may have fewer records than were kept.
        """
        usable: list[tuple[Record, str]] = []
        for record in batch:
            try:
                field = record.text_field((self.field,) if self.field else TEXT_FIELDS)
                # A record that has its raw JSON was parsed strictly, so its Unicode is valid.
                if record.raw is None:
                    utf8(record.fields[field])
                    utf8("".join(record.fields))
                if self.file_field:
                    add_field(record, self.file_field, reader.files[record.file].name)
            except RecordError as error:
                reader.reject(record, error)
                continue
            if record.context and usable and _is_next_section(usable[-1][0], record, field):
                previous, _ = usable.pop()
                joined = {**record.fields, field: previous.fields[field] + record.fields[field]}
                record = msgspec.structs.replace(record, fields=joined, line=previous.line)
            usable.append((record, field))
        return usable


def _is_next_section(previous: Record, section: Record, field: str) -> bool:
    """Return True if `section` directly follows `previous`, with no rejected one between them."""
    return previous.unfinished and previous.fields[field].endswith(section.context)


def _split_records(
    records: list[tuple[Record, str]], splitter: Splitter, reader: ShardReader
) -> list[list[Span]]:
    """Return the pieces of each `(record, name of its text's field)` that came from `reader`.

    Raises `FatalRecord`, with the file and line, if one character alone does not fit the limit.
    """
    try:
        return splitter.split([record.fields[field] for record, field in records])
    except LimitTooSmallError as error:
        record, _ = records[error.text_index]
        file_name = reader.files[record.file].name
        raise FatalRecord(Rejection(file_name, record.line, str(error))) from None


def _write_record(
    record: Record,
    field: str,
    spans: list[Span],
    added_tokens: int,
    write: Callable[[bytes], object],
    counters: SplitCounters,
) -> None:
    """Write a record whole if it has one span, or else a line for each span, and count it.

    Args:
        record: The record to write.
        field: The field with its text.
        spans: The pieces of that text.
        added_tokens: How many special tokens the tokenizer adds to each piece. A text with no other
            tokens raises `RecordError`.
        write: Takes each line.
        counters: The counters to add to.
    """
    tokens = sum(span.tokens for span in spans)
    if len(spans) == 1:
        if tokens == added_tokens:
            raise no_tokens_error()
        write(whole_line(record))
        counters.unchanged += 1
    else:
        piece_line = piece_line_maker(record, field)
        for number, span in enumerate(spans):
            write(piece_line(number, span.start, span.end))
        counters.divided += 1
        counters.pieces += len(spans)
        counters.tokens_before_last += tokens - spans[-1].tokens
    counters.tokens += tokens


def _compressing(file: Any, compression: str) -> AbstractContextManager[Any]:
    """Return a context manager for writing to a binary `file` as "gzip", "zstd" or "none".

    Leaving it finishes the compressed data, and does not close `file`.
    """
    if compression == "gzip":
        # No name and no time, so that the bytes are the same in every run.
        return gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)
    if compression == "zstd":
        with_checksum: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
        return zstd.ZstdFile(file, "wb", options=with_checksum)
    return nullcontext(file)
