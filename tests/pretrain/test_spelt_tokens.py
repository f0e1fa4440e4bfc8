"""Texts that spell special tokens: how they are counted, and how `inspect` shows them."""

import random

import pytest
from helpers import write_jsonl
from tokenizers import AddedToken, Tokenizer

import tokenmill
from tokenmill.text.spelt_tokens import SpeltTokenFinder
from tokenmill.tokenizer.text_batch import TextBatch
from tokenmill.tools.inspection.step_views import steps_page, steps_text
from tokenmill.tools.inspection.text import row_text

TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_stop|>", "<|reserved_1|>", "<|reserved_12|>"]
TOKENS += ["[CLS]", "<｜end▁of｜>", "<｜end｜>", "§", "!"]


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    """A tokenizer with more special tokens, and the added token <think>, which is not special."""
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|pre|>", "<|suf|>", "<|mid|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    path = tmp_path_factory.mktemp("marked") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.mark.parametrize("long_text", [2**22, 7])
def test_the_finder_agrees_with_a_plain_search(long_text, monkeypatch):
    monkeypatch.setattr("tokenmill.text.spelt_tokens.LONG_TEXT", long_text)
    rng = random.Random(0)
    fragments = [
        *TOKENS,
        *(each[:-1] for each in TOKENS),
        *(each[1:] for each in TOKENS),
        "中",
        "a",
    ]
    for _ in range(300):
        tokens = rng.sample(TOKENS, rng.randrange(len(TOKENS)))
        texts = [
            "".join(rng.choices(fragments, k=rng.randrange(4))) for _ in range(rng.randrange(5))
        ]
        expected = [{token for token in tokens if token in text} for text in texts]
        found = SpeltTokenFinder(tokens).find(TextBatch(texts))
        assert found == {index: spelt for index, spelt in enumerate(expected) if spelt}


@pytest.mark.parametrize("options", [{}, {"fim": 0.5, "fim_tokens": "<|pre|>,<|suf|>,<|mid|>"}])
def test_pretrain_names_the_commonest(options, marked, small_shards, tmp_path, caplog):
    texts = ["<|im_start|>a<|im_start|>b<|im_end|>", "<|im_start|>c", "d</s>", "<|im_ no"] * 100
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    for _ in ("built", "already finished"):
        caplog.clear()
        summary = tokenmill.pretrain(
            path, marked, tmp_path / "out", eos="</s>", val=0, workers=1, **options
        )
        assert summary.counters["documents_spelling_eos"] == 100
        assert summary.counters["documents_spelling_special_tokens"] == 300
        assert "300 document(s) contain special tokens" in caplog.text
        assert "<|im_start|> in 200, </s> in 100, <|im_end|> in 100." in caplog.text
        assert caplog.text.count("encoded as plain text") == 1


def test_count_warns_until_its_advice_is_followed(marked, caplog):
    records = [{"text": "<|im_start|>a"}, {"text": "b"}]
    tokenmill.count(records, marked, eos="</s>")
    assert "1 document(s) contain special tokens" in caplog.text
    assert "--parse-special" in caplog.text
    caplog.clear()
    tokenmill.count(records, marked, eos="</s>", parse_special=True)
    assert "contain" not in caplog.text


def test_inspect_tells_a_token_from_its_spelling(marked, tmp_path):
    out = tmp_path / "out"
    tokenmill.pretrain([{"text": "a</s>⟪</s>⟫<think>b"}], marked, out, eos="</s>", val=0)
    expected = "a</s>\\u27ea</s>\\u27eb⟪<think>⟫b⟪</s>⟫"
    step = tokenmill.inspect(out, step=0, batch_size=1, seed=0)
    for shown in (row_text(tokenmill.inspect(out, row=0), colour=False), steps_text(step)):
        assert expected in shown
        assert "⟪special token⟫" in shown

    tokenmill.inspect(out, html=tmp_path / "page.html")
    for page in ((tmp_path / "page.html").read_text(), str(steps_page(step))):
        framed = [part.partition(">")[2].partition("<")[0] for part in page.split('control"')[1:]]
        assert framed == [" special token ", "&lt;s&gt;", "&lt;think&gt;", "&lt;/s&gt;"]
