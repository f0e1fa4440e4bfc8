"""Read a dataset's rows and documents from memory-mapped files."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.arrays import concatenate_ranges
from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.progress import escape_surrogates
from tokenmill.dataset.location import is_remote, local_folder, public_name
from tokenmill.dataset.manifest import MANIFEST_FILE, SPLITS, TOKENIZER_FOLDER, read_manifest
from tokenmill.dataset.mapping import MappedFiles, map_table
from tokenmill.dataset.tables import (
    DOCUMENT,
    JOINED_FILE,
    PAIR,
    ROW_END,
    SPAN,
    Table,
    files_of_documents,
    group_by_shard,
    read_chunks,
    shard_file,
)
from tokenmill.runner.job import JobInput
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.training_config import with_training_config


class Row(NamedTuple):
    """One training row.

    `ids` has `seq_len` token ids, with any padding at the end. `loss_mask` has a flag for each id,
    which is True if that token has loss. `lengths` has the length of each document, or part of a
    document, in the row. It does not include the padding.
    """

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    lengths: NDArray[np.int64]


class Pair(NamedTuple):
    """A preference pair, with one row for each answer.

    The first `prompt_length` ids are the same in both rows.
    """

    chosen: Row
    rejected: Row
    prompt_length: int


class Document(NamedTuple):
    """One whole document, unpadded. `loss_mask` is None if every token is trained."""

    ids: Table
    loss_mask: NDArray[np.bool_] | None


class _PieceFields(NamedTuple):
    file: str
    line: int
    start: int
    length: int
    of: int


class Piece(_PieceFields):
    """Where a piece of a row came from.

    The piece has `length` tokens, and begins at token `start` of its document. `of` is that
    document's length. The document was made from the record at `line` of `file`. A piece unpacks
    into those five fields. It also has the attribute `source`, which is one of the dataset's
    `sources`.
    """

    source: str = ""


class Dataset:
    """One split of a finished dataset, as a sequence of rows. `open_dataset` returns one.

    `sources` lists the names of a mix's sources, as they were given to `mix`. For any other dataset
    it has only the name of the dataset's folder. `shard_sources` has, for each shard, the index of
    its source in that list. If the dataset was opened from a `url`, `folder` is its copy in the
    cache.
    """

    def __init__(
        self, folder: Path, split: str, checksum: str | None = None, url: str | None = None
    ) -> None:
        """Open the split "train" or "val" of the dataset in the local `folder`.

        Raises `TokenmillError` if a file is missing or has the wrong size, or if `checksum` is
        given and the manifest has another. An unpickled copy passes it, so that it never reads a
        dataset that was rebuilt in the meantime. `url` is where `folder` was downloaded from,
        without any secret.
        """
        require_choice("split", split, SPLITS)
        self.folder = folder.absolute()
        self.url = url
        self.split = split
        self._manifest_stamp = self._stamp(MANIFEST_FILE)
        self.manifest = read_manifest(folder)
        if checksum not in (None, self.manifest.checksum):
            raise self._changed_error()
        self.require_whole(read=False)
        self._stamps = {name: self._stamp(name) for name in self.manifest.files}
        self.seq_len = self.manifest.seq_len
        self.info = self.manifest.splits[split]
        self.sources, self.shard_sources = self._name_sources()
        self._row_ends = map_table(folder / f"{split}.rows", ROW_END)
        self._spans = map_table(folder / f"{split}.spans", SPAN)
        self._mapped = MappedFiles(self._map_shard_file)

    def _name_sources(self) -> tuple[list[str], NDArray[np.int64]]:
        """Return the distinct names of the sources, and for each shard, its source's index in them.

        The sources of a mix are named as they were given to `mix`, in the order of the manifest's
        `origins`. Any other dataset has one source, which has the name of the dataset's own folder.
        """
        own_name = escape_surrogates(self.folder.resolve().name)
        names = [source.name if source else own_name for source in self.manifest.origin_sources()]
        index_by_name = {name: index for index, name in enumerate(dict.fromkeys(names))}
        indices = [index_by_name[names[shard.origin]] for shard in self.manifest.shards]
        return list(index_by_name), np.array(indices, np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.split, self.manifest.checksum, self.url)

    def other_split(self, split: str) -> "Dataset":
        """Return the split "train" or "val" of this same dataset, which may be this one."""
        if split == self.split:
            return self
        return type(self)(self.folder, split, self.manifest.checksum, self.url)

    def require_whole(self, *, read: bool = True) -> None:
        """Raise `TokenmillError` if one of the dataset's files is missing or has the wrong size.

        This covers all the files that the manifest lists, and not only this split's. With `read`,
        every file is also read in full, and must match its checksum.
        """
        for name, info in self.manifest.files.items():
            if damage := info.damage(self.folder / name, read=read):
                advice = "Copy or build it again."
                if self.url:
                    advice = f"To repair this copy, run tokenmill verify on {self.url}."
                raise TokenmillError(f"The dataset is damaged: {damage}. {advice}")

    def require_unchanged(self) -> None:
        """Raise if a file has been replaced or written to since the dataset was opened."""
        for name in self.manifest.files:
            self._unchanged_path(name)

    @property
    def location(self) -> str:
        """Where the dataset can be found again: its URL, or else its resolved folder."""
        return self.url or str(self.folder.resolve())

    def as_input(self) -> JobInput:
        """Return the dataset as an input in another job's identity."""
        name = escape_surrogates(self.folder.name)
        return JobInput(name, escape_surrogates(self.location), 0, self.manifest.checksum)

    def load_tokenizer(self, folder: str = TOKENIZER_FOLDER) -> Tokenizer:
        """Load the tokenizer that the dataset was built with, from its subfolder `folder`.

        Only the files that the manifest lists are read, so files that others put there are ignored.
        """
        files = {
            name.removeprefix(f"{folder}/"): self._unchanged_path(name).read_bytes()
            for name in self.manifest.files
            if name.startswith(f"{folder}/")
        }
        stored = Tokenizer(files, str(self.folder / folder))
        # Release 7f576cd stored the tokenizer as it was given, not as the rows use it.
        for origin in self.manifest.origins:
            template = origin.job.options.get("template")
            if origin.job.revision == 0 and template and folder == TOKENIZER_FOLDER:
                return with_training_config(stored, template, {})
        return stored

    def _stamp(self, name: str) -> tuple[int, int] | None:
        """Return a file's size and modification time, or None if it is missing."""
        with suppress(FileNotFoundError, NotADirectoryError):
            status = (self.folder / name).stat()
            return status.st_size, status.st_mtime_ns
        return None

    def _changed_error(self) -> TokenmillError:
        return TokenmillError(f"{self.folder} has changed since it was opened. Open it again.")

    def _unchanged_path(self, name: str) -> Path:
        """Return the path of the file that the manifest lists as `name`.

        Raises `TokenmillError` if that file or the manifest has changed since the dataset was
        opened. Files are mapped when first read, and by then another run may have overwritten them.
        """
        file_changed = self._stamp(name) != self._stamps[name]
        if file_changed or self._stamp(MANIFEST_FILE) != self._manifest_stamp:
            raise self._changed_error()
        return self.folder / name

    def _map_shard_file(self, shard: int, suffix: str) -> Table:
        """Map a shard's `ids`, `mask`, `docs`, `pairs` or `files` as an array of the right type."""
        dtypes: dict[str, DTypeLike] = {
            "ids": self.manifest.dtype,
            "mask": np.bool_,
            "docs": DOCUMENT,
            "pairs": PAIR,
            "files": JOINED_FILE,
        }
        return map_table(self._unchanged_path(shard_file(shard, suffix)), dtypes[suffix])

    def shard_table(self, shard: int, suffix: str) -> Table:
        """Return a shard's `ids`, `mask`, `docs`, `pairs` or `files` as a read-only array."""
        return self._mapped[shard, suffix]

    def __len__(self) -> int:
        return len(self._row_ends)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def spans_of(self, index: SupportsIndex) -> Table:
        """Return the `SPAN` entries of row `index`: where its tokens are stored, in their order.

        Each has a `shard`, a `start` in that shard's ids, a `length`, and the index of its
        `document` in the shard. The array is read-only. `index` may be negative, and raises
        `IndexError` if it is out of range.
        """
        row = operator.index(index)
        size = len(self._row_ends)
        if not -size <= row < size:
            raise IndexError(f"row {row} is outside the {size} rows of {self.split}")
        row %= size
        first = self._row_ends.item(row - 1) if row else 0
        return self._spans[first : self._row_ends.item(row)]

    def __getitem__(self, index: SupportsIndex) -> Row:
        """Return row `index` as a `Row(ids, loss_mask, lengths)` of new arrays.

        `ids` and `loss_mask` are padded to `seq_len`, and the mask is True where a token is
        trained. `lengths` has the length of each document or part of one in the row, and leaves the
        padding out. `index` may be negative, and raises `IndexError` if it is out of range.
        """
        spans = self.spans_of(index)
        ids = np.empty(self.seq_len, np.int64)
        mask = np.empty(self.seq_len, np.bool_)
        shards = self.manifest.shards
        filled = 0
        for start, length, shard, _, _ in spans.tolist():
            source = slice(start, start + length)
            target = slice(filled, filled + length)
            ids[target] = self._mapped[shard, "ids"][source]
            mask[target] = self._mapped[shard, "mask"][source] if shards[shard].masked else True
            filled += length
        if filled < self.seq_len:
            ids[filled:] = self.manifest.pad_id
            mask[filled:] = False
        return Row(ids, mask, spans["length"].astype(np.int64))

    def pieces(self, index: SupportsIndex) -> list[Piece]:
        """Return a `Piece` for each document, or part of one, in row `index`, in order.

        Each says which input `file`, `line` and `source` the tokens came from. A document that
        `--join-by` made has a piece for each of its files, so a row may have more pieces than
        `lengths`.
        """
        pieces = []
        for start, length, shard, document, _ in self.spans_of(index).tolist():
            entry = self._mapped[shard, "docs"][document]
            shard_info = self.manifest.shards[shard]
            inputs = self.manifest.origins[shard_info.origin].job.inputs
            first = start - int(entry["start"])
            files = [
                (int(entry["file"]), shard_info.lines_before + int(entry["line"]), first, length)
            ]
            if shard_info.joined:
                files = self.joined_files(shard, document, first, length)
            for file, line, file_start, file_length in files:
                piece = Piece(
                    inputs[file].name, line, file_start, file_length, int(entry["length"])
                )
                piece.source = self.sources[self.shard_sources[shard]]
                pieces.append(piece)
        return pieces

    def joined_files(
        self, shard: int, document: int, start: int, length: int
    ) -> list[tuple[int, int, int, int]]:
        """Divide a range of tokens in a document of `--join-by` by the source file they came from.

        `document` is an index within the shard, and the range is `length` tokens from the
        document's token `start` on. Returns a tuple for each part: its record's input file index
        and line, its start in the document, and its length.
        """
        files = files_of_documents(self._mapped[shard, "files"], document, document + 1)
        starts = files["start"]
        files = files[bisect_right(starts, start) - 1 : bisect_left(starts, start + length)]
        bounds = pairwise([start, *files["start"][1:].tolist(), start + length])
        places = files[["file", "line"]].tolist()
        return [
            (file, line, begin, end - begin)
            for (file, line), (begin, end) in zip(places, bounds, strict=True)
        ]

    def row_spans(self, rows: NDArray[np.int64]) -> tuple[Table, NDArray[np.int64]]:
        """Return the `SPAN` entries of `rows`, one row after another, and how many each row has.

        The row indices must be in range, and not negative.
        """
        ends = self._row_ends[rows].astype(np.int64)
        starts = np.where(rows > 0, self._row_ends[rows - 1].astype(np.int64), 0)
        counts = ends - starts
        return self._spans.take(concatenate_ranges(starts, counts)), counts

    def document_spans(self) -> Iterator[Table]:
        """Yield the split's documents in shuffled order, as chunks of `SPAN` entries."""
        return read_chunks(self._unchanged_path(f"{self.split}.order"), SPAN)

    def document_lengths(self, spans: Table) -> Table:
        """Return how many tokens of a row each of these `document_spans` needs, to stay whole."""
        lengths: Table = spans["length"]
        return lengths

    def entries(self, spans: Table) -> Table:
        """Return the `DOCUMENT` entry of the document that each of the `SPAN` entries lies in.

        An entry describes the whole document, with fields such as `start`, `length` and `trained`.
        Its `line` counts from the start of the shard, and not from that of the input file.
        """
        entries = np.empty(len(spans), DOCUMENT)
        for shard, indices in group_by_shard(spans):
            entries[indices] = self._mapped[shard, "docs"].take(spans["document"][indices])
        return entries

    def documents(self) -> Iterator[Document]:
        """Yield the split's whole documents, unpadded, in the shuffled order that is stored.

        Each is a `Document(ids, loss_mask)` of read-only arrays, whose ids have the stored integer
        type. The mask is None if the document's shard has none, so that every token is trained. A
        preference dataset raises `TokenmillError` instead.
        """
        for spans in self.document_spans():
            for start, length, shard, _, _ in spans.tolist():
                tokens = slice(start, start + length)
                is_masked = self.manifest.shards[shard].masked
                mask = self._mapped[shard, "mask"][tokens] if is_masked else None
                yield Document(self._mapped[shard, "ids"][tokens], mask)


class PairDataset(Dataset):
    """One split of a preference dataset, as a sequence of pairs."""

    def __getitem__(self, index: SupportsIndex) -> Pair:  # type: ignore[override]
        """Return pair `index` as a `Pair(chosen, rejected, prompt_length)`.

        Each side is a `Row` of the prompt and one answer, padded to `seq_len`. Their first
        `prompt_length` ids are the same. `index` may be negative.
        """
        [(start, length, shard, document, _)] = self.spans_of(index).tolist()
        chosen_length, prompt_length = self._mapped[shard, "pairs"][document].tolist()
        chosen = self._padded_row(shard, start, chosen_length)
        rejected = self._padded_row(shard, start + chosen_length, length - chosen_length)
        return Pair(chosen, rejected, prompt_length)

    def _padded_row(self, shard: int, start: int, length: int) -> Row:
        """Return `length` tokens of a shard, from `start` on, as a row padded to `seq_len`."""
        ids = np.full(self.seq_len, self.manifest.pad_id, np.int64)
        mask = np.zeros(self.seq_len, np.bool_)
        ids[:length] = self._mapped[shard, "ids"][start : start + length]
        mask[:length] = self._mapped[shard, "mask"][start : start + length]
        return Row(ids, mask, np.array([length], np.int64))

    def document_lengths(self, spans: Table) -> Table:
        """Return the length in tokens of the longer side of each pair, including its prompt.

        `spans` has a `SPAN` entry for each whole pair, as `document_spans` yields them.
        """
        longer: Table = self.side_lengths(spans).max(axis=0)
        return longer

    def side_lengths(self, spans: Table) -> Table:
        """Return the lengths in tokens of the pairs' chosen sides and of their rejected sides.

        `spans` has a `SPAN` entry for each whole pair, and the result has the shape
        `(2, len(spans))`. Each length includes the prompt.
        """
        chosen = np.empty(len(spans), np.uint32)
        for shard, indices in group_by_shard(spans):
            pairs = self._mapped[shard, "pairs"].take(spans["document"][indices])
            chosen[indices] = pairs["chosen"]
        return np.stack([chosen, spans["length"] - chosen])

    def longest_side(self) -> int:
        """Return the most tokens in a prompt with one of its answers, or 0 for an empty split."""
        chunks = (self.document_lengths(spans) for spans in self.document_spans())
        return max((int(lengths.max()) for lengths in chunks), default=0)

    def documents(self) -> Iterator[Document]:
        raise TokenmillError(f"{self.folder} holds pairs. Read each one's `chosen` and `rejected`.")


def open_dataset(path: str | Path, split: str = "train") -> Dataset:
    """Open one split of a dataset, as a memory-mapped sequence of rows.

    >>> row = open_dataset("out")[0]
    >>> row.ids, row.loss_mask, row.lengths

    The items of a preference dataset are pairs, with a row as `chosen` and one as `rejected`.

    Args:
        path: The dataset's folder, or a URL such as `s3://bucket/data`. A dataset at a URL is
            downloaded into the cache, once on each machine.
        split: `train` or `val`.
    """
    require_choice("split", split, SPLITS)
    folder = local_folder(path)
    url = public_name(path) if is_remote(path) else None
    dataset = Dataset(folder, split, url=url)
    return PairDataset(folder, split, url=url) if dataset.manifest.paired else dataset
