import json
import random

import pytest
import sentencepiece
import tokenizers
from helpers import run_cli, write_jsonl

from tokenmill import vocab
from tokenmill.core.errors import TokenmillError


def both_files(folder):
    return (
        sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")),
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )


def assert_same_ids(folder, texts):
    model, converted = both_files(folder)
    encodings = converted.encode_batch(texts, add_special_tokens=False)
    assert [encoding.ids for encoding in encodings] == model.encode(texts)


@pytest.mark.parametrize(("base", "model_type"), [("spm", "bpe"), ("unigram", "unigram")])
def test_unseen_pieces_are_appended_in_order(files, tmp_path, listings, base, model_type):
    other = tmp_path / "other"
    vocab.train(
        files / "asm.jsonl", other, kind="sentencepiece", vocab_size=400, model_type=model_type
    )
    summary = vocab.merge(files / base, other, tmp_path / "out", check_transformers=False)
    models = [both_files(folder)[0] for folder in (files / base, other, tmp_path / "out")]
    old, donor, merged = (model.id_to_piece(list(range(len(model)))) for model in models)
    assert merged == old + [piece for piece in donor if piece not in old]
    assert summary.vocab_size == len(merged)
    assert models[2].decode(models[2].encode(listings)) == listings
    assert len(models[2].encode(listings[0])) < len(models[0].encode(listings[0]))
    used = {piece for each in models[2].encode(listings, out_type=str) for piece in each}
    assert not used & set(summary.unreachable)
    if model_type == "bpe":
        assert_same_ids(tmp_path / "out", listings)


@pytest.mark.slow
def test_llama_and_asm4000(real_tokenizer, data, tmp_path):
    """The figures are those of docs/checks.md."""
    bases = real_tokenizer("llama"), real_tokenizer("asm4000")
    done = run_cli(
        "tokenizer", "merge", *bases, "-o", tmp_path, "--no-check-transformers", "--json"
    )
    model, converted = both_files(tmp_path)
    assert len(model) == converted.get_vocab_size() == 33_892
    tasks = json.loads(next((data / "decompile").iterdir()).read_text())
    pieces = [piece.replace("▁", " ") for piece in model.id_to_piece(list(range(32_000, 33_892)))]
    rng = random.Random(0)
    jumbles = ["".join(rng.choices(pieces, k=10)) for _ in range(2000)]
    runs = [piece * count for piece in pieces for count in (2, 3, 5)]
    assert_same_ids(tmp_path, [task["input_asm_prompt"] for task in tasks] + jumbles + runs)

    never = [piece for i, piece in enumerate(pieces, 32_000) if i not in model.encode(f"\n{piece}")]
    assert len(never) == 31
    assert [piece.replace("▁", " ") for piece in json.loads(done.stdout)["unreachable"]] == never

    listings = [{"text": task["input_asm_prompt"]} for task in tasks]
    corpus = write_jsonl(tmp_path / "listings.jsonl", listings)
    merged = vocab.compare([bases[0], tmp_path], on=corpus).tokenizers[1]
    assert f"{merged.saving:.1%}" == "30.0%"


@pytest.mark.parametrize(("base", "other"), [("bpe", "spm"), ("spm", "bpe"), ("spm", "unigram")])
def test_different_kinds_are_refused(files, tmp_path, base, other):
    with pytest.raises(TokenmillError, match="tokenizer extend"):
        vocab.merge(files / base, files / other, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_file_that_is_read_without_its_folder_gets_a_warning(tmp_path, caplog):
    for name in ("base", "other"):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([f"{name} words, {name}{n}" for n in range(99)]),
            model_prefix=str(tmp_path / name),
            vocab_size=24,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    (tmp_path / "tokenizer.json").write_text("{}")
    models = tmp_path / "base.model", tmp_path / "other.model"
    vocab.merge(*models, tmp_path / "out", check_transformers=False)
    assert "base.model is read alone" in caplog.text
