"""`StreamingDataset` and LLM Foundry read the MDS export with the saved settings."""

import runpy
import sys

import pytest
import transformers
import yaml
from export import samples
from export.trainers.common import skip_start_up

skip_start_up("torchvision", "streaming", "llmfoundry", "llmfoundry.models", "llmfoundry.utils")
from streaming import base  # noqa: E402

# What the start-up of `streaming` would export, less its image datasets.
vars(sys.modules["streaming"]).update({name: getattr(base, name) for name in base.__all__})
COLUMNS = ("input_ids", "labels")


@pytest.mark.parametrize("name", ["chats", "packed_chats", "mixed"])
def test_rows(exported, name):
    built, output = exported(name, "mds")
    open_split = runpy.run_path(output / "settings.py")["open_split"]
    for split in samples.SPLITS:
        found = [
            samples.cut(row.get("seq_lengths", [33]), *(row[c].tolist() for c in COLUMNS))
            for row in open_split(split, batch_size=1)
        ]
        assert found == samples.rows(built, split)


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_llm_foundry(exported, name):
    from llmfoundry.data import build_text_dataloader

    built, output = exported(name, "mds")
    settings = yaml.safe_load((output / "settings.yaml").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "tokenizer")
    for split, key in zip(samples.SPLITS, ("train_loader", "eval_loader"), strict=True):
        assert settings[key].pop("name") == "text"
        loader = build_text_dataloader(tokenizer, 1, **settings[key] | {"num_workers": 1})
        found = {}
        for batch in loader.dataloader:
            assert batch["labels"].tolist() == batch["input_ids"].tolist()
            found[*batch["input_ids"][0].tolist()] = batch["sequence_id"][0].bincount().tolist()
        windows = zip(samples.windows(built, split), samples.rows(built, split), strict=False)
        assert found == {tuple(ids): [len(piece) for piece, _ in row] for ids, row in windows}
