"""Read one shard in batches, and keep the account of its records."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

import msgspec

from tokenmill.core.errors import RecordError
from tokenmill.core.progress import Advance
from tokenmill.runner.receipts import TaskStopped
from tokenmill.sources.accounting import RecordCounts, Rejection
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import CanCut, cut_anywhere
from tokenmill.sources.guesses import FileGuess, Guess
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.limits import UnrecoverableRecordError
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.plan import Shard
from tokenmill.sources.records import BulkRecords, Record
from tokenmill.sources.streams import InputStream
from tokenmill.sources.unpacking import redirect_to_copy

# A batch ends when it reaches either size.
_BATCH_BYTES = 2**20
_BATCH_RECORDS = 4096


class FatalRecord(TaskStopped):
    """Raised for a record that ends the run.

    Attributes:
        rejection: The record's place and fault. Its line counts from the start of its shard.
        by_strict: True if only `--strict` makes it fatal, and False if the file cannot be read on.
    """

    def __init__(self, rejection: Rejection, by_strict: bool = False) -> None:
        super().__init__(rejection, by_strict)
        self.rejection = rejection
        self.by_strict = by_strict


class ShardReader:
    """Reads the records of one shard, and counts what becomes of them.

    Each record counts as kept unless the caller passes it to `reject` before asking for the next
    batch.

    Attributes:
        shard: The parts to read.
        files: The input files, by their index.
        condition: The compiled `--where`, or None.
        counts: The account of the records so far.
        lines: How many lines or rows the latest finished part covered.
        guesses_by_file: The guesses made so far about each opened file, by its index.
    """

    def __init__(
        self,
        shard: Shard,
        files: Mapping[int, InputFile],
        options: ReadOptions,
        *,
        on_rejection: Callable[[Rejection], None],
        advance: Advance = lambda amount: None,
        can_cut: CanCut = cut_anywhere,
    ) -> None:
        """Prepare to read `shard`. No file is opened until `batches` is iterated.

        Args:
            files: The input files by index, of which only those of the shard are needed.
            on_rejection: Called for each record that is not kept, in input order, after its batch.
            advance: Called now and then with the number of stored bytes read since the last call.
            can_cut: Says where a huge plain text may be cut into sections.
        """
        self.shard = shard
        self._options = options
        self._on_rejection = on_rejection
        self._advance = advance
        self._can_cut = can_cut
        self._unreported: list[tuple[Record, RecordError]] = []
        self.files = files
        self.condition = options.condition()
        self.counts = RecordCounts()
        self.lines = 0
        self.guesses_by_file: dict[int, set[FileGuess]] = {}

    def guesses(self) -> set[Guess]:
        """Return what was guessed so far in reading each file, such as its format or encoding.

        Each guess has its `kind`, the name of its file, and a detail.
        """
        return {
            Guess(kind, self.files[index].name, detail)
            for index, guesses in self.guesses_by_file.items()
            for kind, detail in guesses
        }

    def reject(self, record: Record, error: RecordError) -> None:
        """Count a record of the current batch as not kept, because of `error`."""
        self.counts.reject(error.reason)
        self._unreported.append((record, error))

    def batches(
        self, bulk_field: str | None = None, *, most_records: int = _BATCH_RECORDS
    ) -> Iterator[list[Record]]:
        """Yield the readable records that pass `--where`, in order, in lists of about 1 MiB.

        Each is counted as kept, unless the caller passes it to `reject` before asking for the next
        batch. All others go to `on_rejection`.

        Args:
            bulk_field: The name of the text's field, if the caller needs no other. A batch may then
                be a single `BulkRecords`, which holds the texts of many records. It is ignored with
                `--where` or `--limit`.
            most_records: The most records to read and count for one batch. A `BulkRecords` may hold
                more, in about 4 MiB.

        Raises:
            FatalRecord: A fault makes the rest of a file unreadable.
        """
        options = self._options
        if bulk_field and not (self.condition or options.limit):
            options = msgspec.structs.replace(options, bulk_field=bulk_field)
        batch: list[Record] = []
        batch_bytes = 0
        for record in self._records(options):
            if type(record) is BulkRecords:
                yield from self._deliver(batch, len(batch))
                yield from self._deliver([record], len(record.texts))
                batch = []
                batch_bytes = 0
                continue
            batch.append(record)
            batch_bytes += record.size
            if (
                batch_bytes >= _BATCH_BYTES
                or len(batch) >= most_records
                or (record.error and isinstance(record.error, UnrecoverableRecordError))
            ):
                yield from self._deliver(batch, len(batch))
                batch = []
                batch_bytes = 0
        yield from self._deliver(batch, len(batch))

    def _deliver(self, batch: list[Record], record_count: int) -> Iterator[list[Record]]:
        """Count and filter `batch`, yield what remains of it as one list, then report rejections.

        Records that have an `error` or fail `--where` are rejected, and nothing is yielded if none
        remains. Rejections reach `on_rejection` only when the generator is resumed, so exhaust it.
        `record_count` is the number of records that the batch stands for, which is more than its
        length if it holds a `BulkRecords`.
        """
        self.counts.read += record_count
        self.counts.kept += record_count
        if self.condition:
            for record in batch:
                if not record.error:
                    record.error = self.condition.error_for(record)
            self._collect_guesses(batch)
        selected = [record for record in batch if not record.error]
        if len(selected) < len(batch):
            for record in batch:
                if record.error:
                    self.reject(record, record.error)
        if selected:
            yield selected
            self._collect_guesses(selected)  # the caller may have rendered templates
        self._report_rejections()

    def _collect_guesses(self, records: list[Record]) -> None:
        for record in filter(attrgetter("guesses"), records):
            self.guesses_by_file[record.file].update(record.guesses)

    def _report_rejections(self) -> None:
        """Pass the latest batch's rejections to `on_rejection`, in input order.

        Raises:
            FatalRecord: One of them makes the rest of its file unreadable.
        """
        rejected = sorted(self._unreported, key=lambda pair: (pair[0].file, pair[0].line))
        self._unreported = []
        for record, error in rejected:
            # The detail may quote a lone surrogate, which could not be saved.
            detail = error.detail.encode("utf-8", "backslashreplace").decode()
            rejection = Rejection(self.files[record.file].name, record.line, error.reason, detail)
            if isinstance(error, UnrecoverableRecordError):
                raise FatalRecord(rejection)
            self._on_rejection(rejection)

    def _records(self, options: ReadOptions) -> Iterator[Record]:
        """Yield all records of the shard, faulty ones included, up to the limit in `options`.

        It sets each record's `file`, reports progress, and updates `lines` after each part.
        """
        records_left = options.limit or -1  # counting down from -1 never reaches 0
        for planned_part in self.shard:
            with (
                open_input(self.files[planned_part.file], options.encoding) as (format, opened),
                redirect_to_copy(opened, planned_part) as (stream, part),
            ):
                self.guesses_by_file[part.file] = stream.guesses
                if not format.binary:  # the range of a binary format need not be in bytes
                    stream.prefetch_until(part.end or stream.file.size)
                records = format.read(stream, part, options, self._can_cut)
                progress = _PartProgress(stream, part.size, self._advance)
                bytes_since_update = 0
                try:
                    # A `for` loop would lose the number of lines that the generator returns.
                    while records_left:
                        record = next(records)
                        record.file = part.file
                        records_left -= 1
                        yield record
                        bytes_since_update += record.size
                        if bytes_since_update >= _BATCH_BYTES // 2:
                            progress.update()
                            bytes_since_update = 0
                    return
                except StopIteration as finished:
                    self.lines = finished.value
                finally:
                    records.close()
                progress.finish()


class _PartProgress:
    """Reports the progress through one part, in stored bytes that add up to the part's size."""

    def __init__(self, stream: InputStream, part_size: int, advance: Advance) -> None:
        self._stream = stream
        self._part_size = part_size
        self._advance = advance
        self._first_position: int | None = None
        self._reported = 0

    def update(self) -> None:
        """Call `advance` with the stored bytes read since the last call, or with 0 at first."""
        position = self._stream.stored_position()
        # Only the format knows where the part starts, so the first position seen stands for that.
        if self._first_position is None:
            self._first_position = position
        done = min(max(position - self._first_position, self._reported), self._part_size)
        self._advance(done - self._reported)
        self._reported = done

    def finish(self) -> None:
        """Report the rest of the part."""
        self._advance(self._part_size - self._reported)
