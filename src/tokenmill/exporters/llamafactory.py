"""LLaMA-Factory's `tokenized_path`: a folder as `save_to_disk` of `datasets` writes it."""

import json
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from tokenmill.core.hashing import value_checksum
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table
from tokenmill.exporters.blocks import NO_LOSS, Block, Lists, pair_blocks, row_blocks, starts_of
from tokenmill.exporters.columns import SPLIT_NAMES, Columns, write_columns
from tokenmill.exporters.writer import Advice, Export

_NO_MEDIA = dict.fromkeys(["images", "videos", "audios"])


def write_llamafactory(export: Export) -> Advice:
    # Its collator pads all but `position_ids` to a multiple of 8, so packed rows must be one.
    width = -(-export.manifest.seq_len // 8) * 8
    splits = {SPLIT_NAMES[name]: split for name, split in export.filled_splits().items()}
    export.file("dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    for name, split in splits.items():
        blocks = ({**columns, **_NO_MEDIA} for columns in _columns(export, split, width))
        files = write_columns(export, f"{name}/data", "arrow", blocks)
        state: dict[str, object] = {
            "_data_files": [{"filename": PurePath(file).name} for file in files],
            "_fingerprint": value_checksum(export.manifest.checksum, name)[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": name,
        }
        export.file(f"{name}/state.json").write_text(json.dumps(state))
        export.file(f"{name}/dataset_info.json").write_text("{}")
    settings = [
        "stage: dpo  # or rm" if export.manifest.paired else "stage: sft",
        f"tokenized_path: {export.quoted()}",
        "dataset: tokenmill  # required, and not read",
        *(["eval_dataset: tokenmill"] if "validation" in splits else []),
        "template: empty  # the rows have theirs already",
        f"cutoff_len: {width}",
    ]
    notes = []
    if export.packed:
        settings.append("neat_packing: true")
        notes.append(
            "neat_packing is what keeps the documents in a row from attending to each other. "
            "With flash attention it needs a batch size of 1 for each device."
        )
    if not export.manifest.masked:
        notes.append("Keep stage: sft for plain text too. The pt stage would replace the labels.")
    return Advice(settings, notes, "settings.yaml")


def _columns(export: Export, split: Dataset, width: int) -> Iterator[Columns]:
    if export.manifest.paired:
        for sides in pair_blocks(export, split):
            chosen, rejected = (block.transformers_columns(f"{n}_") for n, block in sides.items())
            yield chosen | rejected
    elif export.packed:
        yield from (_packed(b, width, export.manifest.pad_id) for b in row_blocks(export, split))
    else:
        yield from (block.transformers_columns() for block in row_blocks(export, split))


def _packed(block: Block, width: int, pad_id: int) -> Columns:
    """Padded rows, whose attention mask numbers the pieces from 1."""
    filled, (lengths, counts) = np.arange(width) < block.sizes[:, None], block.pieces
    small = np.int16 if width < 2**15 else np.int32

    def padded(values: Table, padding: int) -> Lists:
        rows = np.full(filled.shape, padding, values.dtype)
        rows[filled] = values
        return Lists(rows.ravel(), np.full(len(rows), width))

    ids, labels = block.ids_and_labels()
    numbers = np.arange(len(lengths)) - starts_of(counts).repeat(counts) + 1
    firsts = starts_of(lengths).astype(np.int32).repeat(lengths)
    positions = np.arange(len(firsts), dtype=np.int32) - firsts
    last_two = np.column_stack([block.sizes, np.full(len(counts), width)]).ravel()
    boundaries = np.insert(block.piece_starts().values, counts.cumsum().repeat(2), last_two)
    return {
        "input_ids": padded(ids.values, pad_id),
        "attention_mask": padded(numbers.astype(small).repeat(lengths), 0),
        "position_ids": padded(positions.astype(small), 0),
        "labels": padded(labels.values, NO_LOSS),
        # For models such as Qwen-VL, it computes positions anew, and restarts them only at these.
        "packing_params": {
            "sequence_boundaries": Lists(boundaries, counts + 2),
            "right_padding_length": width - block.sizes,
        },
    }
