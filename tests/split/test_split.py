import csv
import datetime
import gzip
import json
import math
import signal
import subprocess
import sys
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from corpora import documents_by_place, reference_encoder, sentences, write_texts
from helpers import read_jsonl, run_cli, write_jsonl
from self_signal import signal_after_first_shard

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.records import content_hash

LONG = "the red fox 中文 été. " * 20
ORIGIN = ("split_document", "split_piece", "split_start")


@pytest.fixture
def split(tiny, tmp_path):
    def split(inputs, output="out.jsonl", **options):
        options = {"max_tokens": 32, "workers": 1, **options}
        return tokenmill.split(inputs, tiny, tmp_path / output, **options)

    return split


@pytest.fixture
def corpus(tmp_path):
    records = [{"id": n, "content": text} for n, text in enumerate(sentences(120, longest=60))]
    return write_jsonl(tmp_path / "in.jsonl", records)


def test_pieces_keep_their_fields_and_order_and_say_where_they_are_from(split, corpus, tiny):
    summary = split(corpus)
    encode, lines = reference_encoder(tiny), read_jsonl(corpus.with_name("out.jsonl"))
    documents = [list(group) for _, group in groupby(lines, lambda line: line["id"])]
    full = []
    for record, pieces in zip(read_jsonl(corpus), documents, strict=True):
        text = record["content"]
        if len(encode(text)) < 32:
            assert pieces == [record]
            continue
        assert "".join(piece["content"] for piece in pieces) == text
        for number, piece in enumerate(pieces):
            assert list(piece) == ["id", "content", *ORIGIN]
            assert piece["split_document"] == content_hash(text).hex()
            assert piece["split_piece"] == number
            assert text.startswith(piece["content"], piece["split_start"])
        full += [len(encode(piece["content"])) + 1 for piece in pieces[:-1]]
    counts = [len(encode(line["content"])) + 1 for line in lines]
    assert max(counts) <= 32
    assert 0 < summary.unchanged == sum(len(pieces) == 1 for pieces in documents) < 120
    assert (summary.unchanged + summary.pieces, summary.tokens) == (len(lines), sum(counts))
    assert summary.fill == pytest.approx(sum(full) / len(full) / 32)


def test_split_text_gives_the_same_pieces(split, tiny, tmp_path):
    split(write_texts(tmp_path / "in.jsonl", [LONG]), overlap=6, reserve=2)
    spans = tokenmill.split_text(LONG, tiny, max_tokens=32, overlap=6, reserve=2)
    found = [(line["split_start"], line["text"]) for line in read_jsonl(tmp_path / "out.jsonl")]
    assert found == [(start, LONG[start:end]) for start, end, _ in spans]
    assert spans[1].start < spans[0].end
    assert tokenmill.split_text("", tiny) == []
    with pytest.raises(TokenmillError, match="lone surrogate at character 1"):
        tokenmill.split_text("a\ud800", tiny)


def test_a_line_that_fits_keeps_its_bytes_but_for_escapes(split, tmp_path):
    plain = '{ "n": 1.10, "text" : "中"}'
    escaped = '{"n": 0.12345678901234567890, "k": ["\\u00e9"], "text": "\\u4e2d"}'
    (tmp_path / "in.jsonl").write_text(f"{plain}\r\n{escaped}\n{plain}", "utf-8")
    split(tmp_path / "in.jsonl")
    unescaped = '{"n":0.12345678901234567890,"k":["é"],"text":"中"}'
    assert (tmp_path / "out.jsonl").read_bytes().decode() == f"{plain}\n{unescaped}\n{plain}\n"


@pytest.mark.parametrize("text", ["fits", LONG])
def test_awkward_values_in_other_fields_survive(split, text, tmp_path):
    others = {"big": 2**80, "deep": {"inf": [math.inf, None]}, "half": "é\ud800", "null": None}
    (tmp_path / "in.jsonl").write_text(json.dumps({**others, "nan": math.nan, "text": text}))
    split(tmp_path / "in.jsonl")
    for line in read_jsonl(tmp_path / "out.jsonl"):
        assert math.isnan(line["nan"])
        assert {name: line[name] for name in others} == others


def test_parquet_and_csv_keep_their_columns(split, tmp_path):
    table = {
        "Text": ["fits", LONG],
        "day": [datetime.date(2020, 1, 2), None],
        "raw": [b"\xff", b""],
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    with (tmp_path / "b.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "n"], ["two\nlines", "007"]])
    split([tmp_path / "a.parquet", tmp_path / "b.csv"])
    first, *pieces, last = read_jsonl(tmp_path / "out.jsonl")
    assert first == {"Text": "fits", "day": "2020-01-02", "raw": "/w=="}
    assert "".join(piece["Text"] for piece in pieces) == LONG
    assert last == {"text": "two\nlines", "n": "007"}


def test_the_users_fields_are_never_overwritten(split, tmp_path):
    mine = {"split_piece": "mine", "_split_start": "also mine"}
    split(write_jsonl(tmp_path / "in.jsonl", [{**mine, "text": LONG}]))
    for line in read_jsonl(tmp_path / "out.jsonl"):
        assert set(line) == {*mine, "text", *(f"__{name}" for name in ORIGIN)}
        assert mine.items() <= line.items()


def test_pretrain_keeps_pieces_and_their_pieces_in_one_split(split, corpus, tiny, tmp_path):
    split(corpus, "once.jsonl", max_tokens=40)
    split(tmp_path / "once.jsonl", "twice.jsonl", max_tokens=16)
    tokenmill.pretrain(tmp_path / "twice.jsonl", tiny, tmp_path / "set", val=0.5, workers=1)
    lines = read_jsonl(tmp_path / "twice.jsonl")
    assert any("_split_piece" in line for line in lines)
    train, val = (
        {lines[line - 1]["id"] for _, line in documents_by_place(tmp_path / "set", [side])}
        for side in ("train", "val")
    )
    assert train and val and not train & val


@pytest.mark.parametrize("whole_up_to", [2**27, 2**16])
def test_a_large_text_file_rejoins_in_full_pieces(split, monkeypatch, whole_up_to, tmp_path):
    monkeypatch.setattr("tokenmill.text.split._LARGEST_WHOLE_TEXT", whole_up_to)
    monkeypatch.setattr("tokenmill.sources.reader._BATCH_BYTES", 2**17)
    text = "\r\n".join(sentences(4000))
    (tmp_path / "book.txt").write_bytes(text.encode())
    summary = split(tmp_path / "book.txt", max_tokens=4096)
    lines = read_jsonl(tmp_path / "out.jsonl")
    assert "".join(line["text"] for line in lines) == text
    assert summary.divided == (1 if whole_up_to > len(text) else 3)
    assert summary.fill > 0.95


@pytest.mark.parametrize(("suffix", "opener"), [(".gz", gzip.open), (".ZST", zstandard.open)])
def test_output_is_compressed_by_its_name(split, corpus, small_shards, suffix, opener, tmp_path):
    split(corpus)
    split(corpus, f"out.jsonl{suffix}")
    with opener(tmp_path / f"out.jsonl{suffix}", "rt", encoding="utf-8", newline="") as file:
        assert "".join(file).encode() == (tmp_path / "out.jsonl").read_bytes()


def test_workers_and_shards_change_no_byte(split, corpus, request, tmp_path):
    split(corpus, "whole.jsonl")
    request.getfixturevalue("small_shards")
    split(corpus, "one.jsonl.gz")
    split(corpus, "two.jsonl.gz", workers=2)
    packed = (tmp_path / "two.jsonl.gz").read_bytes()
    assert packed == (tmp_path / "one.jsonl.gz").read_bytes()
    assert gzip.decompress(packed) == (tmp_path / "whole.jsonl").read_bytes()


def test_bad_records_are_listed_and_the_rest_kept(split, tmp_path, caplog):
    lines = ['{"text":"a"}', '{"text":""}', "{oops", '{"body":"yam"}', '{"text":"\\ud800"}']
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    summary = split(tmp_path / "in.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl") == [{"text": "a"}]
    assert (summary.records.read, summary.records.kept) == (5, 1)
    listed = [(r["line"], r["reason"]) for r in read_jsonl(tmp_path / "out.jsonl.rejected")]
    reasons = ["empty text", "malformed JSON", "no text field", "broken Unicode"]
    assert listed == list(enumerate(reasons, 2))
    assert "out.jsonl.rejected" in caplog.text
    with pytest.raises(TokenmillError, match=r"in\.jsonl, line 2: empty text"):
        split(tmp_path / "in.jsonl", "strict.jsonl", strict=True)
    assert not (tmp_path / "strict.jsonl").exists()


def test_too_many_rejections_leave_no_output_and_lose_no_work(split, tmp_path):
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"body": "yam"}] * 30 + [{"text": "a"}])
    with pytest.raises(TokenmillError, match="--field"):
        split(corpus)
    assert not (tmp_path / "out.jsonl").exists()
    assert split(corpus, max_rejected=1).resumed_shards == 1


def test_a_limit_too_small_names_the_line_and_the_fix(split, small_shards, tmp_path):
    corpus = write_texts(tmp_path / "in.jsonl", ["red"] * 400 + ["a 𠀀"])
    with pytest.raises(TokenmillError, match=r"line 401: --max-tokens 4 is too small.* 5 or more"):
        split(corpus, max_tokens=4)
    assert not (tmp_path / "out.jsonl").exists()
    assert split(corpus, max_tokens=5).divided == 1


def test_the_output_is_never_an_input(split, corpus, tmp_path):
    before = corpus.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(corpus)
    for inputs, output in ((corpus, "in.jsonl"), (tmp_path, "in.jsonl"), (corpus, "link.jsonl")):
        with pytest.raises(TokenmillError, match="both input and output"):
            split(inputs, output, overwrite=True)
    assert corpus.read_bytes() == before


def test_a_folder_does_not_take_in_its_own_output(split, corpus, tmp_path):
    split(tmp_path)
    assert split(tmp_path).reused
    with pytest.raises(TokenmillError, match="both input and output"):
        split([corpus, tmp_path / "out.jsonl"], overwrite=True)


@pytest.mark.parametrize(
    ("output", "message"),
    [(".", "not a regular file"), ("a.parquet", "JSON Lines"), ("s3://bucket/a.jsonl", "a URL")],
)
def test_unusable_outputs_are_refused(corpus, tiny, output, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TokenmillError, match=message):
        tokenmill.split(corpus, tiny, output)


def test_only_the_same_command_may_reuse_an_output(split, corpus, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("mine")
    with pytest.raises(TokenmillError, match=r"exists.*--overwrite"):
        split(corpus)
    assert not split(corpus, overwrite=True).reused
    assert split(corpus).reused and split(corpus, overwrite=True).reused
    with pytest.raises(TokenmillError, match="--max-tokens was 32"):
        split(corpus, max_tokens=64)
    write_texts(corpus, ["new"])
    with pytest.raises(TokenmillError, match=r"in\.jsonl has changed"):
        split(corpus)
    output.write_text("edited")
    with pytest.raises(TokenmillError, match="has changed since split wrote it"):
        split(corpus)
    split(corpus, overwrite=True)
    assert read_jsonl(output) == [{"text": "new"}]


def test_a_killed_run_resumes_to_the_same_bytes(tiny, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(3):  # padded with blank lines, so that each file is a shard
        path = write_texts(tmp_path / f"in/{number}.jsonl", sentences(500, number))
        path.write_bytes(path.read_bytes() + (b" " * 1023 + b"\n") * 2100)
    arguments = ["split", tmp_path / "in", "-t", tiny, "--max-tokens", 16, "--workers", 1, "--json"]
    output = tmp_path / "out.jsonl"
    script = signal_after_first_shard(signal.SIGKILL) + "from tokenmill.cli import main; main()"
    run = subprocess.run([sys.executable, "-c", script, *map(str, arguments), "-o", output])
    assert run.returncode == -signal.SIGKILL
    assert not output.exists()
    assert json.loads(run_cli(*arguments, "-o", output).stdout)["resumed_shards"] >= 1
    tokenmill.split(tmp_path / "in", tiny, tmp_path / "unbroken.jsonl", max_tokens=16, workers=1)
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    assert not list(tmp_path.glob(".*-work"))


def test_the_command_prints_a_summary_or_one_error(corpus, tiny, tmp_path):
    arguments = ("split", corpus, "-t", tiny, "-o", tmp_path / "out.jsonl", "--max-tokens", 32)
    failed = run_cli(*arguments, "--overlap", 32)
    assert failed.returncode == 1
    assert failed.stderr.startswith("error: --overlap 32 must be below the limit")
    assert "120 read, 120 kept, 0 rejected" in run_cli(*arguments).stdout


def test_each_line_can_name_its_file(split, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.txt").write_text(LONG)
    (folder / "b.jsonl").write_text('{"text": "short", "n": 1.10}\r\n' + json.dumps({"text": LONG}))
    for name in ("a.txt", "c.txt"):
        (folder / "a.txt").rename(folder / name)
        split(folder, file_field="from", overwrite=True)
        lines = sorted(read_jsonl(tmp_path / "out.jsonl"), key=lambda line: line["from"])
        by_file = groupby(lines, lambda line: line["from"])
        texts = {file: "".join(line["text"] for line in own) for file, own in by_file}
        assert texts == {str(folder / name): LONG, str(folder / "b.jsonl"): "short" + LONG}
    assert "1.10" in (tmp_path / "out.jsonl").read_text()
    with pytest.raises(TokenmillError, match="has a field 'n' already"):
        split(folder, "other.jsonl", file_field="n")


def test_a_limit_above_the_models_own_gets_a_warning(tiny, corpus, tmp_path, caplog):
    files = {"tokenizer.json": (tiny / "tokenizer.json").read_bytes()}
    short = tokenmill.Tokenizer(files | {"tokenizer_config.json": b'{"model_max_length": 64}'}, "t")
    tokenmill.split(corpus, short, tmp_path / "fits.jsonl", max_tokens=64)
    assert not caplog.text
    tokenmill.split(corpus, short, tmp_path / "over.jsonl")
    assert "--max-tokens 64" in caplog.text
    short.save(tmp_path / "embedder")
    (tmp_path / "embedder/sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    tokenmill.split(corpus, tmp_path / "embedder", tmp_path / "cut.jsonl", max_tokens=64)
    assert "--max-tokens 32" in caplog.text
