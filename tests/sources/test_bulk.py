"""Reading in bulk, and sharing out one archive, give what reading record by record gives."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from corpora import all_rows, data_bytes, documents_by_place, sentences
from helpers import read_jsonl

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.unpacking import ArchiveUnpacker
from tokenmill.text.encoder import TextEncoder

LISTING = "<f>:\njmp    10f0 <f+0x10>\n"
ODD_LINES = [
    *(b"", b"  ", b"{", b"[1]", b'"text"', b'{"text": "a"} {"text": "b"}', b'{"text":', b'"a"}'),
    *(b'{"text": "", "id": 1, "meta": {}}', b'{"text": null, "id": 1, "meta": {}}'),
    *(b'{"text": 7, "id": 1, "meta": {}}', b'{"TEXT": "a", "id": 1, "meta": {}}'),
    *(b'{"text": "a", "id": NaN, "meta": {}}', b'{"text": "a", "id": [], "meta": 1}'),
    *(b'{"text": "\\ud800", "id": 1, "meta": {}}', b'{"text": "a", "id": "\xff", "meta": {}}'),
    *(b'{"text": "a", "id": 1}', b'{"text": "a", "id": 1, "meta": {}, "new \\" key": 1}'),
    *(b'{"meta": {}, "id": 1, "text": "a </s> b"}\r', b'{"text": "a", "text": "b", "id": 1}'),
    b'{"text": "a", "id": 1, "meta": %s}' % (b"[" * 199 + b"]" * 199),
    b'{"text": "a", "id": 1, "meta": %s}' % (b"[" * 200 + b"]" * 200),
    json.dumps({"text": LISTING, "id": 1, "meta": {}}).encode(),
]


def messy_lines(seed):
    chance = random.Random(seed)
    records = (
        {"text": t, "id": n, "meta": {"n": [n]}} for n, t in enumerate(sentences(4000, 0, 5))
    )
    lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
    for odd in ODD_LINES:
        lines.insert(chance.randrange(1, len(lines)), odd)
    return b"\n".join(lines)


@pytest.fixture
def both_ways(tiny, tmp_path, monkeypatch):
    """Builds in bulk and not, compares all, and returns how many records went in bulk."""

    def compare(file, tokenizer=tiny):
        bulk_sizes = []
        in_bulk = TextEncoder._encode_bulk

        def counted(self, bulk, *more):
            bulk_sizes.append(len(bulk.texts))
            return in_bulk(self, bulk, *more)

        monkeypatch.setattr(TextEncoder, "_encode_bulk", counted)
        quick = tokenmill.pretrain(file, tokenizer, tmp_path / "bulk", workers=1)
        # With a condition, each record is read on its own.
        slow = tokenmill.pretrain(file, tokenizer, tmp_path / "each", workers=1, where="true")
        assert data_bytes(tmp_path / "bulk") == data_bytes(tmp_path / "each")
        for name in ("records", "fields", "counters"):
            assert getattr(quick, name) == getattr(slow, name)
        return sum(bulk_sizes)

    return compare


@pytest.mark.parametrize("seed", range(3))
def test_json_lines_in_bulk(both_ways, tmp_path, seed):
    (tmp_path / "a.jsonl").write_bytes(messy_lines(seed))
    assert 2000 < both_ways(tmp_path / "a.jsonl") < 4020


def test_a_huge_line_is_not_read_in_bulk(both_ways, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.json_lines._BLOCK_BYTES", 50_000)
    texts = [*sentences(100, 0, 5), "word " * 20_000]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    assert both_ways(tmp_path / "a.jsonl") == 100


@pytest.mark.parametrize("odd", [None, "", LISTING])
@pytest.mark.parametrize("kind", ["parquet", "feather", "large_string", "string_view"])
def test_tables_in_bulk(both_ways, tmp_path, monkeypatch, kind, odd):
    monkeypatch.setattr("tokenmill.sources.formats.arrow_rows._BULK_BYTES", 9000)
    texts = sentences(2000, 0, 5)
    texts[700] = odd
    column = pyarrow.array(texts, kind if "string" in kind else "string")
    is_feather = kind in ("feather", "string_view")
    write = pyarrow.feather.write_feather if is_feather else pyarrow.parquet.write_table
    write(pyarrow.table({"id": range(2000), "text": column}), tmp_path / "table")
    assert both_ways(tmp_path / "table") > 1000


@pytest.mark.parametrize("value_type", ["string", "string_view"])
def test_a_categorical_column_gives_the_same_documents(tiny, tmp_path, value_type):
    """Polars stores a categorical column as a dictionary of string views."""
    texts = sentences(200, 0, 5)
    categorical = pyarrow.DictionaryArray.from_arrays(range(200), pyarrow.array(texts, value_type))
    documents = []
    for name, column in {"plain": texts, "categorical": categorical}.items():
        pyarrow.feather.write_feather(pyarrow.table({"text": column}), tmp_path / f"{name}.arrow")
        tokenmill.pretrain(tmp_path / f"{name}.arrow", tiny, tmp_path / name, val=0)
        dataset = tokenmill.open_dataset(tmp_path / name)
        documents.append([document.ids.tolist() for document in dataset.documents()])
    assert len(documents[0]) == 200
    assert documents[0] == documents[1]


def test_a_row_of_broken_utf8_never_reaches_the_engine(both_ways, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.arrow_rows._BULK_BYTES", 9000)
    texts = [text.encode() for text in sentences(2000, 0, 5)]
    texts[700] = b"caf\xe9"
    table = pyarrow.table({"text": pyarrow.array(texts).view("string")})
    pyarrow.parquet.write_table(table, tmp_path / "table")
    assert both_ways(tmp_path / "table") > 1000
    (rejection,) = read_jsonl(tmp_path / "bulk/rejected.jsonl")
    assert (rejection["line"], rejection["reason"]) == (701, "broken Unicode")


def test_a_text_with_no_tokens_is_rejected_from_bulk_records(both_ways, tiny, tmp_path):
    spec = json.loads((tiny / "tokenizer.json").read_text())
    spec["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    texts = [" ", *sentences(100), "\n"]
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": t, "a": 1}) + "\n" for t in texts)
    )
    assert both_ways(tmp_path / "a.jsonl", tmp_path / "tokenizer.json") == 102
    assert [each["line"] for each in read_jsonl(tmp_path / "bulk/rejected.jsonl")] == [1, 102]


PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "xz": lzma.compress, "bz2": bz2.compress}


@pytest.fixture
def build(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 8000)

    def run(name, content, out, **options):
        (tmp_path / name).write_bytes(content)
        return tokenmill.pretrain(tmp_path / name, tiny, tmp_path / out, **{"workers": 1} | options)

    return run


@pytest.mark.parametrize("suffix", PACKERS)
def test_one_archive_is_divided_and_gives_the_rows_of_the_plain_file(build, tmp_path, suffix):
    content = messy_lines(0).replace(b"0-1500", b"a line over several parts " * 2000)
    plain = build("a.jsonl", content, "plain")
    packed = build(f"a.jsonl.{suffix}", PACKERS[suffix](content), "packed")
    assert packed.records == plain.records
    assert len(list((tmp_path / "packed/shards").glob("*.ids"))) > 1
    assert all_rows(tmp_path / "packed") == all_rows(tmp_path / "plain")
    for lines in (
        lambda out: [line for _, line in documents_by_place(out)],
        lambda out: [each["line"] for each in read_jsonl(out / "rejected.jsonl")],
    ):
        assert lines(tmp_path / "packed") == lines(tmp_path / "plain")
    assert tokenmill.verify(tmp_path / "packed", retokenize=True, workers=1).retokenized
    assert not list(tmp_path.rglob("*.lines"))


def test_workers_and_a_resumed_run_get_the_same_parts(build, tmp_path, monkeypatch):
    content = gzip.compress(messy_lines(1))
    unpack_part = ArchiveUnpacker.unpack_part
    held = []
    build("a.jsonl.gz", content, "one")

    def watched(self, file, part):
        held.append(len(list(tmp_path.rglob("*.lines"))))
        if len(held) == 4:
            raise KeyboardInterrupt
        return unpack_part(self, file, part)

    monkeypatch.setattr(ArchiveUnpacker, "unpack_part", watched)
    with pytest.raises(KeyboardInterrupt):
        build("a.jsonl.gz", content, "two")
    assert build("a.jsonl.gz", content, "two", workers=2).resumed_shards == 3
    assert data_bytes(tmp_path / "two") == data_bytes(tmp_path / "one")
    assert max(held) < 4


def test_a_divided_archive_that_is_cut_short_or_has_too_long_a_line(build, monkeypatch):
    content = b"".join(
        b'{"text": "%s"}\n' % random.Random(n).randbytes(40).hex().encode() for n in range(9000)
    )
    with pytest.raises(TokenmillError, match="truncated"):
        build("a.jsonl.gz", gzip.compress(content)[:-2000], "short")
    monkeypatch.setattr("tokenmill.sources.limits.LARGEST_RECORD", 2**19)
    with pytest.raises(TokenmillError, match="line 9001: record too large"):
        build("a.jsonl.gz", gzip.compress(content + b"x" * 2**22), "long")
