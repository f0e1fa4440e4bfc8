"""The PyTorch side of a dataset, for `DataLoader` and transformers' `Trainer`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError, require_extra, require_range
from tokenmill.dataset.loader import Loader, as_rows, collate
from tokenmill.dataset.reader import Dataset, Pair, Row, open_dataset
from tokenmill.model.loading import context_length
from tokenmill.tokenizer import Tokenizer


class TorchDataset:
    """A split as a map-style PyTorch dataset of rows, for a `DataLoader`.

    >>> loader = DataLoader(TorchDataset("out"), batch_size=8, collate_fn=Collator())
    >>> loss = model(**next(iter(loader))).loss

    Args:
        path: The dataset's folder.
        split: `train` or `val`.
        limit: Take only the first so many rows.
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
        """`Loader`'s endless order from `step` on, as a `DataLoader`'s `batch_sampler`.

        The batches are the same with any number of workers.

        Args:
            batch_size: Rows in a batch, over all ranks together.
            seed: The seed of every epoch's order. Give all ranks the same.
            step: How many batches to pass over, to resume.
            rank: Which share of each batch this process takes, from 0.
            world_size: How many processes share a batch.
        """
        require_range("step", step, 0)
        if len(self) < len(self.rows):
            raise TokenmillError("batch_sampler orders the whole split. Leave out `limit`.")
        loader = Loader(
            self.rows, batch_size=batch_size, seed=seed, rank=rank, world_size=world_size
        )
        own = batch_size // world_size
        positions = count(step * batch_size + rank * own, batch_size)
        return (loader.row_indices(position, own) for position in positions)


@dataclass(frozen=True)
class Collator:
    """Turns rows into a transformers model's arguments, with each document kept to itself.

    That takes positions that restart, no `attention_mask`, and no cache. Pairs give all their
    chosen rows, and then all the rejected.

    Args:
        flash_attention: Flatten the batch, and give the documents' bounds, as flash attention
            needs.
    """

    flash_attention: bool = False

    def __call__(self, rows: Sequence[Row | Pair]) -> dict[str, Any]:
        require_extra("train", "torch")
        import torch

        batch = collate(rows)
        arrays = {name: getattr(batch, name) for name in ("input_ids", "labels", "position_ids")}
        arguments: dict[str, Any] = {"use_cache": False}
        if self.flash_attention:
            arrays = {name: array.reshape(1, -1) for name, array in arrays.items()}
            bounds = torch.tensor(batch.cu_seq_lens)
            arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            arguments |= dict.fromkeys(("max_length_q", "max_length_k"), int(batch.max_length))
        else:
            # Columns that are padding in every row would only cost time.
            width = max(int(sum(row.lengths)) for row in as_rows(rows))
            arrays = {name: array[:, :width] for name, array in arrays.items()}
        for name, array in arrays.items():
            arguments[name] = torch.tensor(array, dtype=torch.int64).contiguous()
        return arguments


def require_same_ids(own: Tokenizer, model: str | Path, rows: Dataset) -> None:
    """Check that the rows' ids mean the same to `model`, whose tokenizer is `own`."""
    if not own.has_ids_of(used := rows.load_tokenizer()):
        raise TokenmillError(
            f"{rows.folder} was made with another tokenizer ({used.vocab_size:,} tokens) than that "
            f"of {model} ({own.vocab_size:,} tokens). Rebuild it with -t {model}, or, if its "
            f"tokenizer extends the model's, run: tokenmill model resize {model} "
            f"-t {rows.folder / 'tokenizer'} -o DIR"
        )


def require_room(network: Any, model: str | Path, rows: Dataset) -> None:
    if (context := context_length(network)) and rows.seq_len > context:
        raise TokenmillError(
            f"The dataset's rows have {rows.seq_len:,} tokens, and {model} takes {context:,}. "
            f"Run: tokenmill repack DATASET -o DIR --seq-len {context}"
        )
