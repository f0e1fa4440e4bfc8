"""Tiny tokenizers of every kind, each with a counter that does not go through tokenmill."""

import io
import json
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from tokenmill.tokenizer import Tokenizer

WORDS = [
    "the",
    "mill",
    "turns",
    "grain",
    "into",
    "flour",
    "and",
    "water",
    "runs",
    "under",
    "a",
    "wheel",
    "水车",
    "磨坊",
    "面粉",
    "ねこ",
]


class Subject(NamedTuple):
    tokenizer: Tokenizer
    count: Callable[[str], int]


def training_lines():
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=12)) + rng.choice(".。!\n") for _ in range(200)]


def train_byte_level(path):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(training_lines(), trainer)
    tokenizer.save(str(path))


def train_word_piece(path):
    """Lower-cases, drops spaces and accents, and turns a whole unknown word into one token."""
    tokenizer = tokenizers.Tokenizer(models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = ["[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(vocab_size=70, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(training_lines(), trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(path))


def train_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(training_lines()),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())


def write_nano(path):
    specials = ["<|padding|>", "<|unknown|>", "<|bos|>", "<|eos|>"]
    tokens = specials + sorted(set("".join(training_lines())) | set(WORDS) | {"the mill"})
    stoi = {token: index for index, token in enumerate(tokens)}
    special = {token: stoi[token] for token in specials}
    spec = {"vocab_size": len(tokens), "stoi": stoi, "itos": tokens, "special_tokens": special}
    path.write_text(json.dumps(spec))


def independent_counter(path):
    """Count as a user of the tokenizer's own library would, with what it adds."""
    if path.suffix == ".model":
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        return lambda text: len(model.encode(text, add_bos=model.bos_id() >= 0))
    file = path / "tokenizer.json" if path.is_dir() else path
    vocabulary = json.loads(file.read_text("utf-8")).get("stoi")
    if vocabulary is None:
        reference = tokenizers.Tokenizer.from_file(str(file))
        reference.no_truncation()
        return lambda text: len(reference.encode(text))
    sizes = sorted({len(token) for token in vocabulary}, reverse=True)

    def longest_match(text):
        position = count = 0
        while position < len(text):
            position += next((n for n in sizes if text[position : position + n] in vocabulary), 1)
            count += 1
        return count

    return longest_match


TINY = {
    "byte-level": ("tokenizer.json", train_byte_level),
    "word-piece": ("tokenizer.json", train_word_piece),
    "sentencepiece-bytes": (
        "tokenizer.model",
        lambda path: train_sentencepiece(
            path,
            model_type="bpe",
            vocab_size=340,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        ),
    ),
    "sentencepiece-lossy": (
        "tokenizer.model",
        lambda path: train_sentencepiece(path, vocab_size=60),
    ),
    "tiny-nano": ("nano.json", write_nano),
}


@pytest.fixture(scope="session")
def tokenizer_path(tmp_path_factory, real_tokenizer):
    made = {}

    def find(name):
        if name not in TINY:
            return real_tokenizer(name)
        if name not in made:
            file, write = TINY[name]
            made[name] = tmp_path_factory.mktemp(name) / file
            write(made[name])
        return made[name]

    return find


@pytest.fixture(scope="session")
def subject(tokenizer_path):
    loaded = {}

    def load(name):
        if name not in loaded:
            path = tokenizer_path(name)
            loaded[name] = Subject(Tokenizer.load(path), independent_counter(path))
        return loaded[name]

    return load
