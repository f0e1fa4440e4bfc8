"""Find and prevent leaks: training documents that have the same tokens as a validation document.

Every command that writes or checks a dataset judges leaks here, by the hashes of the token ids. So
it does not matter why two different records gave the same tokens. Preference pairs also leak if
they have the same prompt.

Both searches work in bounded memory, and cost little when validation is small:

1. Mark the validation documents' hashes in a table of fixed size, as in a Bloom filter.
2. Gather the documents whose hash is marked. Those are all that can be involved, and a few more.
3. Match those exactly, with an external sort.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.build.assignment import TRAINING, VALIDATION, SplitAssignment
from tokenmill.build.buckets import Buckets
from tokenmill.build.stored_documents import DocumentChunk
from tokenmill.core.scratch import scratch_array
from tokenmill.dataset.tables import Table, concatenate

# `key` and `key2` are the halves of a hash. `boundary` is where a document's tokens start to be in
# validation, or for an entry of the training split, where they stop being in training.
_CANDIDATE = np.dtype(
    [("key", "<u8"), ("key2", "<u8"), ("ordinal", "<u8"), ("boundary", "<u4"), ("flags", "u1")]
)
_WHOLE_DOCUMENT = 2**32 - 1
_MOST_FILTER_BITS = 25


def keep_equal_documents_together(assignment: SplitAssignment) -> int:
    """Move each document to the split of the first one with the same tokens or the same prompt.

    This changes `assignment` in place, and returns the number of moves. Prompts are compared only
    for preference pairs. The samples of `--fim` are compared by their record's original tokens, so
    they move together. Call it before any document is cut between the splits.

    Following the first keeps the validation share unbiased, and adding input at the end moves no
    earlier document.
    """
    moved = 0
    for hash_name in _hash_names(assignment):
        search = _Search(assignment, hash_name, original=True)
        for entries in search.candidates(TRAINING | VALIDATION):
            search.buckets.add(entries)
        for entries, firsts in search.buckets.with_firsts():
            must_move = entries["flags"] != firsts["flags"]
            assignment.flags[entries["ordinal"][must_move]] = firsts["flags"][must_move]
            moved += int(np.count_nonzero(must_move))
    return moved


def leaked_documents(assignment: SplitAssignment) -> Iterator[Table]:
    """Yield the ordinals of the training documents that validation has too, in chunks, each once.

    An ordinal is a document's index in the whole dataset. Documents are compared by their tokens,
    and preference pairs also by their prompts. If only the end of a long text is in validation, its
    start in training is no leak. The caller may clear the `TRAINING` flag of the documents that it
    is given.
    """
    documents = assignment.documents
    is_reported = scratch_array(documents.scratch, documents.count, np.bool_)
    searches = [_leaks_by(assignment, name, original=False) for name in _hash_names(assignment)]
    if any("originals" in shard.side_tables for shard in documents.manifest.shards):
        searches.append(_leaks_by(assignment, "tokens", original=True))
    for search in searches:
        for ordinals in search:
            yield ordinals[~is_reported[ordinals]]
            is_reported[ordinals] = True


def count_leaks(assignment: SplitAssignment) -> int:
    """Return how many distinct training documents validation has too."""
    return sum(map(len, leaked_documents(assignment)))


def _hash_names(assignment: SplitAssignment) -> list[str]:
    """Return the stored hashes by which documents leak. The last is that of all their tokens."""
    return ["prompt", "tokens"] if assignment.documents.manifest.paired else ["tokens"]


def _leaks_by(assignment: SplitAssignment, hash_name: str, *, original: bool) -> Iterator[Table]:
    """Yield arrays of the indices of training documents that share a hash with validation.

    `hash_name` is "tokens", or "prompt" for preference pairs. With `original`, the samples of
    `--fim` are compared by their record's whole text. If only the end of a long text is in
    validation, its start in training is no leak. The arrays are unsorted, and may be empty.
    """
    search = _Search(assignment, hash_name, original=original)
    # Of equal documents, the one with the most tokens in validation must be added first.
    tails = [np.empty(0, _CANDIDATE)]
    for entries in search.candidates(VALIDATION):
        entries["boundary"] = assignment.tail_starts_of(entries["ordinal"], default=0)
        search.buckets.add(entries[entries["boundary"] == 0])
        tails.append(entries[entries["boundary"] > 0])
    search.buckets.add(np.sort(concatenate(tails), order="boundary"))

    for entries in search.candidates(TRAINING):
        entries["boundary"] = assignment.tail_starts_of(entries["ordinal"], _WHOLE_DOCUMENT)
        search.buckets.add(entries)
    for entries, firsts in search.buckets.with_firsts():
        is_leak = (
            (entries["flags"] == TRAINING)
            & (firsts["flags"] == VALIDATION)
            & (entries["boundary"] > firsts["boundary"])
        )
        yield entries["ordinal"][is_leak]


class _Search:
    """The filter of the validation documents' hashes, and the `buckets` to match candidates in."""

    def __init__(self, assignment: SplitAssignment, hash_name: str, *, original: bool) -> None:
        """Fill a Bloom filter with the validation documents' hashes, and create empty `buckets`.

        `hash_name` is "tokens", or "prompt" for preference pairs. With `original`, a sample of
        `--fim` has the hash of its record's whole text.
        """
        self._original = original
        self._assignment = assignment
        self._hash_name = hash_name
        documents = assignment.documents
        bits = min(documents.count.bit_length() + 1, _MOST_FILTER_BITS)
        self._shift = np.uint64(64 - bits)
        self._is_marked = np.zeros(2**bits, np.bool_)

        def validation_slots(chunk: DocumentChunk) -> NDArray[np.int64]:
            in_validation = np.flatnonzero(assignment.is_in(VALIDATION, chunk.place))
            return self._slots(chunk.table[hash_name][in_validation])

        validation_documents = 0
        for slots in documents.map_hashes(validation_slots, original=original):
            self._is_marked[slots] = True
            validation_documents += len(slots)
        self._is_empty = validation_documents == 0
        marked_share = np.count_nonzero(self._is_marked) / len(self._is_marked)
        expected = validation_documents + round(marked_share * documents.count)
        self.buckets = Buckets(documents.scratch, expected, threads=documents.threads)

    def _slots(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return each hash's index in the filter. `hashes` has a row of two halves for each."""
        # The second half of the hash, because `Buckets` needs the first to be evenly spread.
        slots: NDArray[np.int64] = (hashes[:, 1] >> self._shift).view(np.int64)
        return slots

    def candidates(self, flags: np.uint8) -> Iterator[Table]:
        """Yield the documents whose hash may be that of a validation document, in input order.

        `flags` is `TRAINING`, `VALIDATION` or both, and chooses the splits to scan. They come as
        arrays of `_CANDIDATE` entries, whose `flags` are limited to the given ones and whose
        `boundary` is 0. There can be false positives, so the caller must still compare the hashes.
        """
        if self._is_empty:
            return

        def candidates_in(chunk: DocumentChunk) -> Table:
            own_flags = self._assignment.flags[chunk.place] & flags
            is_marked = self._is_marked.take(self._slots(chunk.table[self._hash_name]))
            chosen = np.flatnonzero(is_marked & (own_flags != 0))
            hashes = chunk.table[self._hash_name][chosen]
            entries = np.zeros(len(chosen), _CANDIDATE)
            entries["key"] = hashes[:, 0]
            entries["key2"] = hashes[:, 1]
            entries["ordinal"] = chunk.ordinal + chosen
            entries["flags"] = own_flags[chosen]
            return entries

        yield from self._assignment.documents.map_hashes(candidates_in, original=self._original)
