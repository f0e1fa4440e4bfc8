"""Compare the joined documents of `--join-by` with their input, for `verify --retokenize`.

The input is tokenized into segments again. Each stored document lists the files that it was joined
from, and must equal their new segments. So neither the test sets nor the duplicates are needed.
"""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokenmill.build.buckets import Buckets
from tokenmill.build.encoder import WriteShard, WrittenShard
from tokenmill.build.joining.segments import PLACED_SEGMENT, SegmentShards, file_hashes
from tokenmill.build.original_inputs import find_input
from tokenmill.build.sharded_runner import ShardedRunner
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.core.errors import TokenmillError
from tokenmill.core.permutation import scramble
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import DOCUMENT, JOINED_FILE, Table, shard_file
from tokenmill.runner.executor import Workers
from tokenmill.runner.output import Output
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard
from tokenmill.text.code.encoder import CodeOptions
from tokenmill.text.encoder import TextCounters
from tokenmill.tokenizer import Tokenizer
from tokenmill.tools.retokenize_runner import tokenized_again, wrong_ids_error

_KEYED_SEGMENT = np.dtype([("key", "<u8"), ("placed", PLACED_SEGMENT)])


class _WriteSegments(WriteShard[TextCounters]):
    """Writes a shard of segments that is valid only at its own place in the input."""

    def extra_dependencies(self, shard: Shard, files: list[InputFile]) -> Any:
        return shard


def require_same_joined_ids(
    dataset: Dataset,
    numbers: list[int],
    tokenizer: Tokenizer,
    options: CodeOptions,
    workers: Workers,
) -> None:
    """Tokenize the input of a `--join-by` build again, and compare it with the stored shards.

    `numbers` are those shards' numbers in `dataset`, and must all be of one build. `tokenizer` and
    `options` are that build's. Raises `TokenmillError` if any ids differ, or if an input file is
    missing or has changed.
    """
    origin = dataset.manifest.origins[dataset.manifest.shards[numbers[0]].origin]
    files = [find_input(original) for original in origin.job.inputs]
    work = _WriteSegments(options)
    with tokenized_again(
        origin, files, work, WrittenShard[TextCounters], tokenizer=tokenizer, workers=workers
    ) as (runner, output):
        _compare_shards(dataset, numbers, _stage_segments(dataset, numbers[0], runner, output))


def _compare_shards(dataset: Dataset, numbers: list[int], segments: SegmentShards) -> None:
    """Compare each source file in the dataset's shards `numbers` with its newly encoded ids.

    `segments` has those new ids, file by file. Raises `TokenmillError` for the first file that
    differs, with its name and line.
    """
    keys, placed = _index_by_key(segments)
    for number in numbers:
        ids = map_table(dataset.folder / shard_file(number, "ids"), dataset.manifest.dtype)
        documents = map_table(dataset.folder / shard_file(number, "docs"), DOCUMENT)
        files = map_table(dataset.folder / shard_file(number, "files"), JOINED_FILE)
        bounds = files["document"].searchsorted(np.arange(len(documents) + 1))
        for document, (first, end) in zip(documents, pairwise(bounds), strict=True):
            stored = ids[document["start"] : document["start"] + document["length"]]
            found = keys.searchsorted(_keys(files[first:end], files["hash"][first:end]))
            new = placed.take(found, mode="clip") if len(placed) else placed
            differing = _first_differing_file(stored, segments, new)
            if differing is not None:
                raise _mismatch_error(dataset, number, files[first + differing])


def _stage_segments(
    dataset: Dataset, number: int, runner: ShardedRunner[WrittenShard[TextCounters]], output: Output
) -> SegmentShards:
    """Stage the shards that the finished `runner` wrote in `output`, and open them for joining.

    They hold segments, which are the ids of single source files. Their manifest entries are copied
    from that of the dataset's shard `number`, which may be any shard of the same build.
    """
    shards = []
    for index, shard in enumerate(runner.finished):
        for suffix, extent in shard.receipt.files.items():
            runner.tasks.stage_file(extent, shard_file(index, suffix))
        shards.append(
            msgspec.structs.replace(
                dataset.manifest.shards[number],
                lines_before=shard.lines_before,
                documents=shard.value.documents,
            )
        )
    manifest = msgspec.structs.replace(dataset.manifest, shards=shards)
    return SegmentShards(output.staged, StoredDocuments(output.staged, manifest, output.scratch()))


def _keys(entries: Table, hashes: Table) -> Table:
    """Return a hash of each entry's `file`, `line` and `sample`, and of its value in `hashes`."""
    for name in ("file", "line", "sample"):
        hashes = scramble(hashes, 0) + entries[name]
    return scramble(hashes, 0)


def _index_by_key(segments: SegmentShards) -> tuple[Table, Table]:
    """Return two parallel arrays by which a segment, the ids of one source file, is looked up.

    The first has the sorted `_keys`, which hash each segment's place in the input and its content.
    The second has the `PLACED_SEGMENT` entries. Both are mapped from new files in the scratch
    folder.
    """
    scratch = segments.documents.scratch
    buckets = Buckets(scratch, segments.documents.count)
    for _, placed in segments.placed():
        entries = np.empty(len(placed), _KEYED_SEGMENT)
        entries["key"] = _keys(placed["document"], file_hashes(placed))
        entries["placed"] = placed
        buckets.add(entries)
    with (scratch / "keys").open("wb") as keys, (scratch / "placed").open("wb") as placed_file:
        for entries in buckets.sorted():
            keys.write(entries["key"].tobytes())
            placed_file.write(entries["placed"].tobytes())
    return map_table(scratch / "keys", "<u8"), map_table(scratch / "placed", PLACED_SEGMENT)


def _first_differing_file(stored: Table, segments: SegmentShards, placed: Table) -> int | None:
    """Compare a joined document's `stored` ids with the newly encoded files that it should hold.

    `placed` has those files' `PLACED_SEGMENT` entries from `segments`, in order. Returns the index
    in `placed` of the first that differs, or None if all is equal. If `stored` has extra ids at its
    end, the result is the last index, or 0 if `placed` is empty.
    """
    position = 0
    for index, part in enumerate(segments.join(placed)):
        for ids in part.runs:
            if not np.array_equal(stored[position : position + len(ids)], ids):
                return index
            position += len(ids)
    return None if position == len(stored) else max(len(placed) - 1, 0)


def _mismatch_error(dataset: Dataset, number: int, file: Table) -> TokenmillError:
    """Return the error that says that shard `number` has the wrong ids for one source file.

    `file` is a single `JOINED_FILE` entry, which gives the input file and line to name.
    """
    origin = dataset.manifest.origins[dataset.manifest.shards[number].origin]
    name = origin.job.inputs[file["file"]].name
    return wrong_ids_error(dataset, number, f" for {name}, line {file['line']}")
