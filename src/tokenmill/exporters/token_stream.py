"""Whole documents back to back, for trainers that cut their own windows from a stream of tokens.

A huge text is stored as sections, of which only the last has an EOS, and they are shuffled like any
other documents. In a stream each section is given that EOS, or it would run into the unrelated
document after it.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tokenmill.dataset.mapping import MappedFiles, map_table
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table, shard_file
from tokenmill.exporters import writer
from tokenmill.exporters.writer import ExportContext

# Stands for "no EOS" in an array of token ids.
_NO_EOS = -1
_MOST_IDS_SHOWN = 4


class TokenStream:
    """One split's documents, concatenated in shuffled order, with an EOS added to each section.

    Attributes:
        documents: The number of documents.
        tokens: The length of the stream, including each added EOS.
        sections: The number of documents that are given an EOS.
        last_id_counts: How many documents of the stream end in each token id.
    """

    def __init__(self, export: ExportContext, split: Dataset, eos_by_shard: Table) -> None:
        """Prepare to read a split's documents back to back, adding an EOS where one is missing.

        This reads the last token of every document. `eos_by_shard` is an array with the id in which
        each shard's documents must end, or -1 for a shard whose documents get nothing added.
        """
        self._export = export
        self._split = split
        self._eos_by_shard = eos_by_shard
        self._shard_tables = MappedFiles(
            lambda *file: map_table(split.folder / shard_file(*file), split.manifest.dtype)
        )
        self.documents = split.info.documents
        self.sections = 0
        self.last_id_counts = Counter[int]()
        for spans in split.document_spans():
            stored_last_ids = self._stored_last_ids(spans)
            missing_eos = self._missing_eos(spans, stored_last_ids)
            self.sections += int(np.count_nonzero(missing_eos != _NO_EOS))
            last_ids = np.where(missing_eos == _NO_EOS, stored_last_ids, missing_eos)
            ids, counts = np.unique(last_ids, return_counts=True)
            self.last_id_counts.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
        self.tokens = split.info.tokens + self.sections

    def document_bounds(self) -> Iterator[tuple[Table, Table]]:
        """Yield the documents' token offsets in the stream, as chunks of (starts, ends) arrays.

        An end is exclusive, and comes after any added EOS.
        """
        offset = 0
        for spans in self._split.document_spans():
            lengths = spans["length"].astype(np.int64)
            lengths[self._eos_to_add(spans) != _NO_EOS] += 1
            ends = offset + lengths.cumsum()
            offset = int(ends[-1])
            yield ends - lengths, ends

    def id_blocks(self, dtype: str) -> Iterator[Table]:
        """Yield the stream's ids as flat arrays of the NumPy `dtype`, and report progress."""
        segments = ((ids, len(ids)) for ids, _ in self._segments())
        for block in self._export.group_into_blocks(segments):
            yield np.concatenate(block).astype(dtype, copy=False)

    def loss_masks(self) -> Iterator[Table]:
        """Yield boolean arrays that, once concatenated, say which of the ids are trained."""
        for ids, mask in self._segments():
            yield np.ones(len(ids), np.bool_) if mask is None else mask

    def windows(self, dtype: str) -> Iterator[Table]:
        """Cut the concatenated documents into rows of `seq_len` ids, and yield them in batches.

        Each array has the shape (rows, `seq_len`) and the NumPy `dtype`. The last ids are dropped
        if they do not fill a row. Iterating advances the export's progress bar.
        """
        seq_len = self._split.seq_len
        remainder: Table = np.empty(0, dtype)
        for block in self.id_blocks(dtype):
            ids = np.concatenate([remainder, block])
            end = len(ids) - len(ids) % seq_len
            remainder = ids[end:]
            if end:
                yield ids[:end].reshape(-1, seq_len)

    def write_ids(self, name: str, dtype: str) -> None:
        """Write the ids to the export's file `name`, as a headerless array of `dtype`."""
        with self._export.staged_path(name).open("wb") as file:
            file.writelines(block.data for block in self.id_blocks(dtype))

    def _stored_last_ids(self, spans: Table) -> Table:
        """Return an array with each document's last token id, before any EOS is added.

        `spans` is a structured array with each document's `shard`, `start` and `length`.
        """
        last_ids = np.empty(len(spans), np.int64)
        offsets = spans["start"] + spans["length"] - 1
        # The documents are grouped by shard, so that each shard is indexed once.
        order = spans["shard"].argsort()
        shards, group_starts = np.unique(spans["shard"][order], return_index=True)
        groups = np.split(order, group_starts[1:])
        for shard, group in zip(shards.tolist(), groups, strict=True):
            last_ids[group] = self._shard_tables[shard, "ids"][offsets[group]]
        return last_ids

    def _missing_eos(self, spans: Table, last_ids: Table) -> Table:
        """Return, for each document, its shard's EOS if it ends in another id, else `_NO_EOS`."""
        eos = self._eos_by_shard[spans["shard"]]
        return np.where(last_ids == eos, _NO_EOS, eos)

    def _eos_to_add(self, spans: Table) -> Table:
        """Return the id to add after each document in `spans`, or `_NO_EOS`."""
        if not self.sections:  # The usual case needs no look at the tokens.
            return np.full(len(spans), _NO_EOS)
        return self._missing_eos(spans, self._stored_last_ids(spans))

    def _segments(self) -> Iterator[tuple[Table, Table | None]]:
        """Yield the stream as (ids, loss mask) segments. A mask of None trains every id.

        A segment is a document, at most 2**20 tokens of a longer one, or an added EOS.
        """
        eos_ids = (
            eos
            for spans in self._split.document_spans()
            for eos in self._eos_to_add(spans).tolist()
        )
        for (ids, mask), eos in zip(self._split.documents(), eos_ids, strict=True):
            for start in range(0, len(ids), writer.BLOCK_TOKENS):
                segment = slice(start, start + writer.BLOCK_TOKENS)
                yield ids[segment], None if mask is None else mask[segment]
            if eos != _NO_EOS:
                yield np.array([eos], ids.dtype), None


class TokenStreams:
    """The token streams of a dataset's splits, and what is known about how their documents end.

    Attributes:
        by_split: A stream for each split that is not empty, by name.
        sections: The number of documents, in all streams, that are given an EOS.
        eos_id: The EOS that ends the most documents, or else the manifest's, which may be None.
        has_single_eos: Whether every document ends in `eos_id`.
    """

    def __init__(self, export: ExportContext) -> None:
        """Make a stream of concatenated documents for each of the dataset's non-empty splits.

        This reads the last token of every document, to find the commonest EOS and where it is
        missing. Nothing is written.
        """
        manifest = export.manifest
        self._pack = manifest.pack
        self._has_fim = manifest.has_fim
        self._seq_len = manifest.seq_len
        eos_by_origin = _eos_by_origin(export)
        origin_of_shard = [shard.origin for shard in manifest.shards]
        eos_by_shard = np.array(eos_by_origin)[origin_of_shard]
        self.by_split = {
            name: TokenStream(export, split, eos_by_shard)
            for name, split in export.nonempty_splits().items()
        }
        self.sections = sum(stream.sections for stream in self.by_split.values())

        self._last_id_counts = Counter[int]()
        for stream in self.by_split.values():
            self._last_id_counts += stream.last_id_counts
        known_eos_ids = {manifest.eos_id, *eos_by_origin}
        commonest_first = [token for token, _ in self._last_id_counts.most_common()]
        self.eos_id = next(
            (token for token in commonest_first if token in known_eos_ids), manifest.eos_id
        )
        self.has_single_eos = self._last_id_counts.keys() == {self.eos_id}

    def window_samples(self, dtype: str) -> dict[str, Iterator[bytes]]:
        """Map each split's name to an iterator over its rows, each `seq_len` ids as `dtype` bytes.

        The rows are cut from the concatenated documents. The last ids that fill no row are dropped,
        and a split that is too short for one row is left out.
        """
        return {
            name: (row.tobytes() for block in stream.windows(dtype) for row in block)
            for name, stream in self.by_split.items()
            if stream.tokens >= self._seq_len
        }

    def section_notes(self) -> list[str]:
        """Return a list with one sentence for the user if the export adds any EOS, or else [].

        A huge text is stored as several documents, called sections, and all but its last need one.
        """
        if not self.sections:
            return []
        return [
            f"An EOS was added to {self.sections:,} section(s) of huge texts, which are shuffled "
            "and would otherwise run into each other."
        ]

    def stream_notes(self) -> list[str]:
        """Return sentences for a user whose trainer reads concatenated documents, divided by EOS.

        There is one for each of these that applies: an EOS was added to some documents, the
        dataset's packing into rows is lost, the trainer will cut fill-in-the-middle samples in two,
        or the documents do not all end in the same id.
        """
        notes = self.section_notes()
        if self._pack != "concat":
            notes.append(
                "This reader cuts its own windows, so it gets whole documents, not packed rows."
            )
        if self._has_fim:
            notes.append(
                "Its windows will cut some fill-in-the-middle samples in two. To keep all whole, "
                "export to a format with rows, such as parquet or mds. Turn off any FIM of the "
                "trainer's own."
            )
        if not self.has_single_eos:
            shown = [f"{count:,} in {token}" for token, count in self._last_id_counts.most_common()]
            if len(shown) > _MOST_IDS_SHOWN:
                shown[_MOST_IDS_SHOWN:] = ["the rest in others"]
            notes.append(
                f"No one EOS ends every document: they end {', '.join(shown)}. A trainer that "
                "finds documents by one id will run some of them together. To avoid that, build "
                "every source with `pretrain` and the same --eos."
            )
        return notes

    def window_notes(self) -> list[str]:
        """Return sentences for the user on how cutting the documents into equal rows changes them.

        There is one for each of these that applies: an EOS was added, the dataset's packing is
        lost, fill-in-the-middle samples are cut in two, the documents end in different ids, or the
        last tokens fill no row and are dropped.
        """
        notes = self.stream_notes()
        left_out = [
            f"{stream.tokens % self._seq_len:,} of {name}"
            for name, stream in self.by_split.items()
            if stream.tokens % self._seq_len
        ]
        if left_out:
            notes.append(
                f"The last tokens fill no row, and are left out: {' and '.join(left_out)}."
            )
        return notes


def _eos_by_origin(export: ExportContext) -> list[int]:
    """Return an EOS id for each of the builds that the dataset was made from, or -1 for none.

    The order is that of `manifest.origins`. Only a `pretrain` build has an id. A chat ends as its
    template says, so the export never adds an EOS to one.
    """
    eos_ids = []
    for origin in export.manifest.origins:
        eos = None
        if origin.job.command == "pretrain":
            eos = export.tokenizer.token_to_id(origin.job.options["eos"])
        eos_ids.append(_NO_EOS if eos is None else eos)
    return eos_ids
