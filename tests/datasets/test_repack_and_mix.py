import json
import shutil
from collections import Counter

import pytest
from corpora import all_rows, sentences, train_tiny_tokenizer, write_texts
from helpers import run_cli, write_jsonl

import tokenmill
from tokenmill import TokenmillError


@pytest.fixture
def build(tiny, tmp_path):
    def run(name, texts, tokenizer=tiny, **options):
        source = write_texts(tmp_path / f"{name}.jsonl", texts)
        options = {"val": 0.1, "seq_len": 64, "workers": 1, **options}
        tokenmill.pretrain(source, tokenizer, tmp_path / name, **options)
        return tmp_path / name

    return run


@pytest.fixture
def chats(tiny, tmp_path):
    records = [{"prompt": text, "completion": " red fox"} for text in sentences(80, seed=9)]
    tokenmill.sft(
        write_jsonl(tmp_path / "chats.jsonl", records), tiny, tmp_path / "chats", seq_len=200
    )
    return tmp_path / "chats"


def documents(folder, split="train"):
    dataset = tokenmill.open_dataset(folder, split)
    return Counter(tuple(document.ids.tolist()) for document in dataset.documents())


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_repacking_gives_the_rows_of_a_fresh_build(build, tmp_path, small_shards, pack):
    texts = sentences(200) + sentences(20)
    options = {"seq_len": 37, "pack": pack, "seed": 5}
    source = build("a", texts, dedup=True)
    summary = tokenmill.repack(source, tmp_path / "b", **options)
    assert tokenmill.repack(source, tmp_path / "b", **options).reused
    assert documents(tmp_path / "b", "val") == documents(source, "val")
    shutil.rmtree(source)
    moved, fresh = (
        (tmp_path / "b").rename(tmp_path / "moved"),
        build("c", texts, dedup=True, **options),
    )
    assert all_rows(moved) == all_rows(fresh)
    assert summary.splits == tokenmill.open_dataset(fresh).manifest.splits
    assert tokenmill.verify(moved, retokenize=True, workers=1).retokenized == 220


def test_a_source_is_never_its_own_output(build):
    source = build("a", sentences(20))
    with pytest.raises(TokenmillError, match="both input and output"):
        tokenmill.repack(source, source, seq_len=8, overwrite=True)


def test_conversations_are_never_cut(chats, tmp_path):
    with pytest.raises(TokenmillError, match="none is ever cut"):
        tokenmill.repack(chats, tmp_path / "o", seq_len=16)
    with pytest.raises(TokenmillError, match="would cut"):
        tokenmill.repack(chats, tmp_path / "o", pack="concat")
    assert tokenmill.verify(chats, retokenize=True).retokenized == 80


def test_a_mix_repeats_and_samples_to_its_shares(build, tmp_path):
    big, small = build("big", sentences(900, seed=1)), build("small", sentences(60, seed=2))
    own = {source: documents(source) for source in (big, small)}
    val = documents(big, "val") + documents(small, "val")
    done = run_cli(
        "mix", f"{big}=1", f"{small}=3", "-o", tmp_path / "o", "--tokens", 12000, "--json"
    )
    shutil.rmtree(big), shutil.rmtree(small)
    mixed = documents(tmp_path / "o")
    for source, wanted, reported in zip(
        own, (3000, 9000), json.loads(done.stdout)["sources"], strict=True
    ):
        tokens = sum(len(ids) * mixed[ids] for ids in own[source])
        epochs = tokens / sum(map(len, own[source]))
        assert abs(tokens - wanted) < 60
        assert (reported["tokens"], reported["epochs"]) == (tokens, pytest.approx(epochs))
        assert {mixed[ids] for ids in own[source]} == {int(epochs), int(epochs) + 1}
    assert documents(tmp_path / "o", "val") == val
    order = [d.ids.tolist() for d in tokenmill.open_dataset(tmp_path / "o").documents()]
    assert sum(a == b for a, b in zip(order, order[1:], strict=False)) < 15  # noqa: RUF007
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 960


def test_text_that_sources_disagree_on_leaves_training(build, tmp_path):
    a, b = build("a", sentences(200), val=0.2), build("b", sentences(200), val=0.2, val_seed=1)
    summary = tokenmill.mix({a: 1, b: 1}, tmp_path / "o")
    assert not documents(tmp_path / "o") & documents(tmp_path / "o", "val")
    disputed = [documents(a) & documents(b, "val"), documents(b) & documents(a, "val")]
    assert [source.withheld for source in summary.sources] == [len(each) for each in disputed]
    assert all(disputed)


def test_text_and_chats_mix_with_their_masks(build, chats, tmp_path):
    summary = tokenmill.mix({build("a", sentences(100)): 1, chats: 1}, tmp_path / "o")
    expected = {
        tuple(document.ids.tolist()): document.loss_mask.tolist()
        for document in tokenmill.open_dataset(chats).documents()
    }
    trained, seen = 0, 0
    for row in tokenmill.open_dataset(tmp_path / "o"):
        for end, length in zip(row.lengths.cumsum(), row.lengths, strict=True):
            ids, mask = (
                tuple(row.ids[end - length : end].tolist()),
                row.loss_mask[end - length : end],
            )
            assert mask.tolist() == expected.get(ids, [True] * length)
            trained, seen = trained + mask.sum(), seen + (ids in expected)
    assert seen > 40
    assert (summary.pack, summary.splits["train"].trained_tokens) == ("best-fit", trained)


def test_different_tokenizers_are_refused_and_resaved_ones_are_not(build, tiny, tmp_path):
    a = build("a", sentences(30))
    b = build("b", sentences(30), train_tiny_tokenizer(tmp_path / "other", vocab_size=300))
    with pytest.raises(TokenmillError, match="different tokenizers"):
        tokenmill.mix({a: 1, b: 1}, tmp_path / "o")
    resaved = shutil.copytree(tiny, tmp_path / "resaved") / "tokenizer.json"
    resaved.write_text(json.dumps({**json.loads(resaved.read_text()), "post_processor": None}))
    assert tokenmill.mix({a: 1, build("c", sentences(30, 1), resaved): 1}, tmp_path / "o").sources
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 60


def test_a_damaged_source_is_refused(build, tmp_path):
    shard = build("a", sentences(30)) / "shards/00000.ids"
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(TokenmillError, match=r"00000\.ids does not match"):
        tokenmill.repack(tmp_path / "a", tmp_path / "o", seq_len=9)


@pytest.mark.parametrize("argument", ["a", "a=x", "a=0", "a=nan"])
def test_a_bad_weight_is_named(tmp_path, argument):
    done = run_cli("mix", argument, "-o", tmp_path / "o")
    assert done.returncode == 1
    assert "weight" in done.stderr.lower()
