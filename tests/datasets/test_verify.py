import json
import re

import pytest
from corpora import data_bytes, sentences, write_texts

import tokenmill
from tokenmill import TokenmillError
from tokenmill.dataset.manifest import read_manifest, write_manifest


@pytest.fixture
def build(tiny, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", [*sentences(50), ""])
    return lambda: tokenmill.pretrain(source, tiny, tmp_path / "o", val=0.2, seq_len=32)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_file_is_named(build, tmp_path, damage):
    build()
    for path in [path for path in (tmp_path / "o").rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        middle = len(whole) // 2
        path.unlink()
        if damage != "delete":
            rest = bytes([whole[middle] ^ 1]) + whole[middle + 1 :] if damage == "flip" else b""
            path.write_bytes(whole[:middle] + rest)
        with pytest.raises(TokenmillError, match=re.escape(path.name)):
            tokenmill.verify(tmp_path / "o")
        path.write_bytes(whole)
    assert tokenmill.verify(tmp_path / "o").documents == 50


def test_a_truncated_dataset_does_not_open_and_is_built_again(build, tmp_path):
    build()
    whole = data_bytes(tmp_path / "o")
    (tmp_path / "o/shards/00000.ids").write_bytes(b"\0\0")
    with pytest.raises(TokenmillError, match=r"00000\.ids has 2 bytes"):
        tokenmill.open_dataset(tmp_path / "o")
    assert not build().reused
    assert data_bytes(tmp_path / "o") == whole


def test_tables_are_counted_against_the_manifest(build, tmp_path):
    build()
    manifest = read_manifest(tmp_path / "o")
    manifest.splits["val"].tokens += 1
    manifest.seq_len -= 1
    write_manifest(tmp_path / "o", manifest)
    with pytest.raises(TokenmillError, match=r"train\.rows disagrees.*val\.spans disagrees"):
        tokenmill.verify(tmp_path / "o")


def test_a_newer_format_says_to_upgrade(build, tmp_path):
    build()
    path = tmp_path / "o/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 3}))
    for read in (tokenmill.open_dataset, tokenmill.verify):
        with pytest.raises(TokenmillError, match="Upgrade tokenmill"):
            read(tmp_path / "o")
