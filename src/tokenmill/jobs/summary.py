"""What a job that writes a dataset returns."""

from pathlib import Path

import msgspec

from tokenmill.progress import warn
from tokenmill.records import RecordCounts
from tokenmill.store.manifest import Manifest, SourceShare, SplitInfo


class DatasetSummary(msgspec.Struct, kw_only=True):
    """`checked_share` is the share of the text's bytes that the reference engine encoded.

    `reused` says that the dataset was already finished, and `resumed_shards` how many of its
    shards an earlier run had done.
    """

    output: str
    command: str
    tokenizer: str
    seq_len: int
    pack: str
    dtype: str
    records: RecordCounts
    splits: dict[str, SplitInfo]
    engine: str
    checked_share: float
    engine_fault: str | None
    counters: dict[str, int]
    sources: list[SourceShare]
    reused: bool = False
    resumed_shards: int = 0


def summarise(
    folder: Path, manifest: Manifest, *, reused: bool = False, resumed_shards: int = 0
) -> DatasetSummary:
    return DatasetSummary(
        output=str(folder),
        command=manifest.job.command,
        tokenizer=manifest.tokenizer_name,
        seq_len=manifest.seq_len,
        pack=manifest.pack,
        dtype=manifest.dtype,
        records=manifest.records,
        splits=manifest.splits,
        engine=manifest.engine.name,
        checked_share=manifest.engine.checked_share,
        engine_fault=manifest.engine.fault,
        counters=manifest.counters,
        sources=manifest.sources,
        reused=reused,
        resumed_shards=resumed_shards,
    )


def warn_of_empty_splits(summary: DatasetSummary, val: float) -> None:
    if val and not summary.splits["val"].documents:
        warn(
            "Validation came out empty. Raise --val, or give more groups: a document's pieces, "
            "the records of one C file and those with one --group-by value stay together."
        )
    if not summary.splits["train"].documents:
        warn("Training came out empty. Lower --val, or divide the input into more documents.")
