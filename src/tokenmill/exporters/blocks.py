"""Rows without their padding, gathered in blocks, so that columns are computed in bulk."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from tokenmill.dataset.reader import Dataset, Pair, Row
from tokenmill.dataset.tables import Table
from tokenmill.exporters.writer import Export

NO_LOSS = -100


class Lists(NamedTuple):
    """A column with a list in each row: all the values, and how many of them each row has."""

    values: Table
    sizes: Table


class Block(NamedTuple):
    """Rows back to back. `sizes` has the tokens of each row, and `pieces` its pieces' lengths.

    `mask` is False on the first token of every piece, which would be predicted from another's last.
    """

    ids: Table
    mask: Table
    sizes: Table
    pieces: Lists

    @classmethod
    def of(cls, rows: list[Row]) -> "Block":
        ids, masks, lengths = zip(*rows, strict=True)
        pieces = Lists(np.concatenate(lengths, dtype=np.int32), np.array([*map(len, lengths)]))
        mask = np.concatenate(masks)
        mask[starts_of(pieces.values)] = False
        return cls(np.concatenate(ids, dtype=np.int32), mask, np.array([*map(len, ids)]), pieces)

    def per_token(self, values: Table) -> Lists:
        return Lists(values, self.sizes)

    def ids_and_labels(self) -> tuple[Lists, Lists]:
        return self.per_token(self.ids), self.per_token(np.where(self.mask, self.ids, NO_LOSS))

    def piece_starts(self) -> Lists:
        """Where each piece starts in its row."""
        rows = starts_of(self.sizes).repeat(self.pieces.sizes)
        return Lists((starts_of(self.pieces.values) - rows).astype(np.int32), self.pieces.sizes)

    def trl_columns(self, *, packed: bool) -> dict[str, Lists]:
        ids, labels = self.ids_and_labels()
        columns = {"input_ids": ids, "labels": labels}
        return columns | {"seq_lengths": self.pieces} if packed else columns

    def transformers_columns(self, prefix: str = "") -> dict[str, Lists]:
        """For rows of one piece."""
        ids, labels = self.ids_and_labels()
        ones = self.per_token(np.ones(len(self.ids), np.int8))
        columns = {"input_ids": ids, "attention_mask": ones, "labels": labels}
        return {prefix + name: column for name, column in columns.items()}


def starts_of(sizes: Table) -> Table:
    starts: Table = sizes.cumsum() - sizes
    return starts


def row_blocks(export: Export, split: Dataset) -> Iterator[Block]:
    return _blocks(export, map(_unpadded, split))


def document_blocks(export: Export, split: Dataset) -> Iterator[Block]:
    """A row for each document, or for each `seq_len` tokens of a longer one."""

    def rows() -> Iterator[Row]:
        for ids, mask in split.documents():
            for start in range(0, len(ids), split.seq_len):
                part = slice(start, start + split.seq_len)
                size = len(ids[part])
                trained = np.ones(size, np.bool_) if mask is None else mask[part]
                yield Row(ids[part], trained, np.array([size]))

    return _blocks(export, rows())


def pair_blocks(export: Export, split: Dataset) -> Iterator[dict[str, Block]]:
    """The two sides of a preference dataset, by name."""
    pairs = ((_unpadded(p.chosen), _unpadded(p.rejected)) for p in cast(Iterable[Pair], split))
    for held in export.in_blocks(((a, b), len(a.ids) + len(b.ids)) for a, b in pairs):
        yield {
            "chosen": Block.of([chosen for chosen, _ in held]),
            "rejected": Block.of([rejected for _, rejected in held]),
        }


def _blocks(export: Export, rows: Iterable[Row]) -> Iterator[Block]:
    return map(Block.of, export.in_blocks((row, len(row.ids)) for row in rows))


def _unpadded(row: Row) -> Row:
    # Copies, since a view would keep the padding in memory.
    size = row.lengths.sum()
    return Row(row.ids[:size].copy(), row.loss_mask[:size].copy(), row.lengths)
