"""A model that a command writes keeps everything of its base that did not have to change."""

import json
import os
import shutil
import stat

import peft
import pytest
import torch
import transformers
from conformance import (
    BASE_IDS,
    MIXED_IDS,
    TRAINING,
    Witness,
    assert_same_logits,
    changed_settings,
    logits_of,
)
from helpers import slow
from safetensors.torch import load_file, save_file
from tiny_families import make_family
from tiny_models import Interrupt, load, make_model, make_network, make_tokenizer

from tokenmill import TokenmillError, model
from tokenmill.model.stored.weight_files import WeightFiles

OTHER_FILES = {
    "preprocessor_config.json": '{"image_processor_type": "Gemma3ImageProcessor"}',
    "processor_config.json": '{"image_seq_length": 4}',
    "LICENSE": "Some terms.",
    "assets/notes.txt": "Some notes.",
}


def tensors_in(folder):
    """Return all of a folder's stored tensors, by name."""
    files = sorted(folder.glob("model*.safetensors"))
    return {name: value for file in files for name, value in load_file(file).items()}


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    stored = {name: value.clone() for name, value in load_file(path).items()}
    save_file(stored | tensors, path, {"format": "pt"})


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def write_every_kind(base, folder, inputs):
    """Run each command that writes a whole model, and return their folders in `folder`."""
    resized, distilled, merged, full = (folder / name for name in ("r", "d", "m", "f"))
    model.resize(base, inputs.tokenizer, resized)
    model.distill(resized, inputs.text, distilled, steps=1, seq_len=8)
    model.train(distilled, inputs.dataset, folder / "adapter", **TRAINING)
    model.merge(folder / "adapter", merged)
    model.train(distilled, inputs.dataset, full, tune="full", **TRAINING)
    return [resized, distilled, merged, full]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tower"), [("qwen3_5", "visual"), ("gemma3", "vision_tower")])
def test_towers_unloaded_tensors_and_processor_files_stay(tmp_path, inputs, family, tower):
    base = make_family(tmp_path / "base", family)
    add_tensors(base, {"mtp.fc.weight": torch.randn(32, 64), "mtp.norm.weight": torch.randn(32)})
    for name, text in OTHER_FILES.items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)
    before = tensors_in(base)
    untouched = [name for name in before if tower in name or name.startswith("mtp.")]
    assert len(untouched) > 10

    for folder in write_every_kind(base, tmp_path, inputs):
        after = tensors_in(folder)
        assert after.keys() == before.keys()
        assert all(after[name].equal(before[name]) for name in untouched)
        assert {name: (folder / name).read_text() for name in OTHER_FILES} == OTHER_FILES
        assert read_config(folder)["architectures"] == read_config(base)["architectures"]


def test_a_config_in_the_form_of_transformers_4_stays_in_it(tmp_path, inputs):
    """Version 4 reads `rope_theta` only at the top level, and otherwise uses 10,000."""
    base = make_model(tmp_path / "base")
    config = read_config(base)
    del config["rope_parameters"]
    config["torch_dtype"] = config.pop("dtype")
    config |= {"rope_theta": 500000.0, "transformers_version": "4.43.0", "a_servers_key": [1]}
    (base / "config.json").write_text(json.dumps(config))

    for folder in write_every_kind(base, tmp_path, inputs):
        assert read_config(folder) == config | {"vocab_size": 264, "tokenmill_first_new_row": 256}


@pytest.mark.parametrize("umask", [0o022, *slow(0o007)])
def test_every_file_has_the_users_umask(tmp_path, inputs, umask):
    base = make_model(tmp_path / "base")
    previous = os.umask(umask)
    try:
        folders = write_every_kind(base, tmp_path, inputs)
        with pytest.raises(KeyboardInterrupt):
            options = {"save_every": 1, "callbacks": [Interrupt(1)]}
            model.train(folders[0], inputs.dataset, tmp_path / "cut", **options)
    finally:
        os.umask(previous)
    for folder in [*folders, tmp_path / "adapter", tmp_path / "cut/checkpoints/checkpoint-1"]:
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir() if path.is_file()}
        assert modes == {0o666 & ~umask}, folder


def test_only_the_shards_with_token_rows_are_rewritten_and_no_layer_is_read(
    tmp_path, inputs, monkeypatch
):
    base = make_tokenizer(tmp_path / "base", 256)
    make_network(tied=False).bfloat16().save_pretrained(base, max_shard_size="17KB")
    read = WeightFiles.read
    matrices_read = set()

    def recording_read(self, name):
        if len(self.tensors[name].shape) > 1:
            matrices_read.add(name)
        return read(self, name)

    monkeypatch.setattr(WeightFiles, "read", recording_read)
    model.resize(base, inputs.tokenizer, tmp_path / "out")

    assert matrices_read == {"model.embed_tokens.weight", "lm_head.weight"}
    old, new = (
        json.loads((folder / "model.safetensors.index.json").read_bytes())
        for folder in (base, tmp_path / "out")
    )
    assert new["weight_map"] == old["weight_map"]
    after = tensors_in(tmp_path / "out")
    assert new["metadata"]["total_size"] == sum(each.nbytes for each in after.values())
    assert {each.dtype for each in after.values()} == {torch.bfloat16}
    shards = set(old["weight_map"].values())
    rewritten = {
        name
        for name in shards
        if (base / name).read_bytes() != (tmp_path / "out" / name).read_bytes()
    }
    assert rewritten == {old["weight_map"][name] for name in matrices_read} < shards
    assert len(load(tmp_path / "out").lm_head.weight) == 264


def test_pytorch_weights_become_safetensors_and_stale_copies_are_left_out(tmp_path, inputs, caplog):
    base = make_model(tmp_path / "base")
    expected = logits_of(load(base), BASE_IDS)
    torch.save(make_network().state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    (base / "original").mkdir()
    (base / "original/consolidated.00.pth").write_text("old")
    (base / "tf_model.h5").write_text("old")

    with caplog.at_level("INFO", "tokenmill"):
        model.resize(base, inputs.tokenizer, tmp_path / "out")

    assert_same_logits(logits_of(load(tmp_path / "out"), BASE_IDS)[..., :256], expected)
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written.isdisjoint({"pytorch_model.bin", "original", "tf_model.h5"})
    assert "original, tf_model.h5" in caplog.text


def test_the_embeddings_of_a_layer_for_multi_token_prediction_grow_too(tmp_path, inputs):
    """DeepSeek V3 and GLM store that layer after the last, with its own embeddings and head."""
    base = make_model(tmp_path / "base", tied=False)
    copies = {
        "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
        "model.layers.2.shared_head.head.weight": "lm_head.weight",
    }
    add_tensors(base, {copy: tensors_in(base)[name].clone() for copy, name in copies.items()})
    model.resize(base, inputs.tokenizer, tmp_path / "out")
    after = tensors_in(tmp_path / "out")
    assert all(after[copy].equal(after[name]) for copy, name in copies.items())


MASK = torch.ones(1, 1, 8, 8).tril()
MASK_VALUE = torch.tensor(-1e4)
STALE_BUFFERS = {
    "gpt2": {"h.0.attn.bias": MASK, "h.0.attn.masked_bias": MASK_VALUE},
    "gpt_neo": {
        "transformer.h.0.attn.attention.bias": MASK.bool(),
        "transformer.h.0.attn.attention.masked_bias": MASK_VALUE,
    },
    "gpt_neox": {
        "gpt_neox.layers.0.attention.bias": MASK.bool(),
        "gpt_neox.layers.0.attention.masked_bias": MASK_VALUE,
        "gpt_neox.layers.0.attention.rotary_emb.inv_freq": torch.ones(4),
    },
    "gptj": {"transformer.h.0.attn.bias": MASK.bool()},
    "codegen": {"transformer.h.0.attn.causal_mask": MASK.byte()},
    "llama": {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    "bert": {"bert.embeddings.position_ids": torch.arange(8)[None]},
}


@pytest.mark.parametrize("family", STALE_BUFFERS)
def test_stale_buffers_are_left_out_but_unused_weights_are_not(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    # transformers' pattern for GPT-2's masks, `attn.bias`, matches the first two names too.
    unused = ("mtp.attn.bias", "mtp.attn.c_attn.bias", "mtp.norm.weight")
    add_tensors(base, {name: torch.randn(32) for name in unused})
    weight_names = tensors_in(base).keys()
    add_tensors(base, {name: value.clone() for name, value in STALE_BUFFERS[family].items()})

    model.resize(base, inputs.tokenizer, tmp_path / "out")

    assert tensors_in(tmp_path / "out").keys() == weight_names


def test_a_stale_buffer_leaves_an_otherwise_unchanged_shard_and_the_index(tmp_path, inputs):
    base = make_tokenizer(tmp_path / "base", 256)
    network = make_network()
    weight_names = network.state_dict().keys() - {"lm_head.weight"}
    network.model.layers[1].self_attn.rotary_emb = rotary = torch.nn.Module()
    rotary.register_buffer("inv_freq", torch.ones(4))
    network.save_pretrained(base, max_shard_size="17KB")
    assert any("inv_freq" in name for name in tensors_in(base))

    model.resize(base, inputs.tokenizer, tmp_path / "out")

    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_bytes())
    after = tensors_in(tmp_path / "out")
    assert index["weight_map"].keys() == after.keys()
    assert after.keys() - {"lm_head.weight"} == weight_names


def test_a_16_bit_merge_keeps_the_tensors_that_the_base_holds_in_32(tmp_path, inputs):
    base = make_tokenizer(tmp_path / "base", 264)
    make_network(264).bfloat16().save_pretrained(base)
    add_tensors(base, {"model.norm.weight": torch.rand(32)})
    model.train(base, inputs.dataset, tmp_path / "adapter", **TRAINING)
    model.merge(tmp_path / "adapter", tmp_path / "merged", dtype="bfloat16")
    before, after = tensors_in(base), tensors_in(tmp_path / "merged")
    assert all(after[name].dtype == before[name].dtype for name in before)
    assert after["model.norm.weight"].equal(before["model.norm.weight"])
    assert not changed_settings(base, tmp_path / "merged")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["norm", "down_proj"]}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["dora", "pissa", "embeddings", "whole modules", "biases", "routed experts"],
)
def test_other_kinds_of_lora_from_plain_peft_merge(tmp_path, family, options):
    adapted = peft.get_peft_model(
        load(make_family(tmp_path / "base", family)), peft.LoraConfig(**options)
    )
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    adapted.save_pretrained(tmp_path / "adapter")

    model.merge(tmp_path / "adapter", tmp_path / "merged")

    assert_same_logits(logits_of(load(tmp_path / "merged"), BASE_IDS), logits_of(adapted, BASE_IDS))


def test_a_quantized_model_is_resized_but_not_merged_into(tmp_path, inputs):
    plain = make_model(tmp_path / "plain")
    base = shutil.copytree(plain, tmp_path / "base")
    tensors = {name: value.clone() for name, value in tensors_in(plain).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.replace("weight", "qweight")] = (tensors.pop(name) * 100).int()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    quantization = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    (base / "config.json").write_text(json.dumps(read_config(plain) | quantization))

    model.resize(base, inputs.tokenizer, tmp_path / "resized")
    after = tensors_in(tmp_path / "resized")
    changed = [name for name in tensors if not after[name].equal(tensors[name])]
    assert changed == ["model.embed_tokens.weight"]

    model.resize(plain, inputs.tokenizer, tmp_path / "wide")
    model.train(tmp_path / "wide", inputs.dataset, tmp_path / "adapter", steps=1)
    with pytest.raises(TokenmillError, match="Use the model from before quantization"):
        model.merge(tmp_path / "adapter", tmp_path / "merged", base=base)


def test_a_fully_tuned_model_is_saved_even_if_its_base_has_gone(tmp_path, inputs, caplog):
    base, witness = make_model(tmp_path / "base", 264), Witness()

    class RemoveBase(transformers.TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            shutil.rmtree(base)

    callbacks = [witness, RemoveBase()]
    model.train(
        base, inputs.dataset, tmp_path / "out", tune="full", callbacks=callbacks, **TRAINING
    )

    assert_same_logits(logits_of(load(tmp_path / "out"), MIXED_IDS), witness.logits)
    assert "extra tensors and files of the base model are not copied" in caplog.text
