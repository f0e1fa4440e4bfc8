"""The build that `pretrain`, `sft`, `preference` and `import` share.

1. Workers write each shard's ids, and its tables of documents and of their hashes.
2. The driver reads the tables, and never a token. It drops duplicates, and sends each document to
   training or validation.
3. It shuffles and packs each split, and publishes the dataset with its manifest.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Generic

import msgspec
import numpy as np

from tokenmill.build.decontamination.decontaminator import Decontaminator
from tokenmill.build.decontamination.options import ExcludeIdentity
from tokenmill.build.encoder import CountersT, EncoderOptions, WriteShard, WrittenShard
from tokenmill.build.field_tally import PlacedTally, report_fields
from tokenmill.build.hybrid_models import is_from_hybrid_model
from tokenmill.build.options import BuildOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.sharded_runner import (
    Checkpointing,
    ShardedRunner,
    enforce_rules,
    tokenizing_job,
)
from tokenmill.build.sizing import engine_for, workers_for
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.build.summary import DatasetSummary, summarise, warn_of_splits
from tokenmill.build.validation_split import assign_splits, assign_splits_by_file, write_splits
from tokenmill.core.hashing import FileInfo, checked_file
from tokenmill.dataset.manifest import (
    MANIFEST_FILE,
    REJECTED_FILE,
    TOKENIZER_FOLDER,
    Manifest,
    Origin,
    ShardInfo,
    StoredCounts,
    StoredReading,
)
from tokenmill.dataset.tables import DOCUMENT, id_dtype, read_chunks, shard_file
from tokenmill.runner.job import Job
from tokenmill.sources.accounting import RecordCounts, read_rejections
from tokenmill.sources.find import Inputs, versioned_files
from tokenmill.sources.guesses import Guess, guesses_of_rerun
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.plan import plan_shards
from tokenmill.tokenizer import Tokenizer

# A function with the required arguments and the result of `versioned_files`.
FindInputs = Callable[
    [Inputs, DatasetOutput, ReadOptions, set[Guess]], AbstractContextManager[list[InputFile]]
]


class DatasetBuild(msgspec.Struct, Generic[CountersT], kw_only=True):
    """One run of `pretrain`, `sft`, `preference` or `import`.

    Attributes:
        command: The command's name.
        output: The folder to write.
        tokenizer: The tokenizer that encodes the records.
        reading: How records are read from the input files.
        encoder_options: How a record becomes documents.
        options: The options that all these commands have.
        tokenizer_to_store: Returns the tokenizer that the dataset carries, given the encoder's
            counters and the id of the EOS.
        other_inputs: Further files that the command reads, which the output must not replace.
        fim_markers: With `--fim`, the markers' ids, as `ShardInfo` has them.
        joins_repositories: Whether the encoder writes segments, which are then to be joined.
        advise: Returns the fix to suggest if too many records are rejected.
        find_inputs: Finds and hashes the input files, in place of `versioned_files`.
        validation_files: Returns the indices of the input files that are the validation split. If
            there are none, documents are held out by their hashes.
        settle_rows: Is given the written documents before they are packed. It may change their
            manifest's packing, or raise if they do not fit the rows.
    """

    command: str
    output: DatasetOutput
    tokenizer: Tokenizer
    reading: ReadOptions
    encoder_options: EncoderOptions[CountersT]
    options: BuildOptions
    tokenizer_to_store: Callable[[CountersT, int | None], Tokenizer]
    other_inputs: Sequence[str | Path] = ()
    fim_markers: Sequence[int] = ()
    joins_repositories: bool = False
    advise: Callable[[RecordCounts, CountersT], str] = lambda counts, counters: ""
    find_inputs: FindInputs | None = None
    validation_files: Callable[[list[InputFile]], list[int]] = lambda files: []
    settle_rows: Callable[[StoredDocuments], None] = lambda documents: None

    def run(self, inputs: Inputs) -> tuple[DatasetSummary, CountersT]:
        """Build the dataset from `inputs`, unless the same job has already finished.

        Returns the dataset's summary, and the encoder's counters for the command's own warnings.
        This opens and closes `output` itself. A new build warns of leaks and of an empty or
        oversized split. Raises `TokenmillError` if too many records are rejected, even if the
        dataset was already finished.
        """
        decontaminator = Decontaminator.from_options(self.options.exclude, self.output.path)
        guesses = set(decontaminator.guesses) if decontaminator else set()
        find_inputs = self.find_inputs or partial(versioned_files, while_hashing=self._load_engine)
        with find_inputs(inputs, self.output, self.reading, guesses) as files:
            job = tokenizing_job(
                self.command,
                self.tokenizer,
                files,
                self.reading,
                self.encoder_options,
                self.options.rows,
                self.options.holdout,
                decontaminator.identity if decontaminator else ExcludeIdentity(),
            )
            locations = [file.location for file in job.inputs]
            if decontaminator:
                locations += [file.location for file in decontaminator.files]
            with self.output.open(job, [*locations, *self.other_inputs]):
                if self.output.finished:
                    return self._summarise_finished(guesses)
                summary, counters = self._build(job, files, decontaminator, guesses)
        warn_of_splits(summary, self.options.holdout.val, self.encoder_options.group_by)
        return summary, counters

    def _load_engine(self, files: list[InputFile]) -> None:
        """Load the tokenizer's engine for `files` before they are hashed, if it will be needed.

        The hashes can move the shards' bounds a little. If that changes which engine is best, the
        run loads the other one, so this never changes the result.
        """
        may_be_finished = (self.output.root / MANIFEST_FILE).exists()
        if may_be_finished or any(file.is_remote for file in files):
            return  # planning would download parts of a remote file twice
        shards = plan_shards(files, self.reading, can_unpack=True)
        tokenizer = engine_for(self.tokenizer, shards, files, self.reading.limit)
        parse_special = self.encoder_options.parse_special
        workers = workers_for(self.options.workers, shards, files, tokenizer, parse_special)
        workers.preload_early(len(shards))

    @property
    def _counters_type(self) -> type[CountersT]:
        return type(self.encoder_options.new_counters())

    def _summarise_finished(self, guesses: set[Guess]) -> tuple[DatasetSummary, CountersT]:
        """Return the summary and counters of the dataset that is already in the output.

        `guesses` are the assumptions about the input that this run has made in finding the files
        and reading the test sets. Raises `TokenmillError` if the dataset has more rejected records
        than this run's options tolerate, since those options are not part of the job.
        """
        summary = summarise(self.output.path, self.output.manifest, reused=True)
        summary.guesses = guesses_of_rerun(summary.guesses, guesses)
        counters = msgspec.convert(summary.counters, self._counters_type)
        rejected_file = self.output.path / REJECTED_FILE
        advice = self.advise(summary.records, counters)
        rejections = read_rejections(rejected_file)
        self.options.rules.enforce(summary.records, rejections, rejected_file, advice)
        return summary, counters

    def _build(
        self,
        job: Job,
        files: list[InputFile],
        decontaminator: Decontaminator | None,
        guesses: set[Guess],
    ) -> tuple[DatasetSummary, CountersT]:
        """Tokenize `files` into the output, which must be open for `job`, and publish the dataset.

        Returns the dataset's summary and the encoder's counters. `guesses` are those made so far
        about the input, in finding the files and reading the test sets. Raises `TokenmillError` if
        too many records are rejected.
        """
        if decontaminator:
            decontaminator.prepare()
        counters_type = self._counters_type
        runner: ShardedRunner[WrittenShard[CountersT]] = ShardedRunner(
            WriteShard(self.encoder_options, decontaminator),
            WrittenShard[counters_type],  # type: ignore[valid-type]
            files,
            self.reading,
            Checkpointing(self.output, job),
        )
        strict = self.options.rules.strict
        runner.run(self.tokenizer, self.options.workers, "Tokenizing", strict=strict)

        counters = counters_type.total(shard.value.counters for shard in runner.finished)
        manifest = self._new_manifest(job, runner, counters)
        manifest.guesses = sorted(guesses | runner.guesses())
        if decontaminator:
            overlaps = [shard.value.overlaps for shard in runner.finished]
            manifest.test_sets = decontaminator.report(overlaps)
            manifest.origins[0].test_sets = decontaminator.files
        _stage_shards(self.output, runner)
        self._write_splits(manifest, runner, counters, self.validation_files(files))
        for name, content in self.tokenizer_to_store(counters, manifest.eos_id).files.items():
            with self.output.stage(f"{TOKENIZER_FOLDER}/{name}") as file:
                file.write(content)
        if not self.joins_repositories:  # whose tasks' shards are not published
            manifest.receipts = runner.receipts()
        self.output.publish_dataset(manifest)
        return summarise(self.output.path, manifest, resumed_shards=runner.tasks.reused), counters

    def _new_manifest(
        self, job: Job, runner: ShardedRunner[WrittenShard[CountersT]], counters: CountersT
    ) -> Manifest:
        """Return a manifest of the runner's finished shards, with no splits or files yet.

        `runner` must have run, and `counters` is the total of its shards' counters.
        """
        tallies = [
            PlacedTally(shard.value.fields, shard.parts[0].file, shard.lines_before)
            for shard in runner.finished
        ]
        shards = [
            ShardInfo(
                origin=0,
                parts=shard.parts,
                lines_before=shard.lines_before,
                documents=shard.value.documents,
                tokens=shard.value.tokens,
                masked=self.encoder_options.masked or shard.value.masked,
                paired=self.encoder_options.paired,
                hashed=True,
                side_tables=list(self.encoder_options.side_tables),
                fim_markers=list(self.fim_markers),
            )
            for shard in runner.finished
        ]
        first_shard = runner.finished[0].value
        return Manifest(
            job=job,
            seq_len=self.options.rows.seq_len,
            pack=self.options.rows.pack,
            seed=self.options.rows.seed,
            dtype=id_dtype(first_shard.vocab_size),
            vocab_size=first_shard.vocab_size,
            pad_id=first_shard.pad_id,
            eos_id=first_shard.eos_id,
            tokenizer_name=self.tokenizer.name,
            hybrid_model=is_from_hybrid_model(self.tokenizer),
            records=StoredCounts.of(runner.counts),
            engine=runner.engine,
            counters=counters.shown(),
            fields=report_fields(tallies, [file.name for file in job.inputs]),
            origins=[Origin(job, StoredReading.of(self.reading), self.tokenizer.name)],
            shards=shards,
            files={},
        )

    def _write_splits(
        self,
        manifest: Manifest,
        runner: ShardedRunner[Any],
        counters: CountersT,
        validation_files: list[int],
    ) -> None:
        """Divide the staged documents into training and validation, and pack both into rows.

        This first joins repositories and drops duplicates, if the options ask for that. It stages
        `rejected.jsonl` and the splits' indexes, and updates `manifest` in place. `runner` must
        have finished, and its shards must be staged.

        `validation_files` are the indices of the inputs that are the validation split. If it is
        empty, documents are held out by their hashes. Raises `TokenmillError` if too many records
        were rejected, with advice that is based on `counters`.
        """
        output = self.output
        counts = runner.counts
        holdout = self.options.holdout
        with output.stage(REJECTED_FILE) as rejected_file:
            runner.write_rejections(rejected_file, REJECTED_FILE)
            if self.joins_repositories:
                from tokenmill.build.joining.join import join_repositories

                join_repositories(output, manifest, holdout, counts, rejected_file.write)
                holdout = msgspec.structs.replace(holdout, dedup=False)  # that acted on the files
            documents = StoredDocuments(
                output.staged, manifest, output.scratch(), cores=self.options.workers.count
            )
            if validation_files:
                assignment = assign_splits_by_file(
                    documents, validation_files, counts, rejected_file.write, dedup=holdout.dedup
                )
            else:
                has_groups = self.encoder_options.group_by is not None or self.joins_repositories
                assignment = assign_splits(
                    documents, holdout, counts, rejected_file.write, has_user_groups=has_groups
                )
        advice = self.advise(counts, counters)
        enforce_rules(self.options.rules, counts, output, REJECTED_FILE, advice)
        manifest.records = StoredCounts.of(counts)
        self.settle_rows(documents)
        write_splits(output, assignment)


def _stage_shards(output: DatasetOutput, runner: ShardedRunner[Any]) -> None:
    """Stage the finished shards' files under their final names, and point the receipts at them.

    A receipt records where a finished shard's files are, so that a later run can reuse them. Files
    are linked, not copied. Only the table of a reused shard whose input files now have other
    indices is written again.
    """
    for number, (parts, receipt, _) in enumerate(runner.finished):
        file_shift = parts[0].file - receipt.result.first_file
        for suffix in sorted(receipt.files.keys() - {"rejected"}):
            name = shard_file(number, suffix)
            extent = receipt.files[suffix]
            if suffix == "docs" and file_shift and extent.size:
                with checked_file(output.staged, name, {}) as file:
                    blocks = _with_shifted_files(output.root / extent.name, file_shift)
                    extent = runner.tasks.append(file, name, blocks)
            else:
                extent = runner.tasks.stage_file(extent, name)
            receipt.files[suffix] = extent
            output.files[name] = FileInfo(extent.size, extent.checksum)
        receipt.result.first_file = parts[0].file


def _with_shifted_files(documents: Path, shift: int) -> Iterator[bytes]:
    """Yield the bytes of a table of documents, with `shift` added to each entry's file index."""
    for table in read_chunks(documents, DOCUMENT):
        table["file"] = table["file"].astype(np.int64) + shift
        yield table.tobytes()
