"""Write a shard: its ids, its mask if it has one, and its table of documents."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.atomic import atomic_file
from tokenmill.checksums import FileInfo
from tokenmill.records import Record
from tokenmill.store.tables import DOCUMENT, Table, shard_files


class Documents(msgspec.Struct):
    """What a batch of records became. Document `i` is `ids[offsets[i]:offsets[i + 1]]`.

    `records[i]` is its record; a record may give several documents, next to each other.
    `contents[i]` and `groups[i]` are 16-byte hashes: records with equal contents are duplicates,
    and those with equal groups stay in one split. Without a `mask`, every token trains.
    """

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    records: list[Record]
    contents: list[bytes]
    groups: list[bytes]
    mask: NDArray[np.bool_] | None = None


class CheckedFile:
    """Hashes what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest = file, xxhash.xxh3_128()

    def write(self, content: Table | bytes) -> None:
        data = content if isinstance(content, bytes) else content.view(np.uint8).data
        self._digest.update(data)
        self._file.write(data)

    @property
    def info(self) -> FileInfo:
        return FileInfo(self._file.tell(), self._digest.hexdigest())


@contextmanager
def checked_file(folder: Path, name: str, files: dict[str, FileInfo]) -> Iterator[CheckedFile]:
    """Write `name` atomically, and enter its size and checksum in `files`."""
    with atomic_file(folder / name) as file:
        yield (checked := CheckedFile(file))
        files[name] = checked.info


class ShardWriter(ExitStack):
    def __init__(self, folder: Path, shard: int, dtype: str, *, masked: bool) -> None:
        super().__init__()
        self.files: dict[str, FileInfo] = {}
        self.documents = self.tokens = 0
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._out = {
            name.rpartition(".")[2]: self.enter_context(checked_file(folder, name, self.files))
            for name in shard_files(shard, masked=masked)
        }

    def add(self, batch: Documents) -> None:
        if not batch.records:
            return
        table = np.zeros(len(batch.records), DOCUMENT)
        table["start"] = self.tokens + batch.offsets[:-1]
        table["length"] = table["trained"] = np.diff(batch.offsets)
        table["file"] = [record.file for record in batch.records]
        table["line"] = [record.line for record in batch.records]
        table["content"] = np.frombuffer(b"".join(batch.contents), "<u8").reshape(-1, 2)
        table["group"] = np.frombuffer(b"".join(batch.groups), "<u8")[::2]
        identities = np.fromiter(map(id, batch.records), np.uint64, len(table))
        index = np.arange(len(table))
        is_first = np.append(True, identities[1:] != identities[:-1])
        table["sample"] = index - np.maximum.accumulate(index * is_first)
        if batch.mask is not None:
            table["trained"] = np.diff(np.append(0, batch.mask.cumsum())[batch.offsets])
            self._out["mask"].write(batch.mask.view(np.uint8))
        self._out["ids"].write(batch.ids.astype(self._dtype, copy=False))
        self._out["docs"].write(table)
        self.documents += len(table)
        self.tokens += len(batch.ids)
