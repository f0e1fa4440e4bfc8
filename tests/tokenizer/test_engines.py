"""The fast engines give the reference's ids, and are dropped as soon as they do not."""

import json
import random
from itertools import count

import numpy as np
import pytest
import tokenizers
from corpora import (
    documents_by_place,
    reference_encoder,
    sentences,
    train_tiny_tokenizer,
    write_texts,
)
from helpers import read_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex
from tokenizers import pre_tokenizers as pre

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.tokenizer.fast import native
from tokenmill.tokenizer.fast.engine import FastEngine
from tokenmill.tokenizer.fast.single_regex import as_one_regex

REAL = ["gpt2", "smollm2", "qwen3", "llama", "deepseek", "nano"]


def divided_engine(name):
    """Return the engine that this real tokenizer gets for the `divided` workload."""
    return "gigatoken" if name in ("gpt2", "qwen3", "llama") else "fastokens"


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_every_real_document_has_the_references_ids(name, real_tokenizer, data, tmp_path):
    path = real_tokenizer(name)
    summary = tokenmill.pretrain(data / "text", path, tmp_path, workers=1)
    assert (summary.engine, summary.engine_fault) == (divided_engine(name), None)
    assert 0.002 <= summary.checked_share < 0.05

    novel = "en_war_and_peace.txt"
    texts = {(novel, 1): (data / "text" / novel).read_bytes().decode()}
    for file in (data / "text").glob("*.jsonl"):
        texts |= {(file.name, n): r["content"] for n, r in enumerate(read_jsonl(file), 1)}
    bos = {"llama": [1], "deepseek": [32013]}.get(name, [])
    eos = {"gpt2": 50256, "qwen3": 151645, "deepseek": 32014, "nano": 3}.get(name, 2)
    encode, stored = reference_encoder(path), documents_by_place(tmp_path)
    assert stored.keys() == texts.keys()
    assert [p for p, text in texts.items() if stored[p] != [*bos, *encode(text), eos]] == []
    assert summary.dtype == ("uint32" if name == "qwen3" else "uint16")


def assert_fast_and_exact(path, texts, quick):
    """Check the ids of `texts` on fastokens, and on `quick`, the engine of a divided job."""
    loaded = Tokenizer.load(path)
    expected = list(map(reference_encoder(path), texts))
    for engine, workload in ({quick: "divided"} | {"fastokens": "undivided"}).items():
        tokenizer = loaded.for_workload(workload)
        encoded = tokenizer.encode_batch(texts)
        assert [t for n, t in enumerate(texts) if encoded.of(n).tolist() != expected[n]] == []
        assert tokenizer.take_report().name == engine


@pytest.mark.parametrize("name", REAL)
def test_random_awkward_text_has_the_references_ids(name, real_tokenizer):
    parts = [
        *"aZé中ࠀ한 \t\n\r1٣²'.,(=$+_▁ü\x00\x04\x85\xa0\u2003\u3000\u0301🦉",
        *"\x06\u1100\u1161\u212b\u180e",
        "  ",
        "'s",
        "the",
        "<s>",
    ]
    chance = random.Random(0)
    texts = ["".join(chance.choices(parts, k=chance.randint(1, 14))) for _ in range(4000)]
    texts += ["", *(run * 9000 for run in "= █\n")]
    assert_fast_and_exact(real_tokenizer(name), texts, divided_engine(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_every_character_has_the_references_ids(name, real_tokenizer, monkeypatch):
    # Otherwise gigatoken would leave these texts to fastokens, since they are mostly not ASCII.
    monkeypatch.setattr(native, "_MOST_NON_ASCII_CHARACTERS_PER_BYTE", 1)
    characters = [chr(c) for c in range(0x34000) if not 0xD800 <= c < 0xE000]
    texts = [f"a{c}'s {c}.a  {c}e\u0323{c}\u0301\u3000{c}" for c in characters]
    assert_fast_and_exact(real_tokenizer(name), texts, divided_engine(name))


@pytest.mark.parametrize("name", ["smollm2", "deepseek"])
def test_one_regex_cuts_where_the_stages_do(name, real_tokenizer):
    path = real_tokenizer(name) / "tokenizer.json"
    stages = tokenizers.Tokenizer.from_file(str(path)).pre_tokenizer
    regex = as_one_regex(json.loads(path.read_text("utf-8"))["pre_tokenizer"])
    one = pre.Sequence([pre.Split(Regex(regex), "isolated"), pre.ByteLevel(False, use_regex=False)])

    @settings(max_examples=1500)
    @given(st.text("as中ࠀ𠀀 \t\n\r1٣²'.。！$€\xa0\u2003\u3000\u0301\u0941🦉", max_size=12))
    def check(text):
        assert one.pre_tokenize_str(text) == stages.pre_tokenize_str(text)

    check()


@pytest.mark.parametrize("pattern", [r"[\p{L}&&[^a-m]]+", r"^[a-z]+ +\S+\n|\s"])
def test_split_patterns_that_fast_engines_misread(tmp_path, pattern):
    stages = [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]
    folder = train_tiny_tokenizer(tmp_path, pre.Sequence(stages), vocab_size=420)
    tokenizer, encode = Tokenizer.load(folder), reference_encoder(folder)
    for text in ["banjo", "the red\nmov eax\npush frame\n"]:
        assert tokenizer.encode(text) == encode(text)
        assert tokenizer.for_workload("divided").encode(text) == encode(text)


@pytest.fixture
def wrong_on(monkeypatch):
    """Make the fast engine misbehave on texts that hold a marker."""

    def install(marker, fail=False):
        sound = FastEngine.encode

        def encode(self, texts, parse_special):
            if fail and any(marker in text for text in texts):
                raise BaseException("panic")
            return sound(self, [text.replace(marker, "?") for text in texts], parse_special)

        monkeypatch.setattr(FastEngine, "encode", encode)

    return install


@pytest.mark.parametrize("fail", [False, True])
def test_a_fault_in_a_late_shard_redoes_every_shard(
    tiny, tmp_path, small_shards, wrong_on, caplog, fail
):
    texts = sentences(200)
    texts[3] += "QQ"  # wrong in the first shard too, where the sample does not look
    texts[120:] = [text + "QQ" for text in texts[120:]]
    wrong_on("QQ", fail)
    summary = tokenmill.pretrain(
        write_texts(tmp_path / "a.jsonl", texts), tiny, tmp_path / "o", workers=1
    )
    encode = reference_encoder(tiny)
    assert list(documents_by_place(tmp_path / "o").values()) == [[0, *encode(t), 1] for t in texts]
    assert (summary.engine, summary.checked_share) == ("tokenizers", 1.0)
    assert ("failed: panic" if fail else "other ids") in summary.engine_fault
    assert "reference engine does all" in caplog.text


def test_an_engine_that_is_wrong_on_the_newest_token_is_never_used(tiny, wrong_on, tmp_path):
    spec = json.loads((tiny / "tokenizer.json").read_text())
    spec["model"]["vocab"]["QQ"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["Q", "Q"])
    wrong_on("QQ")
    tokenizer = Tokenizer({"tokenizer.json": json.dumps(spec).encode()}, "extended")
    tokenizer.encode("harmless")
    assert "probe" in tokenizer.take_report().fault


def test_the_stored_ids_of_a_long_text_are_sampled(tiny, wrong_on):
    tokenizer = Tokenizer.load(tiny)
    tokenizer.encode("past the probes")
    wrong_on("QQ")
    text = "QQ".join(sentences(500))
    assert tokenizer.encode(text) == reference_encoder(tiny)(text)
    assert "other ids" in tokenizer.take_report().fault


def test_the_reference_encodes_a_large_batch_in_groups(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.tokenizer.kinds.tokenizers_library._GROUP_CHARACTERS", 200)
    texts = ["", *sentences(50), ""]
    encoded = Tokenizer.load(tiny, engine="reference").encode_batch(texts)
    stock = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    expected = [each.ids for each in stock.encode_batch(texts, add_special_tokens=False)]
    assert [encoded.of(index).tolist() for index in range(len(texts))] == expected


def test_retokenizing_finds_the_one_document_that_sampling_missed(tiny, tmp_path, wrong_on):
    texts = sentences(300)
    texts[7] += "QQ"
    wrong_on("QQ")
    tokenmill.pretrain(write_texts(tmp_path / "a.jsonl", texts), tiny, tmp_path / "o")
    assert tokenmill.verify(tmp_path / "o").retokenized == 0
    with pytest.raises(TokenmillError, match=r"reference's ids for .*a\.jsonl, line 8\."):
        tokenmill.verify(tmp_path / "o", retokenize=True)

    tokenmill.pretrain(tmp_path / "a.jsonl", tiny, tmp_path / "r", engine="reference")
    assert tokenmill.verify(tmp_path / "r", retokenize=True).retokenized == 300
    write_texts(tmp_path / "a.jsonl", texts[1:])
    with pytest.raises(TokenmillError, match=r"a\.jsonl is missing or has changed"):
        tokenmill.verify(tmp_path / "r", retokenize=True)


@pytest.mark.parametrize("unit", ["mov eax 1 ", "moveax1"])
@pytest.mark.parametrize("repeats", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.slow
def test_one_long_repetitive_document(name, unit, repeats, real_tokenizer, tmp_path):
    path, text = real_tokenizer(name), unit * repeats
    tokenmill.pretrain(write_texts(tmp_path / "a.jsonl", [text]), path, tmp_path / "o", val=0)
    [document] = tokenmill.open_dataset(tmp_path / "o").documents()
    assert np.array_equal(document.ids[int(name == "llama") : -1], reference_encoder(path)(text))


def test_a_character_that_is_misread_is_caught_where_it_first_comes(tiny, tmp_path, wrong_on):
    texts = sentences(300)
    texts[7] += "\u0e5a"
    texts[250] = f"\u0e5a{texts[250]}"
    wrong_on("\u0e5a")
    summary = tokenmill.pretrain(write_texts(tmp_path / "a.jsonl", texts), tiny, tmp_path / "o")
    encode = reference_encoder(tiny)
    assert list(documents_by_place(tmp_path / "o").values()) == [[0, *encode(t), 1] for t in texts]
    assert (summary.engine, summary.engine_fault) == ("gigatoken", None)


@pytest.mark.parametrize("wrong", ["龜", "x\u0e5ay"])
def test_a_mistake_beside_a_new_character_is_a_fault(tiny, tmp_path, wrong_on, wrong):
    texts = sentences(300)
    texts[7] += f" {wrong} and on"
    wrong_on(wrong)
    summary = tokenmill.pretrain(write_texts(tmp_path / "a.jsonl", texts), tiny, tmp_path / "o")
    assert summary.engine == "tokenizers" and wrong in summary.engine_fault


def with_added(tiny, folder, tokens, normalizer=None):
    """Save the tiny tokenizer in `folder` with more added tokens, and return its reference."""
    built = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    built.add_tokens(tokens)
    if normalizer:
        built.normalizer = normalizer
    built.save(str(folder / "tokenizer.json"))
    return built


@pytest.mark.parametrize(
    ("token", "engine"),
    [
        (AddedToken("<t>", normalized=False), "gigatoken"),
        (AddedToken("<t>", lstrip=True, rstrip=True, normalized=False), "gigatoken"),
        (AddedToken("e;", normalized=False), "gigatoken"),
        (AddedToken("s>a", normalized=False), "fastokens"),
        (AddedToken("red", single_word=True, normalized=False), "fastokens"),
        (AddedToken("é;", normalized=True), "fastokens"),
    ],
    ids=str,
)
def test_added_tokens_beside_special_ones_and_normalising(token, engine, tiny, tmp_path):
    built = with_added(tiny, tmp_path, [token], tokenizers.normalizers.NFC())
    parts = [*"ae; \n\u0301\u0338\u037e\x06", "<s>", "</s>", "<t>", "red"]
    chance = random.Random(0)
    texts = ["".join(chance.choices(parts, k=chance.randint(0, 8))) for _ in range(2000)]
    tokenizer = Tokenizer.load(tmp_path).for_workload("divided")
    for parse in (True, False):
        built.encode_special_tokens = not parse
        encoded = tokenizer.encode_batch(texts, parse_special=parse)
        expected = built.encode_batch_fast(texts, add_special_tokens=False)
        assert [t for n, t in enumerate(texts) if encoded.of(n).tolist() != expected[n].ids] == []
    tokenizer.take_report()
    tokenizer.encode("the red")
    assert tokenizer.take_report().name == engine


@pytest.mark.parametrize(
    "config", [None, *(pytest.param({"legacy": b}, marks=pytest.mark.slow) for b in (False, True))]
)
def test_an_extended_llama_needs_its_new_tokens_only_on_lines_that_spell_them(
    config, real_tokenizer, data, tmp_path
):
    tasks = json.loads((data / "decompile/decompile-eval-executable-gcc-obj.json").read_text())
    listings = [task["input_asm_prompt"] for task in tasks[:40]]
    corpus, folder = write_texts(tmp_path / "a.jsonl", listings), tmp_path / "t"
    tokenmill.vocab.extend(real_tokenizer("llama"), corpus, folder, new_tokens=120, domain="asm")
    if config:
        config = config | {"tokenizer_class": "LlamaTokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, chance = Tokenizer.load(folder), random.Random(0)
    assert next(tokenizer.file_kind.fast_specs(False, "divided")).fallback
    parts = [*"".join(listings[:6]).splitlines(keepends=True), *sentences(50), *"\n\n\n ▁a"]
    texts = ["".join(chance.choices(parts, k=chance.randint(0, 8))) for _ in range(1000)]
    quick = tokenizer.for_workload("divided")
    assert quick.encode_batch(texts).equals(tokenizer.file_kind.encode(texts, False))
    assert quick.take_report().name == "gigatoken"


@pytest.mark.parametrize("parse_special", [False, True])
def test_swapped_punctuation_changes_no_id(parse_special, real_tokenizer, tmp_path):
    spec = Tokenizer.load(real_tokenizer("llama")).file_kind.as_spec()
    built = tokenizers.Tokenizer.from_str(json.dumps(spec))
    built.add_tokens([AddedToken("f_(", normalized=False)])
    built.add_special_tokens([AddedToken("<|im_end|>", normalized=False)])
    built.encode_special_tokens = not parse_special
    # JSON may write any character as an escape sequence.
    content = built.to_str().replace('"__"', '"\\u005f_"')
    tokenizer = Tokenizer({"tokenizer.json": content.encode()}, "llama").for_workload("divided")

    parts = [*"!?_() \n;f1", "self", "__", "<|im_end|>", "<|im!end|>", "f!?"]
    chance = random.Random(0)
    texts = ["".join(chance.choices(parts, k=chance.randint(0, 10))) for _ in range(2000)]
    encoded = tokenizer.encode_batch(texts, parse_special=parse_special)
    expected = built.encode_batch_fast(texts, add_special_tokens=False)
    assert [t for n, t in enumerate(texts) if encoded.of(n).tolist() != expected[n].ids] == []
    assert tokenizer._engine._engines[parse_special].engine.spec.swaps_punctuation


@pytest.mark.parametrize("parse_special", [False, True])
def test_gpt2_loads_from_ranks_despite_the_eos_in_its_vocabulary(parse_special, real_tokenizer):
    tokenizer = Tokenizer.load(real_tokenizer("gpt2")).for_workload("divided")
    ids = tokenizer.encode("a<|endoftext|>", parse_special=parse_special)
    assert ids == ([64, 50256] if parse_special else [64, 27, 91, 437, 1659, 5239, 91, 29])
    assert tokenizer._engine._engines[parse_special].engine.spec.tiktoken_scheme == "gpt2"


def test_an_engine_whose_cache_has_grown_is_made_anew(tiny, monkeypatch):
    monkeypatch.setattr(native, "_BYTES_BETWEEN_CHECKS", 1000)
    monkeypatch.setattr(native, "_BYTES_BEFORE_BASELINE", 0)
    monkeypatch.setattr(native, "_MOST_NON_ASCII_CHARACTERS_PER_BYTE", 1)  # as the probes are
    monkeypatch.setattr(native, "resident_bytes", count(1, 2**25).__next__)
    monkeypatch.setattr(native, "word_cache_allowance", lambda resident: 56 * 2**20)
    tokenizer = Tokenizer.load(tiny).for_workload("divided")
    loads = []
    load = native.Gigatoken._load
    monkeypatch.setattr(native.Gigatoken, "_load", lambda self: loads.append(load(self)))
    for text in sentences(300):
        assert tokenizer.encode(text) == tokenizer.file_kind.encode([text], False).ids.tolist()
    assert 2 < len(loads) < 18 and tokenizer.take_report().name == "gigatoken"


def test_text_without_spaces_moves_on_to_fastokens(tiny, monkeypatch):
    monkeypatch.setattr(native, "_BYTES_BETWEEN_CHECKS", 100_000)
    tokenizer, encode = Tokenizer.load(tiny).for_workload("divided"), reference_encoder(tiny)
    tokenizer.encode("a line " * 20_000)
    tokenizer.encode("a look is due")
    assert tokenizer.take_report().name == "gigatoken"
    texts = [f"中文{'数据' * n}" for n in range(1, 4000, 100)]
    assert list(map(tokenizer.encode, texts)) == list(map(encode, texts))
    report = tokenizer.take_report()
    assert (report.name, report.fault) == ("fastokens", None)
    assert report.text_bytes == len("".join(texts).encode())


def test_a_job_gets_the_engine_for_its_size(tiny, tmp_path, monkeypatch, small_shards):
    def engine(name, texts):
        file = write_texts(tmp_path / f"{name}.jsonl", texts)
        return tokenmill.pretrain(file, padded, tmp_path / name, workers=1).engine

    padded = Tokenizer(
        {"tokenizer.json": (tiny / "tokenizer.json").read_bytes() + b" " * 10**5}, ""
    )
    assert engine("tiny", ["one line"]) == "tokenizers"
    assert engine("short", sentences(200)) == "gigatoken"
    monkeypatch.setattr("tokenmill.build.sizing._LONG_SHARD", 10_000)
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 2**20)
    assert engine("undivided", sentences(200)) == "fastokens"
