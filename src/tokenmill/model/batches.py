"""The PyTorch side of a dataset, for `DataLoader` and transformers' `Trainer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import require_extra
from tokenmill.loader import collate
from tokenmill.store.dataset import Row, open_dataset


class TorchDataset:
    """A split as a map-style PyTorch dataset of rows, or of its first `limit` rows.

    >>> loader = DataLoader(TorchDataset("out"), batch_size=8, collate_fn=Collator())
    >>> loss = model(**next(iter(loader))).loss
    """

    def __init__(self, path: str | Path, split: str = "train", limit: int | None = None) -> None:
        self.rows = open_dataset(path, split)
        self._indices = range(len(self.rows))[:limit]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Row:
        return self.rows[self._indices[index]]


@dataclass(frozen=True)
class Collator:
    """Turns rows into a transformers model's arguments, with each document kept to itself.

    That takes positions that restart, no `attention_mask`, and no cache. Flash attention also
    needs the documents' bounds: ask for them with `flash_attention=True`.
    """

    flash_attention: bool = False

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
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
            width = max(int(sum(row.lengths)) for row in rows)
            arrays = {name: array[:, :width] for name, array in arrays.items()}
        for name, array in arrays.items():
            arguments[name] = torch.tensor(array, dtype=torch.int64).contiguous()
        return arguments
