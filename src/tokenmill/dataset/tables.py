"""The binary tables of a dataset: bare little-endian arrays, described in docs/format.md."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# A one-dimensional array, usually of one of the structured types below.
Table = NDArray[Any]

# One entry for each document of a shard.
DOCUMENT = np.dtype(
    [
        ("start", "<u8"),  # of its first token, in the shard's ids
        ("length", "<u4"),
        ("trained", "<u4"),  # how many of its tokens have loss
        ("file", "<u4"),  # an index into the job's inputs
        ("sample", "<u4"),  # which of its record's documents this is, from 0
        ("line", "<u8"),  # counted from the start of the shard
        ("group", "<u8"),  # the hash that decides between training and validation
        ("content", "<u8", 2),  # a 128-bit hash of its record's content
    ]
)

# Consecutive tokens of one document.
SPAN = np.dtype(
    [
        ("start", "<u8"),  # of its first token, in the shard's ids
        ("length", "<u4"),
        ("shard", "<u4"),
        ("document", "<u4"),  # an index into the shard's table of documents
        ("copy", "<u4"),  # which repeat of the document this is in a mix, from 0
    ]
)

# One entry for each preference pair: the lengths of its chosen side and of its prompt.
PAIR = np.dtype([("chosen", "<u4"), ("prompt", "<u4")])

# One entry for each file in a document of `--join-by`, in the order of the shard's ids.
JOINED_FILE = np.dtype(
    [
        ("document", "<u4"),  # an index into the shard's table of documents
        ("start", "<u4"),  # of its marker, within that document; 0 for the first file
        ("file", "<u4"),  # an index into the job's inputs
        ("sample", "<u4"),  # which piece of its record this is, if `--fim` divided that
        ("line", "<u8"),  # counted from the start of the input file
        ("hash", "<u8"),  # of its text, path and repository, to tell records on one line apart
    ]
)

# One entry for each row: the index in the table of spans at which the row ends.
ROW_END = np.dtype("<u8")

# How many entries of a table are in memory at once.
CHUNK = 2**17
# About how many tokens of a shard are read at once.
BATCH_TOKENS = 2**22


def id_dtype(vocab_size: int) -> str:
    """Return the name of the smallest integer type in which a dataset stores such ids."""
    return "uint16" if vocab_size <= 2**16 else "uint32"


def hashes_dtype(*, paired: bool) -> np.dtype[np.void]:
    """Return the type of a shard's table of token hashes, which has an entry for each document.

    `tokens` is the 128-bit XXH3 hash of the document's stored ids, and for a preference pair,
    `prompt` is that of its prompt's. Each hash is two uint64 values.
    """
    names = ["tokens", "prompt"] if paired else ["tokens"]
    return np.dtype([(name, "<u8", 2) for name in names])


# Tables that only some shards have, by suffix. Each entry of `originals` is a document's, and
# is the token hash that its record has when it is neither divided nor rearranged. The entries of
# `files` are `JOINED_FILE`.
SIDE_TABLES = ("originals", "files")


def shard_file(shard: int, suffix: str) -> str:
    """Return the path of one of a shard's files, relative to the dataset's folder."""
    return f"shards/{shard:05d}.{suffix}"


def shard_suffixes(*, masked: bool, paired: bool, hashed: bool) -> list[str]:
    """Return the suffixes of a shard's files, given whether it has masks, pairs and hashes.

    They have no dot, and always include `ids` and `docs`. The `SIDE_TABLES` are not included.
    """
    suffixes = ["ids", "docs"]
    if masked:
        suffixes.append("mask")
    if paired:
        suffixes.append("pairs")
    if hashed:
        suffixes.append("hashes")
    return suffixes


def table_bytes(table: Table) -> memoryview:
    """Return the bytes of a contiguous table as they are stored, without copying them."""
    return table.view(np.uint8).data


def concatenate(tables: list[Table]) -> Table:
    """Join contiguous tables of one type. Copying bytes is many times faster than by field."""
    return np.concatenate([table.view(np.uint8) for table in tables]).view(tables[0].dtype)


def as_opaque(table: Table) -> Table:
    """Return a view of a table in which each entry is a block of bytes, with no fields.

    NumPy copies such entries faster than structured ones, and releases the GIL while it does.
    """
    return table.view((np.void, table.itemsize))


def take(table: Table, indices: NDArray[np.integer[Any]]) -> Table:
    """Return `table[indices]` as a new table, and let other threads run while it is copied."""
    return as_opaque(table).take(indices).view(table.dtype)


def read_chunks(path: Path, dtype: DTypeLike, size: int = CHUNK) -> Iterator[Table]:
    """Yield a table file's entries, at most `size` at a time, or all at once if `size` is -1.

    The file is read and not mapped, so that its pages do not count as the process's memory.
    """
    with path.open("rb") as file:
        while len(chunk := np.fromfile(file, dtype, size)):
            yield chunk


def read_chunk(path: Path, dtype: np.dtype[Any], first: int) -> Table:
    """Return up to `CHUNK` entries of a table's file, from the entry with the index `first` on."""
    return np.fromfile(path, dtype, CHUNK, offset=first * dtype.itemsize)


def document_batches(path: Path) -> Iterator[Table]:
    """Yield the entries of a table of documents, in batches of about `BATCH_TOKENS` tokens."""
    for chunk in read_chunks(path, DOCUMENT):
        batch_starts = np.flatnonzero(np.diff(chunk["start"] // BATCH_TOKENS)) + 1
        yield from np.split(chunk, batch_starts)


def is_among(keys: Table, sorted_keys: Table) -> NDArray[np.bool_]:
    """Return whether each of `keys` occurs in `sorted_keys`.

    Unlike `np.isin`, this never copies `sorted_keys`, which may be a large mapped file.
    """
    return sorted_keys.searchsorted(keys, "right") > sorted_keys.searchsorted(keys)


def files_of_documents(files: Table, first: int, end: int) -> Table:
    """Return the entries of a `JOINED_FILE` table for the documents `first:end`."""
    # NumPy's own search would first copy the whole column.
    documents = files["document"]
    return files[bisect_left(documents, first) : bisect_left(documents, end)]


def group_by_shard(spans: Table) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Group `spans` by shard, and yield each shard's number with the indices of its spans.

    `spans` is an array of `SPAN` entries. The shards, and the indices for each, are sorted.
    """
    sizes = np.bincount(spans["shard"])
    # NumPy's stable sort is a radix sort for small integer types.
    shards = spans["shard"].astype(np.min_scalar_type(len(sizes)))
    by_shard = shards.argsort(kind="stable")
    starts = sizes.cumsum() - sizes
    for shard in np.flatnonzero(sizes).tolist():
        yield shard, by_shard[starts[shard] : starts[shard] + sizes[shard]]


def whole_spans(documents: Table, shard: int, first: int) -> Table:
    """Return a `SPAN` array in which each element covers one of `documents` in full.

    `documents` are consecutive `DOCUMENT` entries of the shard with the index `shard`. `first` is
    the index of the first of them in that shard's table of documents.
    """
    spans = np.zeros(len(documents), SPAN)
    spans["start"] = documents["start"]
    spans["length"] = documents["length"]
    spans["shard"] = shard
    spans["document"] = np.arange(first, first + len(documents))
    return spans
