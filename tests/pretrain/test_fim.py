"""`pretrain --fim`: the layouts, that no text is lost, and that no sample is ever cut."""

import random
import shlex
import unicodedata
from collections import Counter

import pytest
from corpora import data_bytes, documents_by_place, sentences, write_texts
from helpers import run_cli, slow, write_jsonl
from pretrain.code_tokenizers import (
    DEEPSEEK_FIM,
    QWEN_FIM,
    QWEN_MARKERS,
    code_llama,
    encoder_without,
    library_tokenizer,
    with_markers,
)

import tokenmill
from tokenmill import TokenmillError

FRAGMENTS = [
    "def f(x):",
    "    return x",
    "\n",
    "\r\n",
    "\n\n",
    "中文注释",
    "👩‍👩‍👧",
    "🦉",
    " ",
    "\t",
    "}",
]
FRAGMENTS += ["banjo " * 9, "</s>", *QWEN_MARKERS]


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    return with_markers(tiny, tmp_path_factory.mktemp("fim") / "coder", QWEN_MARKERS)


def random_texts(count, seed=0, longest=120):
    chance = random.Random(seed)
    return ["".join(chance.choices(FRAGMENTS, k=chance.randint(1, longest))) for _ in range(count)]


def build(folder, texts, tokenizer, name="out", **options):
    source = write_texts(folder / f"{name}.jsonl", texts)
    options = {"fim": 0.5, "seq_len": 64, "val": 0, "workers": 1, **options}
    return tokenmill.pretrain(source, tokenizer, folder / name, **options)


def samples_by_line(folder, split="train"):
    """Return the ids of each record's samples, in their order, under the record's line."""
    dataset = tokenmill.open_dataset(folder, split)
    documents = dataset.documents()
    found = []
    for spans in dataset.document_spans():
        for shard, entry in zip(spans["shard"], dataset.entries(spans), strict=True):
            line = dataset.manifest.shards[shard].lines_before + int(entry["line"])
            found.append((line, int(entry["sample"]), next(documents).ids.tolist()))
    samples = {}
    for line, _, ids in sorted(found):
        samples.setdefault(line, []).append(ids)
    return samples


def parts_of(ids, markers):
    """Return the ids that follow each of the three markers, which must come once and in order."""
    assert [each for each in ids if each in markers] == markers
    first, second, third = map(ids.index, markers)
    return ids[first + 1 : second], ids[second + 1 : third], ids[third + 1 :]


def assert_rows_hold_whole_documents(folder):
    dataset = tokenmill.open_dataset(folder)
    for index in range(len(dataset)):
        assert all(piece.length == piece.of for piece in dataset.pieces(index))


@pytest.mark.parametrize("seq_len", [24, 64, 500])
@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_every_sample_joins_back_into_its_text(coder, tmp_path, seq_len, engine, fast_for_any_size):
    texts = random_texts(150, seed=seq_len)
    summary = build(tmp_path, texts, coder, seq_len=seq_len, fim_spm=0.5, engine=engine)
    library = library_tokenizer(coder)
    markers = [library.token_to_id(token) for token in QWEN_FIM]
    never_in_text = {0, 1, *map(library.token_to_id, QWEN_MARKERS)}
    rearranged = 0
    samples = samples_by_line(tmp_path / "out")
    for line, text in enumerate(texts, 1):
        restored = ""
        for bos, *ids, eos in samples[line]:
            assert (bos, eos) == (0, 1)
            if ids[0] == markers[0]:
                rearranged += 1
                prefix, suffix, middle = parts_of(ids, markers)
                parts = [prefix, middle, suffix]
            else:
                parts = [ids]
            assert all(never_in_text.isdisjoint(part) for part in parts)
            restored += "".join(map(library.decode, parts))
        assert restored == text
    assert summary.pack == "best-fit"
    assert summary.counters["fim_samples"] == rearranged
    assert 0.4 < rearranged / summary.splits["train"].documents < 0.6
    assert_rows_hold_whole_documents(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "markers", "prompt", "eos"),
    [
        # The prompts of the READMEs of Qwen2.5-Coder and DeepSeek-Coder.
        ("qwen3", QWEN_FIM, "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>", "<|endoftext|>"),
        ("deepseek", DEEPSEEK_FIM, "<｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>", "32014"),
    ],
    ids=["qwen", "deepseek"],
)
def test_samples_have_the_ids_of_the_makers_prompts(
    real_tokenizer, tmp_path, name, markers, prompt, eos
):
    folder = real_tokenizer(name)
    texts = [f"def sort{n}(items):\n    # 排序\n    return sorted(items)\n" for n in range(20)]
    spelling = f'tokens = ["{markers[0]}", {markers[1]}x]\nprint(1){markers[2]}\n'
    spellings = [spelling * number for number in range(1, 9)]
    build(tmp_path, texts + spellings, folder, fim=1, seq_len=2048, eos=eos)
    library = library_tokenizer(folder)
    marker_ids = [library.token_to_id(token) for token in markers]
    as_text = encoder_without(folder, markers)
    samples = samples_by_line(tmp_path / "out")
    for line, text in enumerate(texts + spellings, 1):
        [[*ids, last]] = samples[line]
        assert eos in (library.id_to_token(last), str(last))
        parts = parts_of(ids, marker_ids)
        prefix, suffix, middle = map(library.decode, parts)
        assert prefix + middle + suffix == text
        assert list(parts) == [as_text(prefix), as_text(suffix), as_text(middle)]
        if text in texts:
            assert ids == library.encode(prompt.format(prefix, suffix) + middle).ids


def test_the_suffix_first_order_is_megatrons(coder, tmp_path):
    texts = sentences(40)
    build(tmp_path, texts, coder, "psm", fim=1, seq_len=2048)
    build(tmp_path, texts, coder, "spm", fim=1, seq_len=2048, fim_spm=1)
    markers = [library_tokenizer(coder).token_to_id(token) for token in QWEN_FIM]
    suffix_first = samples_by_line(tmp_path / "spm")
    for line, [ids] in samples_by_line(tmp_path / "psm").items():
        prefix, suffix, middle = parts_of(ids[:-1], markers)
        # As in `GPTFIMDataset._permute` of Megatron-LM.
        expected = [markers[0], markers[1], *suffix, markers[2], *prefix, *middle]
        assert suffix_first[line] == [[0, *expected, 1]]


@pytest.mark.parametrize("engine", ["reference", *slow("auto")])
def test_code_llama_gets_a_dummy_prefix_only_on_the_prefix(
    real_tokenizer, tmp_path, engine, fast_for_any_size
):
    import sentencepiece

    model = code_llama(real_tokenizer("llama"), tmp_path / "tokenizer.model")
    library = sentencepiece.SentencePieceProcessor(model_file=str(model))
    texts = [f"def f{n}(x):\n    return ☺☺ x + {n}\n" for n in range(30)]
    build(tmp_path, [*texts, "a <PRE> b <EOT> c" * 9], model, fim=1, seq_len=256, engine=engine)
    markers = library.piece_to_id(["▁<PRE>", "▁<SUF>", "▁<MID>"])
    end_of_middle = library.piece_to_id("▁<EOT>")
    samples = samples_by_line(tmp_path / "out")

    def without_dummy_prefix(text):  # as `encode_infilling` in Meta's codellama
        return library.encode("☺" + text)[2:]

    for line, text in enumerate(texts, 1):
        [ids] = samples[line]
        prefix, suffix, _ = parts_of(ids, markers)
        start = len(library.decode(prefix))
        end = len(text) - len(library.decode([library.piece_to_id("☺"), *suffix])) + 1
        assert ids == [
            *(library.bos_id(), markers[0], *library.encode(text[:start])),
            *(markers[1], *without_dummy_prefix(text[end:])),
            *(markers[2], *without_dummy_prefix(text[start:end]), end_of_middle, library.eos_id()),
        ]
    [spelling] = samples[len(texts) + 1]
    assert [each for each in spelling if each >= markers[0]] == [*markers, end_of_middle]


def test_cuts_are_uniform_and_follow_the_content_and_the_seed(coder, tmp_path, small_shards):
    texts = [f"{number:04}" * 10 for number in range(600)]
    build(tmp_path, texts, coder, fim=1, seq_len=128)
    build(tmp_path, texts[::-1], coder, "reversed", fim=1, seq_len=128)
    build(tmp_path, texts, coder, "seeded", fim=1, seq_len=128, seed=1)
    samples = list(samples_by_line(tmp_path / "out").values())
    assert samples[::-1] == list(samples_by_line(tmp_path / "reversed").values())
    assert samples != list(samples_by_line(tmp_path / "seeded").values())
    library = library_tokenizer(coder)
    markers = [library.token_to_id(token) for token in QWEN_FIM]
    for part in zip(*(parts_of(ids[:-1], markers) for [ids] in samples), strict=True):
        mean_length = sum(len(library.decode(ids)) for ids in part) / len(part)
        assert mean_length == pytest.approx(40 / 3, rel=0.1)


@pytest.mark.parametrize("dedup", [False, True])
def test_records_go_where_they_go_without_fim(coder, tmp_path, dedup):
    import tokenizers

    normalizing = with_markers(coder, tmp_path / "nfc", [])
    library = library_tokenizer(coder)
    library.normalizer = tokenizers.normalizers.NFC()
    library.save(str(normalizing / "tokenizer.json"))
    licence = "the same licence\n" * 12
    texts = [f"{licence}été {text}" for text in sentences(60)]
    texts += texts[:20] + [unicodedata.normalize("NFD", text) for text in texts[20:]]
    test_set = write_jsonl(tmp_path / "test.jsonl", [{"q": max(sentences(60), key=len)}])
    options = {"val": 0.4, "dedup": dedup, "exclude": test_set}
    summary = build(tmp_path, texts, normalizing, **options)
    build(tmp_path, texts, normalizing, "plain", fim=0, **options)
    for split in ("train", "val"):
        plain_lines = [line for _, line in documents_by_place(tmp_path / "plain", [split])]
        samples = samples_by_line(tmp_path / "out", split)
        assert list(samples) == plain_lines
    rejected = (tmp_path / "out/rejected.jsonl").read_text().replace("out.jsonl", "plain.jsonl")
    assert rejected == (tmp_path / "plain/rejected.jsonl").read_text() != ""

    # Different texts have equal pieces here. Those are reported, and a mix withholds them.
    leaks = summary.counters["training_documents_also_in_validation"]
    assert tokenmill.verify(tmp_path / "out", retokenize=True).leaks == leaks > 0
    tokenmill.mix([f"{tmp_path / 'out'}=1x"], tmp_path / "mixed")
    assert tokenmill.verify(tmp_path / "mixed").leaks == 0


def test_one_long_text_is_not_cut_between_the_splits(coder, tmp_path):
    build(tmp_path, ["banjo fox\n" * 300], coder, fim=1, seq_len=4096, val=0.2)
    assert_rows_hold_whole_documents(tmp_path / "out")


def test_workers_and_rebuilds_give_the_same_bytes(coder, tmp_path, small_shards):
    sources = [write_texts(tmp_path / f"{n}.jsonl", random_texts(30, seed=n)) for n in range(3)]
    options = {"fim": 0.5, "seq_len": 64, "val": 0.2}
    tokenmill.pretrain(sources, coder, tmp_path / "fresh", workers=2, **options)
    tokenmill.pretrain(sources[1:], coder, tmp_path / "grown", workers=1, **options)
    grown = tokenmill.pretrain(
        sources, coder, tmp_path / "grown", workers=1, overwrite=True, **options
    )
    assert grown.resumed_shards
    assert data_bytes(tmp_path / "grown") == data_bytes(tmp_path / "fresh")


def test_repack_and_mix_keep_samples_whole_or_refuse(coder, tmp_path):
    build(tmp_path, random_texts(40), coder)
    build(tmp_path, sentences(40), coder, "plain", fim=0)
    out = tmp_path / "out"
    for options in ({"pack": "concat"}, {"seq_len": 32}):
        with pytest.raises(TokenmillError, match="cut"):
            tokenmill.repack(out, tmp_path / "refused", **options)
        with pytest.raises(TokenmillError, match="cut"):
            tokenmill.mix({tmp_path / "plain": 1, out: 1}, tmp_path / "refused", **options)
    tokenmill.repack(out, tmp_path / "longer", seq_len=100)
    assert_rows_hold_whole_documents(tmp_path / "longer")
    mixed = tokenmill.mix({tmp_path / "plain": 1, out: 1}, tmp_path / "mixed", dedup=True)
    assert mixed.pack == "best-fit"
    assert tokenmill.verify(tmp_path / "mixed", retokenize=True).retokenized


def test_a_later_stage_and_its_compacted_copy_keep_samples_whole(coder, tmp_path):
    build(tmp_path, random_texts(40), coder)
    build(tmp_path, sentences(40), coder, "plain", fim=0, seq_len=32)
    source = [f"{tmp_path / 'out'}=0.5x"]
    with pytest.raises(TokenmillError, match="would cut"):
        tokenmill.mix(source, tmp_path / "refused", after=tmp_path / "plain", pack="concat")
    stage = tokenmill.mix(source, tmp_path / "stage", after=tmp_path / "plain")
    assert (stage.pack, stage.seq_len) == ("best-fit", 64)
    tokenmill.repack(tmp_path / "stage", tmp_path / "compact", compact=True)
    for name in ("stage", "compact"):
        assert_rows_hold_whole_documents(tmp_path / name)
        assert tokenmill.verify(tmp_path / name, retokenize=True).retokenized


def test_mix_finds_a_test_item_that_fim_has_cut(coder, tmp_path):
    item = " ".join(f"word{number}" for number in range(14))
    texts = [f"{number} {item} {number}" for number in range(30)]
    build(tmp_path, [*texts, *sentences(5)], coder, fim=1, fim_spm=0.5, seq_len=80)
    test_set = write_jsonl(tmp_path / "test.jsonl", [{"question": item}])
    mixed = tokenmill.mix([f"{tmp_path / 'out'}=1x"], tmp_path / "mixed", exclude=test_set)
    assert mixed.records.left_out == len(texts)


@pytest.mark.parametrize(
    ("format", "cuts"), [("megatron", True), ("nanogpt", True), ("mds", False), ("olmo", False)]
)
def test_an_export_says_if_its_trainer_cuts_samples(coder, tmp_path, format, cuts):
    build(tmp_path, random_texts(20), coder, val=0.3)
    notes = tokenmill.export(tmp_path / "out", tmp_path / "export", format=format).notes
    assert any("fill-in-the-middle" in note for note in notes) == cuts


def test_markers_can_be_named(tiny, tmp_path):
    named = with_markers(tiny, tmp_path / "named", ["<a>", "<b>", "<c>"])
    with pytest.raises(TokenmillError, match="--fim-tokens"):
        build(tmp_path, ["x"], named)
    source = write_texts(tmp_path / "in.jsonl", ["one <b> two <c>" * 5])
    flags = ["--fim", 1, "--fim-tokens", "<c>,<a>,<b>", "--val", 0]
    assert run_cli("pretrain", source, "-t", named, "-o", tmp_path / "out", *flags).returncode == 0
    [[ids]] = samples_by_line(tmp_path / "out").values()
    parts_of(ids, [library_tokenizer(named).token_to_id(token) for token in ("<c>", "<a>", "<b>")])


@pytest.mark.slow
def test_markers_can_be_added_as_the_error_advises(tiny, tmp_path):
    with pytest.raises(TokenmillError) as raised:
        build(tmp_path, sentences(20), tiny)
    values = {"TOKENIZER": tiny, "DIR": tmp_path / "extended"}
    advised = shlex.split(str(raised.value).rpartition(": tokenmill ")[2])
    assert run_cli(*(values.get(word, word) for word in advised)).returncode == 0
    assert build(tmp_path, sentences(20), tmp_path / "extended", fim=1).counters["fim_samples"]


def test_a_text_that_cannot_avoid_a_marker_is_rejected(tiny, tmp_path):
    summary = build(tmp_path, ["a + b", "the fox"], tiny, fim_tokens=["+", "-", "*"])
    assert Counter(summary.records.reasons) == {"marker in text": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fim": 1.5}, "--fim"),
        ({"fim": float("nan")}, "--fim"),
        ({"fim_spm": -1}, "--fim-spm"),
        ({"fim": 0, "fim_spm": 0.5}, "needs a --fim rate"),
        ({"fim_tokens": "<pad>,<s>"}, "three tokens"),
        ({"fim_tokens": "<pad>,<pad>,a"}, "three different"),
        ({"fim_tokens": "<pad>,</s>,a"}, "three different"),
        ({"fim_tokens": "<pad>,<nothing>,a"}, "is not a token"),
        ({"parse_special": True}, "Leave out --parse-special"),
        ({"seq_len": 8}, "--seq-len of 16"),
    ],
)
def test_bad_options_are_refused(coder, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        build(tmp_path, ["text"], coder, **options)


def test_an_ordinary_build_keeps_the_served_ids_of_a_marker_and_warns(coder, tmp_path, caplog):
    text = "a <|fim_prefix|> b </s>"
    build(tmp_path, [text], coder, "plain", fim=0)
    marker = library_tokenizer(coder).token_to_id("<|fim_prefix|>")
    assert marker in samples_by_line(tmp_path / "plain")[1][0]
    warning = "1 document(s) contain the text of a fill-in-the-middle or repository marker"
    assert warning in caplog.text
    caplog.clear()
    build(tmp_path, [text], coder, fim=1e-9)
    assert marker not in samples_by_line(tmp_path / "out")[1][0]
    assert "<|fim_prefix|> in 1" in caplog.text
    assert "--parse-special" not in caplog.text
