"""Write a shard: its ids, its mask if it has one, and its table of documents."""

from contextlib import ExitStack

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.tables import DOCUMENT, Table, raw, shard_suffixes
from tokenmill.runner.receipts import TaskFiles
from tokenmill.sources.records import Record


class Documents(msgspec.Struct):
    """What a batch of records became. Document `i` is `ids[offsets[i]:offsets[i + 1]]`.

    `records[i]` is its record; a record may give several documents, next to each other.
    `contents[i]` and `groups[i]` are 16-byte hashes: records with equal contents are duplicates,
    and those with equal groups stay in one split. Without a `mask`, every token trains.
    `pairs` has an entry for each document, if they are pairs.
    """

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    records: list[Record]
    contents: list[bytes]
    groups: list[bytes]
    mask: NDArray[np.bool_] | None = None
    pairs: Table | None = None

    def trained_tokens(self) -> NDArray[np.int64]:
        """How many each document has."""
        if self.mask is None:
            return np.diff(self.offsets)
        return np.diff(np.append(0, self.mask.cumsum())[self.offsets])


class ShardWriter(ExitStack):
    """Open for the block that uses it. `documents` and `tokens` count what has been added."""

    def __init__(self, files: TaskFiles, dtype: str, *, masked: bool, paired: bool) -> None:
        super().__init__()
        self.documents = self.tokens = 0
        self._last: tuple[Record | None, int] = None, 0
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._out = {
            suffix: self.enter_context(files.create(suffix))
            for suffix in shard_suffixes(masked=masked, paired=paired)
        }

    def add(self, batch: Documents) -> None:
        if not batch.records:
            return
        table = np.zeros(len(batch.records), DOCUMENT)
        table["start"] = self.tokens + batch.offsets[:-1]
        table["length"], table["trained"] = np.diff(batch.offsets), batch.trained_tokens()
        table["file"] = [record.file for record in batch.records]
        table["line"] = [record.line for record in batch.records]
        table["content"] = np.frombuffer(b"".join(batch.contents), "<u8").reshape(-1, 2)
        table["group"] = np.frombuffer(b"".join(batch.groups), "<u8")[::2]
        identities = np.fromiter(map(id, batch.records), np.uint64, len(table))
        index = np.arange(len(table))
        is_first = np.append(True, identities[1:] != identities[:-1])
        table["sample"] = index - np.maximum.accumulate(index * is_first)
        if batch.records[0] is self._last[0]:  # its documents began in the batch before
            table["sample"][identities == identities[0]] += self._last[1] + 1
        self._last = batch.records[-1], int(table["sample"][-1])
        if batch.pairs is not None:
            self._out["pairs"].write(raw(batch.pairs))
        if batch.mask is not None:
            self._out["mask"].write(raw(batch.mask))
        self._out["ids"].write(raw(batch.ids.astype(self._dtype, copy=False)))
        self._out["docs"].write(raw(table))
        self.documents += len(table)
        self.tokens += len(batch.ids)
