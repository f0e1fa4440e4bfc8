"""Scan the tables of all the documents that a dataset's shards store, in bounded memory.

A document's *ordinal* is its index among all of them, in input order.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokenmill.build.sizing import threads_for
from tokenmill.build.token_hashes import hash_stored_shard
from tokenmill.core.scratch import scratch_array
from tokenmill.core.thread_map import thread_map
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.tables import (
    CHUNK,
    DOCUMENT,
    JOINED_FILE,
    Table,
    files_of_documents,
    group_by_shard,
    hashes_dtype,
    read_chunk,
    shard_file,
    table_bytes,
)

Result = TypeVar("Result")


class DocumentChunk(NamedTuple):
    """Consecutive entries of one of a shard's tables.

    Attributes:
        shard: The shard's number.
        first: The index of the first entry in that shard's table.
        ordinal: The ordinal of the first entry.
        table: The entries.
    """

    shard: int
    first: int
    ordinal: int
    table: Table

    @property
    def place(self) -> slice:
        """The chunk's slice of an array that is indexed by ordinal."""
        return slice(self.ordinal, self.ordinal + len(self.table))

    def ordinals(self) -> Table:
        """Return the ordinal of each entry."""
        return np.arange(self.ordinal, self.ordinal + len(self.table))


class _UnreadChunk(NamedTuple):
    """The location of a chunk of a shard's table: its file, and the index of its first entry."""

    shard: int
    path: Path
    dtype: np.dtype[Any]
    first: int


def _chunks_of(shard: int, path: Path, dtype: np.dtype[Any]) -> list[_UnreadChunk]:
    """Divide one of a shard's tables into chunks of up to `CHUNK` entries, without reading it."""
    entry_count = path.stat().st_size // dtype.itemsize
    return [_UnreadChunk(shard, path, dtype, first) for first in range(0, entry_count, CHUNK)]


class StoredDocuments:
    """The documents in a dataset's shards, including any that are in neither split.

    Attributes:
        manifest: The dataset's manifest, of which only the shards and origins need be complete.
        scratch: A folder for temporary files.
        count: The number of documents.
        threads: How many threads a pass over all of them should use.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        scratch: Path,
        *,
        rehash: bool = False,
        cores: int | None = None,
    ) -> None:
        """Open the shards that `manifest` lists, in the dataset at `folder`.

        `scratch` is an existing folder for temporary files. Computed hashes are cached there by
        shard number, so another dataset must not share it. With `rehash`, the documents' hashes are
        computed from their ids, and the stored ones are not trusted. `cores` is the value of
        `--workers`, and None means all.
        """
        self.manifest = manifest
        self.scratch = scratch
        self._folder = folder
        self._rehash = rehash
        self._documents_before = np.cumsum([0, *(shard.documents for shard in manifest.shards)])
        self.count = int(self._documents_before[-1])
        self.threads = threads_for(self.count, cores)

    def ordinals_of(self, spans: Table) -> Table:
        """Return the ordinal of the document that each span lies in."""
        return self.ordinals_in(spans["shard"], spans["document"])

    def ordinals_in(self, shards: Table, documents: Table) -> Table:
        """Return the ordinals of documents that are given by their shard and their index in it."""
        ordinals: Table = self._documents_before[shards] + documents
        return ordinals

    def first_ordinal(self, shard: int) -> int:
        """Return the ordinal of a shard's first document."""
        return int(self._documents_before[shard])

    def joined_records(self, ordinal: int) -> list[tuple[str, int]]:
        """Return the file name and line of each record that `--join-by` put into a repository.

        `ordinal` is the index, in the whole dataset, of the repository's first document. The list
        is empty if that document was not made by `--join-by`.
        """
        shard = int(self._documents_before.searchsorted(ordinal, "right")) - 1
        info = self.manifest.shards[shard]
        if not info.joined:
            return []
        samples = map_table(self._folder / shard_file(shard, "docs"), DOCUMENT)["sample"]
        first = ordinal - self.first_ordinal(shard)
        end = first + 1
        while end < len(samples) and samples[end]:
            end += 1
        all_files = map_table(self._folder / shard_file(shard, "files"), JOINED_FILE)
        files = files_of_documents(all_files, first, end)
        inputs = self.manifest.origins[info.origin].job.inputs
        places = files[files["sample"] == 0][["file", "line"]].tolist()
        return [(inputs[file].name, line) for file, line in places]

    def entries(self) -> Iterator[DocumentChunk]:
        """Yield every document's `DOCUMENT` entry, in chunks, in input order."""
        return map(self._read, self._entry_chunks())

    def map_entries(self, function: Callable[[DocumentChunk], Result]) -> Iterator[Result]:
        """Yield `function(chunk)` for each chunk of `entries`, in order, computed in threads.

        `function` may write to its own chunk's `place` in a shared array, and to nothing else.
        """
        return self._map(function, self._entry_chunks())

    @cached_property
    def lengths(self) -> Table:
        """Every document's number of tokens, by ordinal."""
        return self._column("length")

    @cached_property
    def _trained(self) -> Table:
        return self._column("trained")

    def _column(self, field: str) -> Table:
        """Return one field of every `DOCUMENT` entry, by ordinal, in a working array."""
        column = scratch_array(self.scratch, self.count, DOCUMENT[field])
        for chunk in self.entries():
            column[chunk.place] = chunk.table[field]
        return column

    def trained_tokens(self, spans: Table) -> Table:
        """Return how many tokens with loss each span has. A masked document must be whole."""
        trained: Table = spans["length"]
        if self.manifest.masked:
            trained = np.minimum(trained, self._trained[self.ordinals_of(spans)])
        return trained

    def entries_of(self, spans: Table) -> Table:
        """Return the `DOCUMENT` entry of the document that each span lies in.

        `spans` is an array of `SPAN` entries, and the result is in the same order. Each shard's
        table is mapped only while it is read, so that memory does not grow.
        """
        entries = np.empty(len(spans), DOCUMENT)
        for shard, indices in group_by_shard(spans):
            table = map_table(self._folder / shard_file(shard, "docs"), DOCUMENT)
            entries[indices] = table.take(spans["document"][indices])
        return entries

    def hashes(self, *, original: bool = False) -> Iterator[DocumentChunk]:
        """Yield every document's token hashes, in the same chunks as `entries` does.

        A chunk's `table` has a `hashes_dtype` entry for each document: the hash of its `tokens`,
        and for a preference pair also that of its `prompt`.

        The first scan computes the hashes of shards that have none stored, which reads all their
        ids. With `original`, a sample of `--fim` has the hash of its record's whole text instead.
        """
        return map(self._read, self._hash_chunks(original=original))

    def map_hashes(
        self, function: Callable[[DocumentChunk], Result], *, original: bool = False
    ) -> Iterator[Result]:
        """Yield `function(chunk)` for each chunk of `hashes`, in order, computed in threads.

        The threads run ahead of the results, so nothing that `function` reads may change until the
        last one. `original` is as for `hashes`.
        """
        return self._map(function, self._hash_chunks(original=original))

    def _entry_chunks(self) -> Iterator[_UnreadChunk]:
        for shard in range(len(self.manifest.shards)):
            yield from _chunks_of(shard, self._folder / shard_file(shard, "docs"), DOCUMENT)

    def _hash_chunks(self, *, original: bool) -> Iterator[_UnreadChunk]:
        """Yield where each chunk of `hashes` is stored, computing a shard's hashes if need be."""
        for shard, info in enumerate(self.manifest.shards):
            if original and "originals" in info.side_tables:
                path = self._folder / shard_file(shard, "originals")
            else:
                path = self._hashes_file(shard)
            yield from _chunks_of(shard, path, hashes_dtype(paired=info.paired))

    def _read(self, chunk: _UnreadChunk) -> DocumentChunk:
        table = read_chunk(chunk.path, chunk.dtype, chunk.first)
        ordinal = self.first_ordinal(chunk.shard) + chunk.first
        return DocumentChunk(chunk.shard, chunk.first, ordinal, table)

    def _map(
        self, function: Callable[[DocumentChunk], Result], chunks: Iterator[_UnreadChunk]
    ) -> Iterator[Result]:
        return thread_map(lambda chunk: function(self._read(chunk)), chunks, self.threads)

    def _hashes_file(self, shard: int) -> Path:
        """Return the file with a shard's token hashes, writing it to `scratch` if need be."""
        if self.manifest.shards[shard].hashed and not self._rehash:
            return self._folder / shard_file(shard, "hashes")
        path = self.scratch / f"{shard}.hashes"
        if not path.exists():
            with path.open("wb") as file:
                for hashes in hash_stored_shard(self._folder, self.manifest, shard):
                    file.write(table_bytes(hashes))
        return path
