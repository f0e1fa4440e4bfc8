"""Read one shard in batches, and keep the account of its records."""

from collections.abc import Callable, Generator, Iterator, Mapping

from tokenmill.errors import RecordError
from tokenmill.progress import Advance
from tokenmill.records import Record, RecordCounts, Rejection
from tokenmill.sources.csv_records import read_csv
from tokenmill.sources.files import InputFile
from tokenmill.sources.json_records import read_json_lines
from tokenmill.sources.json_stream import read_json_stream
from tokenmill.sources.options import ReadOptions, UnreadableRest
from tokenmill.sources.parquet_records import read_parquet
from tokenmill.sources.plan import Part, Shard
from tokenmill.sources.sniff import check_encoding, sniff
from tokenmill.sources.streams import Stream, open_stream
from tokenmill.sources.text_records import CanCut, read_text

_BATCH_BYTES = 2**20
_BATCH_RECORDS = 4096


class RunEnded(Exception):
    """A record ends the run. Its line counts from the start of its shard."""

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection)
        self.rejection = rejection


class ShardReader:
    """Every record counts as kept until it is passed to `reject`, before the next batch is read.

    Rejections go to `on_rejection` in input order. `lines` is how many lines the last part covered.
    """

    def __init__(
        self,
        shard: Shard,
        files: Mapping[int, InputFile],
        options: ReadOptions,
        *,
        on_rejection: Callable[[Rejection], None],
        advance: Advance = lambda amount: None,
        can_cut: CanCut = lambda before, after: True,
    ) -> None:
        self._shard, self.files, self._options = shard, files, options
        self._on_rejection, self._advance, self._can_cut = on_rejection, advance, can_cut
        self._rejected: list[tuple[Record, RecordError]] = []
        self.counts = RecordCounts()
        self.lines = 0

    def reject(self, record: Record, error: RecordError) -> None:
        self.counts.reject(error.reason)
        self._rejected.append((record, error))

    def batches(self) -> Iterator[list[Record]]:
        batch: list[Record] = []
        size = 0
        for record in self._records():
            batch.append(record)
            size += record.size
            if (
                size >= _BATCH_BYTES
                or len(batch) >= _BATCH_RECORDS
                or (record.error and isinstance(record.error, UnreadableRest))
            ):
                yield from self._hand_out(batch)
                batch, size = [], 0
        yield from self._hand_out(batch)

    def _hand_out(self, batch: list[Record]) -> Iterator[list[Record]]:
        self.counts.read += len(batch)
        self.counts.kept += len(batch)
        for record in batch:
            if record.error:
                self.reject(record, record.error)
        if readable := [record for record in batch if not record.error]:
            yield readable
        rejected, self._rejected = self._rejected, []
        for record, error in sorted(rejected, key=lambda pair: (pair[0].file, pair[0].line)):
            detail = error.detail.encode("utf-8", "backslashreplace").decode()
            rejection = Rejection(self.files[record.file].name, record.line, error.reason, detail)
            if isinstance(error, UnreadableRest):
                raise RunEnded(rejection)
            self._on_rejection(rejection)

    def _records(self) -> Iterator[Record]:
        left = self._options.limit or -1
        for part in self._shard:
            with open_stream(self.files[part.file], self._options.encoding) as stream:
                records = self._read_part(part, stream)
                origin, reported, unreported = None, 0, 0
                try:
                    while left:
                        record = next(records)
                        record.file = part.file
                        left -= 1
                        yield record
                        if (unreported := unreported + record.size) >= _BATCH_BYTES:
                            position = stream.stored_position()
                            origin = position if origin is None else origin
                            done = min(max(position - origin, reported), part.size)
                            self._advance(done - reported)
                            reported, unreported = done, 0
                    return
                except StopIteration as finished:
                    self.lines = finished.value
                finally:
                    records.close()
                self._advance(part.size - reported)

    def _read_part(self, part: Part, stream: Stream) -> Generator[Record, None, int]:
        file, options = self.files[part.file], self._options
        layout = sniff(file, stream)
        if layout == "parquet":
            return read_parquet(file, stream, part.start, part.end, options.columns)
        if layout != "text" or options.separator:
            check_encoding(file, stream.head, options.encoding)
        if layout == "text":
            return read_text(stream, part.start, part.end, part.inside, options, self._can_cut)
        if layout == "csv":
            return read_csv(file, stream, part.start, part.end)
        read = read_json_lines if layout == "json-lines" else read_json_stream
        return read(stream, part.start, part.end)
