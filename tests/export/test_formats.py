"""Each format against its byte layout, read without tokenmill's code."""

import base64
import json
import pickle
import struct
from itertools import accumulate, pairwise

import numpy as np
import pyarrow.parquet
import pytest
from corpora import sentences, write_texts

import tokenmill

EOS = 1
SPLITS = ("train", "val")


def read_nano(path):
    return [pickle.loads(base64.b64decode(line)) for line in path.read_text().splitlines()]


def read_llmc(path, dtype):
    header = np.fromfile(path, "<i4", 256)
    tokens = np.fromfile(path, dtype, offset=1024)
    assert header[2] == len(tokens)
    assert not header[3:].any()
    return tuple(header[:2]), tokens.tolist()


def test_nano_rows_are_plain_lists_with_a_mask_only_where_padded(narrow, tmp_path):
    summary = tokenmill.export(narrow.folder, tmp_path, format="nano")
    for split in SPLITS:
        rows, tokens = read_nano(tmp_path / f"pt_{split}_0.base64"), narrow.tokens(split)
        assert {(type(row), type(row[0]), len(row[0])) for row in rows} == {(list, list, 33)}
        assert {type(token) for ids, _ in rows for token in ids} == {int}
        assert [token for ids, _ in rows for token in ids][: len(tokens)] == tokens
        used = len(tokens) % 33
        assert [mask for _, mask in rows[:-1]] == [None] * (len(rows) - 1)
        assert json.dumps(rows[-1][1]) == json.dumps([1] * used + [0] * (33 - used))
    settings = json.loads("{" + "".join(summary.settings).rstrip(",") + "}")
    assert settings["block_size"] == 32
    assert settings["dataset_path"] == [[str(tmp_path / f"pt_{s}_0.base64") for s in SPLITS]]


def test_nano_fine_tuning_rows_keep_their_masks(chats, tmp_path):
    tokenmill.export(chats.folder, tmp_path, format="nano")
    rows = [row for split in SPLITS for row in read_nano(tmp_path / f"sft_{split}.base64")]
    found = {}
    for ids, mask in rows:
        end = len(mask) - mask[::-1].index(1)
        found[tuple(ids[:end])] = mask[:end]
    assert found == chats.expected


def test_nano_gets_its_own_tokenizer_back(real_tokenizer, tmp_path):
    corpus = write_texts(tmp_path / "in.jsonl", sentences(40))
    tokenmill.pretrain(corpus, real_tokenizer("nano"), tmp_path / "set", seq_len=513, val=0.3)
    summary = tokenmill.export(tmp_path / "set", tmp_path / "out", format="nano")
    settings = json.loads("{" + "".join(summary.settings).rstrip(",") + "}")
    with open(settings["tokenizer_path"], "rb") as file:
        assert file.read() == real_tokenizer("nano").read_bytes()
    assert (settings["block_size"], summary.notes) == (512, [])


def test_megatron_writes_the_bytes_of_its_own_builder(build, tmp_path):
    built = build(vocab_size=151644, documents=[[4, 5], [151643]], val=0)
    tokenmill.export(built.folder, tmp_path, format="megatron")
    first, second = built.documents("train")
    assert (tmp_path / "train.bin").read_bytes() == struct.pack("<5i", *first, *second)
    index = bytes.fromhex("4D4D494449445800 00") + struct.pack("<QBQQ", 1, 4, 2, 3)
    index += struct.pack("<2i2q3q", len(first), len(second), 0, 4 * len(first), 0, 1, 2)
    assert (tmp_path / "train.idx").read_bytes() == index
    assert not (tmp_path / "val.idx").exists()


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param == "many blocks":
        from tokenmill.dataset.tables import read_chunks

        monkeypatch.setattr("tokenmill.exporters.writer.BLOCK_TOKENS", 20)
        monkeypatch.setattr("tokenmill.exporters.megatron.CHUNK", 7)
        monkeypatch.setattr("tokenmill.dataset.reader.read_chunks", lambda *a: read_chunks(*a, 7))


@pytest.mark.parametrize(("name", "code", "dtype"), [("narrow", 8, "<u2"), ("wide", 4, "<i4")])
def test_megatron_has_a_sequence_for_each_document(request, blocks, name, code, dtype, tmp_path):
    built = request.getfixturevalue(name)
    tokenmill.export(built.folder, tmp_path, format="megatron")
    everything = []
    for split in SPLITS:
        index, data = (tmp_path / f"{split}.idx").read_bytes(), tmp_path / f"{split}.bin"
        _, found_code, count, _ = struct.unpack_from("<QBQQ", index, 9)
        table = struct.unpack(f"<{count}i{count}q{count + 1}q", index[34:])
        sequences = [
            np.fromfile(data, dtype, length, offset=start).tolist()
            for length, start in zip(table[:count], table[count : 2 * count], strict=True)
        ]
        assert (found_code, sequences) == (code, built.documents(split))
        assert table[2 * count :] == tuple(range(count + 1))
        everything += map(tuple, sequences)
    assert sorted(everything) == sorted(built.expected)


def test_nanogpt_gets_documents_without_padding(build, blocks, tmp_path):
    built = build(vocab_size=2**16, pack="best-fit")
    summary = tokenmill.export(built.folder, tmp_path, format="nanogpt")
    for split in SPLITS:
        assert np.fromfile(tmp_path / f"{split}.bin", "<u2").tolist() == built.tokens(split)
    assert pickle.loads((tmp_path / "meta.pkl").read_bytes()) == {"vocab_size": 2**16}
    assert "not packed rows" in summary.notes[0]


@pytest.mark.parametrize(
    ("name", "flavour", "dtype"), [("narrow", (20240520, 1), "<u2"), ("wide", (20240801, 7), "<u4")]
)
def test_llmc_shards_are_even_and_begin_with_the_delimiter(
    request, blocks, monkeypatch, name, flavour, dtype, tmp_path
):
    built = request.getfixturevalue(name)
    monkeypatch.setattr("tokenmill.exporters.llmc.FILE_TOKENS", 200)
    tokenmill.export(built.folder, tmp_path, format="llmc")
    for split in SPLITS:
        paths = sorted(tmp_path.glob(f"{split}_*.bin"))
        flavours, shards = zip(*(read_llmc(path, dtype) for path in paths), strict=True)
        assert set(flavours) == {flavour}
        assert [token for shard in shards for token in shard] == [EOS, *built.tokens(split)]
        assert max(map(len, shards)) <= min(200, min(map(len, shards)) + 1)


def test_llmc_takes_a_bos_as_the_delimiter(tiny, tmp_path):
    tokenmill.pretrain(write_texts(tmp_path / "in.jsonl", ["red"]), tiny, tmp_path / "set", val=0)
    tokenmill.export(tmp_path / "set", tmp_path / "out", format="llmc")
    _, tokens = read_llmc(tmp_path / "out/train_000000.bin", "<u2")
    assert tokenmill.Tokenizer.load(tiny).decode(tokens) == "<s>red</s>"


@pytest.mark.parametrize(("name", "width"), [("narrow", 2), ("wide", 4)])
def test_datatrove_indexes_document_ends_in_tokens(request, blocks, name, width, tmp_path):
    built = request.getfixturevalue(name)
    tokenmill.export(built.folder, tmp_path, format="datatrove", tokenizer_name="org/model")
    for split in SPLITS:
        [data], tokens = (tmp_path / split).glob("*.ds"), built.tokens(split)
        assert np.fromfile(data, f"<u{width}").tolist() == tokens
        ends = list(accumulate(map(len, built.documents(split))))
        assert np.fromfile(f"{data}.index", "<u8").tolist() == ends
        named, count, _ = data.with_suffix(".ds.metadata").read_text().split("\n")
        assert (named, count) == (f"org/model|{width}", str(len(tokens)))


@pytest.mark.parametrize("name", ["chats", "packed_chats"])
def test_parquet_has_unpadded_rows_with_labels(request, small_files, name, tmp_path):
    built = request.getfixturevalue(name)
    summary = tokenmill.export(built.folder, tmp_path, format="parquet")
    for split, prefix in zip(SPLITS, ("train", "validation"), strict=True):
        paths, found = sorted(tmp_path.glob(f"data/{prefix}-*.parquet")), []
        for row in pyarrow.parquet.read_table(paths).to_pylist():
            assert ("seq_lengths" in row) == (name == "packed_chats")
            edges = [0, *accumulate(row.get("seq_lengths", [len(row["input_ids"])]))]
            assert edges[-1] == len(row["input_ids"]) == len(row["labels"])
            for start, end in pairwise(edges):
                found.append(ids := row["input_ids"][start:end])
                labels = np.where(built.expected[tuple(ids)], ids, -100)
                assert row["labels"][start:end] == labels.tolist()
        assert sorted(found) == sorted(built.documents(split))
    assert ("    padding_free=True," in summary.settings) == (name == "packed_chats")


def test_parquet_never_trains_one_document_to_predict_the_next(wide, tmp_path):
    tokenmill.export(wide.folder, tmp_path, format="parquet")
    rows = pyarrow.parquet.read_table(list(tmp_path.glob("data/train-*"))).to_pylist()
    assert [token for row in rows for token in row["input_ids"]] == wide.tokens("train")
    for row in rows:
        before = [EOS, *row["input_ids"][:-1]]
        pairs = zip(before, row["input_ids"], strict=True)
        assert row["labels"] == [-100 if last == EOS else token for last, token in pairs]
