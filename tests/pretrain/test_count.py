import json
import random

import numpy as np
import pytest
from chats import chat, small_tokenizer
from helpers import run_cli, write_jsonl

import tokenmill
from tokenmill import TokenmillError

WORDS = ["mill", "race", "wheel", "水车", "1850", "grain\n"]


def texts(count, seed=0):
    draw = random.Random(seed)
    sizes = (int(draw.lognormvariate(3, 1.2)) + 1 for _ in range(count))
    return [" ".join(draw.choices(WORDS[: draw.randint(1, 6)], k=size)) for size in sizes]


def test_each_source_and_the_total_are_what_pretrain_stores(tiny, tmp_path, small_shards):
    said = [texts(300), texts(40, 1)]
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    write_jsonl(paths[0], [*({"text": text} for text in said[0]), {"body": "none"}])
    write_jsonl(paths[1], [{"text": text} for text in said[1]])
    before = set(tmp_path.iterdir())
    counted = tokenmill.count(paths, tiny, workers=1)
    assert set(tmp_path.iterdir()) == before
    for source, given, own in zip(
        [*counted.sources, counted], [*paths, paths], [*said, said[0] + said[1]], strict=True
    ):
        out = tmp_path / "out"
        built = tokenmill.pretrain(given, tiny, out, val=0, workers=1, overwrite=True)
        lengths = [len(document.ids) for document in tokenmill.open_dataset(out).documents()]
        assert (source.records, source.tokens) == (built.records, sum(lengths))
        assert (source.bytes, source.tokens_error) == (len("".join(own).encode()), 0)
        assert source.percentiles == {
            n: np.percentile(lengths, n, method="inverted_cdf") for n in (50, 90, 95, 99, 100)
        }
        for each in source.lengths:
            assert each.documents == sum(each.least <= n <= each.most for n in lengths)
        assert sum(each.documents for each in source.lengths) == len(lengths)


def test_rows_say_what_sft_would_lose_and_pad(tmp_path):
    tokenizer, path = small_tokenizer(), tmp_path / "chats.jsonl"
    write_jsonl(path, [chat("q", text) for text in texts(200)])
    counted = tokenmill.count(path, tokenizer, chat=True, workers=1)

    def built(**options):
        options = {"seq_len": 512, "val": 0, "max_rejected": 1, "overwrite": True} | options
        return tokenmill.sft(path, tokenizer, tmp_path / "out", workers=1, **options).splits[
            "train"
        ]

    whole, fit, rejecting = built(seq_len=2**16), counted.rows[0], built()
    assert (counted.tokens, counted.trained_tokens) == (whole.tokens, whole.trained_tokens)
    assert fit.too_long == 200 - rejecting.documents > 0
    assert fit.tokens_rejected == whole.tokens - rejecting.tokens
    assert fit.tokens_cut == whole.tokens - built(overlong="truncate").tokens
    for share, made in ((fit.padding, rejecting), (fit.packed_padding, built(pack="best-fit"))):
        assert share == pytest.approx(made.padding / (made.rows * 512))
    assert counted.rows[-1].too_long == 0


def test_the_error_bar_of_a_sample_holds_the_true_count(tiny, tmp_path):
    path, tokenizer = tmp_path / "a.jsonl", tokenmill.Tokenizer.load(tiny)
    write_jsonl(path, [{"text": text} for text in texts(2500)])
    true = tokenmill.count(path, tokenizer, workers=1).tokens
    tries = [tokenmill.count(path, tokenizer, sample=0.1, seed=n, workers=1) for n in range(100)]
    assert sum(abs(each.tokens - true) <= each.tokens_error for each in tries) >= 95
    assert all(0 < each.tokens_error < true / 4 and each.sampled < 400 for each in tries)
    assert len({each.tokens for each in tries}) > 75
    assert tokenmill.count(path, tokenizer, sample=0.1, seed=0, workers=2) == tries[0]


def test_a_sample_too_small_to_trust_is_widened(tiny):
    records = [{"text": text} for text in texts(50)]
    counted = tokenmill.count(records, tiny, sample=0.01)
    assert (counted.sampled, counted.tokens) == (None, tokenmill.count(records, tiny).tokens)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "body", "sample": 0.5}, "Nothing was kept.*\n.*line 1: no text field"),
        ({"chat": True}, "leave out --chat"),
        ({"per_turn": True}, "Add --chat"),
        ({"sample": 5}, "share above 0"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.count([{"text": "a"}] * 400, small_tokenizer(), workers=1, **options)


def test_the_command_counts_standard_input_up_to_a_limit(tiny):
    lines = "".join(json.dumps({"text": "mill", "n": n}) + "\n" for n in range(9))
    done = run_cli(
        "count", "-", "-t", tiny, "--json", "--limit", 6, "--where", "n > 1", input=lines
    )
    counted = json.loads(done.stdout)
    assert counted["tokens"] == 4 * (len(tokenmill.Tokenizer.load(tiny).encode("mill")) + 2)
    assert counted["records"]["left_out"] == 2


def test_each_sources_longest_document_is_named(tiny, tmp_path, small_shards):
    said = texts(300)
    said[250] = "mill " * 2000
    records = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in said])
    for name, words in {"short.txt": 3, "long.txt": 3000, "other.txt": 5}.items():
        (tmp_path / name).write_text("race " * words)
    counted = tokenmill.count([records, tmp_path / "*.txt"], tiny, workers=1)
    places = [(each.longest.file, each.longest.line) for each in counted.sources]
    assert places == [(str(records), 251), (str(tmp_path / "long.txt"), 1)]
    assert counted.longest.tokens == counted.percentiles[100]
    assert f"Longest    {records}, line 251: " in counted.describe()


def test_a_shortened_heading_has_an_ellipsis(tiny, tmp_path):
    path = write_jsonl(tmp_path / "sharegpt_fastchat_dummy.jsonl", [{"text": "mill"}])
    assert " …pt_fastchat_dummy.jsonl" in tokenmill.count(path, tiny, workers=1).describe()
