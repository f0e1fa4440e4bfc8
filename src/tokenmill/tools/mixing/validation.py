"""Join the validation splits of a mix's sources, and withhold their documents from training."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.build.assignment import TRAINING, VALIDATION, SplitAssignment
from tokenmill.build.buckets import Buckets
from tokenmill.build.indexing import SplitIndexer
from tokenmill.build.leaks import leaked_documents
from tokenmill.build.options import HoldoutOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.validation_split import is_held_out
from tokenmill.core.scratch import scratch_array
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.tables import Table, is_among

_KEY = np.dtype([("key", "<u8")])


def write_validation(
    output: DatasetOutput, assignment: SplitAssignment, sources: Iterable[Iterator[Table]]
) -> list[int]:
    """Write the mix's validation split into the output's staging folder, and into its manifest.

    `sources` has, for each dataset, its validation documents as chunks of `SPAN` entries with the
    mix's shard numbers. Those that `assignment` no longer has in validation are skipped. Returns
    how many documents each dataset gave.
    """
    documents = assignment.documents
    expected = assignment.count(VALIDATION)
    indexer = SplitIndexer(output, documents.manifest, "val", expected, cores=documents.threads)
    counts = []
    for chunks in sources:
        documents_before = indexer.info.documents
        for spans in chunks:
            kept = spans[assignment.is_in(VALIDATION, documents.ordinals_of(spans))]
            indexer.add(kept, int(documents.trained_tokens(kept).sum()))
        counts.append(indexer.info.documents - documents_before)
    indexer.write()
    return counts


def find_withheld(assignment: SplitAssignment) -> NDArray[np.bool_]:
    """Return a flag for each stored document of the mix: True if training must skip it.

    The flags are in stored order, shard by shard. A training document is flagged if validation has
    the same tokens, a record with the same content, or the same group, such as a `--group-by`
    value. If only the end of a long text is in validation, its start may stay in training.
    `assignment` is not changed.
    """
    documents = assignment.documents
    is_withheld = scratch_array(documents.scratch, documents.count, np.bool_)
    for ordinals in leaked_documents(assignment):
        is_withheld[ordinals] = True

    hashes, tail_starts = _validation_hashes(assignment)
    cut_texts = np.array(sorted(tail_starts), np.uint64)
    for chunk in documents.entries():
        contents = chunk.table["content"][:, 0]
        groups = chunk.table["group"]
        is_related = is_among(contents, hashes) | is_among(groups, hashes)
        if tail_starts:
            is_piece_of_cut_text = is_among(groups, cut_texts) & (groups != contents)
            is_related |= is_piece_of_cut_text
            # If only the end of a text is in validation, its start may remain in training.
            training_lengths = assignment.tail_starts_of(chunk.ordinals(), chunk.table["length"])
            for index in np.flatnonzero(is_among(contents, cut_texts)):
                is_related[index] |= training_lengths[index] > tail_starts[int(contents[index])]
        is_withheld[chunk.place] |= is_related & assignment.is_in(TRAINING, chunk.place)
    return is_withheld


def _validation_hashes(assignment: SplitAssignment) -> tuple[Table, dict[int, int]]:
    """Return `(hashes, tail starts)`, by which training documents related to validation are found.

    `hashes` is one sorted, memory-mapped array with the content and group hashes of the documents
    that are wholly in validation. It leaves out those that `_was_moved` flags.

    The dictionary is for the long texts of which validation holds only the end. It maps such a
    text's content hash to the token offset at which that end starts.
    """
    documents = assignment.documents
    hashes = Buckets(documents.scratch, 2 * assignment.count(VALIDATION))
    tail_starts: dict[int, int] = {}
    for chunk in documents.entries():
        in_validation = assignment.is_in(VALIDATION, chunk.place)
        entries = chunk.table[in_validation]
        starts = assignment.tail_starts_of(chunk.ordinals()[in_validation], default=0)
        for index in np.flatnonzero(starts):
            content = int(entries["content"][index, 0])
            start = int(starts[index])
            tail_starts[content] = min(tail_starts.get(content, start), start)
        whole = entries[(starts == 0) & ~_was_moved(documents.manifest, chunk.shard, entries)]
        hashes.add(np.append(whole["content"][:, 0], whole["group"]).view(_KEY))
    hash_file = documents.scratch / "validation-hashes"
    with hash_file.open("wb") as file:
        file.writelines(chunk.tobytes() for chunk in hashes.sorted())
    return map_table(hash_file, "<u8"), tail_starts


def _was_moved(manifest: Manifest, shard: int, entries: Table) -> NDArray[np.bool_]:
    """Flag each of the validation `entries` that was moved there to join a duplicate of it.

    `entries` are `DOCUMENT` entries of the shard with the number `shard`. One counts as moved if
    the hash of its own group does not select it for validation. It is flagged only if it may have
    relatives, because it has a loss mask or is in a group.

    The rest of such a document's record or group is rightly in training. For example, one licence
    notice in validation must not withhold every file that `split` cut the same notice from.
    """
    info = manifest.shards[shard]
    holdout = msgspec.convert(manifest.origins[info.origin].job.options, HoldoutOptions)
    is_chosen = is_held_out(entries["group"], holdout)
    may_have_relatives = info.masked | (entries["group"] != entries["content"][:, 0])
    was_moved: NDArray[np.bool_] = may_have_relatives & ~is_chosen
    return was_moved
