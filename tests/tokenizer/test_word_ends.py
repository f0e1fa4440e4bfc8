"""A text that is cut at a word end keeps its ids, according to the `tokenizers` library itself."""

import json
import random
import unicodedata

import pytest
import tokenizers
from helpers import slow

from tokenmill import Tokenizer
from tokenmill.tokenizer.files.pretokenizers import split_stage
from tokenmill.tokenizer.files.split_patterns import PATTERNS
from tokenmill.tokenizer.word_ends import last_word_end

LETTERS = [chr(code) for code in range(0xD800) if last_word_end(f"{chr(code)} ")]
AFTER_A_WORD = [chr(code) for code in range(0x10000) if last_word_end(f"a{chr(code)}")]
FRAGMENTS = [
    *AFTER_A_WORD,
    *("a", "mill", "Wheel", "XY", "é", "水车", "ねこ", "ไทย", "क्षि", "한", "Жук", "'s", "'LL", "'"),
    *("7", "12345", "  ", "\n\n", "\r\n", "\xa0", "/", "=", "🦉", "\u0301", "\u1161", "\u0958"),
    *("<|endoftext|>", "<|im_end|>", "<think>"),
]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
BYTES_ONLY = {**BYTE_LEVEL, "use_regex": False}


def cut_texts():
    """Yield the two halves of random texts, at each of their word ends."""
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices([*FRAGMENTS, *rng.choices(LETTERS, k=3)], k=16))
        cut = len(text)
        while cut := last_word_end(text[:cut]):
            yield text[:cut], text[cut:]


def sequence(*stages):
    return {"type": "Sequence", "pretokenizers": list(stages)}


def added_token(content, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return [{"id": 330, "content": content, **dict.fromkeys(names, False), **flags}]


def test_the_letters_are_old_and_normalization_never_crosses_a_word_end():
    for letter in LETTERS:
        assert unicodedata.ucd_3_2_0.category(letter).startswith("L")
        assert unicodedata.category(letter).startswith("L")
        assert unicodedata.is_normalized("NFC", letter + "".join(AFTER_A_WORD))
    for character in AFTER_A_WORD:
        assert not unicodedata.combining(character)


@pytest.mark.parametrize("name", PATTERNS)
def test_every_known_pattern_splits_the_halves_as_it_splits_the_whole(name):
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PATTERNS[name]), "isolated")

    def words(text):
        return [word for word, _ in splitter.pre_tokenize_str(text)]

    halves = list(cut_texts())
    assert len(halves) > 500
    for before, after in halves:
        assert words(before) + words(after) == words(before + after)


@pytest.mark.parametrize("name", slow("qwen3", "gpt2", "smollm2"))
def test_real_tokenizers_encode_the_halves_as_they_encode_the_whole(real_tokenizer, name):
    folder = real_tokenizer(name)
    assert Tokenizer.load(folder).file_kind.splits_at_word_ends
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for special_tokens_are_text in (False, True):
        reference.encode_special_tokens = special_tokens_are_text
        for before, after in cut_texts():
            ids_of_halves = reference.encode(before).ids + reference.encode(after).ids
            assert ids_of_halves == reference.encode(before + after).ids


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"normalizer": {"type": "NFC"}}, True),
        ({"pre_tokenizer": sequence(split_stage(PATTERNS["o200k"]), BYTES_ONLY)}, True),
        ({"added_tokens": added_token("<tool_call>")}, True),
        ({"normalizer": {"type": "NFKC"}}, False),
        ({"pre_tokenizer": {**BYTE_LEVEL, "add_prefix_space": True}}, False),
        ({"pre_tokenizer": BYTES_ONLY}, False),
        ({"pre_tokenizer": sequence(split_stage(r"[\w ]+"), BYTES_ONLY)}, False),
        ({"pre_tokenizer": sequence(BYTES_ONLY, split_stage(PATTERNS["gpt2"]))}, False),
        ({"added_tokens": added_token("mov eax")}, False),
        ({"added_tokens": added_token("e\u0301 x", normalized=True)}, False),
        ({"added_tokens": added_token("mov", rstrip=True)}, False),
    ],
)
def test_only_a_tokenizer_that_is_known_to_split_there_says_so(tiny, change, expected):
    spec = json.loads((tiny / "tokenizer.json").read_bytes())
    content = json.dumps({**spec, "pre_tokenizer": BYTE_LEVEL, **change}).encode()
    tokenizer = Tokenizer({"tokenizer.json": content}, "changed")
    assert tokenizer.file_kind.splits_at_word_ends == expected
