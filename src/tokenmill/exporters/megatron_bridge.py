"""Megatron-Bridge's packed Parquet files for fine-tuning."""

import numpy as np

from tokenmill.exporters.blocks import RowBlock, row_blocks
from tokenmill.exporters.columns import Columns, write_columns
from tokenmill.exporters.writer import ExportContext, TrainerAdvice


def write_megatron_bridge(export: ExportContext) -> TrainerAdvice:
    """Write a folder of `*.idx.parquet` files for each split, and return settings in Python.

    The files have the dataset's rows without padding, in the columns `input_ids`, `loss_mask` and
    `seq_start_id`. The mask says whether the next token is trained. An empty split gets no folder.
    """
    splits = export.nonempty_splits()
    for name, split in splits.items():
        blocks = map(_packed_columns, row_blocks(export, split))
        write_columns(export, f"{name}/data", "idx.parquet", blocks)

    seq_len = export.manifest.seq_len
    settings = [
        "from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig",
        "from megatron.bridge.data.packing import PackedSequenceSpecs",
        "config.dataset = GPTSFTDatasetConfig(",
        f"    dataset_root={export.quoted_path()},",
        f"    seq_length={seq_len},",
        "    enable_offline_packing=True,",
        "    offline_packing_specs=PackedSequenceSpecs(",
        f"        packed_sequence_size={seq_len},",
        *(f"        packed_{name}_data_path={export.quoted_path(name)}," for name in splits),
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
    return TrainerAdvice(settings, notes, file="settings.py")


def _packed_columns(block: RowBlock) -> Columns:
    """Return Megatron-Bridge's columns `input_ids`, `loss_mask` and `seq_start_id` for some rows.

    `seq_start_id` has the offset at which each document starts in its row. `loss_mask` is shifted
    left by one token, so that it says whether the next token is trained.
    """
    # A piece's first token is never trained, so the shift carries no loss into the piece before.
    target_mask = np.roll(block.loss_mask, -1).view(np.int8)
    return {
        "input_ids": block.input_ids(),
        "loss_mask": block.token_column(target_mask),
        "seq_start_id": block.piece_starts(),
    }
