"""Binary files of ids are imported without an id changed, added or lost, or else refused."""

import gzip
import shutil
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest
from corpora import data_bytes, documents_by_place
from helpers import read_jsonl, run_cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from importing.token_writers import (
    BOS,
    EOS,
    INDEXED,
    MEGATRON_CODES,
    UNINDEXED,
    encoded,
    joined,
    numbered,
    run_import,
    warnings_in,
    write_datatrove,
    write_flat,
    write_llmc,
    write_megatron,
    write_olmo,
)

import tokenmill
from tokenmill import TokenmillError

WRITERS = INDEXED | UNINDEXED


@pytest.fixture(scope="module")
def documents(tiny):
    return encoded(tiny, 120)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, small_shards):
    monkeypatch.setattr("tokenmill.tools.importing.stored_ids._CHUNK_DOCUMENTS", 7)
    monkeypatch.setattr("tokenmill.tools.importing.token_files._READ_TOKENS", 97)


@pytest.mark.parametrize("name", WRITERS)
def test_a_divided_file_gives_its_numbered_documents(name, documents, tiny, tmp_path, caplog):
    documents = [*documents, joined(ids[:-1] for ids in documents)]  # long, and without an EOS
    documents.insert(5, [*documents[-1], EOS])
    if name in INDEXED:
        documents[9:9] = [[], [7, EOS, 8], []]
    summary = run_import(WRITERS[name](tmp_path / name, documents), tiny, tmp_path / "out")
    assert documents_by_place(tmp_path / "out") == numbered(name, documents)
    assert len(tokenmill.open_dataset(tmp_path / "out").manifest.shards) > 3
    assert summary.records.left_out == documents.count([])
    assert summary.pack == "concat"
    assert warnings_in(caplog) == []
    assert "the input's ids" in tokenmill.verify(tmp_path / "out", retokenize=True).describe()


@pytest.mark.parametrize("dtype", MEGATRON_CODES)
def test_every_type_of_megatron(dtype, tiny, tmp_path):
    documents = [[*range(100, 127), EOS], [5, 6]]
    run_import(write_megatron(tmp_path / "a.bin", documents, dtype), tiny, tmp_path / "out")
    assert documents_by_place(tmp_path / "out") == numbered("a.bin", documents)


@pytest.mark.parametrize(
    "typed", [["a.v1"], ["a.v1.idx"], ["a.v1.bin", "a.v1.idx"], [""], ["*.bin"], ["*"]]
)
def test_every_way_to_name_megatrons_files(typed, documents, tiny, tmp_path, caplog):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/prepare.txt").write_text("The raw text.")
    documents = [ids + ids for ids in documents[:5]]
    write_megatron(tmp_path / "in/a.v1.bin", documents, "i4")
    run_import([tmp_path / "in" / each for each in typed], tiny, tmp_path / "out")
    assert documents_by_place(tmp_path / "out") == numbered("a.v1.bin", documents)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("url", ["memory://in/a", "memory://in", "zip://a.idx::in.zip"])
def test_urls(url, documents, tiny, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    documents = [ids + ids for ids in documents]
    write_megatron(Path("in/a.bin"), documents)
    shutil.make_archive("in", "zip", "in")
    store = fsspec.filesystem("memory")
    store.put("in", "/in", recursive=True)
    request.addfinalizer(lambda: store.rm("/in", recursive=True))
    run_import(url, tiny, "out")
    assert list(documents_by_place("out").values()) == documents
    tokenmill.verify("out", retokenize=True, workers=1)


def test_ids_that_spell_the_magic_of_gzip(real_tokenizer, tmp_path):
    documents = [[0x8B1F, 8, 0, 50256]]
    run_import(write_flat(tmp_path / "a.bin", documents), real_tokenizer("gpt2"), tmp_path / "out")
    assert documents_by_place(tmp_path / "out") == numbered("a.bin", documents)


@pytest.mark.parametrize("dtype", ["u2", "u4"])
def test_llmc_starts_documents_with_the_delimiter(dtype, documents, tiny, tmp_path):
    written = [[EOS, *ids[:-1]] for ids in documents]
    source = write_llmc(tmp_path / "a.bin", written, dtype)
    run_import(source, tiny, tmp_path / "ended")
    expected = [[EOS, *documents[0]], *documents[1:-1], documents[-1][:-1]]
    assert documents_by_place(tmp_path / "ended") == numbered("a.bin", expected)
    run_import(source, tiny, tmp_path / "started", bos="</s>")
    assert documents_by_place(tmp_path / "started") == numbered("a.bin", written)


def test_documents_with_only_a_bos_are_warned_of_until_it_is_named(
    documents, tiny, tmp_path, caplog
):
    written = [[BOS, *ids[:-1]] for ids in documents]
    source = write_llmc(tmp_path / "a.bin", written, "u4")
    run_import(source, tiny, tmp_path / "out")
    assert "1 file(s) have no delimiter" in caplog.text and "--bos" in caplog.text
    caplog.clear()
    run_import(source, tiny, tmp_path / "out", bos="<s>", overwrite=True)
    assert documents_by_place(tmp_path / "out") == numbered("a.bin", written)
    assert warnings_in(caplog) == []


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(lengths=st.lists(st.integers(1, 1500), min_size=1, max_size=8), starts=st.booleans())
def test_only_huge_documents_are_cut(lengths, starts, tiny, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tokenmill.tools.importing.token_files.LONGEST_SECTION", 400)
    folder = tmp_path_factory.mktemp("huge")
    bodies = [[3 + offset % 300 for offset in range(length)] for length in lengths]
    documents = [[BOS, *body] if starts else [*body, EOS] for body in bodies]
    source = write_flat(folder / "a.bin", documents)
    run_import(source, tiny, folder / "out", bos="<s>" if starts else None)

    dataset = tokenmill.open_dataset(folder / "out")
    sections = [[] for _ in documents]
    for number, shard in enumerate(dataset.manifest.shards):
        ids = dataset.shard_table(number, "ids")
        for start, length, line in dataset.shard_table(number, "docs")[["start", "length", "line"]]:
            sections[shard.lines_before + int(line) - 1].append(
                ids[start : start + length].tolist()
            )
    assert list(map(joined, sections)) == documents
    assert all(len(each) == 1 for each in sections if len(joined(each)) <= 400)
    assert max(map(len, joined(sections))) <= 400 + 97


def test_each_row_of_a_matrix_is_a_document(tiny, tmp_path):
    rows = np.arange(3, 303).reshape(20, 15)
    np.save(tmp_path / "a.npy", rows)
    run_import(tmp_path / "a.npy", tiny, tmp_path / "out")
    assert documents_by_place(tmp_path / "out") == numbered("a.npy", rows.tolist())


@pytest.mark.parametrize(
    ("name", "mask_name", "write"),
    [
        ("a.ds", "a.ds.loss", write_datatrove),
        ("input_ids.npy", "label_mask.npy", write_flat),
        ("token_ids_part_0000.npy", "labels_mask_part_0000.npy", write_olmo),
    ],
)
def test_loss_masks(name, mask_name, write, documents, tiny, tmp_path):
    # Only the later shards need a mask.
    masks = [[n < 70 or at > 2 for at in range(len(ids))] for n, ids in enumerate(documents)]
    (tmp_path / "in").mkdir()
    write(tmp_path / "in" / name, documents)
    write_flat(tmp_path / "in" / mask_name, masks, "bool")
    assert run_import(tmp_path / "in", tiny, tmp_path / "out").pack == "best-fit"
    found = tokenmill.open_dataset(tmp_path / "out").documents()
    assert sorted(
        (ids.tolist(), [True] * len(ids) if mask is None else mask.tolist()) for ids, mask in found
    ) == sorted(zip(documents, masks, strict=True))
    tokenmill.verify(tmp_path / "out", retokenize=True, workers=1)


def test_workers_give_the_same_bytes_and_a_rebuild_reuses_shards(documents, tiny, tmp_path):
    (tmp_path / "in").mkdir()
    for name, write in WRITERS.items():
        write(tmp_path / "in" / name, documents)
    options = {"val": 0.2, "dedup": True}
    first = run_import(tmp_path / "in", tiny, tmp_path / "one", **options)
    assert first.records.kept == len(documents)
    run_import(tmp_path / "in", tiny, tmp_path / "two", workers=2, **options)
    assert data_bytes(tmp_path / "one") == data_bytes(tmp_path / "two")
    assert run_import(tmp_path / "in", tiny, tmp_path / "one", **options).reused

    # Only the index changes.
    rejoined = [documents[0] + documents[1], *documents[2:]]
    write_megatron(tmp_path / "in/a.bin", rejoined)
    with pytest.raises(TokenmillError, match=r"a\.idx has changed"):
        run_import(tmp_path / "in", tiny, tmp_path / "one", **options)
    with pytest.raises(TokenmillError, match=r"a\.idx is missing or has changed"):
        tokenmill.verify(tmp_path / "one", retokenize=True)
    assert run_import(tmp_path / "in", tiny, tmp_path / "one", overwrite=True).resumed_shards > 5
    assert documents_by_place(tmp_path / "one")["a.bin", 1] == rejoined[0]


def test_validation_files_stay_in_validation(documents, tiny, tmp_path, caplog):
    train = write_flat(tmp_path / "train.bin", documents[:100])
    val = write_flat(tmp_path / "val.bin", documents[99:])
    run_import([train, val], tiny, tmp_path / "out", val=0.5)
    assert "1 training document(s) equal one in validation" in caplog.text
    caplog.clear()
    run_import([train, val], tiny, tmp_path / "out", dedup=True, overwrite=True)
    assert documents_by_place(tmp_path / "out", ["train"]) == numbered("train.bin", documents[:99])
    assert documents_by_place(tmp_path / "out", ["val"]) == numbered("val.bin", documents[99:])
    assert warnings_in(caplog) == []

    empty = write_flat(tmp_path / "test.bin", [])
    assert run_import([train, empty], tiny, tmp_path / "drawn", val=0.5).splits["val"].documents

    run_import([train.rename(tmp_path / "web.bin"), val], tiny, tmp_path / "unnamed")
    assert "val.bin may be held-out data" in caplog.text


@pytest.mark.parametrize("cut", [1, 2, 8])
@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        *((name, name) for name in (*INDEXED, "llmc.bin", "real.npy")),
        ("a.bin", "a.idx"),
        ("a.ds", "a.ds.index"),
        ("a.npy", "a.csv.gz"),
    ],
)
def test_a_truncated_file_is_named(name, damaged, cut, documents, tiny, tmp_path):
    WRITERS[name](tmp_path / name, documents[:8])
    (tmp_path / damaged).write_bytes((tmp_path / damaged).read_bytes()[:-cut])
    with pytest.raises(TokenmillError, match=r"truncated|does not match") as raised:
        run_import(tmp_path / name, tiny, tmp_path / "out")
    assert damaged in str(raised.value)


def overwrite_at(path, offset, value):
    content = bytearray(path.read_bytes())
    content[offset : offset + 8] = struct.pack("<q", value)
    path.write_bytes(content)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


FAULTS = {
    "header of Megatron": lambda: overwrite_at(Path("a.idx"), 0, 0),
    "sequences overlap": lambda: overwrite_at(Path("a.idx"), 34 + 4 * 3 + 8, 2),
    "a.idx is .* out of order": lambda: overwrite_at(Path("a.idx"), 34 + 12 * 3 + 8, 9),
    "a.ds.index is .* out of order": lambda: overwrite_at(Path("a.ds.index"), 0, 7),
    "documents overlap": lambda: Path("a.csv.gz").write_bytes(gzip.compress(b"0,3\n4,9\n")),
    "two offsets": lambda: Path("a.csv.gz").write_bytes(gzip.compress(b"start,end\n0,9\n")),
    "a.ds.loss is .* 2 entries": lambda: Path("a.ds.loss").write_bytes(b"\1\1"),
    "a.bin, which is missing": lambda: Path("a.bin").unlink(),
    "pickled objects": lambda: np.save("b.npy", np.array([Payload()])),
    "Fortran order": lambda: np.save("b.npy", np.ones((3, 2), int).T),
    "named like labels or a mask": lambda: np.save("attention_mask.npy", np.ones(9, int)),
    "compressed. Unpack": lambda: Path("b.bin.gz").write_bytes(gzip.compress(b"\5\0")),
    "document 2: id outside .* id 330": lambda: write_flat(Path("b.bin"), [[5, EOS], [330]]),
    "document 1: id outside .* id -1": lambda: write_megatron(Path("b.bin"), [[-1]], "i4"),
    "document 1: id outside .* id 65541": lambda: write_megatron(Path("b.bin"), [[65541]], "i4"),
    "document 1: id outside .* id 5.5": lambda: write_megatron(Path("b.bin"), [[5.5]], "f4"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_an_error(message, tiny, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    for name, write in INDEXED.items():
        write(Path(name), [[5, 6, EOS]] * 3)
    FAULTS[message]()
    with pytest.raises(TokenmillError, match=message):
        run_import(".", tiny, tmp_path / "out")
    assert not Path("unpickled").exists()
    assert not (tmp_path / "out/manifest.json").exists()


def test_the_command_line(documents, tiny, tmp_path):
    write_datatrove(tmp_path / "a.ds", [[], *documents], "u4")
    done = run_cli("import", tmp_path / "a.ds", "-t", tiny, "-o", tmp_path / "out", "--val", 0.1)
    assert "datatrove (120)" in done.stdout
    [rejection] = read_jsonl(tmp_path / "out/rejected.jsonl")
    assert (rejection["line"], rejection["reason"]) == (1, "empty document")
