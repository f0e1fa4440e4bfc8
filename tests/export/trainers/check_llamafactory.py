"""LLaMA-Factory trains on its export with the saved settings."""

import datasets
import pytest
import torch
import transformers
import yaml
from export import samples
from export.trainers import common

common.skip_start_up("torchaudio")

TRAINING = {
    "model_name_or_path": "model",
    "finetuning_type": "full",
    "do_train": True,
    "do_eval": True,
    "output_dir": "run",
    "use_cpu": True,
    "report_to": "none",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "save_strategy": "no",
}


def train(output, **options):
    from llamafactory.train.tuner import run_exp

    run_exp(yaml.safe_load((output / "settings.yaml").read_text()) | TRAINING | options)


@pytest.mark.parametrize("name", ["chats", "packed_chats", "text", "mixed"])
def test_fine_tuning(exported, steps, name, tmp_path):
    built, output = exported(name, "llamafactory")
    network = common.save_model(tmp_path / "model", output)
    train(output)
    common.check_fine_tuning(steps, network, samples.pieces(built))


@pytest.mark.parametrize("rotary_axes", [1, 3])
def test_flash_attention_is_given_positions_that_restart(exported, rotary_axes):
    """The collator alone, since the kernel needs a GPU. Qwen-VL's positions have three axes."""
    from llamafactory.data import TEMPLATES, SFTDataCollatorWith4DAttentionMask

    built, output = exported("packed_chats", "llamafactory")
    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "tokenizer", pad_token="<eos>")
    with torch.device("meta"):
        vision = transformers.Qwen2VLForConditionalGeneration(transformers.Qwen2VLConfig())
    collate = SFTDataCollatorWith4DAttentionMask(
        tokenizer,
        model=vision if rotary_axes == 3 else None,
        template=TEMPLATES["empty"],
        pad_to_multiple_of=8,
        neat_packing=True,
        block_diag_attn=True,
        attn_implementation="flash_attention_2",
    )
    found = []
    for row in datasets.load_from_disk(output)["train"]:
        batch = collate([row])
        positions = batch["position_ids"][0] if rotary_axes == 3 else batch["position_ids"]
        found.append(common.samples_in({**batch, "position_ids": positions}))
    assert found == samples.rows(built)


def test_dpo(exported, steps, tmp_path):
    built, output = exported("pairs", "llamafactory")
    network = common.save_model(tmp_path / "model", output)
    reference = common.save_model(tmp_path / "reference", output, seed=1)
    train(output, ref_model="reference")
    score = common.dpo_score(network, reference)
    common.check_pairs(steps, samples.pairs(built), common.samples_in, score)


def test_reward(exported, steps, tmp_path):
    built, output = exported("pairs", "llamafactory")
    common.save_model(tmp_path / "model", output)
    train(output, stage="rm")
    _, network, _ = steps[0]

    def score(side):
        _, _, values = network(input_ids=torch.tensor([side[0]]))
        return values[0, -1]

    common.check_pairs(steps, samples.pairs(built), common.samples_in, score)
