"""What `export` refuses, and how it treats its folder."""

import json
import shutil

import pytest
from helpers import run_cli

import tokenmill
from tokenmill import TokenmillError
from tokenmill.exporters.export import EXPORTERS


@pytest.mark.parametrize("format", ["megatron", "nanogpt", "llmc", "datatrove", "litdata"])
def test_a_mask_is_never_dropped(chats, format, tmp_path):
    with pytest.raises(TokenmillError, match=r"masks [\d,]+ tokens.*Export to parquet or nano"):
        tokenmill.export(chats.folder, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", sorted(EXPORTERS.keys() - {"parquet", "llamafactory", "jsonl"}))
def test_pairs_are_refused_by_a_format_of_single_rows(pairs, format, tmp_path):
    with pytest.raises(TokenmillError, match=r"preference pairs.*to parquet or llamafactory"):
        tokenmill.export(pairs.folder, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


def test_wide_ids_are_never_wrapped(wide, tmp_path):
    done = run_cli("export", wide.folder, "-o", tmp_path / "out", "--format", "nanogpt")
    assert done.returncode == 1
    assert "16-bit ids, and this tokenizer has 65,537 tokens" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tfrecord"}, "--format must be one of nano, megatron"),
        ({"format": "llmc", "number": 1}, "--number is for --format nano"),
        ({"format": "nano", "number": -1}, "--number must be at least 0"),
        ({"format": "nano", "tokenizer_name": "a"}, "--tokenizer-name is for"),
        ({"format": "datatrove", "tokenizer_name": "a|b"}, "cannot hold the tokenizer's name"),
    ],
)
def test_wrong_options_are_named(narrow, options, message, tmp_path):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.export(narrow.folder, tmp_path, **options)


def test_the_dataset_is_not_written_into(narrow):
    with pytest.raises(TokenmillError, match="dataset's own folder"):
        tokenmill.export(narrow.folder, narrow.folder, format="nano", overwrite=True)


def test_a_flipped_bit_is_not_passed_on(narrow, tmp_path):
    ids = shutil.copytree(narrow.folder, tmp_path / "copy") / "shards/00000.ids"
    content = ids.read_bytes()
    ids.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(TokenmillError, match=r"00000\.ids does not match its checksum"):
        tokenmill.export(tmp_path / "copy", tmp_path / "out", format="megatron")


def test_the_same_export_again_does_nothing_and_another_needs_overwrite(narrow, wide, tmp_path):
    first = tokenmill.export(narrow.folder, tmp_path, format="megatron")
    written = (tmp_path / "train.bin").stat().st_mtime_ns
    again = tokenmill.export(narrow.folder, tmp_path, format="megatron")
    assert (first.reused, again.reused, again.settings) == (False, True, first.settings)
    assert (tmp_path / "train.bin").stat().st_mtime_ns == written
    with pytest.raises(TokenmillError, match="--overwrite"):
        tokenmill.export(wide.folder, tmp_path, format="megatron")
    (tmp_path / "val.idx").unlink()
    assert not tokenmill.export(narrow.folder, tmp_path, format="megatron", overwrite=True).reused
    assert (tmp_path / "val.idx").exists()


def test_overwrite_removes_earlier_shards_and_nothing_else(narrow, wide, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.exporters.llmc.FILE_TOKENS", 100)
        tokenmill.export(narrow.folder, tmp_path, format="llmc")
    assert (tmp_path / "train_000003.bin").exists()
    (tmp_path / "mine.bin").write_text("mine")
    tokenmill.export(wide.folder, tmp_path, format="llmc", overwrite=True)
    names = {path.name for path in tmp_path.glob("*.bin")}
    assert names == {"mine.bin", "train_000000.bin", "val_000000.bin"}


def test_nano_sets_share_a_folder(narrow, chats, tmp_path):
    tokenmill.export(narrow.folder, tmp_path, format="nano")
    tokenmill.export(narrow.folder, tmp_path, format="nano", number=1, overwrite=True)
    tokenmill.export(chats.folder, tmp_path, format="nano", overwrite=True)
    names = {path.stem for path in tmp_path.glob("*train*")}
    assert names == {"pt_train_0", "pt_train_1", "sft_train"}


@pytest.mark.parametrize("has_old_ledger", [False, True])
@pytest.mark.parametrize(("first", "second"), [(None, 0), (0, None)])
def test_nano_sft_set_0_and_the_set_without_a_number_both_stay(
    chats, tmp_path, first, second, has_old_ledger
):
    tokenmill.export(chats.folder, tmp_path, format="nano", number=first)
    if has_old_ledger:
        [ledger] = tmp_path.glob(".tokenmill-*.json")
        ledger.rename(tmp_path / ".tokenmill-nano-sft-0.json")
    tokenmill.export(chats.folder, tmp_path, format="nano", number=second, overwrite=True)
    assert {path.stem for path in tmp_path.glob("sft_train*")} == {"sft_train", "sft_train_0"}
    for number in (first, second):
        assert tokenmill.export(chats.folder, tmp_path, format="nano", number=number).reused


def test_a_set_of_another_tokenizer_gets_a_warning(narrow, wide, tmp_path, caplog):
    for number, built in enumerate([narrow, narrow, wide]):
        tokenmill.export(built.folder, tmp_path, format="nano", number=number, overwrite=True)
        assert ("another tokenizer" in caplog.text) == (built is wide)


def test_the_command_prints_settings_and_warns_of_an_empty_split(build, tmp_path):
    output = tmp_path / "my data"
    arguments = ("export", build(val=0).folder, "-o", output, "--format", "megatron")
    done = run_cli(*arguments)
    assert f"--train-data-path '{output}/train'" in done.stdout
    assert "--valid-data-path" not in done.stdout
    assert "val split is empty" in done.stderr
    assert "--seq-length 33" in json.loads(run_cli(*arguments, "--json").stdout)["settings"]
