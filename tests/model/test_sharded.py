"""Two processes that share the weights must train as one process does with twice the batch."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import torchrun
from safetensors.torch import load_file
from tiny_families import make_family
from tiny_models import load, make_dataset, make_model, make_tokenizer

from tokenmill import TokenmillError, model
from tokenmill.model.sharding import require_own_optimizer

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("train_sharded.py")
# A large epsilon keeps Adam from magnifying the rounding errors of tiny gradients.
ADAM = {"adam_epsilon": 1e-3}
STEADY = {"steps": 3, "learning_rate": 1e-2, "lora_dropout": 0.0, "save_every": 2}
# Five rows do not fill the last batch, and leave the second process with a batch fewer.
STEADY["val_rows"] = 5
# What `accelerate launch --use_fsdp --fsdp_version 2` sets by default.
FSDP_LAUNCH = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
}
FSDP = {"trainer_option": ADAM | {"fsdp": True}}
# What `accelerate launch --use_deepspeed --zero_stage 3` sets by default.
ZERO3_LAUNCH = {
    "ACCELERATE_USE_DEEPSPEED": "true",
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT": "true",
}
AUTOMATIC = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ZERO3_CONFIG = {
    **dict.fromkeys([*AUTOMATIC, "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
ZERO3_CONFIG["zero_optimization"]["stage3_param_persistence_threshold"] = 0
ZERO3 = {"trainer_option": ADAM | {"deepspeed": ZERO3_CONFIG}}

# The model, its options in both runs, and what only the sharded run gets.
RUNS = {
    "fsdp-full-untied": ("untied", {"tune": "full"}, FSDP),
    "fsdp-full-untied-one-chunk": ("untied", {"tune": "full"}, FSDP | {"labels_per_chunk": 1000}),
    "fsdp-new-rows-tied": (
        "resized-tied",
        {"rows_learning_rate": 0.03},
        FSDP | {"interrupt_at": 2},
    ),
    "fsdp-new-rows-untied": ("resized-untied", {"gradient_checkpointing": True}, FSDP),
    "fsdp-only-rows-tied": ("resized-tied", {"tune": "rows"}, FSDP),
    "fsdp-embeddings-tied": ("resized-tied", {"tune": "embeddings"}, FSDP),
    "fsdp-hybrid": ("hybrid", {"accumulate": 2}, FSDP),
    "fsdp-bf16": ("resized-tied", {"precision": "bf16"}, FSDP),
    "launch-fsdp-full": ("resized-tied", {"tune": "full"}, {"environment": FSDP_LAUNCH}),
    "launch-fsdp-untrained-rows": (
        "untrained",
        {},
        {"environment": FSDP_LAUNCH, "interrupt_at": 2},
    ),
    "zero3-full-untied": ("untied", {"tune": "full"}, ZERO3),
    "zero3-new-rows-tied": (
        "resized-tied",
        {"rows_learning_rate": 0.03},
        ZERO3 | {"interrupt_at": 2},
    ),
    "zero3-embeddings-untied": ("resized-untied", {"tune": "embeddings"}, ZERO3),
    "zero3-hybrid": ("hybrid", {"accumulate": 2}, ZERO3),
    "zero3-bf16": ("resized-untied", {"precision": "bf16"}, ZERO3),
    "launch-zero3-untrained-rows": ("untrained", {}, {"environment": ZERO3_LAUNCH}),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Return the `model` and `dataset` for each kind of model in `RUNS`."""
    folder = tmp_path_factory.mktemp("sharded-inputs")
    tied = make_model(folder / "tied")
    make_model(folder / "untied", tied=False)
    make_family(folder / "hybrid", "lfm2")
    larger = make_tokenizer(folder / "larger", 270)
    for name in ("tied", "untied"):
        (folder / name / "LICENSE").write_text("A whole model must keep this file.")
        model.resize(folder / name, larger, folder / f"resized-{name}")
    untrained = load(tied)
    untrained.get_input_embeddings().weight.data[0] = 0
    untrained.save_pretrained(make_tokenizer(folder / "untrained", 256))

    data = make_dataset(folder / "data", tied)
    larger_data = make_dataset(folder / "larger-data", larger)
    return lambda name: {
        "model": str(folder / name),
        "dataset": str(larger_data if "resized" in name else data),
    }


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, inputs):
    """Return a function that gives a sharded run's folder. Each library starts torchrun once."""

    @cache
    def make_runs(library):
        folder = tmp_path_factory.mktemp("sharded")
        runs = []
        for name, (kind, options, sharding) in RUNS.items():
            own = {"output": str(folder / name), "batch_size": 2, "trainer_option": ADAM}
            if library in name:
                runs.append(inputs(kind) | STEADY | own | options | sharding)
        start_two_processes(runs, [deepspeed_folder()] if library == "zero3" else [])
        return folder

    return lambda name: make_runs("zero3" if "zero3" in name else "fsdp") / name


def deepspeed_folder():
    """Return where DeepSpeed is installed. Other tests must not see it, or they would import it."""
    folder = os.environ.get("TOKENMILL_TEST_DEEPSPEED")
    if not folder:
        pytest.skip("TOKENMILL_TEST_DEEPSPEED does not name a folder with DeepSpeed.")
    return folder


def start_two_processes(runs, libraries):
    paths = [str(SCRIPT.parents[1]), *libraries, *sys.path]
    done = subprocess.run(
        [*torchrun(2), SCRIPT, json.dumps(runs)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)},
    )
    assert done.returncode == 0, done.stderr


def weights(folder):
    saved = load_file(next(folder.glob("*model.safetensors")))
    return {name: tensor.float() for name, tensor in saved.items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_sharded_run_gives_the_unsharded_result(tmp_path, inputs, sharded, name):
    kind, options, sharding = RUNS[name]
    output = sharded(name)
    alone = model.train(
        **inputs(kind), output=tmp_path, batch_size=4, trainer_option=ADAM, **STEADY, **options
    )
    summary = json.loads((output / "training.json").read_text())["summary"]
    tolerance = 0.005 if options.get("precision") == "bf16" else 1e-4
    assert summary["train_loss"] == pytest.approx(alone.train_loss, abs=tolerance)
    assert summary["val_loss"] == pytest.approx(alone.val_loss, abs=tolerance)
    assert len(model.TorchDataset(inputs(kind)["dataset"], "val")) >= STEADY["val_rows"]
    assert summary["trained_parameters"] == alone.trained_parameters
    assert summary["untrained_tokens"] == alone.untrained_tokens
    assert summary["resumed_from_step"] == sharding.get("interrupt_at", 0)
    torch.testing.assert_close(weights(output), weights(tmp_path), atol=tolerance, rtol=0)
    if options.get("tune") == "full":
        # If the gathered weights did not fit the base's folder, they would be saved alone.
        assert (output / "LICENSE").exists()


def test_distill_refuses_to_shard(tmp_path, inputs, monkeypatch):
    corpus = tmp_path / "letters.txt"
    corpus.write_text("aa ae ai am\n" * 200)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(TokenmillError, match="Start it without FSDP"):
        model.distill(inputs("resized-tied")["model"], output=tmp_path / "out", on=corpus)


def test_a_learning_rate_that_deepspeed_would_ignore_is_refused():
    plugin = SimpleNamespace(deepspeed_config=ZERO3_CONFIG | {"optimizer": {"type": "AdamW"}})
    with pytest.raises(TokenmillError, match='Remove "optimizer"'):
        require_own_optimizer(SimpleNamespace(deepspeed_plugin=plugin))
