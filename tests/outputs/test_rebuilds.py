"""What a second run reuses, keeps and notices."""

import gc
import gzip
import json
import os
import re
import shutil
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import fsspec
import msgspec
import pytest
from corpora import all_rows, data_bytes, sentences, write_texts
from helpers import read_jsonl, slow, write_jsonl
from msgspec.structs import replace

import tokenmill
from tokenmill import TokenmillError
from tokenmill.core.hashing import FileInfo
from tokenmill.runner.job import REVISIONS
from tokenmill.sources.find import find_files
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import Part
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.plan import plan_shards


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(20):
        write(tmp_path / f"in/{number:02d}.jsonl", number)
    return tmp_path / "in"


def write(path, seed):
    """Each file has a record that is rejected, and one that every other file has too."""
    texts = [*sentences(10, seed), "", "red fox", *sentences(10, seed + 100)]
    return write_jsonl(path, [{"text": text, "prompt": "a", "completion": text} for text in texts])


@pytest.fixture
def opened(monkeypatch):
    """The names of the files whose records are read."""
    names = []

    def spy(file, encoding):
        names.append(Path(file.name).name)
        return open_input(file, encoding)

    monkeypatch.setattr("tokenmill.sources.reader.open_input", spy)
    return names


JOBS = {
    "pretrain": partial(tokenmill.pretrain, dedup=True, val=0.2, seq_len=64),
    "sft": partial(tokenmill.sft, dedup=True, val=0.2, pack="best-fit"),
    "split": partial(tokenmill.split, max_tokens=24),
}
CHANGES = {
    "added first": (lambda folder: write(folder / "0.jsonl", 50), ["0.jsonl"]),
    "added between": (lambda folder: write(folder / "09a.jsonl", 50), ["09a.jsonl"]),
    "corrected": (lambda folder: write(folder / "03.jsonl", 50), ["03.jsonl"]),
    "removed": (lambda folder: (folder / "00.jsonl").unlink(), []),
    "renamed": (lambda folder: (folder / "01.jsonl").rename(folder / "z.jsonl"), []),
    "copied": (lambda folder: shutil.copy(folder / "07.jsonl", folder / "0.jsonl"), []),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("job", ["pretrain", *slow("sft", "split")])
def test_a_changed_file_costs_that_file_and_gives_a_fresh_build(
    job, change, corpus, tiny, tmp_path, opened
):
    def build(name):
        return JOBS[job](corpus, tiny, tmp_path / name / "out.gz", overwrite=True, workers=1)

    build("kept")
    for step in (change, "added first" if change == "removed" else "removed"):
        alter, read = CHANGES[step]
        alter(corpus)
        opened.clear()
        again = build("kept")
        assert opened == read
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        fresh = build("fresh")
        assert data_bytes(tmp_path / "kept") == data_bytes(tmp_path / "fresh")
        assert replace(again, output="", resumed_shards=0) == replace(fresh, output="")
    if job != "split":
        manifests = [
            (tmp_path / name / "out.gz/manifest.json").read_bytes() for name in ("kept", "fresh")
        ]
        assert manifests[0] == manifests[1]
        assert tokenmill.verify(tmp_path / "kept/out.gz", retokenize=True, workers=1).retokenized


@pytest.mark.parametrize(
    ("options", "tokenizes"),
    [
        *((each, False) for each in ({"seed": 1}, {"val": 0.5}, {"val_seed": 1}, {"seq_len": 32})),
        *((each, False) for each in ({"pack": "best-fit"}, {"dedup": True})),
        *((each, True) for each in ({"field": "prompt"}, {"group_by": "prompt"}, {"eos": "<s>"})),
        *((each, True) for each in ({"parse_special": True}, {"engine": "reference"})),
    ],
    ids=str,
)
def test_only_options_that_change_ids_tokenize_again(
    options, tokenizes, tiny, tmp_path, small_shards, opened
):
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"text": t, "prompt": t[:3]} for t in [*sentences(99), ""]]
    )
    build = partial(tokenmill.pretrain, source, tiny, overwrite=True, workers=1)
    build(tmp_path / "kept")
    opened.clear()
    build(tmp_path / "kept", **options)
    assert bool(opened) == tokenizes
    build(tmp_path / "fresh", **options)
    assert data_bytes(tmp_path / "kept") == data_bytes(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("count", "size"), [(5000, 900), (3000, 400_000), (400, 2**27), (20, 2**30)]
)
def test_one_more_file_leaves_most_shards_of_any_corpus_as_they_were(count, size, monkeypatch):
    def parts(index, file, options, step, unpacks):
        return [Part(index, 1, start) for start in range(0, file.size, step)]

    def plan(files):
        shards = plan_shards(files, ReadOptions())
        return {tuple((files[part.file].name, part.start) for part in shard) for shard in shards}

    monkeypatch.setattr("tokenmill.sources.plan._parts", parts)
    files = [InputFile(str(n), str(n), size + n, f"{n:x}") for n in range(count + 1)]
    before, after = plan(files[1:]), plan(files)
    assert 30 < len(after) < 1000
    assert len(after - before) <= 3 + 4 * len(after) / count


def test_repairing_one_archive_keeps_the_shards_of_the_others(tiny, tmp_path, opened):
    for number in range(4):
        whole = gzip.compress(write(tmp_path / "plain", number).read_bytes())
        (tmp_path / f"{number}.jsonl.gz").write_bytes(whole[:-40] if number == 3 else whole)
    build = partial(tokenmill.pretrain, tmp_path / "*.gz", tiny, tmp_path / "out", workers=1)
    with pytest.raises(TokenmillError, match=r"3\.jsonl\.gz is a truncated"):
        build()
    (tmp_path / "3.jsonl.gz").write_bytes(whole)
    opened.clear()
    assert (build().resumed_shards, opened) == (3, ["3.jsonl.gz"])


def test_a_typo_with_overwrite_loses_nothing(corpus, tiny, tmp_path):
    out = tmp_path / "out"
    build = partial(tokenmill.pretrain, corpus, tiny, out, overwrite=True, workers=1)
    build()
    rows, listed, mine = (
        all_rows(out),
        read_jsonl(out / "rejected.jsonl"),
        out / "tokenizer/chat_template.jinja",
    )
    mine.write_text("mine")
    with pytest.raises(TokenmillError, match="Nothing was kept") as raised:
        build(field="txet")
    assert len(read_jsonl(Path(re.search(r"listed in (.*)\.", str(raised.value))[1]))) == 440
    assert (all_rows(out), read_jsonl(out / "rejected.jsonl")) == (rows, listed)
    assert build(seed=1).resumed_shards == 20
    assert mine.read_text() == "mine"
    tokenmill.export(out, tmp_path / "export", format="megatron")
    assert not (tmp_path / "export/tokenizer/chat_template.jinja").exists()


@pytest.mark.parametrize("suffix", ["ids", "docs"])
def test_a_shard_that_has_grown_is_mended(suffix, corpus, tiny, tmp_path):
    build = partial(tokenmill.pretrain, corpus, tiny, tmp_path / "out", workers=1)
    build()
    whole = data_bytes(tmp_path / "out")
    shard = tmp_path / f"out/shards/00003.{suffix}"
    shard.write_bytes(2 * shard.read_bytes())
    assert build().resumed_shards == 19
    assert data_bytes(tmp_path / "out") == whole


def test_rerunning_a_finished_job_keeps_the_work_of_its_replacement(corpus, tiny, tmp_path):
    build = partial(tokenmill.pretrain, corpus, tiny, tmp_path / "out", workers=1)
    build()
    rebuild = partial(build, field="completion", overwrite=True)
    (corpus / "z.jsonl.gz").touch()
    with pytest.raises(TokenmillError, match="truncated"):
        rebuild()
    (corpus / "z.jsonl.gz").unlink()
    assert build().reused
    with pytest.raises(TokenmillError, match="--strict"):
        build(strict=True)
    assert rebuild().resumed_shards == 20


def test_a_rebuild_reads_a_remote_file_without_a_version_again(corpus, tiny, tmp_path, opened):
    url = f"memory://{tmp_path.name}/remote.jsonl"
    with fsspec.open(url, "wb") as file:
        file.write(b'{"text": "red fox"}')
    for local in ("00.jsonl", "01.jsonl"):
        tokenmill.pretrain([url, corpus / local], tiny, tmp_path / "out", overwrite=True, workers=1)
    assert opened.count("remote.jsonl") == 2


def test_a_list_of_rejections_that_is_the_users_stays(tiny, tmp_path):
    mine = tmp_path / "clean.jsonl.rejected"
    mine.write_text("mine")
    tokenmill.split(write_texts(tmp_path / "a.jsonl", ["red"]), tiny, tmp_path / "clean.jsonl")
    with pytest.raises(TokenmillError, match=r"clean\.jsonl\.rejected is not tokenmill's"):
        tokenmill.split(
            write(tmp_path / "a.jsonl", 0), tiny, tmp_path / "clean.jsonl", overwrite=True
        )
    assert (mine.read_text(), read_jsonl(tmp_path / "clean.jsonl")) == ("mine", [{"text": "red"}])


def test_a_ledger_cannot_reach_outside_its_folder(corpus, tmp_path):
    tokenmill.vocab.train(corpus, tmp_path / "out", kind="chars")
    ledger = json.loads((tmp_path / "out/.tokenmill.json").read_text())
    ledger["files"]["../in/00.jsonl"] = msgspec.to_builtins(FileInfo.of(corpus / "00.jsonl"))
    (tmp_path / "out/.tokenmill.json").write_text(json.dumps(ledger))
    with pytest.raises(TokenmillError, match="is not tokenmill's"):
        tokenmill.vocab.train(corpus / "01.jsonl", tmp_path / "out", kind="chars", overwrite=True)
    assert (corpus / "00.jsonl").exists()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("finished", [True, False])
def test_work_of_another_revision_is_never_reused(
    job, finished, corpus, tiny, tmp_path, monkeypatch
):
    build = partial(JOBS[job], corpus, tiny, tmp_path / "out", workers=1)
    write(corpus / "20.jsonl", 20)
    with nullcontext() if finished else pytest.raises(TokenmillError, match="--max-rejected"):
        build(max_rejected=0.1 if finished else 0)
    monkeypatch.setitem(REVISIONS, job, REVISIONS[job] + 1)
    if finished:
        with pytest.raises(TokenmillError, match=r"an earlier tokenmill wrote it.*--overwrite"):
            build()
    summary = build(overwrite=finished)
    assert (summary.reused, summary.resumed_shards) == (False, 0)


def swap(path, shuffled):
    shuffled.replace(path)


def rewrite(path, shuffled):
    """In place, and with the old times, as `rsync --inplace --times` might."""
    times = path.stat()
    path.write_bytes(shuffled.read_bytes())
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("change", [swap, rewrite, lambda path, shuffled: path.unlink()])
@pytest.mark.parametrize("when", ["within a shard", "between shards", "after the last"])
@pytest.mark.parametrize("job", ["pretrain", "split"])
def test_an_input_that_changes_during_a_run_is_named(
    job, when, change, tiny, tmp_path, small_shards, monkeypatch
):
    texts = sentences(200)
    source, shuffled = (
        write_texts(tmp_path / "a.jsonl", texts),
        write_texts(tmp_path / "b", texts[::-1]),
    )
    shards, calls = len(plan_shards(find_files(source), ReadOptions())), []

    def meddle(now):
        calls.append(now)
        if now and calls.count(True) == (shards if when == "after the last" else 2):
            time.sleep(0.02)  # the file system's clock is coarse
            change(source, shuffled)

    @contextmanager
    def meddling(file, encoding):
        with open_input(file, encoding) as opened:
            meddle(when == "within a shard")
            yield opened
        meddle(when != "within a shard")

    build = partial(JOBS[job], source, tiny, workers=1)
    with (
        monkeypatch.context() as patch,
        pytest.raises(TokenmillError, match=r"a\.jsonl changed while"),
    ):
        patch.setattr("tokenmill.sources.reader.open_input", meddling)
        build(tmp_path / "resumed/out")
    write_texts(source, texts)
    assert build(tmp_path / "resumed/out").resumed_shards >= 1
    build(tmp_path / "fresh/out")
    assert data_bytes(tmp_path / "resumed") == data_bytes(tmp_path / "fresh")


def test_open_datasets_share_one_cap_on_mappings(corpus, tiny, tmp_path, monkeypatch):
    tokenmill.pretrain(corpus, tiny, tmp_path / "out", workers=1, seq_len=64)
    expected = [row.ids.tolist() for row in tokenmill.open_dataset(tmp_path / "out")]
    gc.collect()
    monkeypatch.setattr("tokenmill.dataset.mapping.MOST_MAPPED_FILES", 25)
    datasets = [tokenmill.open_dataset(tmp_path / "out") for _ in range(5)]
    for dataset in datasets:
        assert [row.ids.tolist() for row in dataset] == expected
    if (maps := Path("/proc/self/maps")).exists():
        assert 20 <= maps.read_text().count(str(tmp_path / "out/shards")) <= 25


def test_a_template_that_was_edited_in_the_output_is_not_replaced(corpus, tiny, tmp_path):
    build = partial(tokenmill.sft, corpus, tiny, tmp_path / "out", overwrite=True, workers=1)
    build(template="alpaca")
    edited = tmp_path / "out/tokenizer/chat_template.jinja"
    edited.write_text("mine")
    with pytest.raises(TokenmillError, match="both input and output"):
        build(template=edited)
    assert edited.read_text() == "mine"
