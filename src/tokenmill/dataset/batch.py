"""`Batch`: rows as a model takes them, with labels, positions and the documents' bounds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.reader import Pair, Row

# The label of a token without loss: the default `ignore_index` of PyTorch's cross-entropy.
IGNORED_LABEL = -100
# The source of padding, and the row number of a filler row. Indexing with it fails, whereas -1
# would silently select the last source or row.
NO_INDEX = -(2**31)


@dataclass(slots=True)
class BatchMetadata:
    """What a loader knows about a batch, beyond the model's inputs. `Batch` explains the fields.

    `trained_tokens` may be a function that counts them, so that only a loop that asks for the count
    pays for it. A pickle or a deep copy holds the number.
    """

    rows: NDArray[np.int64]
    source_ids: NDArray[np.int32]
    trained_tokens: int | Callable[[], int]

    def count_trained_tokens(self) -> int:
        if callable(self.trained_tokens):
            self.trained_tokens = self.trained_tokens()
        return self.trained_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows, self.source_ids, self.count_trained_tokens())


class _IntWithMetadata(int):
    """A batch's `max_length`, as iterating over the batch gives it.

    PyTorch's `DataLoader` converts and pins a named tuple by building a new one from its items.
    It passes an int through untouched, so this one takes the metadata to the new batch.
    """

    metadata: BatchMetadata | None

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _BatchFields(NamedTuple):
    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    cu_seq_lens: NDArray[np.int32]
    max_length: int


class Batch(_BatchFields):
    """A batch of rows, in the form that a model takes.

    `input_ids`, `labels` and `position_ids` have the shape (rows, seq_len). `labels` are not
    shifted. They are -100 where there is no loss, and on each document's first token.
    `position_ids` restart at each document.

    `cu_seq_lens` and `max_length` are for flash attention. They are the document boundaries in the
    flattened batch, and the length of the longest document. A row's padding counts as one more
    document.

    A batch unpacks into those five fields. A batch from a `Loader` also has the attributes `rows`,
    `source_ids` and `trained_tokens`. They survive copying, pickling, `_replace` and PyTorch's
    `DataLoader`.
    """

    _metadata: BatchMetadata | None = None

    def __new__(
        cls,
        input_ids: NDArray[np.int64],
        labels: NDArray[np.int64],
        position_ids: NDArray[np.int64],
        cu_seq_lens: NDArray[np.int32],
        max_length: int,
        *,
        metadata: BatchMetadata | None = None,
    ) -> Self:
        """Make a batch from the five fields that the class describes.

        `metadata` supplies the attributes `rows`, `source_ids` and `trained_tokens`. If it is None,
        a batch that is rebuilt as `Batch(*other)` keeps the metadata of `other`. Reading those
        attributes of a batch without metadata raises `AttributeError`.
        """
        if isinstance(max_length, _IntWithMetadata):
            metadata = metadata or max_length.metadata
            max_length = int(max_length)
        batch = tuple.__new__(cls, (input_ids, labels, position_ids, cu_seq_lens, max_length))
        batch._metadata = metadata
        return batch

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the five fields, in such a way that `Batch(*batch)` keeps the metadata."""
        if self._metadata is None or not isinstance(self.max_length, int):
            return super().__iter__()
        max_length = _IntWithMetadata(self.max_length)
        max_length.metadata = self._metadata
        return iter((*self[:-1], max_length))

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **changes: Any) -> Self:
        batch = super()._replace(**changes)
        batch._metadata = self._metadata
        return batch

    __replace__ = _replace  # for `copy.replace`

    def _require_metadata(self) -> BatchMetadata:
        if self._metadata is None:
            raise AttributeError(
                "Only a Loader's batches have rows, source_ids and trained_tokens."
            )
        return self._metadata

    @property
    def rows(self) -> NDArray[np.int64]:
        """The index in the dataset of each row of `input_ids`. A pair's index appears twice.

        It is negative for the filler rows of `Loader.one_pass`.
        """
        return self._require_metadata().rows

    @property
    def source_ids(self) -> NDArray[np.int32]:
        """For each token of `input_ids`, an index into the dataset's `sources`.

        Padding has -2**31, which fails as an index, so padding is never counted for a source.
        """
        return self._require_metadata().source_ids

    @property
    def trained_tokens(self) -> int:
        """The number of labels with loss in the global batch, over all ranks and micro-batches."""
        return self._require_metadata().count_trained_tokens()


def as_rows(items: Sequence[Row | Pair]) -> list[Row]:
    """Return a dataset's items as rows.

    Pairs give all their chosen rows and then all their rejected rows, as preference losses expect.
    """
    pairs = [item for item in items if isinstance(item, Pair)]
    rows = [item for item in items if not isinstance(item, Pair)]
    return [*rows, *(pair.chosen for pair in pairs), *(pair.rejected for pair in pairs)]


def join_rows(rows: Sequence[Row]) -> Row:
    """Return one row that has all the documents of `rows`, and no padding."""
    return Row(
        ids=np.concatenate([row.ids[: row.lengths.sum()] for row in rows]),
        loss_mask=np.concatenate([row.loss_mask[: row.lengths.sum()] for row in rows]),
        lengths=np.concatenate([row.lengths for row in rows]),
    )


def collate(items: Sequence[Row | Pair]) -> Batch:
    """Stack one or more rows or pairs of the same length into a `Batch`.

    Pairs give all their chosen rows and then all their rejected rows. Unlike a `Loader`'s batch,
    the result lacks the attributes `rows`, `source_ids` and `trained_tokens`.
    """
    rows = as_rows(items)
    seq_len = len(rows[0].ids)
    lengths: list[int] = []
    for row in rows:
        piece_lengths = row.lengths.tolist()
        lengths += piece_lengths
        if padding := seq_len - sum(piece_lengths):
            lengths.append(padding)
    loss_mask = np.concatenate([row.loss_mask for row in rows])
    return assemble_batch([row.ids for row in rows], loss_mask, lengths, seq_len)


def assemble_batch(
    ids: list[NDArray[Any]],
    loss_mask: NDArray[np.bool_],
    lengths: list[int],
    seq_len: int,
    metadata: BatchMetadata | None = None,
) -> Batch:
    """Return a batch with rows of `seq_len` tokens, filled from the concatenation of `ids`.

    Args:
        ids: Flat arrays of token ids, which must include each row's padding.
        loss_mask: One flat array with a flag for each of those tokens. True means train.
        lengths: The length of each document and of each row's padding, in the order of the tokens.
            None of them may cross the end of a row. The first token of each gets no label.
        seq_len: The tokens in a row.
        metadata: The batch's `rows`, `source_ids` and `trained_tokens`, or None to leave them out.
    """
    bounds = np.array([0, *accumulate(lengths)])
    # The allocator reuses one large block, whereas it would return three to the system each time.
    block = np.empty((3, len(loss_mask)), np.int64)
    input_ids, labels, position_ids = block[0], block[1], block[2]
    np.concatenate(ids, out=input_ids)

    labels[:] = input_ids
    labels[~loss_mask] = IGNORED_LABEL
    labels[bounds[:-1]] = IGNORED_LABEL

    positions = _positions(seq_len)
    np.concatenate([positions[:length] for length in lengths], out=position_ids)
    return Batch(
        input_ids.reshape(-1, seq_len),
        labels.reshape(-1, seq_len),
        position_ids.reshape(-1, seq_len),
        bounds.astype(np.int32),
        max(lengths),
        metadata=metadata,
    )


@lru_cache(8)
def _positions(seq_len: int) -> NDArray[np.int64]:
    return np.arange(seq_len)
