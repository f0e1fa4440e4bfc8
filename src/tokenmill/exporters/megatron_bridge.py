"""Megatron-Bridge's packed Parquet for fine-tuning: `*.idx.parquet` in a folder for each split."""

import numpy as np

from tokenmill.exporters.blocks import Block, row_blocks
from tokenmill.exporters.columns import Columns, write_columns
from tokenmill.exporters.writer import Advice, Export


def write_megatron_bridge(export: Export) -> Advice:
    splits, seq_len = export.filled_splits(), export.manifest.seq_len
    for name, split in splits.items():
        blocks = map(_columns, row_blocks(export, split))
        write_columns(export, f"{name}/data", "idx.parquet", blocks)
    settings = [
        "from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig",
        "from megatron.bridge.data.packing import PackedSequenceSpecs",
        "config.dataset = GPTSFTDatasetConfig(",
        f"    dataset_root={export.quoted()},",
        f"    seq_length={seq_len},",
        "    enable_offline_packing=True,",
        "    offline_packing_specs=PackedSequenceSpecs(",
        f"        packed_sequence_size={seq_len},",
        *(f"        packed_{name}_data_path={export.quoted(name)}," for name in splits),
        "    ),",
        f"    do_validation={'val' in splits},",
        "    do_test=False,",
        ")",
        f"config.model.seq_length = {seq_len}",
        "config.train.micro_batch_size = 1",
    ]
    notes = ["Pieces are not padded to a multiple, as context parallelism would need."]
    if not export.packed:
        notes.append("A micro-batch is one row, so one sample. Repack with --pack best-fit.")
    return Advice(settings, notes, "settings.py")


def _columns(block: Block) -> Columns:
    # Its mask lines up with the targets. A piece's first token is off, so nothing crosses over.
    shifted = np.roll(block.mask, -1).view(np.int8)
    return {
        "input_ids": block.per_token(block.ids),
        "loss_mask": block.per_token(shifted),
        "seq_start_id": block.piece_starts(),
    }
