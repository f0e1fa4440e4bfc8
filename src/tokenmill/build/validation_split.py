"""Send each document of a new dataset to training or validation.

1. A document is held out if the hash of its group falls below the validation share, so the choice
   does not depend on the rest of the input.
2. `--dedup` takes duplicates out of both splits.
3. Documents with the same tokens are brought into one split. With `--group-by`, the user's groups
   stay whole instead, and such leaks are counted for a warning. So are the equal samples that
   `--fim` can make of different texts.
4. A corpus of a few very long texts may leave one split empty. Then the end of each of its files is
   held out instead, unless that could cut a sample of `--fim`.

Imported tokens may come with validation files. Those are then the validation split, and no document
changes its split.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.build.assignment import SPLIT_FLAGS, TRAINING, VALIDATION, SplitAssignment
from tokenmill.build.dedup import drop_duplicates
from tokenmill.build.indexing import PreparedDocuments, SplitIndexer
from tokenmill.build.leaks import count_leaks, keep_equal_documents_together
from tokenmill.build.options import HoldoutOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.stored_documents import DocumentChunk, StoredDocuments
from tokenmill.build.summary import LEAKS, MOVED, VALIDATION_FILES
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.dataset.tables import Table, take, whole_spans
from tokenmill.sources.accounting import RecordCounts

# Documents may be cut between the splits if there is one of this many tokens,
_LONG_SINGLE_DOCUMENT = 256
# or several with this many on average.
_LONG_MEAN_DOCUMENT = 4096


def is_held_out(groups: NDArray[np.uint64], holdout: HoldoutOptions) -> NDArray[np.bool_]:
    """Return whether each group hash goes to validation. A larger share only adds to those."""
    draws = scramble(groups, derive_key("validation", holdout.val_seed)) >> np.uint64(11)
    return draws < np.uint64(holdout.val * 2**53)


def assign_splits(
    documents: StoredDocuments,
    holdout: HoldoutOptions,
    counts: RecordCounts,
    write_rejections: Callable[[bytes], object],
    *,
    has_user_groups: bool,
) -> SplitAssignment:
    """Decide whether each document goes to training, to validation, or as a duplicate to neither.

    The hash of its group decides, and equal documents are then moved into one split. With
    `has_user_groups` none is moved, and leaks are only counted. Moves and leaks go into the
    manifest's `counters`. Nothing is moved or counted as a leak if the validation share is 0 or 1.

    If a few long plain texts leave a split empty, the end of each input file is held out instead.
    That is not done with `--fim`, or if any record has a group other than its own content.

    Args:
        documents: The staged shards' documents.
        holdout: The validation share and its seed, and whether to drop duplicates.
        counts: The account of the records, to which duplicates are added.
        write_rejections: Takes the duplicates' lines for `rejected.jsonl`.
        has_user_groups: Whether `--group-by` or `--join-by` was given.
    """
    assignment = SplitAssignment(documents)

    def assign_by_group(chunk: DocumentChunk) -> bool:
        """Set the chunk's flags, and return True if any group is not its document's own content."""
        groups = chunk.table["group"]
        assignment.flags[chunk.place] = np.where(is_held_out(groups, holdout), VALIDATION, TRAINING)
        return bool((groups != chunk.table["content"][:, 0]).any())

    chunks_with_groups = sum(documents.map_entries(assign_by_group))
    has_groups = chunks_with_groups > 0
    if holdout.dedup:
        drop_duplicates(assignment, counts, write_rejections)
    if not 0 < holdout.val < 1:
        return assignment

    counters = documents.manifest.counters
    has_fim = documents.manifest.has_fim
    if not has_user_groups and (moved := keep_equal_documents_together(assignment)):
        counters[MOVED] = moved
    if (has_user_groups or has_fim) and (leaks := count_leaks(assignment)):
        counters[LEAKS] = leaks
    if not has_groups and not has_fim and _needs_tail_split(assignment):
        counters.pop(MOVED, None)
        _hold_out_ends_of_files(assignment, holdout.val)
    return assignment


def assign_splits_by_file(
    documents: StoredDocuments,
    validation_files: list[int],
    counts: RecordCounts,
    write_rejections: Callable[[bytes], object],
    *,
    dedup: bool,
) -> SplitAssignment:
    """Send the documents of some input files to validation, and all others to training.

    `validation_files` are those files' indices among the job's inputs. With `dedup`, duplicates are
    dropped, and a copy in validation is the one that is kept. Dropped records are added to
    `counts`, and `write_rejections` is called with their lines for `rejected.jsonl`. Documents that
    both splits still have are counted in the manifest's `counters`.
    """
    assignment = SplitAssignment(documents)
    for chunk in documents.entries():
        is_validation = np.isin(chunk.table["file"], validation_files)
        assignment.flags[chunk.place] = np.where(is_validation, VALIDATION, TRAINING)
    if dedup:
        drop_duplicates(assignment, counts, write_rejections, prefer_validation=True)
    documents.manifest.counters[VALIDATION_FILES] = len(validation_files)
    if leaks := count_leaks(assignment):
        documents.manifest.counters[LEAKS] = leaks
    return assignment


def _needs_tail_split(assignment: SplitAssignment) -> bool:
    """Return True if one split is empty, and the documents are long enough to be cut instead.

    Cutting holds out the end of each input file. The documents must have no loss mask, and
    `_LONG_MEAN_DOCUMENT` tokens on average. A single document needs only `_LONG_SINGLE_DOCUMENT`.
    """
    documents = assignment.documents
    tokens = sum(shard.tokens for shard in documents.manifest.shards)
    least_tokens = _LONG_MEAN_DOCUMENT * documents.count
    if documents.count == 1:
        least_tokens = _LONG_SINGLE_DOCUMENT
    if documents.manifest.masked or tokens < least_tokens:
        return False
    flags_in_use = np.bitwise_or.reduce(assignment.flags)
    return bool(flags_in_use != TRAINING | VALIDATION)


def _hold_out_ends_of_files(assignment: SplitAssignment, share: float) -> None:
    """Assign the last `share` of each input file's tokens to validation, and the rest to training.

    This overwrites the splits in `assignment`, but documents that were in neither stay out. A
    document may be cut between the splits. Equal documents are all cut at the same token, so that
    no copy in training has the held-out end.
    """
    tokens_by_file = Counter[int]()
    for _, file, length, _ in _kept_documents(assignment):
        tokens_by_file[file] += length
    training_tokens_left = {
        file: tokens - max(round(tokens * share), 1) for file, tokens in tokens_by_file.items()
    }

    tail_start_by_hash: dict[bytes, int] = {}
    for _, file, length, token_hash in _kept_documents(assignment):
        tail_start = min(length, training_tokens_left[file])
        training_tokens_left[file] -= tail_start
        if tail_start < tail_start_by_hash.get(token_hash, length):
            tail_start_by_hash[token_hash] = tail_start

    for ordinal, _, _, token_hash in _kept_documents(assignment):
        if token_hash not in tail_start_by_hash:
            assignment.flags[ordinal] = TRAINING
        elif tail_start_by_hash[token_hash] == 0:
            assignment.flags[ordinal] = VALIDATION
        else:
            assignment.flags[ordinal] = TRAINING | VALIDATION
            assignment.tail_starts[ordinal] = tail_start_by_hash[token_hash]


def _kept_documents(assignment: SplitAssignment) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the ordinal, file index, length and token hash of each document in either split."""
    documents = assignment.documents
    for chunk, hashes in zip(documents.entries(), documents.hashes(), strict=True):
        for index in np.flatnonzero(assignment.flags[chunk.place]).tolist():
            entry = chunk.table[index]
            token_hash = hashes.table["tokens"][index].tobytes()
            yield chunk.ordinal + index, int(entry["file"]), int(entry["length"]), token_hash


def write_splits(output: DatasetOutput, assignment: SplitAssignment) -> None:
    """Shuffle and pack both splits, stage their indexes, and enter them in the manifest.

    The manifest is `assignment.documents.manifest`, which is changed in place and not written.
    """
    documents = assignment.documents
    indexers = {
        flag: SplitIndexer(
            output, documents.manifest, split, assignment.count(flag), cores=documents.threads
        )
        for split, flag in SPLIT_FLAGS.items()
    }

    def prepare(chunk: DocumentChunk) -> list[tuple[np.uint8, PreparedDocuments]]:
        return [
            (flag, indexers[flag].prepare(spans, trained_tokens))
            for flag, spans, trained_tokens in _spans_by_split(assignment, chunk)
        ]

    for prepared_by_split in documents.map_entries(prepare):
        for flag, prepared in prepared_by_split:
            indexers[flag].add_prepared(prepared)
    for indexer in indexers.values():
        indexer.write()


def _spans_by_split(
    assignment: SplitAssignment, chunk: DocumentChunk
) -> Iterator[tuple[np.uint8, Table, int]]:
    """Divide a chunk of `DOCUMENT` entries between the splits, as `assignment` says.

    Each result has a split's flag, `SPAN` entries for that split, and their number of tokens with
    loss. A long text that is cut between the splits gives a span to each.
    """
    spans = whole_spans(chunk.table, chunk.shard, chunk.first)
    flags = assignment.flags[chunk.place]
    for flag in (TRAINING, VALIDATION):
        whole = np.flatnonzero(flags == flag)
        yield flag, take(spans, whole), int(chunk.table["trained"][whole].sum())

    is_cut = flags == TRAINING | VALIDATION
    if is_cut.any():
        tail_starts = assignment.tail_starts_of(chunk.ordinals()[is_cut], 0).astype(np.uint32)
        heads = spans[is_cut]
        heads["length"] = tail_starts
        tails = spans[is_cut]
        tails["start"] += tail_starts
        tails["length"] -= tail_starts
        yield TRAINING, heads, int(heads["length"].sum())
        yield VALIDATION, tails, int(tails["length"].sum())
