"""Documents back to back, for readers that cut windows of their own.

A huge text is stored as sections, of which only the last has an EOS, and they are shuffled like any
other documents. Here each gets that EOS, or it would run on into a stranger.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tokenmill.dataset.mapping import MappedFiles, map_table
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table, shard_file
from tokenmill.exporters import writer
from tokenmill.exporters.writer import Export

_NONE = -1
_MOST_IDS_SHOWN = 4


class FlatSplit:
    """One split's documents, shuffled, each with its end.

    `last_ids` counts them by their last id, and `sections` counts those that are given an EOS.
    """

    def __init__(self, export: Export, split: Dataset, shard_eos: Table) -> None:
        self._export, self._split, self._shard_eos = export, split, shard_eos
        self._mapped = MappedFiles(
            lambda *file: map_table(split.folder / shard_file(*file), split.manifest.dtype)
        )
        self.documents, self.sections, self.last_ids = split.info.documents, 0, Counter[int]()
        for spans in split.document_spans():
            last, added = self._endings(spans)
            self.sections += int(np.count_nonzero(added != _NONE))
            ids, counts = np.unique(np.where(added == _NONE, last, added), return_counts=True)
            self.last_ids.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
        self.tokens = split.info.tokens + self.sections

    def _endings(self, spans: Table) -> tuple[Table, Table]:
        """Each document's last stored id, and the id to add after it, if any."""
        last, places = np.empty(len(spans), np.int64), spans["start"] + spans["length"] - 1
        order = spans["shard"].argsort()
        shards, firsts = np.unique(spans["shard"][order], return_index=True)
        for shard, chosen in zip(shards.tolist(), np.split(order, firsts[1:]), strict=True):
            last[chosen] = self._mapped[shard, "ids"][places[chosen]]
        eos = self._shard_eos[spans["shard"]]
        return last, np.where(last == eos, _NONE, eos)

    def _added(self, spans: Table) -> Table:
        return self._endings(spans)[1] if self.sections else np.full(len(spans), _NONE)

    def bounds(self) -> Iterator[tuple[Table, Table]]:
        """Where each document starts and ends among the split's tokens, in chunks."""
        before = 0
        for spans in self._split.document_spans():
            lengths = spans["length"].astype(np.int64) + (self._added(spans) != _NONE)
            ends = before + lengths.cumsum()
            before = int(ends[-1])
            yield ends - lengths, ends

    def _parts(self) -> Iterator[tuple[Table, Table | None]]:
        """Ids and mask of each document, or of each stretch of a long one."""
        added = (n for spans in self._split.document_spans() for n in self._added(spans).tolist())
        for (ids, mask), eos in zip(self._split.documents(), added, strict=True):
            for start in range(0, len(ids), writer.BLOCK_TOKENS):
                part = slice(start, start + writer.BLOCK_TOKENS)
                yield ids[part], None if mask is None else mask[part]
            if eos != _NONE:
                yield np.array([eos], ids.dtype), None

    def blocks(self, dtype: str) -> Iterator[Table]:
        for parts in self._export.in_blocks((ids, len(ids)) for ids, _ in self._parts()):
            yield np.concatenate(parts).astype(dtype, copy=False)

    def masks(self) -> Iterator[Table]:
        for ids, mask in self._parts():
            yield np.ones(len(ids), np.bool_) if mask is None else mask

    def windows(self, dtype: str) -> Iterator[Table]:
        """Blocks of whole rows of `seq_len` ids. What is left at the end fills none."""
        left: Table = np.empty(0, dtype)
        for block in self.blocks(dtype):
            ids = np.concatenate([left, block])
            whole, left = np.split(ids, [len(ids) - len(ids) % self._split.seq_len])
            if len(whole):
                yield whole.reshape(-1, self._split.seq_len)

    def write(self, name: str, dtype: str) -> None:
        with self._export.file(name).open("wb") as file:
            file.writelines(block.data for block in self.blocks(dtype))


class Flat:
    """The splits that are not empty. `end_id` is the EOS that most of their documents end in."""

    def __init__(self, export: Export) -> None:
        manifest = self._manifest = export.manifest
        # A conversation is never in sections, and ends as its template says.
        origin_eos = [
            export.tokenizer.token_to_id(job.options["eos"]) if job.command == "pretrain" else None
            for job in (origin.job for origin in manifest.origins)
        ]
        by_origin = np.array([_NONE if eos is None else eos for eos in origin_eos])
        shard_eos = by_origin[[shard.origin for shard in manifest.shards]]
        self.splits = {
            name: FlatSplit(export, split, shard_eos)
            for name, split in export.filled_splits().items()
        }
        self.sections = sum(split.sections for split in self.splits.values())
        self._last_ids = sum((split.last_ids for split in self.splits.values()), Counter[int]())
        known = (n for n, _ in self._last_ids.most_common() if n in (manifest.eos_id, *origin_eos))
        self.end_id = next(known, manifest.eos_id)
        self.ends_alike = self._last_ids.keys() == {self.end_id}

    def notes_on_sections(self) -> list[str]:
        note = (
            f"An EOS was added to {self.sections:,} section(s) of huge texts, which are shuffled "
            "and would otherwise run into each other."
        )
        return [note] if self.sections else []

    def notes(self) -> list[str]:
        """For a reader that cuts its own windows, and finds documents by one id."""
        notes = self.notes_on_sections()
        if self._manifest.pack != "concat":
            notes.append(
                "This reader cuts its own windows, so it gets whole documents, not packed rows."
            )
        if not self.ends_alike:
            shown = [f"{count:,} in {n}" for n, count in self._last_ids.most_common()]
            if len(shown) > _MOST_IDS_SHOWN:
                shown[_MOST_IDS_SHOWN:] = ["the rest in others"]
            notes.append(
                f"No one EOS ends every document: they end {', '.join(shown)}. A trainer that "
                "finds documents by one id will run some of them together. To avoid that, build "
                "every source with `pretrain` and the same --eos."
            )
        return notes
