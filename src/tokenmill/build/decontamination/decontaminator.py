"""A job's test sets: the driver reads them once, and workers check each batch against them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from tokenmill.build.decontamination.items import files_by_test_set, read_test_sets
from tokenmill.build.decontamination.options import ExcludeIdentity, ExcludeOptions
from tokenmill.core.errors import (
    RecordError,
    TokenmillError,
    WrongEncodingError,
    without_encoding_option,
)
from tokenmill.core.hashing import value_checksum
from tokenmill.core.progress import log, printable, warn
from tokenmill.dataset.manifest import FoundShare
from tokenmill.runner.job import JobInput
from tokenmill.sources.accounting import EXCLUDED
from tokenmill.sources.find import find_files
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import InputFile, require_unchanged
from tokenmill.sources.records import Record
from tokenmill.sources.spool import Spool

# The index is imported where it is used, since it is slow to import and most builds have none.
if TYPE_CHECKING:
    from tokenmill.build.decontamination.index import ItemIndex, Overlap

# A test item that matches this many records is more likely a stock phrase than a leak.
_RECORDS_WORTH_A_WARNING = 100


class OverlapCounts(msgspec.Struct):
    """How many records were left out because of each test item and each test set.

    Attributes:
        items: The number of records, by the test item's number in the `ItemIndex`.
        sets: The number of records, by the test set's number.
    """

    items: dict[int, int] = {}
    sets: dict[int, int] = {}

    def add(self, overlap: "Overlap") -> None:
        """Count one record that was left out."""
        for item in overlap.items:
            self.items[item] = self.items.get(item, 0) + 1
        for test_set in overlap.sets:
            self.sets[test_set] = self.sets.get(test_set, 0) + 1


class Decontaminator:
    """Finds the records that overlap a job's test sets.

    Attributes:
        identity: What the test sets add to the job's identity. It also stands for this object in
            `value_checksum`, and so in a task's key.
        files: The test sets' files. Each version is a checksum of the name and of the items read.
        guesses: What was guessed in finding and reading those files.
    """

    def __init__(self, files: list[InputFile], fields: list[str], ngram: int) -> None:
        """Read the test sets in `files`, to be matched by n-grams of `ngram` words.

        `fields` are the dotted paths of the texts to match. If it is empty, every string of a
        record is matched, except for those in its `tools` field. The index is built only when it is
        first needed. Raises TokenmillError if a file has no items or cannot be read.
        """
        self.guesses: set[Guess] = set()
        self._test_sets = read_test_sets(files, fields, self.guesses)
        require_unchanged(files)
        self._ngram = int(ngram)
        self.files: list[JobInput] = []
        for group, test_set in zip(files_by_test_set(files), self._test_sets, strict=True):
            version = value_checksum(ascii(test_set))
            self.files += [JobInput(file.name, file.location, file.size, version) for file in group]
        self.identity = ExcludeIdentity(
            exclude=value_checksum([file.version for file in self.files]),
            exclude_field=fields or None,
            exclude_ngram=self._ngram,
        )

    @classmethod
    def from_options(
        cls, options: ExcludeOptions, output: Path | None = None
    ) -> "Decontaminator | None":
        """Read the test sets that `--exclude` names, or return None if it was not given.

        `output` is the job's output folder, whose files are never taken for test sets.
        """
        if options.exclude is None:
            return None
        guesses: set[Guess] = set()
        with Spool() as spool, without_encoding_option():
            try:
                files = find_files(options.exclude, output, spool, evaluation=True, guesses=guesses)
            except WrongEncodingError:
                raise
            except TokenmillError as error:
                raise type(error)(f"--exclude: {error}") from None
            decontaminator = cls(files, options.fields, options.exclude_ngram)
        decontaminator.guesses |= guesses
        return decontaminator

    def __getstate__(self) -> dict[str, object]:
        """Pickle the finished index, so that no worker has to build it again."""
        return {"identity": self.identity, "files": self.files, "index": self.index}

    @cached_property
    def index(self) -> "ItemIndex":
        """The n-gram index. It is built on first use, since a finished job does not need it."""
        from tokenmill.build.decontamination.index import ItemIndex

        index = ItemIndex(self._test_sets, self._ngram)
        del self._test_sets  # to free the memory
        return index

    def prepare(self) -> None:
        """Build the index before workers start, and tell the user what it cannot search for.

        Raises:
            TokenmillError: If every item of a test set is too short or too common to search for.
        """
        index = self.index
        for number, name in enumerate(index.set_names):
            items = np.flatnonzero(index.set_of_item == number)
            self._report_unsearched(number, len(items))
            unfindable = items[~index.findable[items]]
            if len(unfindable) == 0:
                continue
            example = index.location(unfindable[0])
            problem = (
                f"{len(unfindable):,} of the {len(items):,} items of {name} cannot be looked for, "
                f"such as {example}: their text is too short, or shared by many."
            )
            if len(unfindable) == len(items):
                raise TokenmillError(f"{problem} Check the file and --exclude-field.")
            warn(problem)

    def _report_unsearched(self, set_number: int, item_count: int) -> None:
        """Tell the user which text of one test set is not searched for.

        Text that too many items share gets a warning, and text that is too short gets an info line.
        `set_number` is the test set's index, and `item_count` its number of items.
        """
        index = self.index
        name = index.set_names[set_number]
        boilerplate, too_short = index.unsearched[set_number]
        if boilerplate:
            warn(
                f"{boilerplate.items:,} of the {item_count:,} items of {name} have text that is "
                f'taken for boilerplate and not searched for, such as "{boilerplate.example}" '
                f"({index.location(boilerplate.example_item)}). If that is a question, give it a "
                "field of its own and name that with --exclude-field."
            )
        if too_short:
            message = (
                f"{too_short.items:,} of the {item_count:,} items of {name} have a text that is "
                f'too short to search for. The longest is "{too_short.example}" '
                f"({index.location(too_short.example_item)})."
            )
            log.info("%s", printable(message))

    def filter_records(
        self,
        records: list[Record],
        texts_of: Callable[[Record], Iterable[str]],
        reject: Callable[[Record, RecordError], None],
        counts: OverlapCounts,
    ) -> list[Record]:
        """Return the records that overlap no test item, in order.

        Each of the others is passed to `reject` with a `RecordError`, and added to `counts`.
        `texts_of` gives the texts of a record that are to be checked. If it raises `RecordError`,
        the record is kept unchecked, for the encoder to reject.
        """
        from tokenmill.build.decontamination.index import Passage

        passages = []
        for number, record in enumerate(records):
            try:
                passages += [Passage(number, text, record.context) for text in texts_of(record)]
            except RecordError:
                continue  # the encoder meets the same fault, and rejects the record
        overlaps = self.index.overlaps(passages)
        for number, overlap in overlaps.items():
            reject(records[number], RecordError(EXCLUDED, overlap.detail))
            counts.add(overlap)
        return [record for number, record in enumerate(records) if number not in overlaps]

    def report(self, shard_counts: Sequence[OverlapCounts]) -> list[FoundShare]:
        """Add up the shards' counts of matches, and return how much of each test set was found.

        Each entry has a test set's number of `items`, how many of them were `found` and their
        `share`, and the number of `records` left out for it. Warns if one test item matched so many
        records that it seems to be a stock phrase.
        """
        records_by_item = Counter[int]()
        records_by_set = Counter[int]()
        for counts in shard_counts:
            records_by_item.update(counts.items)
            records_by_set.update(counts.sets)
        self._warn_of_stock_phrase(records_by_item)

        index = self.index
        found_by_set = Counter(index.set_of_item[list(records_by_item)].tolist())
        shares = []
        for number, name in enumerate(index.set_names):
            in_this_set = index.set_of_item == number
            item_count = int(in_this_set.sum())
            share = FoundShare(
                name,
                items=item_count,
                found=found_by_set[number],
                share=found_by_set[number] / item_count,
                records=records_by_set[number],
                unusable=int((in_this_set & ~index.findable).sum()),
                fields=index.set_fields[number],
            )
            shares.append(share)
        return shares

    def _warn_of_stock_phrase(self, records_by_item: Counter[int]) -> None:
        """Warn about the test item that matched the most records, if it matched very many.

        `records_by_item` counts the matching records by the test item's index. The warning needs at
        least `_RECORDS_WORTH_A_WARNING` of them.
        """
        if not records_by_item:
            return
        item, count = records_by_item.most_common(1)[0]
        if count >= _RECORDS_WORTH_A_WARNING:
            warn(
                f"{count:,} records were left out because they match the same test item: "
                f"{self.index.location(item)}. If they share only a common phrase with it (see "
                "rejected.jsonl), choose the fields to match with --exclude-field, or raise "
                "--exclude-ngram."
            )
