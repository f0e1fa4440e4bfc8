"""The release's outputs have no ledger, and are still known for tokenmill's own."""

import json
import shutil
from pathlib import Path

import pytest
from compatibility import cases

import tokenmill
from tokenmill import TokenmillError, asm, model, vocab

TEXT, TOKENIZER = "inputs/text.jsonl", "inputs/tokenizer"
CLEAN = "inputs/formats/a.json"
# How each is replaced, and a file of the release's that the new output does not have.
REPLACEMENTS = {
    "dataset": (
        lambda **o: tokenmill.pretrain(CLEAN, "inputs/base", "dataset", **o),
        "dataset/tokenizer/chat_template.jinja",
    ),
    "split": (
        lambda **o: tokenmill.split(CLEAN, TOKENIZER, "split.jsonl", **o),
        "split.jsonl.rejected",
    ),
    "export": (
        lambda **o: tokenmill.export("model-dataset", "megatron", format="megatron", **o),
        "megatron/tokenizer/chat_template.jinja",
    ),
    "tokenizer": (
        lambda **o: vocab.train(TEXT, "extended", kind="chars", **o),
        "extended/extension.json",
    ),
    "asm": (
        lambda **o: asm.build("inputs/c", "asm.jsonl", only=["add.c"], opt=["O0"], **o),
        ".asm.jsonl.build",
    ),
    "adapter": (
        lambda **o: model.resize("inputs/base", "inputs/base", "adapter", **o),
        "adapter/adapter_model.safetensors",
    ),
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(cases.STORED, tmp_path / "stored"))


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_overwrite_replaces_all_of_it(name):
    if name == "asm" and not (shutil.which("gcc") and shutil.which("objdump")):
        pytest.skip("needs gcc and objdump")
    replace, stale = REPLACEMENTS[name]
    with pytest.raises(TokenmillError, match="--overwrite"):
        replace()
    assert Path(stale).exists()
    replace(overwrite=True)
    assert not Path(stale).exists()


def test_a_model_that_the_user_put_beside_its_adapter_is_never_lost():
    mine = Path(shutil.copy("inputs/base/model.safetensors", "adapter"))
    with pytest.raises(TokenmillError, match=r"model\.safetensors is not tokenmill's"):
        model.train("inputs/base", "model-dataset", "adapter", steps=1, overwrite=True)
    assert mine.exists()


def test_what_the_user_added_to_its_trained_tokenizer_stays():
    vocab.train(TEXT, "trained", kind="chars")
    Path("trained/.tokenmill.json").unlink()  # the rest is as the release wrote it
    mine = [Path("trained", name) for name in ("chat_template.jinja", "model.safetensors")]
    for path in mine:
        path.write_text("mine")
    vocab.train(CLEAN, "trained", kind="chars", overwrite=True)
    assert all(path.exists() for path in mine)


def test_its_dataset_may_be_wrong_so_it_does_not_count_as_finished():
    options = tokenmill.open_dataset("dataset").manifest.job.options
    with pytest.raises(TokenmillError, match="an earlier tokenmill wrote it"):
        tokenmill.pretrain(TEXT, TOKENIZER, "dataset", **options)
    assert tokenmill.verify("dataset", retokenize=True, workers=1).retokenized


def test_its_adapter_is_finished_while_it_has_its_weights():
    settings = json.loads(Path("adapter/training.json").read_text())["settings"]
    options = {k: v for k, v in settings.items() if k not in ("model", "dataset", "processes")}
    weights = Path("adapter/adapter_model.safetensors")
    written = weights.stat().st_mtime_ns
    model.train("inputs/base", "model-dataset", "adapter", **options)
    assert weights.stat().st_mtime_ns == written
    weights.unlink()
    model.train("inputs/base", "model-dataset", "adapter", **options)
    assert weights.exists()


def test_a_manifest_is_written_with_the_same_keys():
    def keys(value, path=""):
        if isinstance(value, list):
            return {key for each in value for key in keys(each, path)}
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(each, f"{path}.{key}") for key, each in inner))

    then = json.loads(Path("dataset/manifest.json").read_text())
    tokenmill.pretrain(TEXT, TOKENIZER, "new", **then["job"]["options"])
    assert keys(then) <= keys(json.loads(Path("new/manifest.json").read_text()))
