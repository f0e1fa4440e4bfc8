"""Parquet for Hugging Face `datasets`, TRL and unsloth: unpadded rows, with `labels`."""

from collections.abc import Iterator

from tokenmill.dataset.reader import Dataset
from tokenmill.exporters.blocks import Lists, pair_blocks, row_blocks
from tokenmill.exporters.columns import SPLIT_NAMES, write_columns
from tokenmill.exporters.writer import Advice, Export

_FOR_PAIRS = """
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


def write_parquet(export: Export) -> Advice:
    for name, split in export.filled_splits().items():
        # `datasets` finds the splits by these names.
        write_columns(export, f"data/{SPLIT_NAMES[name]}", "parquet", _columns(export, split))
    load = f"data = datasets.load_dataset({str(export.output)!r})"
    if export.manifest.paired:
        code = _FOR_PAIRS.replace("PAD_ID", str(export.manifest.pad_id))
        note = (
            "Both sides hold the prompt, as trl.RewardTrainer wants. For DPO, use the subclass in "
            "the settings: TRL's own always tokenizes."
        )
        settings = ["import datasets, trl.trainer.dpo_trainer", load, *code.splitlines()]
        return Advice(settings, [note], "settings.py")
    settings = [
        "import datasets, trl",
        load,
        "args = trl.SFTConfig(",
        '    dataset_kwargs={"skip_prepare_dataset": True},',
        "    max_length=None,",
        "    packing=False,",
        *(["    padding_free=True,"] if export.packed else []),
        ")",
    ]
    notes = [
        "padding_free is what keeps the documents in a row from attending to each other.",
        "unsloth turns it off for tokenized rows: for it, repack with --pack none.",
    ]
    return Advice(settings, notes if export.packed else [], "settings.py")


def _columns(export: Export, split: Dataset) -> Iterator[dict[str, Lists]]:
    if not export.manifest.paired:
        yield from (block.trl_columns(packed=export.packed) for block in row_blocks(export, split))
        return
    for sides in pair_blocks(export, split):
        columns = {}
        for side, block in sides.items():
            columns[f"{side}_ids"], columns[f"{side}_labels"] = block.ids_and_labels()
        yield columns
