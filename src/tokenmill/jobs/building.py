"""What `pretrain` and `sft` share: all of a dataset's making but turning records into ids."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np

from tokenmill.errors import RecordError, require_range, whole_number
from tokenmill.jobs.duplicates import document_tables, list_duplicates
from tokenmill.jobs.folder import dataset_folder, scratch_folder
from tokenmill.jobs.indexing import LONGEST_ROW, SplitIndexer
from tokenmill.jobs.summary import DatasetSummary, summarise, warn_of_empty_splits
from tokenmill.prepare.holdout import held_out
from tokenmill.records import Record, Rejection
from tokenmill.run.executor import ExecutorChoice, check_executor
from tokenmill.run.shards import Processed, ShardOutput, process_shards
from tokenmill.sources.files import Inputs, find_files, with_versions
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.reader import ShardReader
from tokenmill.sources.rules import DUPLICATE, RejectionRules
from tokenmill.store.manifest import (
    REJECTED_FILE,
    TOKENIZER_FOLDER,
    Job,
    Manifest,
    Origin,
    ShardInfo,
    write_manifest,
)
from tokenmill.store.tables import Table, id_dtype, whole_spans
from tokenmill.store.writer import Documents, ShardWriter, checked_file
from tokenmill.tokenizer import Tokenizer


class Tally(msgspec.Struct):
    """What an encoder reports besides its documents. Over shards, `peaks` keep their largest."""

    reject: Callable[[Record, RecordError], None]
    counters: Counter[str] = msgspec.field(default_factory=Counter)
    peaks: dict[str, int] = {}


class Encoder(Protocol):
    """Made once in each worker from the job's options, which is also how `verify` remakes it."""

    masked: ClassVar[bool]
    eos_id: int | None

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None: ...

    def __call__(self, records: list[Record], tally: Tally) -> Documents:
        """Every record gives at least one document, in order, or goes to `tally.reject`."""


class RowOptions(msgspec.Struct, frozen=True):
    seq_len: int
    pack: str
    seed: int
    val: float
    val_seed: int
    dedup: bool

    def __post_init__(self) -> None:
        for name in ("seq_len", "seed", "val_seed"):
            msgspec.structs.force_setattr(self, name, whole_number(name, getattr(self, name)))
        require_range("--seq-len", self.seq_len, 2, LONGEST_ROW)
        require_range("--val", self.val, 0, 1)


class WriteShard:
    def __init__(self, encoder: type[Encoder], options: dict[str, Any]) -> None:
        self._encoder_class, self._options = encoder, options
        self._made: tuple[Tokenizer, Encoder] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteShard, (self._encoder_class, self._options)

    def __call__(
        self, tokenizer: Tokenizer, reader: ShardReader, number: int, folder: Path
    ) -> ShardOutput:
        if self._made is None or self._made[0] is not tokenizer:
            self._made = tokenizer, self._encoder_class(tokenizer, self._options)
        encoder, tally = self._made[1], Tally(reader.reject)
        dtype = id_dtype(tokenizer.vocab_size)
        with ShardWriter(folder, number, dtype, masked=encoder.masked) as writer:
            for records in reader.batches():
                writer.add(encoder(records, tally))
        # These travel with the shard so that the driver need not load the tokenizer's model.
        pad_id = next(i for i in (tokenizer.pad_id, encoder.eos_id, 0) if i is not None)
        facts = {"vocab_size": tokenizer.vocab_size, "pad_id": pad_id}
        if encoder.eos_id is not None:
            facts["eos_id"] = encoder.eos_id
        counters = {**tally.counters, "documents": writer.documents, "tokens": writer.tokens}
        return ShardOutput(writer.files, counters, {**tally.peaks, **facts})


def build_dataset(
    command: str,
    encoder: type[Encoder],
    options: dict[str, Any],
    inputs: Inputs,
    tokenizer: Tokenizer,
    output: str | Path,
    *,
    rows: RowOptions,
    reading: ReadOptions,
    rules: RejectionRules,
    workers: int | None,
    executor: ExecutorChoice,
    overwrite: bool,
    advise: Callable[[dict[str, int], dict[str, int]], str] = lambda reasons, counters: "",
) -> DatasetSummary:
    """`options` holds, as plain JSON under the flags' names, all else that the encoder needs.

    The encoder also finds the fields of `rows` there. `advise` words the fix for a run that
    rejects too much, from the rejections by reason and the encoder's counters and peaks.
    """
    check_executor(workers, executor)
    folder = Path(output)
    files = with_versions(find_files(inputs, folder), preview=reading.limit is not None)
    options = {
        **options,
        **msgspec.structs.asdict(rows),
        **{name: getattr(reading, name) for name in ("separator", "encoding", "limit")},
        "engine": tokenizer.engine,
    }
    job = Job(command, options, tokenizer.content_hash, files)
    listing = str(folder / REJECTED_FILE)
    carried = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer.files.items()}
    with dataset_folder(folder, job, overwrite=overwrite, spared=carried) as workspace:
        if isinstance(workspace, Manifest):
            manifest = workspace
            advice = advise(manifest.records.reasons, manifest.counters)
            rules.enforce(manifest.records, _stored_examples(folder, manifest), listing, advice)
            return summarise(folder, manifest, reused=True)
        processed = process_shards(
            WriteShard(encoder, options),
            tokenizer,
            files,
            reading,
            workspace,
            folder,
            label="Tokenizing",
            parse_special=options.get("parse_special", False),
            strict=rules.strict,
            workers=workers,
            executor=executor,
        )
        origin = Origin(job, reading, tokenizer.name)
        manifest = _describe(origin, rows, processed, masked=encoder.masked)
        with scratch_folder(workspace) as scratch:
            with checked_file(folder, REJECTED_FILE, manifest.files) as rejected:
                processed.write_rejections(rejected.write)
                duplicates = list_duplicates(folder, manifest, scratch, rejected.write)
                indexers = _divide(
                    folder, manifest, rows, scratch, duplicates if rows.dedup else iter([])
                )
            advice = advise(manifest.records.reasons, manifest.counters)
            rules.enforce(manifest.records, processed.examples(), listing, advice)
            for indexer in indexers:
                indexer.write(folder)
        for name, content in carried.items():
            with checked_file(folder, name, manifest.files) as file:
                file.write(content)
        write_manifest(folder, manifest)
    summary = summarise(folder, manifest, resumed_shards=processed.resumed)
    warn_of_empty_splits(summary, rows.val)
    return summary


def _describe(origin: Origin, rows: RowOptions, processed: Processed, *, masked: bool) -> Manifest:
    counters = processed.counters()
    del counters["documents"], counters["tokens"]
    outputs = [receipt.output for receipt in processed.receipts]
    return Manifest(
        job=origin.job,
        seq_len=rows.seq_len,
        pack=rows.pack,
        seed=rows.seed,
        dtype=id_dtype(counters["vocab_size"]),
        vocab_size=counters.pop("vocab_size"),
        pad_id=counters.pop("pad_id"),
        eos_id=counters.pop("eos_id", None),
        tokenizer_name=origin.tokenizer_name,
        records=processed.counts(),
        engine=processed.engine(),
        counters=counters,
        origins=[origin],
        shards=[
            ShardInfo(0, parts, before, out.counters["documents"], out.counters["tokens"], masked)
            for parts, before, out in zip(
                processed.shards, processed.lines_before(), outputs, strict=True
            )
        ],
        files={name: info for output in outputs for name, info in output.files.items()},
    )


def _divide(
    folder: Path, manifest: Manifest, rows: RowOptions, scratch: Path, dropped: Iterator[Table]
) -> list[SplitIndexer]:
    """Send each document to its split, but for those whose ordinals `dropped` gives in order."""
    total = sum(shard.documents for shard in manifest.shards)
    train = SplitIndexer(manifest, "train", scratch, total)
    val = SplitIndexer(manifest, "val", scratch, total)
    ordinal, ahead = 0, np.empty(0, np.uint64)
    for shard, first, table in document_tables(folder, manifest):
        end = ordinal + len(table)
        while (not len(ahead) or ahead[-1] < end) and (more := next(dropped, None)) is not None:
            ahead = np.append(ahead, more)
        kept = np.ones(len(table), np.bool_)
        kept[ahead[ahead < end] - ordinal] = False
        ordinal, ahead = end, ahead[ahead >= end]
        is_val, spans = (
            held_out(table["group"], rows.val, rows.val_seed),
            whole_spans(table, shard, first),
        )
        for indexer, chosen in ((train, kept & ~is_val), (val, kept & is_val)):
            indexer.add(spans.compress(chosen), int(table["trained"][chosen].sum()))
    return [train, val]


def _stored_examples(folder: Path, manifest: Manifest) -> list[Rejection]:
    wanted = manifest.records.reasons.keys() - {DUPLICATE}
    examples: dict[str, Rejection] = {}
    with (folder / REJECTED_FILE).open("rb") as lines:
        while not wanted <= examples.keys():
            rejection = msgspec.json.decode(next(lines), type=Rejection)
            examples.setdefault(rejection.reason, rejection)
    return list(examples.values())
