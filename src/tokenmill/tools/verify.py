"""`tokenmill verify`: check a dataset's files, its splits and, if asked, its every id."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from tokenmill.build.assignment import SplitAssignment
from tokenmill.build.leaks import count_leaks
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.build.summary import warn_of_stored_leaks
from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import DatasetFolder
from tokenmill.core.progress import progress
from tokenmill.dataset.location import is_remote, local_folder, public_name
from tokenmill.dataset.manifest import REJECTED_FILE, Manifest, read_manifest
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.dataset.tables import ROW_END, SPAN, read_chunks
from tokenmill.runner.executor import Workers
from tokenmill.tools.retokenize import require_same_ids

_MOST_FAULTS_NAMED = 10
_ROWS_CHECKED_AT_ONCE = 1024


class Verified(msgspec.Struct):
    """A dataset that is whole.

    `retokenized` counts the documents that were encoded again. `leaks` counts the training
    documents that have the same tokens as a validation document, or for pairs, the same prompt.
    `has_imports` says that some ids came from `tokenmill import`, and so were never encoded here.
    """

    dataset: str
    files: int
    bytes: int
    documents: int
    tokens: int
    retokenized: int
    leaks: int = 0
    has_imports: bool = False

    def describe(self) -> str:
        """Return the result as the command prints it."""
        line = (
            f"{self.dataset} is whole: {self.files:,} files, {self.bytes:,} bytes, "
            f"{self.documents:,} stored documents, {self.tokens:,} stored tokens."
        )
        if self.retokenized and self.retokenized == self.documents:
            line += " Every document has the reference's ids."
        elif self.retokenized:
            line += (
                f" The {self.retokenized:,} documents from this stage's sources have the "
                "reference's ids."
            )
        if self.retokenized and self.has_imports:
            line += " For imported documents, the reference is the input's ids."
        if self.leaks:
            line += f" Validation leaks into {self.leaks:,} training document(s)."
        return line


@with_shared_help
def verify(
    dataset: DatasetFolder, *, retokenize: bool = False, workers: int | None = None
) -> Verified:
    """Check that no file of a dataset is missing or damaged, and name any such file.

    It also warns of leaks, which are training documents with the same tokens as a validation
    document. For a dataset at a URL, it reads the remote files, even if the cache has a copy.

    >>> verify("out", retokenize=True).documents

    Args:
        retokenize: Also tokenize the original input again with the tokenizer's own library, and
            compare the ids of every document. Imported documents are compared with the files that
            they were imported from.
    """
    folder = local_folder(dataset, recheck=True)
    name = public_name(dataset) if is_remote(dataset) else str(folder)
    manifest = read_manifest(folder)
    faults = _damaged_files(folder, manifest) or _miscounted_files(folder, manifest)
    if faults:
        named = "; ".join(faults[:_MOST_FAULTS_NAMED])
        if len(faults) > _MOST_FAULTS_NAMED:
            named += f", and {len(faults) - _MOST_FAULTS_NAMED} more"
        raise TokenmillError(f"The dataset is damaged: {named}. Copy or build it again.")
    opened = open_dataset(folder)
    pool = Workers(count=workers)
    retokenized = require_same_ids(opened, pool) if retokenize else 0
    leaks = _count_leaks_in_ids(opened, pool.cores)
    warn_of_stored_leaks(name, leaks, paired=manifest.paired)
    documents = sum(shard.documents for shard in manifest.shards)
    return Verified(
        dataset=name,
        files=len(manifest.files),
        bytes=sum(info.size for info in manifest.files.values()),
        documents=documents,
        tokens=sum(shard.tokens for shard in manifest.shards),
        retokenized=retokenized,
        leaks=leaks,
        has_imports=any(origin.job.command == "import" for origin in manifest.origins),
    )


def _count_leaks_in_ids(dataset: Dataset, cores: int) -> int:
    """Return how many training documents have the same tokens as a validation document.

    Preference pairs also count if they have the same prompt. `dataset` may be either split. All its
    ids are read and hashed, since the stored hashes are not trusted. At most `cores` are used.
    """
    if not dataset.manifest.splits["val"].documents:
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        documents = StoredDocuments(
            dataset.folder, dataset.manifest, Path(scratch), rehash=True, cores=cores
        )
        return count_leaks(SplitAssignment.of_dataset(documents, dataset))


def _damaged_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return a phrase for each file that is missing, or differs from its size or checksum."""
    faults = []
    with progress("Checking", sum(info.size for info in manifest.files.values())) as advance:
        for name, info in manifest.files.items():
            if damage := info.damage(folder / name):
                faults.append(damage)
            advance(info.size)
    return faults


def _miscounted_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return a phrase for each of the dataset's files whose counts disagree with `manifest`.

    It counts the lines of `rejected.jsonl`, and the tokens and rows in each split's index. The list
    is empty if all agree.
    """
    wrong = []
    with (folder / REJECTED_FILE).open("rb") as lines:
        if sum(1 for _ in lines) != manifest.records.rejected:
            wrong.append(REJECTED_FILE)
    for split, info in manifest.splits.items():
        for name in (f"{split}.order", f"{split}.spans"):
            chunks = read_chunks(folder / name, SPAN)
            if sum(int(spans["length"].sum()) for spans in chunks) != info.tokens:
                wrong.append(name)
        rows, longest_row = _count_rows(folder, split)
        if rows != info.rows or longest_row > manifest.row_tokens:
            wrong.append(f"{split}.rows")
    return [f"{folder / name} disagrees with the manifest" for name in wrong]


def _count_rows(folder: Path, split: str) -> tuple[int, int]:
    """Return the number of rows in a split's index, and the most tokens in one of them.

    `folder` is the dataset's, and `split` is "train" or "val". Padding is not counted.
    """
    rows = 0
    longest_row = 0
    first_span = 0
    with (folder / f"{split}.spans").open("rb") as spans:
        for row_ends in read_chunks(folder / f"{split}.rows", ROW_END, _ROWS_CHECKED_AT_ONCE):
            lengths = np.fromfile(spans, SPAN, int(row_ends[-1]) - first_span)["length"]
            tokens_to_row_end = lengths.cumsum(dtype=np.int64)[row_ends - first_span - 1]
            longest_row = int(np.diff(tokens_to_row_end, prepend=0).max(initial=longest_row))
            rows += len(row_ends)
            first_span = int(row_ends[-1])
    return rows, longest_row
