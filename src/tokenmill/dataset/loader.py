"""Position to batch: a shuffled order that any number of ranks can resume at any step."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.permutation import derive_key, permute
from tokenmill.dataset.reader import Dataset, Pair, Row

IGNORED_LABEL = -100
_POSITIONS_AT_ONCE = 4096


class Batch(NamedTuple):
    """Rows as a model takes them. The first three arrays have a line for each row.

    Padding counts as one more document.
    `labels` are not shifted, and are -100 where there is no loss and on each document's first
    token. `cu_seq_lens` has the documents' bounds in the flattened batch, and `max_length` the
    longest's length, as flash attention wants them.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    cu_seq_lens: NDArray[np.int32]
    max_length: int


def as_rows(items: Sequence[Row | Pair]) -> list[Row]:
    """Of pairs, all the chosen rows and then all the rejected, as preference losses take them."""
    pairs = [item for item in items if isinstance(item, Pair)]
    rows = [item for item in items if not isinstance(item, Pair)]
    return [*rows, *(pair.chosen for pair in pairs), *(pair.rejected for pair in pairs)]


def collate(items: Sequence[Row | Pair]) -> Batch:
    rows = as_rows(items)
    seq_len = len(rows[0].ids)
    # One block, which the allocator then reuses; three would be handed back to the system.
    input_ids, labels, position_ids = np.empty((3, len(rows), seq_len), np.int64)
    np.concatenate([row.ids for row in rows], out=input_ids.reshape(-1))
    labels[:] = input_ids
    labels[~np.array([row.loss_mask for row in rows])] = IGNORED_LABEL
    lengths: list[int] = []
    for row in rows:
        lengths += (pieces := row.lengths.tolist())
        if padding := seq_len - sum(pieces):
            lengths.append(padding)
    bounds = np.cumsum([0, *lengths])
    labels.reshape(-1)[bounds[:-1]] = IGNORED_LABEL
    counting = np.arange(seq_len)
    np.concatenate([counting[:length] for length in lengths], out=position_ids.reshape(-1))
    return Batch(input_ids, labels, position_ids, bounds.astype(np.int32), max(lengths))


class Loader:
    """Batches of a dataset's rows, shuffled anew for each epoch.

    >>> loader = Loader(open_dataset("out"), batch_size=32, seed=0, rank=0, world_size=2)
    >>> batch = next(loader)  # 16 rows: the first half of the global batch
    >>> state = loader.state_dict()

    Epochs follow each other without a gap, so a batch may span two, and no row is dropped. Of a
    preference dataset, a batch has the chosen rows of its pairs, and then the rejected.

    Args:
        dataset: What `open_dataset` returned.
        batch_size: Rows in a batch, over all ranks together.
        seed: The seed of every epoch's order. Give all ranks the same.
        rank: Which share of each batch this process takes, from 0.
        world_size: How many processes share a batch.
        epochs: Stop before the first batch that would go beyond so many. Default: never stop.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        epochs: int | None = None,
    ) -> None:
        require_range("batch_size", batch_size, 1)
        require_range("world_size", world_size, 1)
        require_range("rank", rank, 0, world_size - 1)
        if batch_size % world_size:
            raise TokenmillError(f"world_size {world_size} must divide batch_size {batch_size}.")
        if not len(dataset):
            raise TokenmillError(
                f"The {dataset.split} split of {dataset.folder} has no rows. "
                "Open the other split, or build it with another --val."
            )
        self.dataset, self.batch_size, self.seed, self.epochs = dataset, batch_size, seed, epochs
        self._own_rows = batch_size // world_size
        self._own_first = rank * self._own_rows
        self.position = 0

    def row_indices(self, position: int, count: int) -> list[int]:
        """The dataset's rows at `count` places of the endless order, from `position` on."""
        size, indices = len(self.dataset), list[int]()
        while len(indices) < count:
            epoch, place = divmod(position + len(indices), size)
            block, skip = divmod(place, _POSITIONS_AT_ONCE)
            indices += _shuffled_block(size, self.seed, epoch, block)[skip : skip + count]
        return indices[:count]

    def batch_at(self, position: int) -> Batch:
        """This rank's share of the global batch that begins `position` rows into the order."""
        require_range("position", position, 0)
        indices = self.row_indices(position + self._own_first, self._own_rows)
        return collate([self.dataset[index] for index in indices])

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        end = self.position + self.batch_size
        if self.epochs is not None and end > self.epochs * len(self.dataset):
            raise StopIteration
        batch, self.position = self.batch_at(self.position), end
        return batch

    def _fingerprint(self) -> str:
        """Of the rows alone, so a moved or rebuilt dataset still resumes."""
        manifest, split = self.dataset.manifest, self.dataset.split
        names = (f"{split}.spans", f"{split}.rows", ".ids", ".mask")
        sums = [
            info.checksum for name, info in sorted(manifest.files.items()) if name.endswith(names)
        ]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode([manifest.seq_len, sums]))

    def state_dict(self) -> dict[str, Any]:
        """The place in the order, as plain JSON. It is the same on every rank."""
        return {"dataset": self._fingerprint(), "seed": self.seed, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a `state`, with any number of ranks or any batch size."""
        if state.get("dataset") != self._fingerprint():
            raise TokenmillError(
                f"This state is of another dataset or split than {self.dataset.split} in "
                f"{self.dataset.folder}. Open the one that it was saved with."
            )
        if state["seed"] != self.seed:
            raise TokenmillError(f"This state has seed {state['seed']}. Give the loader the same.")
        self.position = int(state["position"])


@lru_cache(8)
def _shuffled_block(size: int, seed: int, epoch: int, block: int) -> list[int]:
    first = block * _POSITIONS_AT_ONCE
    places = np.arange(first, min(first + _POSITIONS_AT_ONCE, size))
    rows: list[int] = permute(places, size, derive_key("epoch", seed, epoch)).tolist()
    return rows
