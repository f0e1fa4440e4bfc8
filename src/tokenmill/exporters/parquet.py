"""Parquet for Hugging Face `datasets` and TRL: unpadded rows, with `labels`."""

from itertools import islice
from typing import Any

import numpy as np

from tokenmill.dataset.reader import Dataset, Row
from tokenmill.dataset.tables import Table
from tokenmill.exporters.writer import Advice, Export

FILE_TOKENS = 2**27
_GROUP_TOKENS = 2**20
_NO_LOSS = -100
_SPLIT_NAMES = {"train": "train", "val": "validation"}


def write_parquet(export: Export) -> Advice:
    packed = export.manifest.pack != "none"
    for name, split in export.filled_splits().items():
        _write_split(export, split, _SPLIT_NAMES[name], packed)
    settings = [
        f"data = datasets.load_dataset({str(export.output)!r})",
        "args = trl.SFTConfig(",
        '    dataset_kwargs={"skip_prepare_dataset": True},',
        "    max_length=None,",
        "    packing=False,",
        *(["    padding_free=True,"] if packed else []),
        ")",
    ]
    notes = ["padding_free is what keeps the documents in a row from attending to each other."]
    return Advice(settings, notes if packed else [])


def _write_split(export: Export, split: Dataset, name: str, packed: bool) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = ["input_ids", "labels", *(["seq_lengths"] if packed else [])]
    schema = pyarrow.schema([(column, pyarrow.list_(pyarrow.int32())) for column in columns])
    file_rows, group_rows = (max(n // split.seq_len, 1) for n in (FILE_TOKENS, _GROUP_TOKENS))
    count, rows = -(-len(split) // file_rows), export.rows(split)
    for number in range(count):
        # `datasets` finds the splits by these names.
        path = export.file(f"data/{name}-{number:05d}-of-{count:05d}.parquet")
        in_file = islice(rows, file_rows)
        with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
            while group := list(map(_cells, islice(in_file, group_rows))):
                arrays = [_list_array([row[column] for row in group]) for column in columns]
                writer.write_table(pyarrow.Table.from_arrays(arrays, schema=schema))


def _cells(row: Row) -> dict[str, Table]:
    ends = row.lengths.cumsum()
    ids = row.ids[: ends[-1]].astype(np.int32)
    labels = np.where(row.loss_mask[: ends[-1]], ids, _NO_LOSS)
    # The model shifts labels, so a document's first would be predicted from the one before.
    labels[ends - row.lengths] = _NO_LOSS
    return {"input_ids": ids, "labels": labels, "seq_lengths": row.lengths}


def _list_array(cells: list[Table]) -> Any:
    import pyarrow

    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    return pyarrow.ListArray.from_arrays(offsets, np.concatenate(cells, dtype=np.int32))
