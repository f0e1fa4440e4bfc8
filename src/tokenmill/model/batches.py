"""A tokenmill dataset as PyTorch sees it, for `DataLoader` and transformers' `Trainer`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.errors import TokenmillError, require_extra, require_range
from tokenmill.dataset.batch import join_rows
from tokenmill.dataset.loader import Loader, as_rows, collate
from tokenmill.dataset.reader import Pair, Row, open_dataset


class TorchDataset:
    """A split as a map-style PyTorch dataset of rows, for a `DataLoader`.

    >>> loader = DataLoader(TorchDataset("out"), batch_size=8, collate_fn=Collator())
    >>> loss = model(**next(iter(loader))).loss

    Args:
        path: The dataset's folder or URL.
        split: `train` or `val`.
        limit: Take only the first N rows.
    """

    def __init__(self, path: str | Path, split: str = "train", limit: int | None = None) -> None:
        self.rows = open_dataset(path, split)
        self._indices = range(len(self.rows))[:limit]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Row:
        return self.rows[self._indices[index]]

    def batch_sampler(
        self, *, batch_size: int, seed: int, step: int = 0, rank: int = 0, world_size: int = 1
    ) -> Iterator[list[int]]:
        """Return an endless `batch_sampler` for a `DataLoader`, with the order of `Loader`.

        Each item is this rank's row numbers for one batch. The batches are the same with any
        number of workers. The dataset must have no `limit`.

        Args:
            batch_size: The number of rows in a global batch, over all ranks together.
            seed: The seed of every epoch's order. It must be the same on all ranks.
            step: The number of batches to skip, when resuming.
            rank: This process's rank, from 0. It selects the process's share of each global batch.
            world_size: The number of processes that share each global batch.
        """
        require_range("step", step, 0)
        if len(self) < len(self.rows):
            raise TokenmillError("batch_sampler orders the whole split. Leave out `limit`.")
        loader = Loader(
            self.rows, batch_size=batch_size, seed=seed, rank=rank, world_size=world_size
        )
        rows_per_rank = batch_size // world_size
        positions = count(start=step * batch_size + rank * rows_per_rank, step=batch_size)
        return (loader.row_indices(position, rows_per_rank) for position in positions)


@dataclass(frozen=True)
class Collator:
    """Collates rows into a transformers model's arguments, keeping packed documents apart.

    By default, `position_ids` restart at each document, and the batch has no `attention_mask` and
    turns the cache off. transformers then lets each document attend only to itself. Recurrent and
    convolutional layers, as in Qwen3.5, LFM2 and Granite 4, ignore positions. For such a model, set
    `flash_attention` or `unpack`, or build the dataset with `--pack none`.

    A batch of preference pairs has all the chosen rows first, and then all the rejected ones.

    Args:
        flash_attention: Flatten the batch into one row without padding, and pass the document
            boundaries. Flash attention and the GPU kernels of recurrent layers need this.
        unpack: Give each document a row of its own. That works for any model, but the rows are
            padded to the longest document, so a batch can grow several times over.
    """

    flash_attention: bool = False
    unpack: bool = False

    def __post_init__(self) -> None:
        if self.flash_attention and self.unpack:
            raise TokenmillError("Give Collator either flash_attention or unpack, not both.")

    def __call__(self, rows: Sequence[Row | Pair]) -> dict[str, Any]:
        """Collate rows into the keyword arguments of a transformers model's `forward`.

        `input_ids`, `labels` and `position_ids` are int64 tensors of shape (rows, longest row), and
        `use_cache` is False. The labels are unshifted, with -100 where there is no loss. A
        preference pair gives two rows: all the chosen rows come first.

        With `unpack`, each document has a row of its own. With `flash_attention`, the shape is (1,
        tokens), and the documents' bounds are added as `seq_idx`, `cu_seq_lens_q`, `max_length_q`
        and the same for `k`.
        """
        require_extra("train", "torch")
        import torch

        single_rows = as_rows(rows)
        if self.flash_attention:
            single_rows = [join_rows(single_rows)]
        elif self.unpack:
            single_rows = _row_for_each_document(single_rows)
        batch = collate(single_rows)
        # Columns that are padding in every row would only cost time.
        width = max(int(row.lengths.sum()) for row in single_rows)
        arguments: dict[str, Any] = {"use_cache": False}
        for name in ("input_ids", "labels", "position_ids"):
            columns = getattr(batch, name)[:, :width]
            arguments[name] = torch.tensor(columns, dtype=torch.int64).contiguous()
        if self.flash_attention:
            bounds = torch.tensor(batch.cu_seq_lens)
            max_length = int(batch.max_length)
            arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            arguments |= {"max_length_q": max_length, "max_length_k": max_length}
            arguments["seq_idx"] = torch.repeat_interleave(bounds.diff())[None]
        return arguments


def _row_for_each_document(rows: Sequence[Row]) -> list[Row]:
    """Return the documents of `rows` in order, each padded with id 0 to the longest of them."""
    joined = join_rows(rows)
    width = int(joined.lengths.max())
    starts = joined.lengths.cumsum()[:-1]
    documents = zip(np.split(joined.ids, starts), np.split(joined.loss_mask, starts), strict=True)
    return [
        Row(
            ids=np.pad(ids, (0, width - len(ids))),
            loss_mask=np.pad(loss_mask, (0, width - len(ids))),
            lengths=np.array([len(ids)]),
        )
        for ids, loss_mask in documents
    ]
