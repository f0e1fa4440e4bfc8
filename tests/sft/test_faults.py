"""Faults that users of other fine-tuning tools have reported."""

import pytest
from chats import CHATML, chat, encoder_for, marked, small_tokenizer
from helpers import read_jsonl, write_jsonl

import tokenmill


def test_stock_qwen3_trains_the_answer_and_its_end_of_turn(loaded):
    assert encoder_for(loaded("qwen3"))(chat("ping", "pong")).texts == [
        "<|im_start|>user\nping<|im_end|>\n"
        "<|im_start|>assistant\n⟦<think>\n\n</think>\n\npong<|im_end|>⟧\n"
    ]


def test_qwen3_dropping_earlier_reasoning_moves_no_mask(loaded, real_tokenizer):
    transformers = pytest.importorskip("transformers")

    record = chat("a", "<think>x</think>b", "c", "d")
    outcome = encoder_for(loaded("qwen3"))(record)
    library = transformers.AutoTokenizer.from_pretrained(real_tokenizer("qwen3"))
    assert outcome.ids == [library.apply_chat_template(record["messages"])["input_ids"]]
    assert outcome.texts == [
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>⟧\n"
        "<|im_start|>user\nc<|im_end|>\n"
        "<|im_start|>assistant\n⟦<think>\n\n</think>\n\nd<|im_end|>⟧\n"
    ]
    assert outcome.counters == {"dropped_reasoning_turns": 1, "dropped_reasoning_characters": 1}


def test_truncation_leaves_no_row_without_a_trained_token(small, tmp_path):
    records = [chat("word " * 200, "yes"), chat("two", "yes " * 200)]
    path, out = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out"
    summary = tokenmill.sft(path, small, out, seq_len=32, overlong="truncate", val=0, workers=1)
    assert summary.records.reasons == {"nothing left to train": 1}
    assert summary.counters["truncated_samples"] == 1
    assert [rejection["line"] for rejection in read_jsonl(out / "rejected.jsonl")] == [1]
    [row] = tokenmill.open_dataset(out)
    assert row.lengths.tolist() == [32]
    assert marked(small, row.ids, row.loss_mask).endswith("yes yes⟧")


@pytest.mark.parametrize("dedup", [False, True])
def test_a_count_that_includes_dropped_duplicates_says_so(small, tmp_path, caplog, dedup):
    path = write_jsonl(tmp_path / "in.jsonl", [chat("two", "yes " * 200)] * 3)
    options = {"seq_len": 32, "overlong": "truncate", "dedup": dedup, "val": 0, "workers": 1}
    summary = tokenmill.sft(path, small, tmp_path / "out", **options)

    assert summary.records.kept == (1 if dedup else 3)
    expected = "truncated samples: 3 (before --dedup)" if dedup else "truncated samples: 3"
    assert expected in summary.findings()
    [warning] = [message for message in caplog.messages if "3 sample(s) were cut" in message]
    assert "loses its stop token" in warning
    assert ("includes duplicates" in warning) == dedup


def test_a_count_that_is_made_after_dedup_has_no_such_note(small, tmp_path):
    records = [chat("one", "yes", "two", answer) for answer in ("yes", "no")]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    options = {"per_turn": True, "dedup": True, "val": 0, "workers": 1}
    summary = tokenmill.sft(path, small, tmp_path / "out", **options)
    assert "duplicate turns: 1" in summary.findings()


def test_one_bos_when_template_and_tokenizer_both_have_it():
    tokenizer = small_tokenizer(template="{{ bos_token }}" + CHATML, adds_bos=True)
    [ids] = encoder_for(tokenizer)(chat("a", "b")).ids
    assert ids[0] == tokenizer.bos_id
    assert ids.count(tokenizer.bos_id) == 1


@pytest.mark.parametrize("pack", ["none", "best-fit"])
@pytest.mark.parametrize("overlong", ["reject", "truncate"])
def test_a_chat_never_continues_in_another_row(small, tmp_path, pack, overlong):
    records = [chat("two", "yes" + " yes" * 9), chat("two", "yes")]
    long, short = encoder_for(small)(*records).ids
    assert len(long) > 16 >= len(short)
    path, out = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out"
    tokenmill.sft(path, small, out, seq_len=16, pack=pack, overlong=overlong, val=0, workers=1)
    rows = [row.ids[: row.lengths.sum()].tolist() for row in tokenmill.open_dataset(out)]
    assert sorted(rows) == sorted([short, long[:16]] if overlong == "truncate" else [short])
