"""Megatron-core's `IndexedDataset`: a prefix for each split, and a sequence for each document."""

import shlex
import struct
from pathlib import Path

import numpy as np

from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import CHUNK
from tokenmill.exporters.writer import Advice, Export, document_ends

_TYPE_CODES = {"<u2": 8, "<i4": 4}  # it has no uint32
_FLAGS = {"train": "--train-data-path", "val": "--valid-data-path"}


def write_megatron(export: Export) -> Advice:
    export.refuse_masks("Megatron's format has no place for a mask")
    dtype, manifest = "<u2" if export.fits_16_bits else "<i4", export.manifest
    settings = []
    for name, split in export.filled_splits().items():
        export.write_tokens(split, f"{name}.bin", dtype)
        _write_index(split, export.file(f"{name}.idx"), dtype)
        settings.append(f"{_FLAGS[name]} {shlex.quote(str(export.output / name))}")
    settings += [
        f"--seq-length {manifest.seq_len}",
        f"--tokenizer-type NullTokenizer --vocab-size {manifest.vocab_size}",
    ]
    if manifest.eos_id is not None:
        settings.append(f"--null-tokenizer-eod-id {manifest.eos_id}")
    return Advice(settings, export.notes_on_packing())


def _write_index(split: Dataset, path: Path, dtype: str) -> None:
    count = split.info.documents
    with path.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _TYPE_CODES[dtype], count, count + 1))
        for spans in split.document_spans():
            file.write(spans["length"].astype("<i4").data)
        for spans, ends in zip(split.document_spans(), document_ends(split), strict=True):
            file.write(((ends - spans["length"]) * np.dtype(dtype).itemsize).astype("<i8").data)
        for first in range(0, count + 1, CHUNK):
            file.write(np.arange(first, min(first + CHUNK, count + 1), dtype="<i8").data)
