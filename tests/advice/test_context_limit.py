"""Advice to raise --seq-len names the model's limit if, and only if, it exceeds that limit."""

import json
from functools import partial

import pytest
from chats import chat, small_tokenizer
from helpers import write_jsonl

import tokenmill

ANSWER = "mill race " * 20
PAIR = {"prompt": "q", "chosen": ANSWER, "rejected": "no"}
MASKED_IDS = {"input_ids": [70] * 40, "labels": [-100] * 5 + [70] * 35}
COMMANDS = {
    "sft": partial(tokenmill.sft, "chats.jsonl", "tok", workers=1),
    "truncate": partial(tokenmill.sft, "chats.jsonl", "tok", workers=1, overlong="truncate"),
    "preference": partial(tokenmill.preference, "pairs.jsonl", "tok", workers=1),
    "import": partial(tokenmill.import_tokens, "ids.jsonl", "tok", workers=1),
    "repack": partial(tokenmill.repack, "data"),
    "mix": partial(tokenmill.mix, ["data=1x"]),
}


@pytest.mark.parametrize("limit", [32, 4096])
@pytest.mark.parametrize("command", COMMANDS)
def test_the_limit_is_named(tmp_path, monkeypatch, caplog, command, limit):
    monkeypatch.chdir(tmp_path)
    small_tokenizer().save("tok")
    config = tmp_path / "tok/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": limit}))
    write_jsonl(tmp_path / "chats.jsonl", [chat("q", ANSWER)])
    write_jsonl(tmp_path / "pairs.jsonl", [PAIR])
    write_jsonl(tmp_path / "ids.jsonl", [MASKED_IDS])
    tokenmill.sft("chats.jsonl", "tok", "data", seq_len=512, val=0, workers=1)

    try:
        COMMANDS[command](output="out", seq_len=30)
        said = caplog.text
    except tokenmill.TokenmillError as error:
        said = str(error)

    assert "--seq-len" in said
    assert (f"takes at most {limit:,} tokens" in said) == (limit == 32)
