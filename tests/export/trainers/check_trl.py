"""TRL trains on the Parquet export with the saved settings."""

import runpy
from functools import partial

import pytest
import torch
import transformers
import trl
from export import samples
from export.trainers import common

TRAINING = {
    "output_dir": "run",
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "save_strategy": "no",
}


def train(trainer, data, **options):
    assert set(data) == {"train", "validation"}
    made = trainer("model", train_dataset=data["train"], eval_dataset=data["validation"], **options)
    made.train()
    assert made.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize("name", ["chats", "packed_chats", "text", "mixed"])
def test_fine_tuning(exported, steps, name, monkeypatch, tmp_path):
    built, output = exported(name, "parquet")
    network = common.save_model(tmp_path / "model", output)
    with monkeypatch.context() as patch:
        patch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, **TRAINING))
        settings = runpy.run_path(output / "settings.py")
    train(trl.SFTTrainer, settings["data"], args=settings["args"])
    common.check_fine_tuning(steps, network, samples.pieces(built))


def test_dpo(exported, steps, tmp_path):
    built, output = exported("pairs", "parquet")
    network = common.save_model(tmp_path / "model", output)
    # With the model as its own reference, the first loss would be log 2 whatever the rows.
    reference = common.save_model(tmp_path / "reference", output, seed=1)
    settings = runpy.run_path(output / "settings.py")
    args = trl.DPOConfig(**TRAINING, **settings["dpo_options"])
    train(settings["DPOTrainer"], settings["data"], args=args, ref_model=reference)

    def unpack(batch):
        labels = torch.where(batch["completion_mask"].bool(), batch["input_ids"], -100)
        return common.samples_in({**batch, "labels": labels})

    common.check_pairs(steps, samples.pairs(built), unpack, common.dpo_score(network, reference))


def test_reward(exported, steps, tmp_path):
    built, output = exported("pairs", "parquet")
    common.save_model(tmp_path / "model", output)
    settings = runpy.run_path(output / "settings.py")
    args = trl.RewardConfig(**TRAINING, **settings["reward_options"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("model", pad_token="<unk>")
    train(trl.RewardTrainer, settings["data"], args=args, processing_class=tokenizer)

    def unpack(batch):
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        return [ids[mask.bool()].tolist() for ids, mask in rows]

    expected = [(chosen, rejected) for (chosen, _), (rejected, _) in samples.pairs(built)]
    _, network, _ = steps[0]
    common.check_pairs(
        steps, expected, unpack, lambda ids: network(input_ids=torch.tensor([ids])).logits[0, 0]
    )
