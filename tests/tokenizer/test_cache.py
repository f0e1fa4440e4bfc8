"""What is cached about a tokenizer saves work, and never changes an id."""

import json

import pytest
import tokenizers
from corpora import reference_encoder, sentences

from tokenmill import Tokenizer
from tokenmill.core import cache
from tokenmill.tokenizer.kinds.json import JsonKind

TEXT = " ".join(sentences(20))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenmill.tokenizer.cache._SMALLEST_CACHED_BYTES", 0)
    return tmp_path / "cache"


def check(path):
    tokenizer = Tokenizer.load(path).for_workload("divided")
    assert tokenizer.encode(TEXT) == reference_encoder(path)(TEXT)
    assert (tokenizer.take_report().name, tokenizer.vocab_size) == ("gigatoken", 330)


def test_the_second_load_converts_nothing(folder, tiny, monkeypatch):
    check(tiny)
    monkeypatch.delattr(JsonKind, "_find_unknown_token")
    monkeypatch.setattr(JsonKind, "fast_specs", None)
    check(tiny)


def test_the_second_load_finds_token_offsets_without_looking_up_tokens(folder, tiny, monkeypatch):
    def token_ends():
        tokenizer = Tokenizer.load(tiny)
        ids = tokenizer.encode_batch([TEXT]).ids
        return tokenizer.byte_table.character_ends(ids, len(TEXT)).tolist()

    reference = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    expected = [end for _, end in reference.encode(TEXT, add_special_tokens=False).offsets]
    assert token_ends() == expected
    monkeypatch.setattr(JsonKind, "id_to_bytes", None)
    assert token_ends() == expected


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"red", b"der")]
)
def test_a_damaged_entry_is_made_again(folder, tiny, damage):
    check(tiny)
    entries = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for path, content in entries.items():
        assert damage(content) != content
        path.write_bytes(damage(content))
    check(tiny)
    assert len(entries) == 2 and entries == {path: path.read_bytes() for path in entries}


def test_a_cache_that_cannot_be_written_is_no_error(folder, tiny):
    folder.write_text("a file where the folder should be")
    check(tiny)


def test_a_changed_file_is_another_tokenizer(folder, tiny, tmp_path):
    check(tiny)
    spec = json.loads((tiny / "tokenizer.json").read_text())
    del spec["model"]["merges"][-40:]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert reference_encoder(tmp_path)(TEXT) != reference_encoder(tiny)(TEXT)
    check(tmp_path)


def test_only_so_many_entries_are_kept(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 3)
    for number in range(9):
        cache.CacheEntry("topic", number).write(number)
    assert len(list((folder / "tokenmill/topic").iterdir())) == 3
