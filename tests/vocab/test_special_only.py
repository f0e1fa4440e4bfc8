"""`tokenizer extend --special` without a corpus."""

import json

import pytest
import sentencepiece
import tokenizers
from helpers import run_cli, stock_tokenizer

from tokenmill import TokenmillError, vocab

MARKERS = ["<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def bases(files, prose, tmp_path_factory):
    wordpiece = tokenizers.BertWordPieceTokenizer()
    wordpiece.train_from_iterator(prose, vocab_size=120, show_progress=False)
    folder = tmp_path_factory.mktemp("wordpiece")
    wordpiece.save(str(folder / "tokenizer.json"))
    return {"wordpiece": folder} | {kind: files / kind for kind in ("bpe", "spm", "unigram")}


@pytest.mark.parametrize("kind", ["bpe", "spm", "unigram", "wordpiece"])
def test_it_adds_the_special_tokens_and_nothing_else(bases, prose, tmp_path, kind):
    done = vocab.extend(bases[kind], output=tmp_path, special=MARKERS, check_transformers=False)

    old, new = stock_tokenizer(bases[kind]), stock_tokenizer(tmp_path)
    size = old.get_vocab_size()
    assert new.get_vocab() == old.get_vocab() | {MARKERS[0]: size, MARKERS[1]: size + 1}
    assert (done.new_tokens, done.vocab_size, done.changed) == (2, size + 2, 0)
    assert [new.encode(text).ids for text in prose] == [old.encode(text).ids for text in prose]
    assert new.encode("".join(MARKERS), add_special_tokens=False).ids == [size, size + 1]
    assert new.decode([size, size + 1], skip_special_tokens=True) == ""
    if (bases[kind] / "tokenizer.model").exists():
        pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
        assert pieces.piece_to_id(MARKERS) == [size, size + 1]


def test_the_command_needs_an_output_but_no_input(files, tmp_path):
    command = ["tokenizer", "extend", files / "bpe", "--special", "<|a|>"]
    assert "--output" in run_cli(*command).stderr
    done = run_cli(*command, "-o", tmp_path, "--no-check-transformers")
    assert "330 tokens and 1 new ones make 331" in done.stdout
    assert "held out" not in done.stdout
    assert json.loads((tmp_path / "extension.json").read_text())["base_vocab_size"] == 330


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to add. Give --special TOKEN"),
        ({"special": MARKERS, "new_tokens": 5}, "--new-tokens is for tokens that are learned"),
        ({"special": MARKERS, "domain": "asm"}, "--domain is for tokens that are learned"),
        ({"special": MARKERS, "portable": True}, "--portable is for tokens that are learned"),
        ({"special": MARKERS, "val": 0}, "--val is for tokens that are learned"),
        ({"special": MARKERS, "sample_mb": 8}, "--sample-mb is for tokens that are learned"),
        ({"special": MARKERS, "seed": 1}, "--seed is for tokens that are learned"),
        ({"special": MARKERS, "field": "text"}, "--field is for tokens that are learned"),
        ({"special": MARKERS, "max_rejected": 0}, "--max-rejected is for tokens that are learned"),
        ({"special": MARKERS, "inputs": "a.txt"}, "with --new-tokens N"),
        ({"special": MARKERS, "output": None}, "output=DIR"),
    ],
)
def test_a_request_that_is_not_clear_is_refused(files, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        vocab.extend(files / "bpe", **{"output": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
