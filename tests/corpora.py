"""Seeded text, a tiny tokenizer, and ways to read a dataset that bypass the code under test."""

import hashlib
import json
import random

import tokenizers
from helpers import write_jsonl

import tokenmill

WORDS = ["\n", "\n\n", "été", "中文", "数据", "🦉", ",", ".", "12", "345"]
WORDS += ["the", "red", "blue", "fox", "mov", "eax", "push", "frame", "a", "of", "line"]


def sentences(count, seed=0, longest=40):
    """Distinct texts."""
    chance = random.Random(seed)
    return [
        f"{seed}-{number} " + " ".join(chance.choices(WORDS, k=chance.randint(1, longest)))
        for number in range(count)
    ]


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def train_tiny_tokenizer(folder, pre_tokenizer=None, vocab_size=330):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = pre_tokenizer or byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*sentences(200), "banjo " * 200], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    return folder


def reference_encoder(path):
    """The tokenizer's own library, or for Nano a plain loop; special tokens stay text."""
    if path.suffix == ".model":
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_file=str(path)).encode
    if path.name.startswith("tokenizer_"):
        return nano_encoder(json.loads(path.read_text("utf-8")))
    tokenizer = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def nano_encoder(nano, parse_special=False):
    hidden = {} if parse_special else nano["special_tokens"]
    ids = {token: i for token, i in nano["stoi"].items() if token not in hidden}
    prefixes = {token[:end] for token in ids for end in range(1, len(token) + 1)}

    def encode(text):
        found, start = [], 0
        while start < len(text):
            end = best = start + 1
            while end <= len(text) and text[start:end] in prefixes:
                best = end if text[start:end] in ids else best
                end += 1
            found.append(ids.get(text[start:best], 1))
            start = best
        return found

    return encode


def documents_by_place(folder, splits=("train", "val")):
    """Put each document together again from the rows, under its file's name and its line."""
    pieces = {}
    for split in splits:
        dataset = tokenmill.open_dataset(folder, split)
        for index, row in enumerate(dataset):
            at = 0
            for piece, length in zip(dataset.pieces(index), row.lengths, strict=True):
                place = (piece.file.rpartition("/")[2], piece.line)
                pieces.setdefault(place, []).append((piece.start, row.ids[at : at + length]))
                at += length
    return {
        place: [i for _, ids in sorted(parts, key=lambda part: part[0]) for i in ids.tolist()]
        for place, parts in sorted(pieces.items())
    }


def all_rows(folder):
    return [
        [[part.tolist() for part in row] for row in tokenmill.open_dataset(folder, split)]
        for split in ("train", "val")
    ]


def data_bytes(folder):
    """A digest of every file but the manifests, which name the paths of the run."""
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
        and not path.name.endswith(("manifest.json", ".tokenmill", ".tokenmill.json"))
    }
