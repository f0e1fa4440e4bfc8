"""`pretrain --join-by`: the layouts, what stays per file, and that the shards do not matter."""

import json
import random
import re
import tracemalloc

import numpy as np
import pytest
from corpora import data_bytes, sentences
from helpers import read_jsonl, run_cli, write_jsonl
from pretrain.code_tokenizers import (
    DEEPSEEK_FIM,
    QWEN_MARKERS,
    STARCODER_MARKERS,
    library_tokenizer,
    with_markers,
)
from pretrain.test_fim import random_texts

import tokenmill
from tokenmill import TokenmillError
from tokenmill.build.joining.join import join_repositories

ENDINGS = ["", "\n", "\n\n", "):\n", " ", "\r\n"]


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    return with_markers(tiny, tmp_path_factory.mktemp("join") / "coder", QWEN_MARKERS)


def repositories(count=6, files=5, texts=None):
    """Return the records of `count` repositories, with distinct texts unless `texts` are given."""
    total = count * files
    texts = texts or [f"{n} {text}{ENDINGS[n % 6]}" for n, text in enumerate(sentences(total))]
    return [
        {"repo": f"org/r{number // files}", "path": f"src/f{number}.py", "text": text}
        for number, text in enumerate(texts[:total])
    ]


def build(folder, records, tokenizer, name="out", **options):
    source = write_jsonl(folder / f"{name}.jsonl", records)
    options = {"join_by": "repo", "seq_len": 4096, "val": 0, "workers": 1, **options}
    return tokenmill.pretrain(source, tokenizer, folder / name, **options)


def documents(folder, split="train"):
    return [document.ids.tolist() for document in tokenmill.open_dataset(folder, split).documents()]


def texts_of(folder, tokenizer, split="train"):
    decode = library_tokenizer(tokenizer).decode
    return [decode(ids, skip_special_tokens=False) for ids in documents(folder, split)]


def qwen_prompt(name, files):
    return f"<|repo_name|>{name}\n" + "\n".join(f"<|file_sep|>{path}\n{x}" for path, x in files)


def starcoder_prompt(name, files):
    return f"<repo_name>{name}" + "".join(f"<file_sep>{path}\n{text}" for path, text in files)


def plain_prompt(name, files):
    return "\n".join(f"# {path}\n{text}" for path, text in files)


@pytest.mark.parametrize(
    ("name", "prompt", "eos"),
    [
        # The layouts of Qwen2.5-Coder's and DeepSeek-Coder's READMEs, and of StarCoder2's paper.
        ("qwen3", qwen_prompt, "<|endoftext|>"),
        ("deepseek", plain_prompt, "<｜end▁of▁sentence｜>"),
        ("smollm2", starcoder_prompt, "<|endoftext|>"),
        ("gpt2", plain_prompt, "<|endoftext|>"),
    ],
    ids=["qwen", "deepseek", "starcoder", "gpt2"],
)
def test_a_repository_has_the_ids_of_the_makers_prompt(real_tokenizer, tmp_path, name, prompt, eos):
    folder = real_tokenizer(name)
    records = repositories(12, 3)
    records[0]["text"] = "\n\nstarts with empty lines"
    build(tmp_path, records, folder, eos=eos)
    library = library_tokenizer(folder)
    by_path = {record["path"]: record for record in records}
    found = documents(tmp_path / "out")
    assert len(found) == 12
    for ids in found:
        paths = re.findall(r"src/f\d+\.py", library.decode(ids))
        [repository] = {by_path[path]["repo"] for path in paths}
        assert len(paths) == 3
        expected = prompt(repository, [(path, by_path[path]["text"]) for path in paths])
        assert ids == library.encode(expected + eos).ids


def test_sentencepiece_adds_no_space_between_files(real_tokenizer, tmp_path):
    import sentencepiece

    model = real_tokenizer("llama")
    records = repositories(1, 8)
    build(tmp_path, records, model)
    library = sentencepiece.SentencePieceProcessor(model_file=str(model))
    [ids] = documents(tmp_path / "out")
    by_path = {record["path"]: record["text"] for record in records}
    files = [(path, by_path[path]) for path in re.findall(r"src/f\d+\.py", library.decode(ids))]
    assert ids == library.encode(plain_prompt("", files), add_bos=True, add_eos=True)


def restored_files(ids, library):
    """Return a Qwen-style document's name, and each file's path, text, and whether it is FIM."""
    prefix, suffix, middle, name_marker, file_marker = map(library.token_to_id, QWEN_MARKERS)
    assert ids[:2] == [0, name_marker]
    assert [each for each in ids if each in (0, 1, name_marker)] == [0, name_marker, 1]
    body = np.array(ids[2:-1])
    name, *files = np.split(body, np.flatnonzero(body == file_marker))
    restored = []
    for file in files:
        cuts = np.flatnonzero(np.isin(file, [prefix, suffix, middle]))
        parts = [library.decode(part[1:].tolist()) for part in np.split(file, cuts)]
        path, text = parts[0].split("\n", 1)
        if len(cuts):
            assert (text, file[cuts].tolist()) == ("", [prefix, suffix, middle])
            text = parts[1] + parts[3] + parts[2]
        elif file is not files[-1]:
            assert text.endswith("\n")
            text = text[:-1]
        restored.append((path, text, len(cuts) > 0))
    return library.decode(name.tolist()).removesuffix("\n"), restored


@pytest.mark.parametrize(("fim", "seq_len"), [(0, 64), (0.5, 96), (0.5, 400), (0.5, 2**15)])
def test_every_file_joins_back_into_its_text(coder, tmp_path, fim, seq_len):
    records = repositories(5, 20, random_texts(100))
    for record in records[:20]:
        record["repo"] = "<|file_sep|>"
        record["path"] += "<|repo_name|></s>"
    summary = build(tmp_path, records, coder, fim=fim, fim_spm=fim, seq_len=seq_len)
    dataset = tokenmill.open_dataset(tmp_path / "out")
    [spans] = dataset.document_spans()
    found = documents(tmp_path / "out")
    texts = {}
    rearranged = []
    for index in np.argsort(spans["document"]):
        name, files = restored_files(found[index], library_tokenizer(coder))
        for path, text, is_rearranged in files:
            texts[name, path] = texts.get((name, path), "") + text
            rearranged.append(is_rearranged)
    assert texts == {(record["repo"], record["path"]): record["text"] for record in records}
    assert np.mean(rearranged) == pytest.approx(fim, abs=0.12)
    if fim:
        assert summary.splits["train"].longest_document <= seq_len
    if not fim or seq_len == 2**15:
        assert len(found) == 5
    assert tokenmill.verify(tmp_path / "out", retokenize=True).retokenized == len(found)


@pytest.mark.parametrize(
    ("markers", "file", "pattern"),
    [
        (
            STARCODER_MARKERS,
            r"<file_sep><fim_prefix>src/f\d\.py\n[^<]*<fim_suffix>[^<]*<fim_middle>[^<]*",
            r"<s><repo_name>org/r0(FILE){3}</s>",
        ),
        (
            DEEPSEEK_FIM,
            r"# src/f\d\.py\n<｜fim▁begin｜>[^<]*<｜fim▁hole｜>[^<]*<｜fim▁end｜>[^<]*</s>",
            r"<s>FILE\nFILE\nFILE",
        ),
    ],
    ids=["starcoder", "deepseek"],
)
def test_a_token_ends_every_middle(tiny, tmp_path, markers, file, pattern):
    tokenizer = with_markers(tiny, tmp_path / "tokenizer", markers)
    build(tmp_path, repositories(1, 3), tokenizer, fim=1)
    [text] = texts_of(tmp_path / "out", tokenizer)
    assert re.fullmatch(pattern.replace("FILE", file), text)


def test_position_ids_run_on_and_pieces_name_each_file(coder, tmp_path, small_shards):
    records = repositories(3, 20)
    build(tmp_path, records, coder, seq_len=100)
    dataset = tokenmill.open_dataset(tmp_path / "out")
    ids_by_line = {}
    for index, row in enumerate(dataset):
        pieces = dataset.pieces(index)
        assert len(row.lengths) <= 2
        ends = np.cumsum([piece.length for piece in pieces])
        assert ends[-1] == row.lengths.sum()
        for piece, ids in zip(pieces, np.split(row.ids, ends), strict=False):
            ids_by_line.setdefault(piece.line, []).extend(ids.tolist())
    for line, record in enumerate(records, 1):
        text = library_tokenizer(coder).decode(ids_by_line[line])
        start = text.removeprefix(f"<|repo_name|>{record['repo']}\n")
        assert start.removesuffix("\n") in [
            f"<|file_sep|>{record['path']}\n{record['text']}"[:end] for end in (None, -1)
        ]
    shown = tokenmill.inspect(tmp_path / "out", row=0).rows[0].pieces
    assert [piece.line for piece in shown] == [piece.line for piece in dataset.pieces(0)]


@pytest.mark.parametrize("fim", [0, 0.5])
def test_shards_formats_and_rebuilds_do_not_change_the_documents(coder, tmp_path, monkeypatch, fim):
    import pyarrow.parquet

    records = repositories(4, 40)
    options = {"join_by": "repo", "fim": fim, "seq_len": 256, "val": 0.3, "val_seed": 1}
    build(tmp_path, records, coder, **options)
    expected = data_bytes(tmp_path / "out")

    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 2000)
    monkeypatch.setattr("tokenmill.build.buckets.BUCKET_ENTRIES", 50)
    monkeypatch.setattr("tokenmill.build.buckets.CHUNK", 7)
    table = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), table, row_group_size=9)
    tokenmill.pretrain(table, coder, tmp_path / "table", workers=2, **options)
    assert data_bytes(tmp_path / "table") == expected

    build(tmp_path, records[50:], coder, "grown", **options)
    build(tmp_path, records, coder, "grown", overwrite=True, **options)
    assert data_bytes(tmp_path / "grown") == expected


def test_a_run_that_ends_while_joining_resumes(coder, tmp_path, monkeypatch, small_shards):
    records = repositories(6, 10)
    monkeypatch.setattr("tokenmill.build.joining.writer.SHARD_TOKENS", 500)
    build(tmp_path, records, coder, "fresh")
    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.build.joining.writer.JoinedWriter.add", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            build(tmp_path, records, coder)
    assert build(tmp_path, records, coder).resumed_shards > 1
    assert len(list((tmp_path / "out/shards").glob("*.ids"))) > 1
    assert data_bytes(tmp_path / "out") == data_bytes(tmp_path / "fresh")


def test_ungrouped_input_is_joined_whole_with_a_warning(coder, tmp_path, caplog, small_shards):
    records = repositories(20, 4)
    build(tmp_path, records, coder, val=0.5)
    assert "not grouped" not in caplog.text
    records.append(records.pop(0))
    records.append(records.pop(8))
    build(tmp_path, records, coder, "scattered", val=0.5)
    assert "the records of 2 value(s) are not consecutive" in caplog.text
    for split in ("train", "val"):
        assert documents(tmp_path / "scattered", split) == documents(tmp_path / "out", split) != []


def test_the_seed_orders_the_files(coder, tmp_path):
    orders = []
    for seed in (0, 1):
        build(tmp_path, repositories(1, 9), coder, seed=seed, overwrite=True)
        orders.append(re.findall(r"src/f\d", texts_of(tmp_path / "out", coder)[0]))
    assert len({tuple(order) for order in (*orders, sorted(orders[0]))}) == 3


@pytest.mark.parametrize("fim", [0, 0.5])
def test_dedup_and_exclude_act_on_single_files(coder, tmp_path, caplog, small_shards, fim):
    records = repositories(10, 4)
    for record in records[::4]:
        record["text"] = "the same licence\n" * 30
    item = " ".join(f"word{number}" for number in range(20))
    records[5]["text"] = item
    test_set = write_jsonl(tmp_path / "test.jsonl", [{"question": item}])
    options = {"val": 0.5, "fim": fim, "seq_len": 128}
    build(tmp_path, records, coder, "leaky", **options)
    assert re.search(r"\b[1-9] training file\(s\) equal one in validation", caplog.text)
    caplog.clear()

    summary = build(tmp_path, records, coder, dedup=True, exclude=test_set, **options)
    assert "equal one" not in caplog.text
    left_out = {
        each["line"]: each["reason"] for each in read_jsonl(tmp_path / "out/rejected.jsonl")
    }
    assert left_out == {6: "in a test set", **dict.fromkeys(range(5, 41, 4), "duplicate")}
    assert summary.records.kept == 30
    train, val = ("".join(texts_of(tmp_path / "out", coder, split)) for split in ("train", "val"))
    kept = [record["path"] for line, record in enumerate(records, 1) if line not in left_out]
    assert set(re.findall(r"src/f\d+\.py", train + val)) == set(kept)
    assert set(re.findall(r"org/r\d", train)).isdisjoint(re.findall(r"org/r\d", val))
    assert tokenmill.verify(tmp_path / "out", retokenize=True).retokenized


@pytest.mark.parametrize("fim", [0, 1])
def test_a_mix_leaves_out_whole_repositories_and_lists_their_files(coder, tmp_path, fim):
    records = repositories(4, 3)
    item = " ".join(f"word{number}" for number in range(14))
    records[4]["text"] = item
    build(tmp_path, records, coder, fim=fim, seq_len=160)
    build(tmp_path, records[:3] + repositories(5, 3)[12:], coder, "more", fim=fim, seq_len=160)
    test_set = write_jsonl(tmp_path / "test.jsonl", [{"question": item}])
    sources = [f"{tmp_path / name}=1x" for name in ("out", "more")]
    mixed = tokenmill.mix(sources, tmp_path / "mixed", exclude=test_set, dedup=True)
    assert mixed.records.reasons == {"in a test set": 3, "duplicate": 3}
    listed = read_jsonl(tmp_path / "mixed/rejected.jsonl")
    assert sorted(each["line"] for each in listed) == [1, 2, 3, 4, 5, 6]
    assert "org/r1" not in "".join(texts_of(tmp_path / "mixed", coder))
    assert tokenmill.verify(tmp_path / "mixed", retokenize=True).retokenized

    tokenmill.repack(tmp_path / "mixed", tmp_path / "compact", compact=True)
    compact, whole = (tokenmill.open_dataset(tmp_path / name) for name in ("compact", "mixed"))
    assert documents(tmp_path / "compact") == documents(tmp_path / "mixed")
    assert all(compact.pieces(row) == whole.pieces(row) for row in range(len(whole)))
    assert tokenmill.verify(tmp_path / "compact", retokenize=True).retokenized == len(
        documents(tmp_path / "compact")
    )


@pytest.mark.parametrize("markers", [QWEN_MARKERS, DEEPSEEK_FIM], ids=["qwen", "plain"])
def test_the_text_export_has_a_line_for_each_file(tiny, tmp_path, markers):
    records = repositories(3, 6)
    build(tmp_path, records, with_markers(tiny, tmp_path / "tokenizer", markers), fim=0.5)
    tokenmill.export(tmp_path / "out", tmp_path / "text", format="jsonl")
    lines = sorted(read_jsonl(tmp_path / "text/train.jsonl"), key=lambda line: line["line"])
    for record, line in zip(records, lines, strict=True):
        assert line["text"].partition(record["path"] + "\n")[2] in [
            record["text"] + end for end in ("", "\n")
        ]


def test_retokenizing_names_a_file_with_wrong_ids(coder, tmp_path, monkeypatch):
    records = repositories(2, 4)
    source = tmp_path / "one-line.json"
    source.write_text(json.dumps(records))
    tokenmill.pretrain(source, coder, tmp_path / "right", join_by="repo", val=0)
    assert tokenmill.verify(tmp_path / "right", retokenize=True).retokenized == 2

    records[6]["text"] = "banjo fox"
    encode = tokenmill.Tokenizer.encode_batch
    with monkeypatch.context() as patch:
        patch.setattr(
            tokenmill.Tokenizer,
            "encode_batch",
            lambda self, texts: encode(self, [text.replace("banjo", "harp") for text in texts]),
        )
        patch.setattr("tokenmill.build.sharded_runner.workers_for", lambda workers, *_: workers)
        build(tmp_path, records, coder)
    with pytest.raises(TokenmillError, match=r"reference's ids for .*out\.jsonl, line 7"):
        tokenmill.verify(tmp_path / "out", retokenize=True)


def test_a_repository_too_long_for_one_document_goes_on_in_another(coder, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.build.joining.writer.LONGEST_DOCUMENT", 300)
    build(tmp_path, repositories(1, 30), coder)
    found = documents(tmp_path / "out")
    assert max(map(len, found)) <= 300
    assert sum(len(restored_files(ids, library_tokenizer(coder))[1]) for ids in found) == 30


def test_a_file_that_is_read_in_sections_is_whole_again(coder, tmp_path, fast_for_any_size):
    texts = {"a.c": "first\n", "b.c": "last\n"}
    texts["huge.c"] = "".join(f"{'banjo ' * 20}{number}\n" for number in range(36_000))
    (tmp_path / "tree").mkdir()
    for name, text in texts.items():
        (tmp_path / "tree" / name).write_text(text)
    options = {"join_by": "repo", "val": 0, "workers": 1}
    summary = tokenmill.pretrain(f"code:{tmp_path / 'tree'}", coder, tmp_path / "out", **options)
    assert summary.records.kept > len(texts)
    [ids] = documents(tmp_path / "out")
    _, files = restored_files(ids, library_tokenizer(coder))
    assert len(files) == len(texts)
    assert {path: text for path, text, _ in files} == texts


def test_a_file_goes_to_an_earlier_document_that_has_room(coder, tmp_path, monkeypatch):
    lengths = random.Random(0).choices([5, 10, 50, 70], k=200)
    records = repositories(1, 200, ["\x01" * length for length in lengths])
    filled = build(tmp_path, records, coder, fim=0.5, seq_len=128).splits["train"]
    monkeypatch.setattr("tokenmill.build.joining.writer._OPEN_DOCUMENTS", 1)
    in_order = build(tmp_path, records, coder, "in-order", fim=0.5, seq_len=128).splits["train"]
    assert filled.longest_document <= 128
    assert filled.documents < in_order.documents
    assert filled.padding < in_order.padding


def test_a_huge_repository_is_never_in_memory(tiny, tmp_path, monkeypatch, fast_for_any_size):
    monkeypatch.setattr("tokenmill.sources.reader._BATCH_BYTES", 2**14)
    chance = random.Random(0)
    records = repositories(1, 400, [chance.randbytes(5000).hex() for _ in range(400)])
    source = write_jsonl(tmp_path / "huge.jsonl", records)
    # The first join imports modules, whose memory must not be counted.
    small = write_jsonl(tmp_path / "small.jsonl", records[:2])
    tokenmill.pretrain(small, tiny, tmp_path / "first", join_by="repo", val=0, workers=1)
    peaks = []

    def measured_join(*arguments):
        tracemalloc.start()
        join_repositories(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr("tokenmill.build.joining.join.join_repositories", measured_join)
    monkeypatch.setattr("tokenmill.dataset.tables.read_chunks.__defaults__", (64,))
    monkeypatch.setattr("tokenmill.dataset.tables.CHUNK", 64)
    monkeypatch.setattr("tokenmill.build.stored_documents.CHUNK", 64)
    summary = tokenmill.pretrain(source, tiny, tmp_path / "out", join_by="repo", val=0, workers=1)
    assert summary.splits["train"].documents == 1
    assert peaks[0] < (tmp_path / "out/shards/00000.ids").stat().st_size / 4


def test_fields_that_are_missing_or_disagree(coder, tmp_path, caplog):
    records = [{"repo": 7, "file": "a.py", "text": "a"}, {"repo": 7.0, "file": "b.py", "text": "b"}]
    summary = build(tmp_path, [*records, {"file": "c.py", "text": "c"}], coder)
    assert summary.records.reasons == {"no group field": 1}
    assert "2 record(s) have no 'path'" in caplog.text
    assert "--path-field" in caplog.text
    named = build(tmp_path, records, coder, "named", path_field="file")
    assert not named.fields.unread
    [text] = texts_of(tmp_path / "named", coder)
    assert "<|file_sep|>a.py\na" in text
    with pytest.raises(TokenmillError, match=r"line 1 and .*line 2 .* Leave out --group-by"):
        build(tmp_path, records, coder, "grouped", group_by="file")
    with pytest.raises(TokenmillError, match="only used with --join-by"):
        build(tmp_path, records, coder, "alone", join_by=None, path_field="file")
    with pytest.raises(TokenmillError, match="no group field"):
        build(tmp_path, records, coder, "none", join_by="project")


def test_source_trees_are_joined_from_the_command_line(coder, tmp_path):
    for record in repositories(2, 3):
        file = tmp_path / record["repo"] / record["path"]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(record["text"].encode())
    flags = ["-t", coder, "-o", "out", "--join-by", "repo", "--fim", 0.5, "--val", 0]
    assert run_cli("pretrain", "code:org/*", *flags, cwd=tmp_path).returncode == 0
    library = library_tokenizer(coder)
    found = [restored_files(ids, library) for ids in documents(tmp_path / "out")]
    texts = {f"org/{name}/{path}": text for name, files in found for path, text, _ in files}
    assert texts == {f"{each['repo']}/{each['path']}": each["text"] for each in repositories(2, 3)}
    assert {piece.file for piece in tokenmill.open_dataset(tmp_path / "out").pieces(0)} == set(
        texts
    )
