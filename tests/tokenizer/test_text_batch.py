"""Searching a batch as a whole agrees with searching each text."""

import random

import numpy as np
import pytest

from tokenmill.tokenizer.text_batch import TextBatch


@pytest.mark.parametrize("texts", [[], [""], ["", ""], ["<a", ""], ["", "a<", "<", "é<", "#"]])
def test_texts_are_found_by_their_start(texts):
    prefixes = ("<", "é")
    expected = [index for index, text in enumerate(texts) if text.startswith(prefixes)]
    assert TextBatch(texts).indices_starting_with(prefixes) == expected


@pytest.mark.parametrize("seed", range(20))
def test_non_ascii_characters_are_found_at_any_alignment(seed):
    chance = random.Random(seed)
    alphabet = "a" * 30 + "é中😀"
    batch = TextBatch("".join(chance.choices(alphabet, k=chance.randrange(40))) for _ in range(9))
    joined = batch.joined.decode()
    expected = [
        (ord(character), len(joined[:index].encode()))
        for index, character in enumerate(joined)
        if not character.isascii()
    ]
    code_points = batch.non_ascii_code_points
    offsets = batch.non_ascii_offsets(np.arange(len(code_points)))
    assert list(zip(code_points.tolist(), offsets.tolist(), strict=True)) == expected


@pytest.mark.parametrize("count", [0, 1, 9, 600])
@pytest.mark.parametrize("from_utf8", [False, True])
def test_a_batch_behaves_like_its_list_of_strings(count, from_utf8):
    chance = random.Random(count)
    texts = ["".join(chance.choices("ab <é中\x06", k=chance.randrange(6))) for _ in range(count)]

    def batch():
        if from_utf8:
            return TextBatch.from_utf8([text.encode() for text in texts])
        return TextBatch(texts)

    assert list(batch()) == texts
    assert [batch()[index] for index in range(len(batch()))] == texts
    assert batch()[1:3] == texts[1:3]
    for substring in ("\x06", "é", "a<", "absent"):
        expected = {index for index, text in enumerate(texts) if substring in text}
        assert batch().indices_containing(substring) == expected
    searched = batch()
    with_bracket = searched.indices_at(searched.offsets_of_byte(ord("<")))
    assert with_bracket == {index for index, text in enumerate(texts) if "<" in text}
    for limit in (0, 4, 5):
        assert batch().has_text_longer_than(limit) == any(len(text) > limit for text in texts)
    spaced = [text if text[:1] in ("", "é") else f" {text}" for text in texts]
    assert list(batch().with_leading_spaces(("é",))) == spaced
    if texts:
        original = batch()
        replaced = original.with_replaced({0: "née"})
        assert list(replaced) == ["née", *texts[1:]]
        assert replaced.utf8[0] == "née".encode()
        assert list(original) == texts
