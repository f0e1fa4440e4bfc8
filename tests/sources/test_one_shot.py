"""Pipes and Python objects give the rows of a file of their records, and leave nothing behind."""

import gzip
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time

import pyarrow
import pyarrow.dataset
import pytest
from corpora import all_rows, sentences, write_texts
from helpers import COMMAND, import_datasets, read_jsonl, run_cli

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.spool import Spool

datasets = import_datasets()
pandas = pytest.importorskip("pandas")

TEXTS = sentences(300)
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
OPTIONS = {"seq_len": 64, "val": 0.2, "workers": 1}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(scope="module")
def rows(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("file")
    tokenmill.pretrain(write_texts(folder / "a.jsonl", TEXTS), tiny, folder / "out", **OPTIONS)
    return all_rows(folder / "out")


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def texts(source, **options):
    return list(Corpus(source, CorpusOptions(strict=True, **options)).texts())


OBJECTS = {
    "generator": lambda: (text for text in TEXTS),
    "list of texts": lambda: TEXTS,
    "list of records": lambda: RECORDS,
    "Dataset": lambda: datasets.Dataset.from_list(RECORDS),
    "IterableDataset": lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
    "column": lambda: datasets.Dataset.from_list(RECORDS)["text"],
    "table": lambda: pyarrow.Table.from_pylist(RECORDS),
    "Arrow column": lambda: pyarrow.chunked_array([TEXTS]),
    "Arrow dataset": lambda: pyarrow.dataset.dataset(pyarrow.Table.from_pylist(RECORDS)),
    "pandas": lambda: pandas.DataFrame(RECORDS),
    "Series": lambda: pandas.Series(TEXTS),
    "Polars": lambda: pytest.importorskip("polars").DataFrame(RECORDS),
    "open file": lambda: io.StringIO(LINES.decode()),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_gives_the_rows_of_a_file(kind, rows, tiny, tmp_path, small_shards):
    tokenmill.pretrain(OBJECTS[kind](), tiny, tmp_path / "out", **OPTIONS)
    assert all_rows(tmp_path / "out") == rows
    assert not list(tmp_path.rglob("tokenmill-spool-*"))


def test_a_dataset_is_read_as_it_is_viewed():
    whole = datasets.Dataset.from_list(RECORDS)
    chosen = whole.shuffle(seed=1).select(range(50))
    assert texts(chosen) == texts(chosen.with_format("numpy")) == list(chosen["text"]) != TEXTS[:50]
    streamed = whole.to_iterable_dataset(3).shuffle(seed=1, buffer_size=9).take(20)
    assert texts(streamed) == [row["text"] for row in streamed]
    loud = whole.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert texts(loud) == [text.upper() for text in TEXTS]
    assert texts([whole.select([2]), iter(["b"]), whole.select([0])]) == [TEXTS[2], "b", TEXTS[0]]


def test_objects_lose_their_padding_and_keep_their_own_nulls():
    calls = [{"calls": [{"port": "Hull"}]}, {"calls": [{"seconds": "3"}]}]
    nulls = [*calls, {"calls": [{"alarm": None}]}]
    table = pyarrow.Table.from_pylist(calls)
    as_json = datasets.Dataset.from_list(nulls, on_mixed_types="use_json")
    padded = datasets.Dataset(table)
    for expected, sources in (
        (calls, [table, table.to_pandas(), padded, padded.to_iterable_dataset()]),
        (nulls, [nulls, pandas.DataFrame(nulls), as_json, as_json.to_iterable_dataset()]),
    ):
        for source in sources:
            assert [record.fields for record in Corpus(source).records()] == expected


def test_a_faulty_item_costs_one_record():
    corpus = Corpus(iter(["a b", None, {"text": b"bytes"}, "\ud800", {"text": object()}, "c"]))
    assert list(corpus.texts()) == ["a b", "c"]
    assert corpus.counts.rejected == 4
    frame = Corpus(pandas.DataFrame({"text": ["a", None]}))
    assert (list(frame.texts()), frame.counts.reasons) == (["a"], {"empty text": 1})


@pytest.mark.parametrize(
    "paths",
    [
        "The mill turns.",
        ["dta"],
        ["my training data"],
        ["a.jsonl", "dta"],
        ["a.jsonl\n"],
        ["a.jsonl", "The mill turns."],
        ["my data/part one.jsonl", "The mill turns."],
        iter(["a.jsonl", "dta"]),
        iter(["b.jsonl"]),
    ],
)
def test_a_mistyped_path_is_never_a_document(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(TokenmillError, match="does not exist"):
        Corpus(paths)


def test_strings_that_are_documents_and_iterables_that_are_paths(tmp_path):
    for documents in (["Hello", "The mill turns."], ["水车转动。"], ["a\nb"], ["x" * 300]):
        assert texts(documents) == documents
    with pytest.raises(TokenmillError, match=r"iter\(texts\)"):
        texts(["red fox"])
    assert texts(iter(["red fox", "mill"]), field="body") == ["red fox", "mill"]
    write_texts(tmp_path / "a.jsonl", ["a"])
    assert texts(tmp_path.glob("*.jsonl")) == texts(map(str, tmp_path.glob("*.jsonl"))) == ["a"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"text": ["A mill."]}, "type dict"),
        ({"The mill turns."}, "no order"),
        (iter([]), "is empty"),
        ([{(1, 2): "a"}], "Item 1 of the list"),
    ],
)
def test_what_is_no_input(source, cause):
    with pytest.raises(TokenmillError, match=cause):
        Corpus(source)


def test_a_rerun_knows_a_stream_by_its_content(tiny, tmp_path):
    out = tmp_path / "out"
    tokenmill.pretrain(iter([*TEXTS[:9], ""]), tiny, out, workers=1)
    assert read_jsonl(out / "rejected.jsonl")[0]["file"] == "<list_iterator>"
    assert tokenmill.pretrain(iter([*TEXTS[:9], ""]), tiny, out, workers=1).reused
    with pytest.raises(TokenmillError, match="<list_iterator> has changed"):
        tokenmill.pretrain(iter(TEXTS[:8]), tiny, out, workers=1)
    with pytest.raises(TokenmillError, match=r"--retokenize.*<list_iterator>"):
        tokenmill.verify(out, retokenize=True)
    assert not list(tmp_path.rglob("tokenmill-spool-*"))


def test_a_limit_ends_an_endless_source(tiny, tmp_path):
    class Endless(io.RawIOBase):
        def read(self, size):
            return LINES

    for name, source in (("a", itertools.cycle(TEXTS)), ("b", Endless())):
        assert tokenmill.pretrain(source, tiny, tmp_path / name, limit=9).records.kept == 9


def as_arrow():
    table, sink = pyarrow.Table.from_pylist(RECORDS), io.BytesIO()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


PIPED = {
    "lines": lambda: LINES,
    "gzip": lambda: gzip.compress(LINES),
    "strings": lambda: json.dumps(TEXTS).encode(),
    "csv": lambda: pandas.DataFrame(RECORDS).to_csv().encode(),
    "one column": lambda: pandas.DataFrame(RECORDS).to_csv(index=False).encode(),
    "parquet": lambda: pandas.DataFrame(RECORDS).to_parquet(),
    "arrow": as_arrow,
}


@pytest.mark.parametrize("kind", PIPED)
def test_standard_input_is_known_by_its_content(kind, monkeypatch, caplog):
    pipe_in(monkeypatch, PIPED[kind]())
    assert texts("-") == TEXTS
    assert not caplog.text


def test_a_pipe_of_plain_text_says_so_and_its_format_can_be_named(monkeypatch, caplog):
    pipe_in(monkeypatch, b"body\nmill\n")
    assert texts("csv:-", field="body") == ["mill"]
    assert not caplog.text
    pipe_in(monkeypatch, b"body\nmill\n")
    assert texts("-") == ["body\nmill\n"]
    assert "csv:-" in caplog.text


def test_a_named_pipe_and_a_copy_that_goes_with_its_corpus(tmp_path, temporary):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[LINES], daemon=True).start()
    corpus = Corpus([pipe, pipe])
    assert list(corpus.texts()) == list(corpus.texts()) == TEXTS
    del corpus
    assert not list(temporary.iterdir())


def test_split_writes_to_a_pipe(tiny, tmp_path, temporary):
    path = write_texts(tmp_path / "a.jsonl", [*TEXTS, ""])
    tokenmill.split(path, tiny, tmp_path / "pieces.jsonl", max_tokens=24, workers=1)
    done = run_cli("split", "-", "-t", tiny, "-o", "-", "--max-tokens", 24, input=path.read_text())
    assert done.stdout == (tmp_path / "pieces.jsonl").read_text()
    assert "301 read" in done.stderr and "<stdin>, line 301: empty text" in done.stderr
    assert not list(temporary.iterdir())


def test_the_copy_of_a_killed_run_is_removed_and_that_of_a_live_one_stays(tiny, tmp_path):
    command = [*COMMAND, "pretrain", "-", "-t", tiny, "-o", tmp_path / "out"]
    work = tmp_path / "out/.tokenmill-work"
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        while process.poll() is None and len(held := set(work.glob("*"))) < 2:
            time.sleep(0.02)
        with Spool(work) as spool:
            spool.new_path()
        assert set(work.iterdir()) == held
        process.kill()
    with Spool(work) as spool:
        spool.new_path()
    assert not list(work.iterdir())


def test_files_that_were_joined_for_a_pipe(monkeypatch):
    for kind in ("parquet", "arrow"):
        pipe_in(monkeypatch, PIPED[kind]() * 2)
        with pytest.raises(TokenmillError, match=f"several {kind.title()}"):
            texts("-")
    pipe_in(monkeypatch, PIPED["csv"]() * 2)
    corpus = Corpus("-")
    assert (list(corpus.texts()), corpus.counts.reasons) == (TEXTS * 2, {"repeated header": 1})
