"""MosaicML's MDS shards, for `StreamingDataset` and LLM Foundry: a folder for each split."""

import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tokenmill.dataset.reader import Dataset
from tokenmill.exporters import chunks
from tokenmill.exporters.blocks import row_blocks
from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Advice, Export

_LOADERS = {"train": "train_loader", "val": "eval_loader"}
_ONE_AXIS_AS_UINT32 = 4 * 1 + 2


def write_mds(export: Export) -> Advice:
    return _write_windows(export) if export.manifest.pack == "concat" else _write_rows(export)


def _write_windows(export: Export) -> Advice:
    """One column of full rows, as LLM Foundry's text loader takes it."""
    seq_len, flat = export.manifest.seq_len, Flat(export)
    dtype = np.dtype("<u2" if export.fits_16_bits else "<i4")
    column = {"tokens": (f"ndarray:{dtype.name}:{seq_len}", seq_len * dtype.itemsize)}
    settings = [f"max_seq_len: {seq_len}"]
    for name, samples in chunks.window_samples(export, flat, dtype.str).items():
        _write_split(export, name, column, samples)
        settings += [
            f"{_LOADERS[name]}:",
            "  name: text",
            "  dataset:",
            f"    local: {export.quoted()}",
            f"    split: {name}",
            f"    max_seq_len: {seq_len}",
            f"    eos_token_id: {flat.end_id}",
            f"    shuffle: {str(name == 'train').lower()}",
            "  drop_last: false",
            "  num_workers: 8",
        ]
    notes = [
        *chunks.notes_on_windows(export, flat),
        "These settings are LLM Foundry's. An MPT model keeps the documents in a row apart if its "
        "attn_config has attn_uses_sequence_id: true.",
        "Its collator never trains the tokenizer's pad token, so do not make that the EOS.",
    ]
    return Advice(settings, notes, "settings.yaml")


def _write_rows(export: Export) -> Advice:
    """The columns of the Parquet export."""
    names = ["input_ids", "labels", *(["seq_lengths"] if export.packed else [])]
    settings = [
        "from streaming import StreamingDataset",
        "def open_split(split, batch_size):",
        f"    return StreamingDataset(local={export.quoted()}, split=split, batch_size=batch_size)",
    ]
    for name, split in export.filled_splits().items():
        columns = dict.fromkeys(names, ("ndarray:int32", None))
        _write_split(export, name, columns, _row_samples(export, split))
    notes = [
        "Rows are unpadded, and labels are -100 where there is no loss. They are for a loop of "
        "your own: LLM Foundry reads `labels` as a response, and cannot take them."
    ]
    if export.packed:
        notes.append("To keep the documents in a row apart, restart positions by seq_lengths.")
    return Advice(settings, notes, "settings.py")


def _row_samples(export: Export, split: Dataset) -> Iterator[bytes]:
    """The size of each column, then each as its shape and values."""
    for block in row_blocks(export, split):
        columns = block.trl_columns(packed=export.packed).values()
        for row in zip(*(np.split(v, sizes.cumsum()[:-1]) for v, sizes in columns), strict=True):
            cells = [struct.pack("<BI", _ONE_AXIS_AS_UINT32, len(v)) + v.tobytes() for v in row]
            yield b"".join([struct.pack(f"<{len(cells)}I", *map(len, cells)), *cells])


def _write_split(
    export: Export, name: str, columns: dict[str, Any], samples: Iterable[bytes]
) -> None:
    """`columns` has the encoding of each, and its size if that is fixed."""
    config = {
        "column_encodings": [encoding for encoding, _ in columns.values()],
        "column_names": list(columns),
        "column_sizes": [size for _, size in columns.values()],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "size_limit": chunks.FILE_BYTES,
        "version": 2,
    }
    preface = json.dumps(config).encode()
    shards = [
        {
            **config,
            "raw_data": {"basename": file, "bytes": size, "hashes": {}},
            "samples": count,
            "zip_data": None,
        }
        for file, count, size in chunks.write_chunks(
            export, name, "shard.{:05d}.mds", samples, preface
        )
    ]
    export.file(f"{name}/index.json").write_text(json.dumps({"shards": shards, "version": 2}))
