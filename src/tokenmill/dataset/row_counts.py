"""Count the labels and the attention cost of many rows at once, without reading their ids.

Every rank does this for the whole global batch, so the work is vectorized. It reads the index of
spans, and for a document with a loss mask, also its table entry and the first byte of its mask.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.reader import Dataset, PairDataset
from tokenmill.dataset.tables import Table, group_by_shard

# The counts for one row. For a preference pair, they cover both sides.
ROW_COUNTS = np.dtype(
    [
        # The sum of the squared lengths of its documents. Padding counts as one more document, as
        # it does in a batch's `cu_seq_lens`. So the cost is never 0.
        ("attention_cost", np.int64),
        ("trained_tokens", np.int64),  # how many of its labels are not -100
    ]
)
# A split with at most this many rows keeps their counts for later epochs, in up to 16 MiB.
MOST_CACHED_ROWS = 2**20


class RowCounter:
    """Gives the `ROW_COUNTS` of any rows of one dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._is_paired = isinstance(dataset, PairDataset)
        self._shard_is_masked = np.array([shard.masked for shard in dataset.manifest.shards])
        is_small = len(dataset) <= MOST_CACHED_ROWS
        self._cache = np.zeros(len(dataset), ROW_COUNTS) if is_small else None

    def count(self, rows: NDArray[np.int64]) -> Table:
        """Return the `attention_cost` and `trained_tokens` of each of `rows`, in one array.

        `rows` is a non-empty array of row numbers, none of them negative. The cost is the sum of
        the squared lengths of a row's documents and of its padding. Results are cached for a small
        dataset.
        """
        if self._cache is None:
            return self._compute(rows)
        # In ascending order, the index is read more quickly.
        missing = np.sort(rows[self._cache["attention_cost"][rows] == 0])
        if len(missing):
            self._cache[missing] = self._compute(missing)
        return self._cache.take(rows)

    def filler_cost(self) -> int:
        """Return the attention cost of a row that is all padding."""
        lines = 2 if self._is_paired else 1
        return lines * self._dataset.seq_len**2

    def _compute(self, rows: NDArray[np.int64]) -> Table:
        """Return the `attention_cost` and `trained_tokens` of each of `rows`, without the cache.

        `rows` is a non-empty array of row numbers, none of them negative, and the result is an
        array of `ROW_COUNTS`. The cost is the sum of the squared lengths of a row's documents and
        of its padding. The first token of a document is not counted as trained.
        """
        seq_len = self._dataset.seq_len
        spans, span_counts = self._dataset.row_spans(rows)
        first_spans = span_counts.cumsum() - span_counts
        lengths = spans["length"].astype(np.int64)

        trained = lengths - 1  # Nothing predicts the first token of a piece.
        for shard, indices in self._group_by_masked_shard(spans):
            trained[indices] = self._count_masked_labels(shard, spans.take(indices))

        counts = np.empty(len(rows), ROW_COUNTS)
        counts["trained_tokens"] = np.add.reduceat(trained, first_spans)
        if isinstance(self._dataset, PairDataset):
            sides = self._dataset.side_lengths(spans).astype(np.int64)
            padding = seq_len - sides
            counts["attention_cost"] = (sides**2 + padding**2).sum(axis=0)
        else:
            padding = seq_len - np.add.reduceat(lengths, first_spans)
            counts["attention_cost"] = np.add.reduceat(lengths**2, first_spans) + padding**2
        return counts

    def _count_masked_labels(self, shard: int, spans: Table) -> NDArray[np.int64]:
        """Return the number of labels with loss in each of `spans`, all in one masked shard.

        The first token of a span has no label, and nor has the first of a pair's rejected side.
        """
        mask = self._dataset.shard_table(shard, "mask")
        documents = self._dataset.shard_table(shard, "docs").take(spans["document"])
        starts = spans["start"].astype(np.int64)
        counts: NDArray[np.int64] = documents["trained"].astype(np.int64)
        # The stored count is that of a whole document.
        for index in np.flatnonzero(spans["length"] != documents["length"]).tolist():
            start, length, *_ = spans.item(index)
            counts[index] = np.count_nonzero(mask[start : start + length])
        counts -= mask[starts]
        if self._is_paired:
            pairs = self._dataset.shard_table(shard, "pairs").take(spans["document"])
            counts -= mask[starts + pairs["chosen"]]
        return counts

    def _group_by_masked_shard(self, spans: Table) -> Iterator[tuple[int, NDArray[np.intp]]]:
        """Yield each shard with a loss mask that some of `spans` lie in, with their indices.

        Shards of preference pairs always have a mask.
        """
        if not self._shard_is_masked.any():
            return
        for shard, indices in group_by_shard(spans):
            if self._shard_is_masked[shard]:
                yield shard, indices
