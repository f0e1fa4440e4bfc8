"""Megatron-core's `IndexedDataset`: a prefix for each split, and a sequence for each document."""

import shlex
import struct
from pathlib import Path

import numpy as np

from tokenmill.dataset.tables import CHUNK
from tokenmill.exporters.flat import Flat, FlatSplit
from tokenmill.exporters.writer import Advice, Export

_TYPE_CODES = {"<u2": 8, "<i4": 4}  # it has no uint32
_FLAGS = {"train": "--train-data-path", "val": "--valid-data-path"}


def write_megatron(export: Export) -> Advice:
    export.refuse_masks("Megatron's format has no place for a mask")
    dtype, manifest = "<u2" if export.fits_16_bits else "<i4", export.manifest
    flat, settings = Flat(export), []
    for name, split in flat.splits.items():
        split.write(f"{name}.bin", dtype)
        _write_index(split, export.file(f"{name}.idx"), dtype)
        settings.append(f"{_FLAGS[name]} {shlex.quote(str(export.output / name))}")
    settings += [
        f"--seq-length {manifest.seq_len}",
        f"--tokenizer-type NullTokenizer --vocab-size {manifest.vocab_size}",
    ]
    if flat.end_id is not None:
        settings.append(f"--null-tokenizer-eod-id {flat.end_id}")
    return Advice(settings, flat.notes())


def _write_index(split: FlatSplit, path: Path, dtype: str) -> None:
    count = split.documents
    with path.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _TYPE_CODES[dtype], count, count + 1))
        for starts, ends in split.bounds():
            file.write((ends - starts).astype("<i4").data)
        for starts, _ in split.bounds():
            file.write((starts * np.dtype(dtype).itemsize).astype("<i8").data)
        for first in range(0, count + 1, CHUNK):
            file.write(np.arange(first, min(first + CHUNK, count + 1), dtype="<i8").data)
