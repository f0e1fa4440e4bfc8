"""Read all of the input in this process, for commands that need no workers."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from tokenmill.core.errors import SAVE_AS_UTF8, RecordError, TokenmillError, without_encoding_option
from tokenmill.core.options import OptionGroup
from tokenmill.core.progress import progress
from tokenmill.sources.accounting import RecordCounts, Rejection
from tokenmill.sources.find import Inputs, find_files
from tokenmill.sources.formats.format import Part
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import require_unchanged
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.reader import FatalRecord, ShardReader
from tokenmill.sources.records import TEXT_FIELDS, Record, utf8
from tokenmill.sources.rules import RejectionRules, strict_error
from tokenmill.sources.spool import Spool

# The usual advice for these reasons names --field or --encoding.
_ADVICE_WITHOUT_OPTIONS = {
    "no text field": 'Put each record\'s text in a field named "text".',
    "empty text": 'Put each record\'s text in a field named "text".',
    "broken Unicode": SAVE_AS_UTF8,
}


class CorpusOptions(OptionGroup, frozen=True):
    """The input options of every command that reads its text in one process.

    Attributes:
        field: The field or dotted path with the text. None means the first of the usual ones.
        separator: The text that divides a plain text file into documents.
        encoding: The text encoding of the files, if it is not UTF-8.
        strict: Whether the first rejected record fails the command.
        max_rejected: The share of rejected records above which the command fails.
        where: A Jinja condition. Records that do not meet it are left out.
    """

    field: str | None = None
    separator: str | None = None
    encoding: str | None = None
    strict: bool = False
    max_rejected: float = 0.1
    where: str | None = None

    def for_other_text(self) -> "CorpusOptions":
        """Return options for a second input: the same rejection rules, and otherwise defaults."""
        return CorpusOptions(strict=self.strict, max_rejected=self.max_rejected)


class Corpus:
    """Input files whose records can be read any number of times, in this process.

    Each pass reads all files, and applies the rejection rules when it ends.

    Attributes:
        files: The input files, in order.
        locations: The resolved path or URL of each.
    """

    def __init__(
        self,
        inputs: Inputs,
        options: CorpusOptions | None = None,
        output: Path | None = None,
        *,
        evaluation: bool = False,
        has_reading_options: bool = True,
    ) -> None:
        """Find the files of `inputs`, and copy any pipes and Python objects to temporary files.

        The copies last as long as the corpus does.

        Args:
            output: The command's output folder, which folders and globs never take in.
            evaluation: Of a data set with splits, read the test and validation splits instead of
                the training split.
            has_reading_options: False if `--field` and `--encoding` do not apply to these inputs,
                so that no error advises them.
        """
        self._has_reading_options = has_reading_options
        options = options or CorpusOptions()
        self._field = options.field
        self._read_options = ReadOptions(
            text_field=options.field or "text",
            separator=options.separator,
            encoding=options.encoding,
            where=options.where,
        )
        self._spool = Spool(reading=self._read_options)
        self._finding_guesses: set[Guess] = set()
        self.files = find_files(
            inputs, output, self._spool, evaluation=evaluation, guesses=self._finding_guesses
        )
        self.locations = [file.location for file in self.files]
        self._rules = RejectionRules(strict=options.strict, max_rejected=options.max_rejected)
        self._reader: ShardReader | None = None

    @property
    def counts(self) -> RecordCounts:
        """The counts of the current or latest pass, or zeros before the first."""
        return self._reader.counts if self._reader else RecordCounts()

    @property
    def guesses(self) -> list[Guess]:
        """The guesses made in finding the files, and in the current or latest pass, sorted."""
        reading_guesses = self._reader.guesses() if self._reader else set()
        return sorted(self._finding_guesses | reading_guesses)

    def reject(self, record: Record, error: RecordError) -> None:
        """Count the record that `records` has just yielded as not kept, because of `error`."""
        if self._reader:
            self._reader.reject(record, error)

    def records(self, most_kept: int | None = None) -> Iterator[Record]:
        """Yield every record that is readable and meets `--where`, with a progress bar.

        Each call reads all files anew, and resets `counts`. A record counts as kept unless the
        caller passes it to `reject` before asking for the next. With a positive `most_kept`, the
        pass ends once that many are kept.

        At the end of the pass, the rejected records give one warning, or an error if they are too
        many. A caller that just stops iterating skips that check.

        Raises:
            TokenmillError: A record is rejected under `--strict`, the rejections exceed
                `--max-rejected`, or no record is kept. Also if a file cannot be read to its end, or
                changed meanwhile.
        """
        strict = self._rules.strict
        has_reading_options = self._has_reading_options
        first_by_reason: dict[str, Rejection] = {}

        # A method here would make a reference cycle, which would keep the spool's files on disk.
        def on_rejection(rejection: Rejection) -> None:
            """Raise in a strict run, and otherwise keep the first example of each reason."""
            if rejection.reason == "broken Unicode" and not has_reading_options:
                rejection.detail = SAVE_AS_UTF8
            if strict and not rejection.left_out:
                raise strict_error(rejection)
            first_by_reason.setdefault(rejection.reason, rejection)

        shard = [Part(index, file.size) for index, file in enumerate(self.files)]
        files = dict(enumerate(self.files))
        with (
            progress("Reading", sum(part.size for part in shard)) as advance,
            nullcontext() if has_reading_options else without_encoding_option(),
        ):
            self._reader = ShardReader(
                shard, files, self._read_options, on_rejection=on_rejection, advance=advance
            )
            # A batch is counted as a whole, so one that went past the end would distort the counts.
            batches = self._reader.batches(most_records=1) if most_kept else self._reader.batches()
            try:
                for batch in batches:
                    yield from batch
                    if self.counts.kept == most_kept:
                        break
            except FatalRecord as fatal:
                raise TokenmillError(str(fatal.rejection)) from None
        require_unchanged(self.files)
        self._rules.enforce(self.counts, first_by_reason.values(), advice=self._advice())

    def _advice(self) -> str:
        """Return advice on the rejected records that does not name `--field` or `--encoding`.

        It is for a corpus with `has_reading_options=False`, and is about the commonest reason. The
        result is "" for any other corpus, or if the usual advice names neither option.
        """
        if self._has_reading_options:
            return ""
        return _ADVICE_WITHOUT_OPTIONS.get(self.counts.commonest_reason(), "")

    def texts(self, fields: Sequence[str] = TEXT_FIELDS, limit: int | None = None) -> Iterator[str]:
        """Yield each record's text, in one pass, and reject the records that have no valid text.

        The text is in the options' `field`, or else in the first of `fields` that a record has. The
        pass ends after `limit` texts, if that is given. It warns and raises as `records` does.
        """
        for record in self.records(most_kept=limit):
            try:
                text = self._text_of(record, fields)
                utf8(text)  # raises for broken Unicode
            except RecordError as error:
                self.reject(record, error)
            else:
                yield text

    def _text_of(self, record: Record, fields: Sequence[str]) -> str:
        """Return a record's text: that in `--field`, or else in the first of `fields` that it has.

        `--field` may be a dotted path. One of `fields` that is null is passed over. Raises
        RecordError if the text is missing, empty or not a string.
        """
        if not self._field:
            text: str = record.fields[record.text_field(fields)]
            return text
        text = record.text_at(self._field)
        if not text:
            raise RecordError("empty text")
        return text


def guesses_of(*corpora: Corpus | None) -> list[Guess]:
    """Return the guesses of all the given corpora together, sorted. None is passed over."""
    return sorted({guess for corpus in corpora if corpus for guess in corpus.guesses})
