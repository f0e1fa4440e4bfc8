import json
from html.parser import HTMLParser

import pytest
import tokenizers
from helpers import run_cli, write_jsonl

from tokenmill import vocab


def stock_ids(folder, texts):
    loaded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [i for each in loaded.encode_batch(texts, add_special_tokens=False) for i in each.ids]


def letters(path, *pairs, extra=()):
    tokens = ["?", *"abc", *("".join(pair) for pair in pairs), *extra]
    model = tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, list(pairs), unk_token="?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(path))
    return path


def test_every_figure_on_a_case_small_enough_to_count(tmp_path):
    base = letters(tmp_path / "base.json")
    more = letters(tmp_path / "more.json", ("a", "b"), ("c", "c"), extra=["cab"])
    corpus = write_jsonl(tmp_path / "on.jsonl", [{"text": "ababc"}, {"text": "éab"}, {"text": ""}])
    (tmp_path / "general.txt").write_text("cabcbaca")
    result = vocab.compare(
        [base, more], on=corpus, general=tmp_path / "general.txt", words=["cab"], curve=True
    )
    first, second = result.tokenizers
    assert (result.bytes, result.records.kept, result.records.rejected) == (9, 2, 1)
    assert (first.tokens, first.saving, first.new_tokens, first.curve) == (8, 0, 0, [])
    assert (second.tokens, second.saving, second.bytes_per_token) == (5, 3 / 8, 9 / 5)
    assert (second.round_trip_failures, second.unknown_rate) == (1, 1 / 5)
    assert (second.new_tokens, second.unreachable, second.unused) == (3, 1, 1)
    assert second.changed == 2 / 8
    assert second.words[0].tokens == ["c", "ab"]
    assert second.curve == [(0, 0), (1, 3 / 8), (2, 3 / 8), (3, 3 / 8)]


def test_counts_are_the_stock_librarys(files, extended, listings):
    folders = [files / "spm", extended["spm"], files / "bpe", files / "unigram"]
    result = vocab.compare(folders, on=files / "asm.jsonl", general=files / "prose.jsonl")
    ids = [stock_ids(folder, listings) for folder in folders]
    assert [each.tokens for each in result.tokenizers] == list(map(len, ids))
    base, more, unrelated, _ = result.tokenizers
    assert base.byte_fallback_rate == pytest.approx(sum(4 <= i < 260 for i in ids[0]) / len(ids[0]))
    assert more.unused == 150 - len({i for i in ids[1] if i >= base.vocab_size})
    assert more.changed == 0
    assert unrelated.changed > 0.9


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_command_shows_text_as_text(files, extended, tmp_path):
    hostile = "<script>alert(1)</script><img src=x>\x1b[2J"
    corpus = write_jsonl(tmp_path / "on.jsonl", [{"text": hostile}])
    command = ["tokenizer", "compare", files / "bpe", extended["bpe"], "--on", corpus]
    command += ["--general", corpus, "--word", r"push   %rbp\n"]
    shown = run_cli(*command).stdout
    assert "\x1b" not in shown
    assert "1  push   %rbp↵" in shown
    summary = json.loads(run_cli(*command, "--json", "--html", tmp_path / "page.html").stdout)
    assert summary["tokenizers"][0]["tokens"] == len(stock_ids(files / "bpe", [hostile]))
    assert summary["tokenizers"][1]["saving"] == 0
    page = Page(tmp_path / "page.html")
    assert {"svg", "polyline", "table"} <= page.tags
    assert not {"script", "img", "link"} & page.tags
    assert "<script>alert(1)</script>" in page.text
