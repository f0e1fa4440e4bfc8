"""Summarise document lengths: percentiles, a histogram, and their fit in rows."""

from collections.abc import Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.lengths import LengthBin
from tokenmill.dataset.packing import pack
from tokenmill.dataset.tables import SPAN

PERCENTILES = (50, 90, 95, 99, 100)
_USUAL_ROW_LENGTHS = tuple(2**power for power in range(9, 18))
# The padding of best-fit is estimated by packing at most this many documents, to keep it quick.
_MOST_DOCUMENTS_PACKED = 2000
_MOST_ROWS_PACKED_OF_A_DOCUMENT = 16


class RowFit(msgspec.Struct):
    """How the documents would fit in rows of `seq_len` tokens.

    `too_long` documents do not fit. `tokens_rejected` are all of their tokens, and `tokens_cut`
    those past the row's end. `padding` is the share of the rows that is empty with one document in
    each, and `packed_padding` that share with best-fit packing.
    """

    seq_len: int
    too_long: int
    tokens_rejected: int
    tokens_cut: int
    padding: float
    packed_padding: float


class LengthDistribution:
    """The lengths of some documents, in tokens. `documents` and `tokens` are the totals."""

    def __init__(self, counts: Mapping[int, float]) -> None:
        """Take the number of documents of each length. In an estimate, it need not be whole."""
        self._lengths = np.array(sorted(counts), np.int64)
        self._counts = np.array([counts[length] for length in self._lengths.tolist()], np.float64)
        self.documents = round(self._counts.sum())
        self.tokens = round(float(self._lengths @ self._counts))

    def percentiles(self) -> dict[int, int]:
        """Map the percentiles 50, 90, 95, 99 and 100 to the documents' lengths in tokens.

        The result is empty if there are no documents.
        """
        if not self.documents:
            return {}
        ranks = self._counts.cumsum()
        # Slightly lowered, so that rounding never pushes an exact rank on to the next length.
        wanted_ranks = np.array(PERCENTILES) * ranks[-1] / 100 * (1 - 1e-12)
        lengths = self._lengths[ranks.searchsorted(wanted_ranks)]
        return dict(zip(PERCENTILES, lengths.tolist(), strict=True))

    def histogram(self) -> list[LengthBin]:
        """Return bins that double in width, from that of the shortest document to the longest.

        Each counts the `documents` that have from `least` to `most` tokens, such as 257 to 512.
        Empty bins in between are included. The list is empty if there are no documents.
        """
        powers = np.ceil(np.log2(self._lengths)).astype(np.int64)
        counts = np.bincount(powers, self._counts).tolist()
        bins = [
            LengthBin(2**power // 2 + 1, 2**power, round(count))
            for power, count in enumerate(counts)
        ]
        return bins[powers[0] :] if bins else []

    def row_fits(self, *, cut: bool) -> list[RowFit]:
        """Return how the documents would fit in rows of 512 tokens, of 1,024, and so on.

        The list ends with the first length that holds every document, or at 131,072. It is empty if
        there are no documents. With `cut`, a longer document fills several rows, as in `pretrain`.
        Otherwise it is rejected, as in `sft`, and takes no part in the padding.
        """
        if not self.documents:
            return []
        fits = []
        for seq_len in _USUAL_ROW_LENGTHS:
            fits.append(self._row_fit(seq_len, cut))
            if self._lengths[-1] <= seq_len:
                break
        return fits

    def _row_fit(self, seq_len: int, cut: bool) -> RowFit:
        """Return how many documents exceed `seq_len` tokens, and the padding in such rows.

        With `cut`, a longer document fills several rows, as in `pretrain`. Otherwise it is
        rejected, as in `sft`, and takes no part in the padding.
        """
        is_too_long = self._lengths > seq_len
        too_long = self._counts[is_too_long].sum()
        their_tokens = float(self._lengths[is_too_long] @ self._counts[is_too_long])
        kept_counts = self._counts if cut else np.where(is_too_long, 0, self._counts)
        rows_per_document = -(-self._lengths // seq_len)
        capacity = seq_len * (rows_per_document @ kept_counts)
        return RowFit(
            seq_len=seq_len,
            too_long=round(too_long),
            tokens_rejected=round(their_tokens),
            tokens_cut=round(their_tokens - seq_len * too_long),
            padding=float(1 - self._lengths @ kept_counts / capacity) if capacity else 0.0,
            packed_padding=self._packed_padding(kept_counts, seq_len) if capacity else 0.0,
        )

    def _packed_padding(self, counts: NDArray[np.float64], seq_len: int) -> float:
        """Estimate the share of padding in rows of `seq_len` tokens under best-fit packing.

        `counts` has the number of documents for each of the distribution's lengths, in rising order
        of length, and must not be all 0. Up to 2,000 documents at even quantiles are packed. One
        that is longer than a row fills several.
        """
        ranks = counts.cumsum()
        documents = min(max(round(ranks[-1]), 1), _MOST_DOCUMENTS_PACKED)
        even_ranks = (np.arange(documents) + 0.5) * ranks[-1] / documents
        lengths = self._lengths[ranks.searchsorted(even_ranks)]
        # The rest of a very long document's rows are full, and packing them would only cost time.
        skipped_rows = np.maximum(lengths // seq_len - _MOST_ROWS_PACKED_OF_A_DOCUMENT, 0)
        spans = np.zeros(documents, SPAN)
        spans["length"] = lengths - skipped_rows * seq_len
        rows = sum(len(packed.row_ends) for packed in pack([spans], "best-fit", seq_len, 0))
        return float(1 - lengths.sum() / ((rows + skipped_rows.sum()) * seq_len))
