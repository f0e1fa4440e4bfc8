"""What every format's writer is given, and what it gives back."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import Advance
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.reader import Dataset
from tokenmill.tokenizer import Tokenizer

BLOCK_TOKENS = 2**20
_BLOCK_ITEMS = 2**14
T = TypeVar("T")


class Advice(msgspec.Struct):
    """`settings` are lines to paste into the trainer's command or configuration.

    With `file`, they are saved under that name beside the data, with the notes as comments.
    """

    settings: list[str]
    notes: list[str] = []
    file: str | None = None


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

    def quoted(self, name: str = "") -> str:
        """The final path of a file, as a string in YAML or Python."""
        return json.dumps(str(self.output / name), ensure_ascii=False)

    @property
    def fits_16_bits(self) -> bool:
        return self.manifest.vocab_size <= 2**16

    @property
    def packed(self) -> bool:
        return self.manifest.pack != "none"

    @property
    def untrained_tokens(self) -> int:
        return sum(split.info.tokens - split.info.trained_tokens for split in self.splits.values())

    def filled_splits(self) -> dict[str, Dataset]:
        """Most readers fail on an empty file."""
        return {name: split for name, split in self.splits.items() if split.info.tokens}

    def in_blocks(self, items: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
        """Gather items, each given with its count of tokens, in lists of bounded size."""
        held: list[T] = []
        count = 0
        for item, tokens in items:
            held.append(item)
            count += tokens
            if count >= BLOCK_TOKENS or len(held) >= _BLOCK_ITEMS:
                yield held
                self.advance(count)
                held, count = [], 0
        if held:
            yield held
            self.advance(count)

    def refuse_masks(self, reason: str) -> None:
        if self.untrained_tokens:
            raise TokenmillError(
                f"This dataset masks {self.untrained_tokens:,} tokens from the loss, and {reason}, "
                "so they would be trained on. Export to parquet or nano, which keep the mask, as "
                "do axolotl, llamafactory, megatron-bridge, olmo and mds."
            )
