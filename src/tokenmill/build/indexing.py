"""Shuffle a split's documents across the whole corpus, pack them, and write the split's index."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.build.buckets import Buckets
from tokenmill.build.output import DatasetOutput
from tokenmill.build.sizing import threads_for
from tokenmill.core.hashing import CheckedFile
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.dataset.manifest import Manifest, ShardInfo, SplitInfo
from tokenmill.dataset.packing import pack
from tokenmill.dataset.tables import ROW_END, SPAN, Table, as_opaque, table_bytes

_KEYED_SPAN = np.dtype([("key", "<u8"), ("span", SPAN)])


class DocumentNumbering:
    """Numbers the documents of a dataset's shards in order, and then their repeats in a mix."""

    def __init__(self, shards: list[ShardInfo]) -> None:
        counts = [shard.documents for shard in shards]
        self._documents_before = np.cumsum([0, *counts], dtype=np.uint64)

    def ordinals(self, spans: Table) -> Table:
        """Return the index of each span's document among all the documents.

        `spans` is an array of `SPAN` entries. Repeats in a mix, whose `copy` is above 0, get
        numbers of their own: the second copies follow all the first copies.
        """
        total = self._documents_before[-1]
        numbers: Table = self._documents_before[spans["shard"]]
        numbers += spans["document"]
        numbers += spans["copy"] * total
        return numbers


class PreparedDocuments(NamedTuple):
    """Some documents' spans, each with the key that shuffles it, and their token counts."""

    entries: Table
    tokens: int
    trained_tokens: int
    longest_document: int


class SplitIndexer:
    """Gathers a split's documents with `add`, and then shuffles and packs them with `write`.

    Their order depends on the seed and on their place in the input, and not on the shards.
    """

    def __init__(
        self,
        output: DatasetOutput,
        manifest: Manifest,
        split: str,
        expected: int,
        cores: int | None = None,
    ) -> None:
        """Prepare to shuffle and pack the documents of `split`, which is "train" or "val".

        `manifest` gives the shards, the seed, the row length and the packing method, and `write`
        later adds the split to it. `expected` estimates the number of documents, and affects only
        the use of memory, threads and temporary files. `cores` is the most cores to use, and None
        means all.
        """
        self._output = output
        self._manifest = manifest
        self._split = split
        self._threads = threads_for(expected, cores)
        self._buckets = Buckets(output.scratch(), expected, threads=self._threads)
        self._numbering = DocumentNumbering(manifest.shards)
        self._shuffle_key = derive_key("documents", manifest.seed)
        self.info = SplitInfo()

    def add(self, spans: Table, trained_tokens: int) -> None:
        """Add documents to the split, each given as one `SPAN` entry, and update `info`.

        `trained_tokens` is the total number of tokens with loss in these documents.
        """
        self.add_prepared(self.prepare(spans, trained_tokens))

    def prepare(self, spans: Table, trained_tokens: int) -> PreparedDocuments:
        """Compute the shuffle keys and the counts of some documents, to pass to `add_prepared`.

        The arguments are those of `add`. This changes nothing, so any thread may call it.
        """
        entries = np.empty(len(spans), _KEYED_SPAN)
        entries["key"] = scramble(self._numbering.ordinals(spans), self._shuffle_key)
        as_opaque(entries["span"])[:] = as_opaque(spans)
        lengths = spans["length"]
        return PreparedDocuments(
            entries,
            tokens=int(lengths.sum()),
            trained_tokens=trained_tokens,
            longest_document=int(lengths.max(initial=0)),
        )

    def add_prepared(self, documents: PreparedDocuments) -> None:
        """Add the documents that `prepare` returned to the split, and update `info`."""
        self._buckets.add(documents.entries)
        info = self.info
        info.documents += len(documents.entries)
        info.tokens += documents.tokens
        info.trained_tokens += documents.trained_tokens
        info.longest_document = max(info.longest_document, documents.longest_document)

    def write(self) -> None:
        """Shuffle and pack the added documents into rows, and enter the split in the manifest.

        The split's `.order`, `.spans` and `.rows` files are written to the output's staging folder.
        Call it once, after the last `add`.
        """
        manifest = self._manifest
        with (
            self._output.stage(f"{self._split}.order") as order_file,
            self._output.stage(f"{self._split}.spans") as spans_file,
            self._output.stage(f"{self._split}.rows") as rows_file,
        ):
            documents = self._shuffled_documents(order_file)
            rows = pack(documents, manifest.pack, manifest.row_tokens, manifest.seed, self._threads)
            spans_written = 0
            for packed in rows:
                spans_file.write(table_bytes(packed.spans))
                rows_file.write(table_bytes((packed.row_ends + spans_written).astype(ROW_END)))
                spans_written += len(packed.spans)
                self.info.rows += len(packed.row_ends)
        self.info.padding = self.info.rows * manifest.row_tokens - self.info.tokens
        manifest.splits[self._split] = self.info

    def _shuffled_documents(self, order_file: CheckedFile) -> Iterator[Table]:
        """Yield the documents' spans in shuffled order, writing each chunk to `order_file` too."""
        for documents in self._buckets.sorted(convert=_without_keys):
            order_file.write(table_bytes(documents))
            yield documents


def _without_keys(entries: Table) -> Table:
    """Return the spans of `_KEYED_SPAN` entries, as a contiguous table."""
    return as_opaque(entries["span"]).copy().view(SPAN)
