"""Parquet for Hugging Face `datasets`, TRL and unsloth: unpadded rows, with `labels`."""

from collections.abc import Iterator

from tokenmill.dataset.reader import Dataset
from tokenmill.exporters.blocks import ListColumn, pair_blocks, row_blocks
from tokenmill.exporters.columns import SPLIT_NAMES, write_columns
from tokenmill.exporters.writer import ExportContext, TrainerAdvice

# Code for the user's `settings.py`, with which TRL trains on pairs that are already tokenized.
# It is never run here. PAD_ID is replaced by the dataset's padding id.
_PREFERENCE_SETTINGS = """
reward_options = {"max_length": None}  # for trl.RewardConfig
dpo_options = {"max_length": None, "remove_unused_columns": False}  # for trl.DPOConfig

class Collator(trl.trainer.dpo_trainer.DataCollatorForPreference):
    def torch_call(self, pairs):
        batch = super().torch_call([{**pair, "prompt_ids": []} for pair in pairs])
        labels = [pair[f"{side}_labels"] for side in ("chosen", "rejected") for pair in pairs]
        for mask, row in zip(batch["completion_mask"], labels):
            mask[: len(row)] = mask.new_tensor(row) != -100
        return batch

class DPOTrainer(trl.DPOTrainer):
    def __init__(self, *args, **options):
        super().__init__(*args, data_collator=Collator(pad_token_id=PAD_ID), **options)

    def _prepare_dataset(self, dataset, *_):
        return dataset
"""


def write_parquet(export: ExportContext) -> TrainerAdvice:
    """Write each split as Parquet files under `data/`, and return Python that sets up TRL.

    The rows are unpadded, with `input_ids`, `labels` and, if they are packed, `seq_lengths`.
    Preference pairs have ids and labels for each side, and get settings for reward models and DPO.
    """
    for name, split in export.nonempty_splits().items():
        # `datasets` finds the splits by these names.
        stem = f"data/{SPLIT_NAMES[name]}"
        write_columns(export, stem, "parquet", _column_blocks(export, split))
    load_line = f"data = datasets.load_dataset({str(export.output)!r})"
    if export.manifest.paired:
        return _preference_advice(load_line, export.manifest.pad_id)
    return _sft_advice(load_line, packed=export.packed)


def _preference_advice(load_line: str, pad_id: int) -> TrainerAdvice:
    """Return settings for TRL's reward and DPO trainers. `load_line` is code that loads `data`."""
    code = _PREFERENCE_SETTINGS.replace("PAD_ID", str(pad_id))
    settings = ["import datasets, trl.trainer.dpo_trainer", load_line, *code.splitlines()]
    notes = [
        "Both sides hold the prompt, as trl.RewardTrainer wants. For DPO, use the subclass in "
        "the settings: TRL's own always tokenizes."
    ]
    return TrainerAdvice(settings, notes, file="settings.py")


def _sft_advice(load_line: str, *, packed: bool) -> TrainerAdvice:
    """Return settings for TRL's `SFTTrainer`. `load_line` is code that loads `data`."""
    settings = [
        "import datasets, trl",
        load_line,
        "args = trl.SFTConfig(",
        '    dataset_kwargs={"skip_prepare_dataset": True},',
        "    max_length=None,",
        "    packing=False,",
    ]
    notes = []
    if packed:
        settings.append("    padding_free=True,")
        notes = [
            "padding_free is what keeps the documents in a row from attending to each other.",
            "unsloth turns it off for tokenized rows: for it, repack with --pack none.",
        ]
    settings.append(")")
    return TrainerAdvice(settings, notes, file="settings.py")


def _column_blocks(export: ExportContext, split: Dataset) -> Iterator[dict[str, ListColumn]]:
    """Yield the unpadded rows of `split` in batches, each a dict of TRL's columns by name.

    They are `input_ids`, `labels` and, if the rows are packed, `seq_lengths`. Preference pairs have
    `chosen_ids`, `chosen_labels`, `rejected_ids` and `rejected_labels` instead.
    """
    if export.manifest.paired:
        for sides in pair_blocks(export, split):
            columns = {}
            for side, block in sides.items():
                columns[f"{side}_ids"] = block.input_ids()
                columns[f"{side}_labels"] = block.labels()
            yield columns
    else:
        for block in row_blocks(export, split):
            yield block.trl_columns(packed=export.packed)
