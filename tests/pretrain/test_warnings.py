"""The warnings about a long plain text and a large validation split, and where they apply."""

import re

import pytest
from corpora import sentences, write_texts
from helpers import write_jsonl

import tokenmill

BOOK = "\nCHAPTER\n".join(sentences(40))


def test_a_long_plain_text_is_advised_a_separator(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tokenmill.text.warnings._LONG_TEXT_TOKENS", 500)
    book = tmp_path / "book.txt"
    book.write_text(BOOK)
    tokenmill.pretrain(book, tiny, tmp_path / "whole")
    assert re.search(r"book.txt is one document of [\d,]+ tokens.*--separator", caplog.text)
    assert "`tokenmill split`" in caplog.text
    caplog.clear()
    summary = tokenmill.pretrain(book, tiny, tmp_path / "divided", separator="CHAPTER\n", val=0)
    assert summary.splits["train"].documents == 40
    assert "--separator" not in caplog.text


@pytest.mark.parametrize("source", ["code:tree", "book.jsonl", "book.data"])
def test_no_separator_is_advised_for_other_input(source, tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tokenmill.text.warnings._LONG_TEXT_TOKENS", 500)
    monkeypatch.chdir(tmp_path)
    text = f"{BOOK}</s>{BOOK}"
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/book.txt").write_text(text)
    write_texts(tmp_path / "book.jsonl", [text])
    write_texts(tmp_path / "book.data", [text])
    tokenmill.pretrain(source, tiny, "out", val=0)
    tokenmill.count(source, tiny)
    assert caplog.text.count("contain </s>") == 2
    assert "--separator" not in caplog.text


def test_a_third_of_the_tokens_is_too_much_for_a_fifth(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tokenmill.build.summary._NOTABLE_EXCESS_TOKENS", 100)
    sizes = {"large": 6, "a": 4, "b": 4, "c": 4}
    records = [{"repo": repo, "text": f"{repo} {BOOK}" * size} for repo, size in sizes.items()]
    source = write_jsonl(tmp_path / "code.jsonl", records)
    warned = {}
    for seed in range(12):
        caplog.clear()
        options = {
            "val": 0.2,
            "val_seed": seed,
            "group_by": "repo",
            "overwrite": True,
            "workers": 1,
        }
        splits = tokenmill.pretrain(source, tiny, tmp_path / "out", **options).splits
        share = splits["val"].tokens / (splits["val"].tokens + splits["train"].tokens)
        warned[round(share, 2)] = "Validation has" in caplog.text
    assert warned[0.33]
    assert not warned[0.22]
