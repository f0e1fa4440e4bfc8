"""Megatron-Bridge builds its datasets from the saved settings, and collates them."""

import runpy
import typing
from itertools import pairwise
from types import SimpleNamespace

import pytest
import typing_extensions
from export import samples
from export.trainers.common import skip_start_up

typing.override = typing_extensions.override  # all that it needs of Python 3.12
skip_start_up("megatron.bridge", "megatron.bridge.data", "megatron.bridge.data.builders")


@pytest.mark.parametrize("name", ["chats", "packed_chats", "text", "mixed"])
def test_targets_and_boundaries_reach_the_batch(exported, name):
    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetBuilder
    from megatron.core.tokenizers import MegatronTokenizer

    built, output = exported(name, "megatron-bridge")
    config = SimpleNamespace(model=SimpleNamespace(), train=SimpleNamespace())
    runpy.run_path(output / "settings.py", {"config": config})
    tokenizer = MegatronTokenizer.from_pretrained(
        str(output / "tokenizer"), {"library": "huggingface"}
    )
    *datasets, _ = GPTSFTDatasetBuilder(config.dataset, tokenizer).build()
    for split, dataset in zip(samples.SPLITS, datasets, strict=True):
        batch = dataset.collate_fn([dataset[n] for n in range(len(dataset))])
        targets = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
        rows = samples.rows(built, split)
        assert len(rows) == len(targets)
        for n, row in enumerate(rows):
            edges = batch["cu_seqlens_q"][n].tolist()[: len(row) + 1]
            found = [
                (batch["tokens"][n, a:b].tolist(), targets[n, a:b].tolist())
                for a, b in pairwise(edges)
            ]
            assert found == [(ids[:-1], labels[1:]) for ids, labels in row]
            assert (targets[n, edges[-1] :] == -100).all()
