"""What every format's writer is given, and what it gives back."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import Advance
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.reader import Dataset, Row
from tokenmill.dataset.tables import Table
from tokenmill.tokenizer import Tokenizer

_BLOCK_TOKENS = 2**21
_BLOCK_DOCUMENTS = 2**14


class Advice(msgspec.Struct):
    """`settings` are lines to paste into the trainer's command or configuration."""

    settings: list[str]
    notes: list[str] = []


class ExportOptions(msgspec.Struct, frozen=True):
    """The parameters of `export` that decide what is written."""

    format: str
    number: int | None
    tokenizer_name: str | None


class Export(msgspec.Struct):
    """A dataset on its way out.

    Files are written in `staging`, and end up in `output`, the name to tell the user.
    """

    options: ExportOptions
    splits: dict[str, Dataset]
    manifest: Manifest
    tokenizer: Tokenizer
    staging: Path
    output: Path
    advance: Advance

    def file(self, name: str) -> Path:
        (self.staging / name).parent.mkdir(exist_ok=True)
        return self.staging / name

    @property
    def fits_16_bits(self) -> bool:
        return self.manifest.vocab_size <= 2**16

    def filled_splits(self) -> dict[str, Dataset]:
        """Most readers fail on an empty file."""
        return {name: split for name, split in self.splits.items() if split.info.tokens}

    def rows(self, split: Dataset) -> Iterator[Row]:
        for row in split:
            yield row
            self.advance(int(row.lengths.sum()))

    def tokens(self, split: Dataset, dtype: str) -> Iterator[Table]:
        """The split's documents, shuffled and back to back, in blocks of bounded size."""
        held: list[Table] = []
        count = 0
        for ids, _ in split.documents():
            for start in range(0, len(ids), _BLOCK_TOKENS):
                held.append(ids[start : start + _BLOCK_TOKENS])
                count += len(held[-1])
                if count >= _BLOCK_TOKENS or len(held) >= _BLOCK_DOCUMENTS:
                    yield np.concatenate(held).astype(dtype, copy=False)
                    self.advance(count)
                    held, count = [], 0
        if held:
            yield np.concatenate(held).astype(dtype, copy=False)
            self.advance(count)

    def write_tokens(self, split: Dataset, name: str, dtype: str) -> None:
        with self.file(name).open("wb") as file:
            file.writelines(block.data for block in self.tokens(split, dtype))

    def refuse_masks(self, reason: str) -> None:
        untrained = sum(s.info.tokens - s.info.trained_tokens for s in self.splits.values())
        if untrained:
            raise TokenmillError(
                f"This dataset masks {untrained:,} tokens from the loss, and {reason}, so they "
                "would be trained on. Export to parquet or nano, which keep the mask."
            )

    def notes_on_packing(self) -> list[str]:
        """For readers that cut windows of their own from the documents."""
        if self.manifest.pack == "concat":
            return []
        return ["This reader cuts its own windows, so it gets whole documents, not packed rows."]


def document_ends(split: Dataset) -> Iterator[Table]:
    """Where each document ends among the split's tokens, in chunks."""
    before = 0
    for spans in split.document_spans():
        ends = before + spans["length"].cumsum(dtype=np.int64)
        before = int(ends[-1])
        yield ends
