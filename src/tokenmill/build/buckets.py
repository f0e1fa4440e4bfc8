"""Sort and match tables that are too large for memory, by dividing them on a 64-bit key."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.thread_map import thread_map
from tokenmill.dataset.tables import CHUNK, Table, concatenate, read_chunks, table_bytes, take

# About how many entries a bucket gets at most, which bounds the memory of each thread.
BUCKET_ENTRIES = 2**19
# Threads share that memory by using smaller buckets, unless there would be more than this many.
# Each flush writes to every bucket's file.
_MOST_SMALL_BUCKETS = 256


class _Partitioned(NamedTuple):
    """Entries that are ordered by bucket. Bucket `n` has `entries[bounds[n] : bounds[n + 1]]`."""

    entries: Table
    bounds: list[int]


class _Matched(NamedTuple):
    """Entries, and for each of them the first entry with the same keys.

    Attributes:
        entries: The entries.
        firsts: An equally long table of those first entries.
        distinct: The first entry for every pair of keys so far, including those of earlier chunks.
    """

    entries: Table
    firsts: Table
    distinct: Table


class Buckets:
    """An external sort: entries go to temporary files by the range of their `key` field.

    Add all entries, and then read them once, with one of the three other methods. The keys must be
    evenly spread. Results never depend on the number of buckets or threads. A single bucket stays
    in memory.
    """

    def __init__(
        self, scratch: Path, expected: int, key_limit: int = 2**64, *, threads: int = 1
    ) -> None:
        """Prepare to sort about `expected` entries, with keys spread evenly below `key_limit`.

        It creates a temporary folder in `scratch`, which must exist and which the caller deletes.
        Up to `threads` buckets are worked on at once. The methods must be called from one thread.
        """
        smallest_bucket = min(expected // _MOST_SMALL_BUCKETS, BUCKET_ENTRIES)
        self._bucket_entries = max(BUCKET_ENTRIES // threads, smallest_bucket, 1)
        self._count = max(-(-expected // self._bucket_entries), 1)
        self._keys_per_bucket = min(-(-key_limit // self._count), 2**64 - 1)
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._threads = min(threads, self._count)
        # The entries that are not in files yet, in a batch of tables for each thread.
        self._batches: list[list[Table]] = []
        self._entries_in_last_batch = 0

    def add(self, entries: Table) -> None:
        """Add a contiguous structured array of entries, which have an unsigned 64-bit `key` field.

        Every call must pass the same dtype. The array is buffered without a copy, so do not change
        it afterwards.
        """
        if not len(entries):
            return
        self._dtype = entries.dtype
        if self._entries_in_last_batch == 0:
            self._batches.append([])
        self._batches[-1].append(entries)
        self._entries_in_last_batch += len(entries)
        if self._count > 1 and self._entries_in_last_batch >= self._bucket_entries:
            self._entries_in_last_batch = 0
            if len(self._batches) == self._threads:
                self._flush()

    def _flush(self) -> None:
        """Append each buffered entry to its bucket's file, in order, and empty the buffer."""
        partitions = list(thread_map(self._partition, self._batches, self._threads))
        self._batches = []
        self._entries_in_last_batch = 0

        def append_share(thread: int) -> None:
            for bucket in range(thread, self._count, self._threads):
                self._append_to_file(bucket, partitions)

        list(thread_map(append_share, range(self._threads), self._threads))

    def _partition(self, batch: list[Table]) -> _Partitioned:
        """Order the entries of `batch` by bucket, stably, and empty `batch` to free its memory.

        Bucket `n` has the result's `entries[bounds[n] : bounds[n + 1]]`.
        """
        entries = concatenate(batch)
        batch.clear()
        buckets = entries["key"] // np.uint64(self._keys_per_bucket)
        bucket_ends = np.bincount(buckets.view(np.int64), minlength=self._count).cumsum()
        buckets = buckets.astype(np.min_scalar_type(self._count))  # small integers sort faster
        by_bucket = take(entries, buckets.argsort(kind="stable"))
        return _Partitioned(by_bucket, [0, *bucket_ends.tolist()])

    def _append_to_file(self, bucket: int, partitions: list[_Partitioned]) -> None:
        """Append one bucket's entries from each of `partitions` to its file, if there are any."""
        parts = [entries[bounds[bucket] : bounds[bucket + 1]] for entries, bounds in partitions]
        if any(map(len, parts)):
            with (self._folder / str(bucket)).open("ab") as file:
                file.writelines(map(table_bytes, parts))

    def _drain(self, chunk_size: int) -> Iterator[Iterator[Table]]:
        """Yield the buckets that are not empty, in key order.

        A bucket is an iterator over its entries in the order in which they were added, in chunks of
        `chunk_size`, or in one chunk if that is -1 or if the bucket is in memory. Any thread may
        read it. Reading it to its end deletes its file.
        """
        if self._count == 1:
            for batch in self._batches:
                yield iter([concatenate(batch)])
            return
        self._flush()
        for bucket in range(self._count):
            path = self._folder / str(bucket)
            if path.exists():
                yield self._read_and_delete(path, chunk_size)

    def _read_and_delete(self, path: Path, chunk_size: int) -> Iterator[Table]:
        yield from read_chunks(path, self._dtype, chunk_size)
        path.unlink()

    def whole_buckets(self) -> Iterator[Table]:
        """Yield the entries of one bucket after another, unsorted. Equal keys are never divided."""
        for bucket in self._drain(-1):
            yield from bucket

    def sorted(self, convert: Callable[[Table], Table] = lambda chunk: chunk) -> Iterator[Table]:
        """Yield all entries in chunks, sorted by `key`. Equal keys keep the order of adding.

        This uses up the entries, so call it once, after the last `add`. Each sorted chunk is
        replaced by `convert(chunk)`, which several threads may call at once. Where the chunks end
        depends on the number of threads, so the caller's result must not depend on that.
        """
        sort_bucket = partial(_sorted_chunks, convert)
        for chunks in thread_map(sort_bucket, self._drain(-1), self._threads):
            yield from chunks

    def with_firsts(self) -> Iterator[tuple[Table, Table]]:
        """Yield all entries as pairs of equally long tables: `(entries, firsts)`.

        `firsts[i]` is the first entry that was added with the same `key` and `key2` as
        `entries[i]`, which may be that entry itself. Memory depends on the distinct keys of a
        bucket, however often one of them repeats. The entries are not sorted. This uses them up, so
        call it once, after the last `add`.
        """

        def match_first_chunk(bucket: Iterator[Table]) -> tuple[_Matched, Iterator[Table]]:
            return _match(next(bucket), earlier=None), bucket

        buckets = self._drain(2 * self._bucket_entries)
        for matched, other_chunks in thread_map(match_first_chunk, buckets, self._threads):
            yield matched.entries, matched.firsts
            # Only a bucket in which some key repeats very often has more than one chunk.
            for chunk in other_chunks:
                matched = _match(chunk, earlier=matched.distinct)
                yield matched.entries, matched.firsts


def _sorted_chunks(convert: Callable[[Table], Table], bucket: Iterator[Table]) -> list[Table]:
    """Sort a bucket that comes as one table, and return its chunks, each passed to `convert`."""
    [entries] = bucket
    order = _stable_order(entries["key"])
    chunk_starts = range(0, len(order), CHUNK)
    return [convert(take(entries, order[first : first + CHUNK])) for first in chunk_starts]


def _match(chunk: Table, earlier: Table | None) -> _Matched:
    """Find, for each entry of `chunk`, the first one that has the same `key` and `key2`.

    The result has `chunk` as `entries`, and those first entries as `firsts`. Pass its `distinct` as
    `earlier` with the bucket's next chunk, and None with the first.
    """
    entries = chunk if earlier is None else concatenate([earlier, chunk])
    order = _stable_order(entries["key"])
    has_new_key = np.diff(entries["key"][order]) != 0
    has_new_key2 = np.diff(entries["key2"][order]) != 0
    if (has_new_key2 & ~has_new_key).any():
        # Two hashes agree in only their first halves, which is rare. This sort is far slower.
        order = np.lexsort((entries["key2"], entries["key"]))
        has_new_key2 = np.diff(entries["key2"][order]) != 0
    is_first = np.append(True, has_new_key | has_new_key2)
    distinct_indices = order[is_first]
    first_indices = np.empty(len(entries), np.int64)
    first_indices[order] = distinct_indices[is_first.cumsum() - 1]
    firsts = take(entries, first_indices[len(entries) - len(chunk) :])
    return _Matched(chunk, firsts, distinct=take(entries, distinct_indices))


def _stable_order(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return a stable argsort of `keys`, which must not be empty, faster than NumPy's.

    NumPy sorts plain integers several times as fast as it finds their order. So each key's leading
    bits are packed into one integer with its index, and those are sorted.
    """
    keys = np.ascontiguousarray(keys)
    index_mask = np.uint64(2 ** len(keys).bit_length() - 1)
    packed = keys - keys.min()
    packed <<= np.uint64(64 - int(packed.max()).bit_length())
    packed &= ~index_mask
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= index_mask
    order: NDArray[np.int64] = packed.view(np.int64)

    # Keys that differ only in the bits that the index replaced may still be out of order.
    nearly_sorted = keys.take(order)
    if (nearly_sorted[1:] < nearly_sorted[:-1]).any():
        order = order.take(nearly_sorted.argsort(kind="stable"))
    return order
