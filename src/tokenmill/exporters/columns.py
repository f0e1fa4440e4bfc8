"""Write columns as numbered Parquet or Arrow files: all formats that `datasets` can open."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from tokenmill.exporters.blocks import Lists
from tokenmill.exporters.writer import Export

FILE_BYTES = 2**30  # before compression
# What `datasets` calls the splits.
SPLIT_NAMES = {"train": "train", "val": "validation"}

# A mapping inside is a column of structs, and None a column of nulls.
Columns = Mapping[str, "Lists | np.ndarray[Any, Any] | Columns | None"]


def write_columns(export: Export, stem: str, suffix: str, blocks: Iterable[Columns]) -> list[str]:
    """Write `STEM-00000-of-00002.SUFFIX` and so on, and return those names."""
    import pyarrow

    batches: Iterator[Any] = (pyarrow.RecordBatch.from_struct_array(_array(b)) for b in blocks)
    paths = []
    for number, first in enumerate(batches):
        paths.append(export.file(f"{stem}-{number}"))
        with _open(str(paths[-1]), suffix, first.schema) as file:
            size = 0
            for batch in chain([first], batches):
                file.write_batch(batch)
                if (size := size + batch.nbytes) >= FILE_BYTES:
                    break
    names = [f"{stem}-{number:05d}-of-{len(paths):05d}.{suffix}" for number in range(len(paths))]
    for path, name in zip(paths, names, strict=True):
        path.rename(export.file(name))
    return names


def _open(path: str, suffix: str, schema: Any) -> Any:
    import pyarrow.ipc
    import pyarrow.parquet

    if suffix == "arrow":
        return pyarrow.ipc.new_stream(path, schema)
    # On token ids, a dictionary and statistics double the time and make the file larger.
    return pyarrow.parquet.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=False
    )


def _array(column: Any) -> Any:
    import pyarrow

    if isinstance(column, Lists):
        offsets = np.append(0, column.sizes.cumsum()).astype(np.int32)
        return pyarrow.ListArray.from_arrays(offsets, column.values)
    if isinstance(column, np.ndarray):
        return pyarrow.array(column)
    arrays = {name: _array(each) for name, each in column.items() if each is not None}
    nulls = pyarrow.nulls(len(next(iter(arrays.values()))))
    return pyarrow.StructArray.from_arrays([arrays.get(n, nulls) for n in column], list(column))
