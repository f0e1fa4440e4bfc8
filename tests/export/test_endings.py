"""Where documents end in a flat export, and the settings that depend on the dataset."""

import gzip
import struct

import numpy as np
import pytest
from export import samples
from export.conftest import spell, write_tokenizer

import tokenmill

EOS, OTHER_EOS = 1, 2


@pytest.fixture(scope="module")
def sections(tmp_path_factory):
    """A text that is too large for one document, with another EOS than the tokenizer's."""
    root = tmp_path_factory.mktemp("sections")
    lines = (spell([4 + n % 53, 4 + n % 47]).ljust(1000, " ") + "w4\n" for n in range(4400))
    (root / "huge.txt").write_text("".join(lines))
    tokenizer = write_tokenizer(root / "tokenizer", [*range(4, 60), 63])
    options = {"eos": "<user>", "seq_len": 33, "val": 0, "workers": 1}
    tokenmill.pretrain(root / "huge.txt", tokenizer, root / "dataset", **options)
    return root / "dataset"


def delimited(folder):
    stored = [ids.tolist() for ids, _ in tokenmill.open_dataset(folder).documents()]
    return [ids if ids[-1] in (EOS, OTHER_EOS) else [*ids, OTHER_EOS] for ids in stored]


@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("megatron", "train.bin"),
        ("nanogpt", "train.bin"),
        ("llmc", "train_000000.bin"),
        ("datatrove", "train/00000.ds"),
        ("olmo", "train/ids.npy"),
        ("litdata", "train/chunk-0-0.bin"),
        ("mds", "train/shard.00000.mds"),
    ],
)
def test_every_section_of_a_huge_text_is_delimited(sections, format, file, tmp_path):
    summary = tokenmill.export(sections, tmp_path, format=format)
    documents = delimited(sections)
    tokens = np.concatenate(documents).astype("<u2")
    if format in ("litdata", "mds"):
        tokens = tokens[: len(tokens) // 33 * 33]
    assert len(documents) > 100
    assert (tmp_path / file).read_bytes().endswith(tokens.tobytes())
    assert f"An EOS was added to {len(documents) - 1} section(s)" in summary.notes[0]


def test_indexes_count_the_added_ends_which_are_each_sources_own(sections, text, tmp_path):
    tokenmill.mix({text.folder: 1, sections: 9}, tmp_path / "mix")
    for format in ("megatron", "datatrove", "olmo", "llmc"):
        tokenmill.export(tmp_path / "mix", tmp_path / format, format=format)
    documents = delimited(tmp_path / "mix")
    lengths, ends = [*map(len, documents)], np.cumsum([*map(len, documents)]).tolist()
    tokens = np.fromfile(tmp_path / "megatron/train.bin", "<u2").tolist()
    assert samples.cut(lengths, tokens) == [(ids,) for ids in documents]
    index = (tmp_path / "megatron/train.idx").read_bytes()
    assert struct.unpack_from(f"<{len(ends)}i{len(ends)}q", index, 34) == (
        *lengths,
        *(2 * start for start in [0, *ends[:-1]]),
    )
    assert np.fromfile(tmp_path / "datatrove/train/00000.ds.index", "<u8").tolist() == ends
    with gzip.open(tmp_path / "olmo/train/ids.csv.gz") as file:
        assert np.loadtxt(file, int, delimiter=",")[:, 1].tolist() == ends
    assert np.fromfile(tmp_path / "llmc/train_000000.bin", "<i4", 3)[2] == 1 + ends[-1]


def test_nano_rows_cannot_be_delimited_and_say_so(sections, tmp_path):
    assert "have no EOS" in tokenmill.export(sections, tmp_path, format="nano").notes[-1]


def test_the_end_id_is_the_commonest_and_others_are_noted(build, text, tmp_path):
    other = build(eos="<user>", documents=[[4 + n % 50, 4 + n // 50] for n in range(200)])
    tokenmill.mix({text.folder: 1, other.folder: 1}, tmp_path / "mix")
    summary = tokenmill.export(tmp_path / "mix", tmp_path / "megatron", format="megatron")
    assert f"--null-tokenizer-eod-id {OTHER_EOS}" in summary.settings
    [note] = summary.notes
    assert "No one EOS ends every document" in note and f"in {OTHER_EOS}, " in note
    olmo = tokenmill.export(tmp_path / "mix", tmp_path / "olmo", format="olmo")
    assert "train = data.NumpyPackedFSLDatasetConfig(" in olmo.settings
    assert not tokenmill.export(other.folder, tmp_path / "alone", format="megatron").notes


def test_a_conversation_is_not_taken_for_a_section(build, tmp_path):
    built = build(chats=True, train_on="all", seq_len=12, overlong="truncate")
    summary = tokenmill.export(built.folder, tmp_path, format="megatron")
    stored = np.concatenate([ids for ids, _ in tokenmill.open_dataset(built.folder).documents()])
    assert np.fromfile(tmp_path / "train.bin", "<u2").tolist() == stored.tolist()
    assert "No one EOS" in summary.notes[-1]


@pytest.mark.parametrize(
    ("vocab_size", "length", "note"),
    [
        (50257, 1024, None),
        (2**16, 1024, "of 50,257, and this tokenizer has 65,536: it cannot take these ids"),
        (151644, 8192, "of 128,256, and this tokenizer has 151,644: it cannot take these ids"),
    ],
)
def test_llmc_settings_are_within_its_limits(build, vocab_size, length, note, tmp_path):
    built = build(vocab_size=vocab_size, seq_len=10000)
    summary = tokenmill.export(built.folder, tmp_path, format="llmc")
    settings = [f"--sequence_length {length}", f"--total_batch_size {512 * length}"]
    assert summary.settings[-2:] == settings
    notes = " ".join(summary.notes)
    assert f"stops at a length above {length:,}" in notes
    assert note in notes if note else "fixed vocabulary" not in notes
