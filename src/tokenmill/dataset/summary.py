"""What a job that writes a dataset returns."""

from pathlib import Path

import msgspec

from tokenmill.core.progress import warn
from tokenmill.core.table import reuse_note, table
from tokenmill.dataset.conversion import live_counts, live_engine
from tokenmill.dataset.manifest import Manifest, SourceShare, SplitInfo
from tokenmill.sources.records import RecordCounts
from tokenmill.tokenizer.report import engine_lines


class DatasetSummary(msgspec.Struct, kw_only=True):
    """What a dataset holds, and how it was made.

    `checked_share` is the share of the text's bytes that the reference engine encoded. `counters`
    has the job's own findings, such as unknown tokens. `reused` says that the dataset was already
    finished, and `resumed_shards` how many of its shards an earlier run had done.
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

    def split_table(self) -> list[tuple[object, ...]]:
        splits = [
            (name, split.documents, split.tokens, split.trained_tokens, split.rows, padding)
            for name, split in sorted(self.splits.items())
            for padding in [f"{split.padding / max(split.rows * self.seq_len, 1):.2%}"]
        ]
        return [("split", "documents", "tokens", "trained", "rows", "padding"), *splits]

    def findings(self) -> list[str]:
        return [f"{name.replace('_', ' ')}: {n:,}" for name, n in self.counters.items() if n]

    def describe(self) -> str:
        lines = [
            f"Dataset    {self.output}{reuse_note(self.reused)}",
            f"Each row   {self.seq_len:,} tokens, packing {self.pack}, {self.dtype} ids",
            f"Tokenizer  {self.tokenizer}",
            *engine_lines(self.engine, self.checked_share, self.engine_fault),
            f"Records    {self.records.describe()}",
            *(f"           {finding}" for finding in self.findings()),
            "",
            table(self.split_table()),
        ]
        if self.sources:
            heading = ("source", "weight", "tokens", "share", "epochs", "withheld")
            sources = [
                (s.name, f"{s.weight:g}", s.tokens, f"{s.share:.2%}", f"{s.epochs:.2f}", s.withheld)
                for s in self.sources
            ]
            lines += ["", table([heading, *sources])]
        return "\n".join(lines)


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
        records=live_counts(manifest.records),
        splits=manifest.splits,
        engine=manifest.engine.name,
        checked_share=live_engine(manifest.engine).checked_share,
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
