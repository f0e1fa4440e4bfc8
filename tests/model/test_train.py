import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from helpers import torchrun, write_jsonl
from safetensors.torch import load_file
from tiny_models import (
    EXPERTS,
    Interrupt,
    load,
    make_dataset,
    make_model,
    make_multimodal_model,
    make_tokenizer,
)

import tokenmill
from tokenmill import model
from tokenmill.core.errors import TokenmillError
from tokenmill.model import memory

STEADY = {"steps": 4, "learning_rate": 1e-2, "lora_dropout": 0.0}


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


@pytest.mark.parametrize("batch_size", [2, 16])
def test_loss_is_that_of_each_answer_alone(tmp_path, base, batch_size):
    pairs = ({"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(40))
    data = tmp_path / "data"
    options = {"seq_len": 48, "pack": "best-fit", "val": 0.4, "workers": 1}
    tokenmill.sft([write_jsonl(tmp_path / "sums.jsonl", pairs)], base, data, **options)

    done = model.train(base, data, tmp_path / "out", batch_size=batch_size, **STEADY)

    network, losses, rows = load(base), [], tokenmill.open_dataset(data, "val")
    for row in (rows[index] for index in range(len(rows))):
        ends = np.cumsum(row.lengths)
        for start, end in zip(ends - row.lengths, ends, strict=True):
            ids = torch.tensor(row.ids[start:end].tolist())
            logits = network(input_ids=ids[None]).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
            losses += each[row.loss_mask[start + 1 : end].tolist()].tolist()
    assert len(rows[0].lengths) > 1 and not rows[0].loss_mask[:5].any()
    assert done.val_loss_before == pytest.approx(np.mean(losses), abs=1e-4)
    assert done.val_loss < done.val_loss_before
    assert ElementTree.parse(tmp_path / "out" / "loss.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    "options", [{"batch_size": 2, "accumulate": 2}, {"gradient_checkpointing": True}]
)
def test_ways_to_save_memory_give_the_same_weights(tmp_path, base, dataset, options):
    model.train(base, dataset, tmp_path / "plain", **STEADY)
    model.train(base, dataset, tmp_path / "other", **STEADY, **options)
    torch.testing.assert_close(
        weights(tmp_path / "other"), weights(tmp_path / "plain"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("tune", ["lora", "embeddings", "full"])
def test_bf16_learns_and_keeps_what_it_trains_in_32_bits(tmp_path, base, dataset, tune):
    done = model.train(base, dataset, tmp_path / "out", tune=tune, precision="bf16", **STEADY)
    assert done.val_loss < done.val_loss_before - 0.1
    assert {tensor.dtype for tensor in weights(tmp_path / "out").values()} == {torch.float32}


@pytest.mark.parametrize("tune", ["lora", pytest.param("full", marks=pytest.mark.slow)])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, base, tune):
    model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "wide")
    inputs = (tmp_path / "wide", make_dataset(tmp_path / "data", tmp_path / "more"))
    options = {"tune": tune, "steps": 9, "save_every": 2, "learning_rate": 1e-2, "batch_size": 12}
    whole = model.train(*inputs, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        model.train(*inputs, tmp_path / "out", callbacks=[Interrupt(7)], **options)
    # As a kill in the middle of the last save leaves it.
    (tmp_path / "out/checkpoints/checkpoint-6/trainer_state.json").write_text('{"glob')

    resumed = model.train(*inputs, tmp_path / "out", **options)

    assert (resumed.resumed_from_step, resumed.steps) == (4, 9)
    assert (resumed.val_loss_before, resumed.val_loss) == (whole.val_loss_before, whole.val_loss)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"))
    assert not (tmp_path / "out" / "checkpoints").exists()


def test_a_finished_run_stays_and_another_needs_overwrite(tmp_path, base, dataset):
    out = tmp_path / "out"
    first = model.train(base, dataset, out, **STEADY)
    (out / "README.md").write_text("My model")
    (out / "loss.svg").unlink()
    swept = STEADY | {
        "learning_rate": np.float64(1e-2),
        "callbacks": [Interrupt(0, AssertionError)],
    }
    for overwrite in (False, True):
        assert model.train(base, dataset, out, overwrite=overwrite, **swept) == first
    with pytest.raises(TokenmillError, match=r'--tune was "lora".*--overwrite'):
        model.train(base, dataset, out, tune="full", **STEADY)
    with pytest.raises(TokenmillError, match="--dataset has changed"):
        model.train(base, make_dataset(tmp_path / "other", base, seed=1), out, **STEADY)
    with pytest.raises(TokenmillError, match="--model has changed"):
        model.train(make_model(tmp_path / "untied", tied=False), dataset, out, **STEADY)
    model.train(base, dataset, out, tune="full", overwrite=True, **STEADY)
    assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]


def test_a_template_in_the_way_is_named_before_training(tmp_path, base, dataset):
    chatty = shutil.copytree(base, tmp_path / "chatty")
    (tmp_path / "out").mkdir()
    for folder in (chatty, tmp_path / "out"):
        (folder / "chat_template.jinja").write_text(folder.name)
    with pytest.raises(TokenmillError, match=r"chat_template\.jinja is not tokenmill's"):
        model.train(
            chatty,
            dataset,
            tmp_path / "out",
            overwrite=True,
            callbacks=[Interrupt(0, AssertionError)],
        )


def test_an_epoch_sees_every_row_once(tmp_path, base):
    data = make_dataset(tmp_path / "data", base, val=0)
    done = model.train(base, data, tmp_path / "out", batch_size=3, accumulate=2)
    assert done.steps == -(-len(tokenmill.open_dataset(data, "train")) // 6)
    assert done.val_loss is None


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_model, make_multimodal_model])
def test_two_processes_train_as_one_with_twice_the_batch(tmp_path, dataset, make):
    base = make(tmp_path / "base")
    alone = model.train(base, dataset, tmp_path / "one", batch_size=4, **STEADY)
    launch = [*torchrun(2), "-m", "tokenmill", "model", "train", base, dataset]
    options = "--batch-size 2 --steps 4 --learning-rate 1e-2 --lora-dropout 0 --save-every 2 --json"
    done = subprocess.run(
        [*launch, "-o", tmp_path / "two", *options.split()],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert summary["processes"] == 2
    assert summary["val_loss_before"] == pytest.approx(alone.val_loss_before, abs=1e-5)
    assert summary["train_loss"] == pytest.approx(alone.train_loss, abs=1e-3)
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("family", "warns"), [("llama", False), ("mamba", True)])
def test_a_model_that_mixes_documents_is_warned_of(tmp_path, dataset, caplog, family, warns):
    base = make_model(tmp_path / "base", family=family)
    model.train(base, dataset, tmp_path / "out", tune="full", steps=1, val_rows=0)
    assert ("attend to those before it" in caplog.text) == warns


def test_overwrite_does_not_resume_another_runs_checkpoint(tmp_path, base, dataset):
    stop = [Interrupt(3, torch.OutOfMemoryError)]
    with pytest.raises(TokenmillError, match="--gradient-checkpointing"):
        model.train(base, dataset, tmp_path, save_every=2, callbacks=stop, **STEADY)
    with pytest.raises(TokenmillError, match=r"--seed was 0.*--overwrite"):
        model.train(base, dataset, tmp_path, seed=1, **STEADY)
    with pytest.raises(TokenmillError, match="both input and output"):
        model.merge(tmp_path / "checkpoints/checkpoint-2", tmp_path, overwrite=True)
    done = model.train(base, dataset, tmp_path, seed=1, overwrite=True, **STEADY)
    assert done.resumed_from_step == 0
    assert done.val_loss < done.val_loss_before


def test_a_run_that_diverges_stops_without_a_result(tmp_path, base, dataset):
    with pytest.raises(TokenmillError, match="Lower --learning-rate"):
        model.train(base, dataset, tmp_path / "out", tune="full", steps=5, learning_rate=1e30)
    assert not list((tmp_path / "out").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"tokens": 260}, {}, "made with another tokenizer"),
        ({"context": 16}, {}, "repack DATASET -o DIR --seq-len 16"),
        ({"rows": 200}, {}, "200 embedding rows for 256 tokens"),
        ({}, {"tune": "rows"}, "this model has none"),
        ({}, {"batch_size": 0}, "--batch-size must be at least 1"),
        ({}, {"rows_learning_rate": 1e-2}, "also trains the embeddings of new tokens"),
        ({}, {"trainer_option": {"max_steps": 3}}, "use --steps"),
        ({}, {"trainer_option": {"max_grad_nrom": 3}}, "Did you mean max_grad_norm"),
        ({}, {"trainer_option": {"optim": "best"}}, "refuses a --trainer-option: best"),
        ({}, {"precision": "fp8"}, "--precision must be one of"),
    ],
)
def test_refusals_come_before_any_output(tmp_path, dataset, made, options, message):
    with pytest.raises(TokenmillError, match=message):
        model.train(make_model(tmp_path / "base", **made), dataset, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_missing_weights_are_noticed_and_trained_again(tmp_path, base, dataset, caplog):
    model.train(base, dataset, tmp_path / "out", **STEADY)
    whole = weights(tmp_path / "out")
    (tmp_path / "out/adapter_model.safetensors").unlink()
    model.train(base, dataset, tmp_path / "out", **STEADY)
    assert "adapter_model.safetensors is missing" in caplog.text
    torch.testing.assert_close(weights(tmp_path / "out"), whole)


def test_the_users_checkpoints_and_card_outlive_a_run(tmp_path, base, dataset):
    mine = [tmp_path / "out/checkpoints/checkpoint-2/optimizer.pt", tmp_path / "out/README.md"]
    mine[0].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    model.train(base, dataset, tmp_path / "out", save_every=2, overwrite=True, **STEADY)
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_trained_model_is_served_with_the_template_and_the_stop_that_it_learnt(tmp_path):
    base = make_model(tmp_path / "base", rows=258)
    (base / "added_tokens.json").write_text('{"<|stop|>": 256}')
    (tmp_path / "template").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    tokenmill.sft(
        source, base, tmp_path / "data", template=tmp_path / "template", seq_len=32, val=0
    )
    model.train(base, tmp_path / "data", tmp_path / "adapter", steps=1)
    model.merge(tmp_path / "adapter", tmp_path / "merged")
    [document] = tokenmill.open_dataset(tmp_path / "data").documents()
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert served.apply_chat_template(chat)["input_ids"] == document.ids.tolist()
    assert (served.eos_token_id, load(tmp_path / "merged").generation_config.eos_token_id) == (
        256,
        [0, 256],
    )


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, optimizer, **_):
        self.args, self.groups = args, [dict(group) for group in optimizer.param_groups]
        self.recomputes = model.is_gradient_checkpointing


def test_other_arguments_reach_the_trainer_and_decide_the_run(tmp_path, base, dataset):
    def train(**given):
        options = {"trainer_option": given, "callbacks": [watch], **STEADY}
        return model.train(base, dataset, tmp_path / "out", **options)

    watch = Watch()
    first = train(lr_scheduler_type="constant", adam_beta2=0.9)
    assert (watch.groups[0]["lr"], watch.groups[0]["betas"][1]) == (1e-2, 0.9)
    assert train(adam_beta2=0.9, lr_scheduler_type="constant", run_name="again") == first
    with pytest.raises(TokenmillError, match="--trainer-option was"):
        train(adam_beta2=0.8)


def test_new_rows_have_a_rate_of_their_own(tmp_path, base):
    wide = model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "wide").output
    data, rates = (
        make_dataset(tmp_path / "data", wide),
        {"learning_rate": 1e-4, "rows_learning_rate": 0.1},
    )
    model.train(wide, data, tmp_path / "out", steps=1, batch_size=32, **rates)
    # Adam's first step moves each weight by the rate.
    trained = weights(tmp_path / "out")
    [rows] = [
        value for name, value in trained.items() if "embed_tokens.token_adapter.trainable" in name
    ]
    assert (rows - load(wide).lm_head.weight[256:]).abs().max().item() == pytest.approx(
        0.1, rel=0.01
    )
    largest = max(value.abs().max().item() for name, value in trained.items() if "lora_B" in name)
    assert largest == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize(
    ("available", "options", "on"),
    [(2**30, {}, False), (2**19, {}, True), (2**19, {"gradient_checkpointing": False}, False)],
)
def test_a_step_that_would_not_fit_is_recomputed(
    tmp_path, base, dataset, monkeypatch, available, options, on
):
    monkeypatch.setattr(memory, "device_bytes", lambda device: available)
    model.train(
        base,
        dataset,
        tmp_path,
        steps=1,
        val_rows=0,
        trainer_option=options,
        callbacks=[watch := Watch()],
    )
    assert watch.recomputes == on


@pytest.mark.parametrize("kind", ["experts", "multimodal"])
def test_mixtures_and_multimodal_models_train_their_language_model(tmp_path, dataset, kind):
    if kind == "experts":
        base = make_model(tmp_path / "base", family="qwen3_moe", settings=EXPERTS)
    else:
        base = make_multimodal_model(tmp_path / "base")
    done = model.train(base, dataset, tmp_path / "out", steps=2, learning_rate=1e-2, batch_size=32)
    assert done.val_loss < done.val_loss_before
    assert all(each.any() for each in weights(tmp_path / "out").values())  # None was left unused.
    assert model.evaluate(done.output, dataset).loss == pytest.approx(done.val_loss, abs=1e-4)


@pytest.mark.parametrize(("steps", "first_rate"), [(19, 1e-2), (20, 0)])
def test_a_short_run_has_the_documented_warmup_and_final_loss(
    tmp_path, base, dataset, steps, first_rate
):
    options = STEADY | {"steps": steps, "batch_size": 1, "val_rows": 0}
    done = model.train(base, dataset, tmp_path, **options)
    history = json.loads((tmp_path / "training.json").read_text())["history"]
    logged = [entry for entry in history if "loss" in entry]
    assert logged[0]["learning_rate"] == first_rate
    mean = np.mean([entry["loss"] for entry in logged[-2:]])
    assert f"Mean training loss over the last tenth of the run: {mean:.4f}" in done.describe()
