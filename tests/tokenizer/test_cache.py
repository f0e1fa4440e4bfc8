"""What is cached about a tokenizer saves work, and never changes an id."""

import json
import shutil

import pytest
import tokenizers
from corpora import reference_encoder, sentences

from tokenmill import Tokenizer
from tokenmill.core import cache
from tokenmill.tokenizer.kinds.json import JsonKind
from tokenmill.tokenizer.training_config import with_bos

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
    monkeypatch.delattr("tokenmill.tokenizer.files.folder._FolderConsolidator")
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


def test_a_cached_folder_follows_its_configuration(folder, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert Tokenizer.load(copy).token_to_id("<new>") is None
    (copy / "added_tokens.json").write_text('{"<new>": 330}')
    first, second = Tokenizer.load(copy), Tokenizer.load(copy)
    assert first.token_to_id("<new>") == second.token_to_id("<new>") == 330
    assert first.origin == second.origin and second.origin.consolidated.changes


def test_the_eos_is_found_without_loading_the_reference(folder, tiny, monkeypatch):
    assert Tokenizer.load(tiny).eos_id == 1
    monkeypatch.delattr("tokenmill.tokenizer.kinds.json.load_reference")
    assert Tokenizer.load(tiny).eos_id == 1


def test_a_sentencepiece_model_is_converted_once_for_each_bos(folder, real_tokenizer, monkeypatch):
    llama = Tokenizer.load(real_tokenizer("llama"))
    first = with_bos(llama, "<s>")
    assert with_bos(llama, None).prefix_ids == []
    monkeypatch.delattr("tokenmill.tokenizer.kinds.sentencepiece.parse_model")
    second = with_bos(llama, "<s>")
    assert second.files == first.files and second.prefix_ids == [1]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_damaged_entry_is_made_again(folder, tiny, damage):
    check(tiny)
    entries = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for path, content in entries.items():
        assert damage(content) != content
        path.write_bytes(damage(content))
    check(tiny)
    topics = {path.parent.name for path in entries}
    assert topics == {"folders", "references", "engines", "characters"}
    assert entries == {path: path.read_bytes() for path in entries}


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
