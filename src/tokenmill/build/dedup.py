"""`--dedup`: leave out exact duplicates.

There are two passes:

1. Drop each record whose content equals an earlier record's. This also finds functions that differ
   only in their addresses, and in a mix, texts that were built with another BOS or template.
2. Drop each remaining document whose tokens equal an earlier document's.

With `--per-turn`, a record has several documents, and may lose only some of them. It is listed as a
duplicate only if it loses all. The samples of `--fim` are judged by their record's original tokens,
and stay or go together.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest

import msgspec
import numpy as np

from tokenmill.build.assignment import TRAINING, VALIDATION, SplitAssignment
from tokenmill.build.buckets import Buckets
from tokenmill.build.stored_documents import DocumentChunk
from tokenmill.build.summary import DUPLICATE_TURNS
from tokenmill.core.thread_map import thread_map
from tokenmill.dataset.tables import Table, as_opaque, take
from tokenmill.sources.accounting import DUPLICATE, RecordCounts, Rejection, record_place

# `file` counts through the input files of all the dataset's origins.
_PLACE = np.dtype([("file", "<u4"), ("line", "<u8")])
# `key` and `key2` are the halves of a hash. `record` is the ordinal of the record's first document.
# Entries with the same `owner` have their hash from one record, and are no duplicates for that.
_OCCURRENCE = np.dtype(
    [
        ("key", "<u8"),
        ("key2", "<u8"),
        ("ordinal", "<u8"),
        ("record", "<u8"),
        ("owner", "<u8"),
        ("place", _PLACE),
    ]
)
# `key` is the duplicate's ordinal, and `first` the place of the record that it repeats.
_DUPLICATE = np.dtype([("key", "<u8"), ("record", "<u8"), ("place", _PLACE), ("first", _PLACE)])


def drop_duplicates(
    assignment: SplitAssignment,
    counts: RecordCounts,
    write: Callable[[bytes], object],
    *,
    prefer_validation: bool = False,
) -> None:
    """Take duplicate documents out of their splits, keeping the first of each.

    A document is a duplicate if its record's content, or else its tokens, equal an earlier one's. A
    record is listed only if it loses all its documents. Documents that are dropped from records
    that stay are counted in the manifest's `counters`.

    Args:
        assignment: The documents' splits, which are changed.
        counts: The account of the records, to which the duplicate records are added as left out.
        write: Takes those records' lines for `rejected.jsonl`, in input order.
        prefer_validation: Keep the first copy that is in validation, if there is one.
    """
    documents = assignment.documents
    # Each scan of the documents takes those whose flags have one of these values.
    scans = [[TRAINING, VALIDATION, TRAINING | VALIDATION]]
    if prefer_validation:
        scans = [[VALIDATION, TRAINING | VALIDATION], [TRAINING]]
    duplicates = Buckets(documents.scratch, documents.count, key_limit=documents.count + 1)
    for by_tokens in (False, True):
        occurrences = Buckets(documents.scratch, documents.count, threads=documents.threads)
        for flag_values in scans:
            for entries in _occurrences(assignment, flag_values, by_tokens=by_tokens):
                occurrences.add(entries)
        for entries, firsts in occurrences.with_firsts():
            is_duplicate = entries["owner"] != firsts["owner"]
            found = np.empty(int(is_duplicate.sum()), _DUPLICATE)
            found["key"] = entries["ordinal"][is_duplicate]
            found["record"] = entries["record"][is_duplicate]
            as_opaque(found["place"])[:] = as_opaque(entries["place"])[is_duplicate]
            as_opaque(found["first"])[:] = as_opaque(firsts["place"])[is_duplicate]
            assignment.flags[found["key"]] = 0
            duplicates.add(found)
    _list_duplicates(assignment, duplicates.sorted(), counts, write)


def _occurrences(
    assignment: SplitAssignment, flag_values: Sequence[np.uint8], *, by_tokens: bool
) -> Iterator[Table]:
    """Yield arrays of `_OCCURRENCE` entries, one entry for each chosen document, in input order.

    A document is chosen if its split flags equal one of `flag_values` exactly. An entry has the
    document's index in the whole dataset as `ordinal`, its input file and line as `place`, and a
    hash in `key` and `key2`. With `by_tokens` that is the hash of the document's tokens, and
    otherwise that of its record's content.
    """
    documents = assignment.documents
    manifest = documents.manifest
    files_before = [0, *accumulate(len(origin.job.inputs) for origin in manifest.origins)]

    def occurrences_in(chunks: tuple[DocumentChunk, DocumentChunk | None]) -> Table:
        chunk, token_hashes = chunks
        table = chunk.table
        shard = manifest.shards[chunk.shard]
        hashes = token_hashes.table["tokens"] if token_hashes else table["content"]
        entries = np.empty(len(table), _OCCURRENCE)
        entries["key"] = hashes[:, 0]
        entries["key2"] = hashes[:, 1]
        entries["ordinal"] = chunk.ordinals()
        entries["record"] = entries["ordinal"] - table["sample"]
        has_own_hash = by_tokens and "originals" not in shard.side_tables
        entries["owner"] = entries["ordinal" if has_own_hash else "record"]
        entries["place"]["file"] = table["file"] + files_before[shard.origin]
        entries["place"]["line"] = table["line"] + shard.lines_before
        return take(entries, np.flatnonzero(np.isin(assignment.flags[chunk.place], flag_values)))

    hash_chunks = documents.hashes(original=True) if by_tokens else ()
    chunk_pairs = zip_longest(documents.entries(), hash_chunks)
    return thread_map(occurrences_in, chunk_pairs, documents.threads)


def _list_duplicates(
    assignment: SplitAssignment,
    duplicates: Iterator[Table],
    counts: RecordCounts,
    write: Callable[[bytes], object],
) -> None:
    """Report the duplicate documents that have already been taken out of `assignment`.

    `duplicates` are non-empty arrays of `_DUPLICATE` entries, in input order. A record with no
    document left is added to `counts`, and `write` is called with its JSON line for
    `rejected.jsonl`. Duplicates from records that stay are only counted, in the manifest's
    `counters`.
    """
    manifest = assignment.documents.manifest
    names = [file.name for origin in manifest.origins for file in origin.job.inputs]
    record_is_in_use = assignment.records_in_use()
    has_repositories = any(shard.joined for shard in manifest.shards)
    duplicate_turns = 0
    previous_record = -1
    for found in duplicates:
        records = found["record"].astype(np.int64)
        is_of_kept_record = record_is_in_use[records]
        is_first_of_record = np.diff(records, prepend=previous_record) != 0
        previous_record = int(records[-1])
        duplicate_turns += int(np.count_nonzero(is_of_kept_record))
        listed = found[is_first_of_record & ~is_of_kept_record]
        rejections = []
        for _, record, (file, line), (first, first_line) in listed.tolist():
            detail = f"first at {record_place(names[first], first_line)}"
            if has_repositories and (places := assignment.documents.joined_records(record)):
                detail = f"its whole repository is {detail}"
                rejections += [Rejection(*place, DUPLICATE, detail) for place in places]
            else:
                rejections.append(Rejection(names[file], line, DUPLICATE, detail))
        if rejections:
            write(msgspec.json.Encoder().encode_lines(rejections))
            counts.reject(DUPLICATE, len(rejections))
    if duplicate_turns:
        manifest.counters[DUPLICATE_TURNS] = duplicate_turns
