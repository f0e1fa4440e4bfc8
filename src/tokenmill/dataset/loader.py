"""Load batches in a shuffled order that any number of ranks can resume at any step.

The order is endless: one permutation of the rows for each epoch, computed from the seed. A
loader's whole state is therefore its position in that order. A global batch is the next
`batch_size` rows of the order, however they are then divided among ranks and micro-batches.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.dataset.batch import IGNORED_LABEL, NO_INDEX, Batch, as_rows, collate
from tokenmill.dataset.batch_reader import BatchReader
from tokenmill.dataset.order import BLOCK_POSITIONS, rows_at
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.row_counts import RowCounter
from tokenmill.dataset.schedule import BatchLayout, Schedule

__all__ = ["IGNORED_LABEL", "Batch", "Loader", "as_rows", "collate"]


class Loader:
    """An iterator over batches of a dataset's rows, shuffled differently in each epoch.

    One epoch follows another without a gap, so a batch may contain rows of two epochs, and no row
    is dropped. A batch of a preference dataset has the chosen rows of its pairs first, and then the
    rejected rows.

    >>> loader = Loader(open_dataset("out"), batch_size=32, seed=0, rank=0, world_size=2)
    >>> batch = next(loader)  # 16 rows: the first half of the global batch
    >>> state = loader.state_dict()

    Args:
        dataset: A dataset from `open_dataset`.
        batch_size: The number of rows in a global batch, over all ranks and micro-batches together.
        seed: The seed of every epoch's order. It must be the same on all ranks.
        rank: This process's rank, from 0. It selects the process's share of each global batch.
        world_size: The number of processes that share each global batch.
        epochs: Stop before the first batch that would go beyond this many epochs. Default: never
            stop.
        balance: Distribute each global batch's rows so that all ranks, and all micro-batches of a
            rank, have nearly the same attention cost. It must be the same on all ranks.
        micro_batches: Divide this rank's share of each global batch into this many consecutive
            batches, for gradient accumulation.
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
        balance: bool = False,
        micro_batches: int = 1,
    ) -> None:
        """Make an iterator over this rank's batches of `dataset`, shuffled anew for each epoch.

        `batch_size` counts the rows of all ranks together, and `world_size * micro_batches` must
        divide it. Each rank's share comes as `micro_batches` batches in a row. `balance` evens out
        the attention cost of those shares. All ranks must have the same `seed` and `balance`.

        With `epochs=None` the loader never stops. Otherwise it stops before the first global batch
        that would go beyond that many epochs, so the last few rows may not be given out. Raises
        `TokenmillError` if the sizes do not fit, or if the dataset has no rows.
        """
        self._layout = BatchLayout(
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            micro_batches=micro_batches,
            balance=balance,
        )
        if not len(dataset):
            raise TokenmillError(
                f"The {dataset.split} split of {dataset.folder} has no rows. "
                "Open the other split, or build it with another --val."
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self.seed = seed
        self.epochs = epochs
        self.micro_batches = micro_batches
        self.position = 0
        self._reader = BatchReader(dataset)
        self._counter = RowCounter(dataset)
        self._steps_per_schedule = max(1, min(BLOCK_POSITIONS, len(dataset)) // batch_size)
        # The latest schedule, after the seed and the first position that it was made for.
        self._cached: tuple[tuple[int, int], Schedule] | None = None

    @property
    def position(self) -> int:
        """Where the first global batch that has not been given out in full starts in the order."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        self._position = position
        self._next_micro_batch = 0

    def row_indices(self, position: int, count: int) -> list[int]:
        """Return the indices of the `count` rows that follow `position` in the endless order."""
        indices: list[int] = rows_at(len(self.dataset), self.seed, position, count).tolist()
        return indices

    def batch_at(self, position: int) -> Batch:
        """Return this rank's share of the global batch that starts at `position` in the order.

        `position` counts rows from the start of the first epoch, so step `n` is at
        `n * batch_size`. Any position from 0 up is allowed, whatever `epochs` is. The result has
        the rows of all of the rank's micro-batches. The loader does not advance.
        """
        schedule, step = self._schedule_at(position)
        return schedule.read(step)

    def _schedule_at(self, position: int) -> tuple[Schedule, int]:
        """Return a schedule with the global batch at `position`, and that batch's index in it.

        `position` counts rows in the endless shuffled order, and must not be negative. A schedule
        divides some consecutive global batches among the ranks. The latest one is cached.
        """
        require_range("position", position, 0)
        step = position // self.batch_size % self._steps_per_schedule
        start = position - step * self.batch_size
        cached = self._cached
        if cached is None or cached[0] != (self.seed, start):
            count = self._steps_per_schedule * self.batch_size
            rows = rows_at(len(self.dataset), self.seed, start, count)
            cached = (self.seed, start), self._new_schedule(rows)
            self._cached = cached
        return cached[1], step

    def _new_schedule(self, rows: NDArray[np.int64]) -> Schedule:
        return Schedule(rows, self._layout, self._reader, self._counter)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        """Return this rank's next micro-batch. The last of a global batch advances the position.

        Raises `StopIteration` if the global batch would go beyond `epochs`, so no batch is short.
        """
        end = self.position + self.batch_size
        if self.epochs is not None and end > self.epochs * len(self.dataset):
            raise StopIteration
        schedule, step = self._schedule_at(self.position)
        batch = schedule.read(step, self._next_micro_batch)
        self._next_micro_batch += 1
        if self._next_micro_batch == self.micro_batches:
            self.position = end
        return batch

    def one_pass(self) -> Iterator[Batch]:
        """Yield this rank's batches for validation. Together, the ranks see every row once.

        The rows are in the dataset's order, and the loader's state is neither used nor changed. The
        last global batch is filled up with rows of padding, so every rank gets the same number of
        batches, all of the usual shape. A batch may contain only padding, and then has no labels.
        So sum the loss over all batches, and divide by the number of labels at the end.
        """
        size = len(self.dataset)
        rows_per_schedule = self._steps_per_schedule * self.batch_size
        for start in range(0, size, rows_per_schedule):
            rows = np.arange(start, min(start + rows_per_schedule, size))
            filler = np.full(-len(rows) % self.batch_size, NO_INDEX)
            schedule = self._new_schedule(np.concatenate([rows, filler]))
            for step in range(schedule.steps):
                for micro_batch in range(self.micro_batches):
                    yield schedule.read(step, micro_batch)

    def _fingerprint(self) -> str:
        """Return a hash of the split's rows alone, so a moved or rebuilt dataset still resumes."""
        return self.dataset.manifest.loader_fingerprint(self.dataset.split)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state as a JSON-serializable dict. It is the same on every rank.

        It has three keys. "dataset" is a hash of the split's rows, "seed" is the loader's seed, and
        "position" is the number of rows that all ranks together have received.

        A global batch counts only after its last micro-batch has been returned. A state that is
        saved between two micro-batches therefore resumes at the start of that global batch, so that
        the whole optimizer step is repeated.
        """
        return {"dataset": self._fingerprint(), "seed": self.seed, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state` that `state_dict` returned.

        The number of ranks, the batch size, `balance` and `micro_batches` may all differ from those
        of the saved run. The rows that were returned before the state was saved count towards
        `epochs`. Raises `TokenmillError` if the state is from another dataset or seed.
        """
        if state.get("dataset") != self._fingerprint():
            raise TokenmillError(
                f"This state is of another dataset or split than {self.dataset.split} in "
                f"{self.dataset.folder}. Open the one that it was saved with."
            )
        if state["seed"] != self.seed:
            raise TokenmillError(f"This state has seed {state['seed']}. Give the loader the same.")
        self.position = int(state["position"])
