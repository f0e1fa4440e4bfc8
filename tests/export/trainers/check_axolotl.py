"""axolotl trains on its export with the saved settings."""

import pytest
import yaml
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.train import train
from export import samples
from export.trainers import common

TRAINING = {
    "base_model": "model",
    "output_dir": "run",
    "bf16": False,
    "optimizer": "adamw_torch",
    "learning_rate": 1e-4,
    "num_epochs": 4,  # its packer estimates the length of one, and may leave out the last row
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
}


def with_labels(found):
    """It drops a sample that has none, and its padding looks like one."""
    return [(ids, labels) for ids, labels in found if max(labels) >= 0]


@pytest.mark.parametrize("name", ["chats", "packed_chats", "mixed"])
def test_fine_tuning(exported, steps, name, tmp_path):
    built, output = exported(name, "axolotl")
    network = common.save_model(tmp_path / "model", output)
    settings = (output / "settings.yaml").read_text()
    (tmp_path / "run.yaml").write_text(settings + yaml.safe_dump(TRAINING))
    config = load_cfg(str(tmp_path / "run.yaml"))
    data = load_datasets(cfg=config)
    held_out = [(row["input_ids"], row["labels"]) for row in data.eval_dataset]
    assert sorted(held_out) == sorted(with_labels(samples.documents(built, "val")))
    train(cfg=config, dataset_meta=data)
    expected = with_labels(samples.documents(built))

    def unpack(batch):
        return with_labels(common.samples_in(batch))

    common.check_fine_tuning(steps, network, expected, unpack, once=False)
    assert any(len(unpack(batch)) > 1 for batch, _, _ in steps) == (name != "chats")
