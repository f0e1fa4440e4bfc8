"""The wrong tokenizer or integer width is caught, and right ids give no warning."""

import json
import re
from functools import cache

import pytest
from corpora import reference_encoder
from helpers import slow
from importing.token_writers import (
    EOS,
    PAD,
    encoded,
    joined,
    run_import,
    warnings_in,
    write_flat,
    write_megatron,
)

import tokenmill
from tokenmill import TokenmillError

TOKENIZERS = ["gpt2", "smollm2", "qwen3", "llama", "deepseek"]


def test_32_bit_ids_that_are_read_in_halves(tiny, tmp_path, caplog):
    documents = encoded(tiny)
    source = write_flat(tmp_path / "a.bin", documents, "u4")
    run_import(source, tiny, tmp_path / "out")
    assert "--dtype uint32" in caplog.text
    caplog.clear()
    summary = run_import(source, tiny, tmp_path / "out", dtype="uint32", overwrite=True)
    assert summary.splits["train"].tokens == len(joined(documents))
    assert warnings_in(caplog) == []


def test_16_bit_ids_that_are_read_in_pairs(tiny, tmp_path):
    source = write_flat(tmp_path / "a.bin", encoded(tiny) * 2)
    with pytest.raises(TokenmillError, match=r"outside the vocabulary.*--dtype"):
        run_import(source, tiny, tmp_path / "out", dtype="uint32")


def test_one_foreign_file_among_many_is_named(tiny, tmp_path, caplog):
    sources = [write_flat(tmp_path / f"{n}.bin", encoded(tiny, seed=n)) for n in range(20)]
    # A tokenizer with the same bytes, and no merges.
    byte_ids = tokenmill.Tokenizer.load(tiny).token_to_id
    write_flat(sources[13], [[*map(byte_ids, "theĠredĠfoxĠ" * 99), EOS]])
    run_import(sources, tiny, tmp_path / "out")
    [warning] = warnings_in(caplog)
    assert warning.startswith(f"The ids of {sources[13]} do not look like")


@pytest.fixture(scope="module")
def loaded(real_tokenizer):
    return cache(lambda name: tokenmill.Tokenizer.load(real_tokenizer(name), "reference"))


@pytest.fixture(scope="module")
def novel(data):
    with (data / "text/en_war_and_peace.txt").open(encoding="utf-8") as file:
        return file.read(60_000)


@pytest.mark.parametrize("maker", ["gpt2", *slow(*TOKENIZERS[1:])])
def test_real_pairs(maker, real_tokenizer, loaded, novel, tmp_path, caplog):
    records = [{"input_ids": reference_encoder(real_tokenizer(maker))(novel)}]
    for reader in TOKENIZERS:
        caplog.clear()
        try:
            run_import(records, loaded(reader), tmp_path / reader)
            is_caught = "do not look like" in caplog.text
        except TokenmillError as error:
            is_caught = "outside the vocabulary" in str(error)
        assert is_caught == (reader != maker), reader


@pytest.mark.parametrize("name", ["smollm2", *slow("gpt2", "qwen3", "llama", "deepseek")])
def test_right_ids_never_warn(name, loaded, data, novel, tmp_path, caplog):
    tokenizer = loaded(name)
    sentences = re.split(r"(?<=[.!?])\s+", novel)
    spelled = [f"{each}{tokenizer.role_token('eos')}" for each in sentences]
    chats = json.loads((data / "sft/sharegpt_glaive_toolcall_zh.json").read_bytes())[:40]
    template = None if name in ("smollm2", "qwen3") else "alpaca"
    if template:
        chats = [{"instruction": each, "output": each[::-1]} for each in sentences[:200]]
    built = tmp_path / "chats"
    options = {"val": 0, "workers": 1, "max_rejected": 1, "engine": "reference"}
    tokenmill.sft(chats, tokenizer, built, template=template, **options)
    cases = {
        "chats": [ids.tolist() for ids, _ in tokenmill.open_dataset(built).documents()],
        "short": [tokenizer.encode(each) for each in sentences],
        "one by one": [joined(map(tokenizer.encode, sentences))],
        "lines": [joined(map(tokenizer.encode, novel.splitlines(keepends=True)))],
        "special": [tokenizer.encode("".join(spelled), parse_special=True)],
        "spelled": [tokenizer.encode("".join(spelled))],
    }
    for case, documents in cases.items():
        caplog.clear()
        run_import([{"input_ids": ids} for ids in documents], tokenizer, tmp_path / f"{case}-out")
        assert warnings_in(caplog) == [], case


@pytest.mark.parametrize("write", [write_megatron, write_flat])
def test_documents_that_end_in_another_special_token_name_it(write, tiny, tmp_path, caplog):
    documents = [[*ids[:-1], PAD] for ids in encoded(tiny)]
    source = write(tmp_path / "a.bin", documents)
    run_import(source, tiny, tmp_path / "out")
    [advised] = re.findall(r"Import again with --eos '(.*)' --overwrite", caplog.text)
    caplog.clear()
    summary = run_import(source, tiny, tmp_path / "out", eos=advised, overwrite=True)
    assert warnings_in(caplog) == []
    assert summary.splits["train"].documents == len(documents)
    assert tokenmill.open_dataset(tmp_path / "out").manifest.eos_id == PAD
