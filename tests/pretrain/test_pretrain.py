import json
import pickle
import shutil
from functools import partial

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from corpora import (
    all_rows,
    data_bytes,
    documents_by_place,
    reference_encoder,
    sentences,
    write_texts,
)
from helpers import read_jsonl, run_cli, slow, write_jsonl

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.sources.options import ReadOptions

BOS, EOS, PAD = 0, 1, 2


@pytest.fixture
def build(tiny, tmp_path):
    def run(records, name="out", tokenizer=tiny, **options):
        records = [{"text": r} if isinstance(r, str) else r for r in records]
        source = write_jsonl(tmp_path / "in.jsonl", records)
        options = {"val": 0, "workers": 1, **options}
        return tokenmill.pretrain(source, tokenizer, tmp_path / name, **options)

    return run


def test_each_document_is_bos_text_eos_and_the_last_row_is_padded(build, tiny, tmp_path):
    build(["red", "blue"], seq_len=16)
    encode = reference_encoder(tiny)
    red, blue = [BOS, *encode("red"), EOS], [BOS, *encode("blue"), EOS]
    [row] = tokenmill.open_dataset(tmp_path / "out")
    used = len(red) + len(blue)
    assert row.ids[:used].tolist() in (red + blue, blue + red)
    assert row.ids[used:].tolist() == [PAD] * (16 - used)
    assert row.loss_mask.tolist() == [True] * used + [False] * (16 - used)
    assert sorted(row.lengths) == sorted([len(red), len(blue)])


def test_without_an_eos_it_asks_before_any_work(build, tiny, tmp_path):
    bare = tmp_path / "bare.json"
    bare.write_text((tiny / "tokenizer.json").read_text().replace("</s>", "[stop]"))
    with pytest.raises(TokenmillError, match=r"--eos TOKEN.*\[stop\]"):
        build(["red"], tokenizer=bare)
    with pytest.raises(TokenmillError, match="'<nope>' is not a token"):
        build(["red"], tokenizer=bare, eos="<nope>")
    assert not (tmp_path / "out").exists()
    build(["red"], tokenizer=bare, eos="[stop]")
    assert documents_by_place(tmp_path / "out")["in.jsonl", 1][-1] == EOS


def test_a_chat_turn_marker_as_eos_is_warned_of(build, real_tokenizer, caplog):
    build(["red"], tokenizer=real_tokenizer("smollm2"))
    assert "<|im_end|> ends a chat turn" in caplog.text
    caplog.clear()
    build(["red"], "other", tokenizer=real_tokenizer("smollm2"), eos="<|endoftext|>")
    # With some libraries installed, SmolLM2's own folder is warned of.
    assert [line for line in caplog.messages if "names the class GPT2Tokenizer" not in line] == []


@pytest.mark.parametrize("name", ["tiny", "llama"])
def test_text_that_spells_a_special_token_stays_text(
    build, name, tiny, real_tokenizer, tmp_path, caplog
):
    path = tiny if name == "tiny" else real_tokenizer(name)
    text = "strike out with <s>old</s>"
    build([text], tokenizer=path)
    [(bos, *ids, eos)] = documents_by_place(tmp_path / "out").values()
    assert ids == reference_encoder(path)(text)
    assert not {bos, eos} & set(ids)
    assert "1 document(s) contain special tokens" in caplog.text
    assert "</s> in 1, <s> in 1" in caplog.text
    build([text], "parsed", tokenizer=path, parse_special=True)
    [ids] = documents_by_place(tmp_path / "parsed").values()
    assert (ids.count(bos), ids.count(eos)) == (2, 1)  # the text ends in the EOS, so none is added


def test_best_fit_keeps_all_of_a_long_document(build, tiny, tmp_path):
    text = "Q" * 19
    summary = build([text], seq_len=8, pack="best-fit")
    assert (summary.splits["train"].tokens, summary.splits["train"].rows) == (21, 3)
    expected = [BOS, *reference_encoder(tiny)(text), EOS]
    assert documents_by_place(tmp_path / "out") == {("in.jsonl", 1): expected}


def test_documents_that_miss_a_row_by_their_eos_are_warned_of(build, caplog):
    build(["Q" * 7], seq_len=8, pack="best-fit")
    assert "--reserve 1" in caplog.text


def lines_in(folder, split):
    return {line for _, line in documents_by_place(folder, [split])}


def test_duplicates_stay_on_one_side_whatever_the_seed(build, tmp_path):
    build(sentences(100) * 2, val=0.1)
    val = lines_in(tmp_path / "out", "val")
    assert 4 <= len(val) <= 40
    assert val == {(line + 99) % 200 + 1 for line in val}
    assert val | lines_in(tmp_path / "out", "train") == set(range(1, 201))
    assert not val & lines_in(tmp_path / "out", "train")
    build(sentences(100) * 2, "seed", val=0.1, seed=1)
    assert lines_in(tmp_path / "seed", "val") == val
    assert all_rows(tmp_path / "seed") != all_rows(tmp_path / "out")
    build(sentences(100) * 2, "val-seed", val=0.1, val_seed=1)
    assert lines_in(tmp_path / "val-seed", "val") != val


def test_groups_stay_on_one_side(build, tmp_path):
    records = [{"text": text, "book": n // 10} for n, text in enumerate(sentences(200))]
    summary = build([*records, {"text": "no book"}], val=0.4, group_by="book")
    val, train = ({(n - 1) // 10 for n in lines_in(tmp_path / "out", s)} for s in ("val", "train"))
    assert val and train and not val & train
    assert summary.records.reasons == {"no group field": 1}


def test_the_pieces_of_a_split_document_go_where_the_whole_goes(tiny, tmp_path):
    texts = [" ".join(sentences(8, seed)) for seed in range(40)]
    whole = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "n": n} for n, t in enumerate(texts, 1)])
    tokenmill.split(whole, tiny, tmp_path / "b.jsonl", max_tokens=64, workers=1)
    for name in "ab":
        tokenmill.pretrain(tmp_path / f"{name}.jsonl", tiny, tmp_path / name, val=0.3)
    pieces = read_jsonl(tmp_path / "b.jsonl")
    assert len(pieces) > 3 * len(texts)
    for split in ("train", "val"):
        origins = {pieces[line - 1]["n"] for line in lines_in(tmp_path / "b", split)}
        assert origins == lines_in(tmp_path / "a", split) != set()


def test_an_empty_validation_split_is_warned_of(build, caplog):
    build(["red"], val=0.0001)
    assert "Validation came out empty" in caplog.text


def test_the_shuffle_spans_the_whole_corpus(build, small_shards, tmp_path):
    build(sentences(1000, longest=4), seq_len=512)
    dataset = tokenmill.open_dataset(tmp_path / "out")
    lines = [piece.line for row in range(len(dataset)) for piece in dataset.pieces(row)]
    assert len(dataset.manifest.shards) > 5
    assert abs(np.corrcoef(lines, range(len(lines)))[0, 1]) < 0.1
    assert abs(np.corrcoef(lines[1:], lines[:-1])[0, 1]) < 0.1


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_rows_depend_on_neither_shards_nor_buckets(build, tmp_path, monkeypatch, pack):
    texts = sentences(400) + sentences(90) + ["same"] * 150
    options = {"val": 0.1, "pack": pack, "seq_len": 64, "dedup": True}
    build(texts, **options)
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 1500)
    monkeypatch.setattr("tokenmill.build.buckets.BUCKET_ENTRIES", 16)
    build(texts, "small", **options)
    assert all_rows(tmp_path / "small") == all_rows(tmp_path / "out")
    assert read_jsonl(tmp_path / "small/rejected.jsonl") == read_jsonl(
        tmp_path / "out/rejected.jsonl"
    )


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_the_bytes_do_not_depend_on_the_drivers_threads(build, tmp_path, monkeypatch, pack):
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 1500)
    monkeypatch.setattr("tokenmill.build.sizing.workers_worth_starting", lambda cost: 1)
    monkeypatch.setattr("tokenmill.build.sizing._FEWEST_DOCUMENTS_PER_THREAD", 1)
    monkeypatch.setattr("tokenmill.build.buckets.BUCKET_ENTRIES", 16)
    monkeypatch.setattr("tokenmill.dataset.packing.WINDOW", 50)
    texts = sentences(400) + sentences(90) + ["same"] * 150
    options = {"val": 0.1, "pack": pack, "seq_len": 64, "dedup": True}
    build(texts, "one", workers=1, **options)
    build(texts, "three", workers=3, **options)
    assert data_bytes(tmp_path / "three") == data_bytes(tmp_path / "one")


def test_dedup_keeps_the_first_across_files_and_lists_the_rest(tiny, tmp_path):
    write_texts(tmp_path / "a.jsonl", ["red", "blue", "red"])
    write_texts(tmp_path / "b.jsonl", ["fox", *["blue"] * 30])
    summary = tokenmill.pretrain(tmp_path, tiny, tmp_path / "out", dedup=True, strict=True)
    assert list(documents_by_place(tmp_path / "out")) == [
        ("a.jsonl", 1),
        ("a.jsonl", 2),
        ("b.jsonl", 1),
    ]
    assert (summary.records.read, summary.records.reasons) == (34, {"duplicate": 31})
    listed = read_jsonl(tmp_path / "out/rejected.jsonl")
    assert [entry["line"] for entry in listed] == [3, *range(2, 32)]
    assert listed[1]["detail"].endswith("a.jsonl, line 2")


def test_bad_records_are_listed_with_their_lines(tiny, tmp_path, small_shards, caplog):
    lines = [json.dumps({"text": text}) for text in sentences(300)]
    bad = {
        3: ('{"text":""}', "empty text"),
        90: ('{"body":"yam"}', "no text field"),
        150: ('{"text": "cut', "malformed JSON"),
        151: ('{"text": 5}', "text is not a string"),
        222: ("[1]", "not a JSON object"),
        300: ('{"text": "\\ud800"}', "broken Unicode"),
    }
    for line, (content, _) in bad.items():
        lines[line - 1] = content
    source = tmp_path / "a.jsonl"
    source.write_text("\n".join(lines))
    counts = tokenmill.pretrain(source, tiny, tmp_path / "o", workers=1).records
    assert (counts.read, counts.kept, counts.rejected) == (300, 294, 6)
    listed = [
        (e["file"], e["line"], e["reason"]) for e in read_jsonl(tmp_path / "o/rejected.jsonl")
    ]
    assert listed == [(str(source), line, reason) for line, (_, reason) in bad.items()]
    assert {line for _, line in documents_by_place(tmp_path / "o")} == set(range(1, 301)) - set(bad)
    assert "Rejected 6 of 300" in caplog.text
    with pytest.raises(TokenmillError, match="line 3: empty text"):
        tokenmill.pretrain(source, tiny, tmp_path / "o", strict=True)


def test_strict_names_the_first_bad_line_whichever_worker_finds_one(build, small_shards):
    texts = sentences(300)
    texts[200] = texts[240] = texts[290] = ""
    with pytest.raises(TokenmillError, match=r"in\.jsonl, line 201: empty text"):
        build(texts, strict=True, workers=2)


def test_too_many_rejections_fail_and_the_work_is_kept(build, tmp_path):
    assert build(sentences(30) + [""] * 20, "twenty").records.rejected == 20
    assert build(sentences(270) + [""] * 30, "tenth").records.rejected == 30
    texts = sentences(100) + [""] * 21
    with pytest.raises(TokenmillError, match=r"(?s)21 of 121.*raise --max-rejected to 0\.174\."):
        build(texts)
    with pytest.raises(TokenmillError, match="not a finished"):
        tokenmill.open_dataset(tmp_path / "out")
    assert len(read_jsonl(tmp_path / "out/rejected.jsonl")) == 21
    assert build(texts, max_rejected=0.174).resumed_shards == 1


def test_a_wrong_field_lists_the_fields_and_the_fix_needs_no_overwrite(build):
    records = [{"id": 1, "body": "yam"}]
    with pytest.raises(TokenmillError, match=r"(?s)Nothing was kept.*'id', 'body'.*--field"):
        build(records)
    assert build(records, field="body").records.kept == 1


def test_unknown_characters_are_counted(build, real_tokenizer, caplog):
    summary = build(["中𠀀文𠀁"], tokenizer=real_tokenizer("nano"))
    assert summary.counters["unknown_tokens"] == 2
    assert "2 unknown token(s)" in caplog.text


def test_nano_divides_plain_text_at_its_eos(real_tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("一<|eos|>二\n<|eos|>\n三<|eos|>\n", "utf-8")
    path = real_tokenizer("nano")
    tokenmill.pretrain(tmp_path / "a.txt", path, tmp_path / "o", val=0)
    found = sorted(d.ids.tolist() for d in tokenmill.open_dataset(tmp_path / "o").documents())
    assert found == sorted([*reference_encoder(path)(text), 3] for text in ["一", "二\n", "\n三"])


@pytest.mark.parametrize("newline", ["\r\n", *slow("\n", "\n\n")])
@pytest.mark.parametrize("name", ["tiny", "llama"])
def test_sections_of_a_huge_file_join_to_the_ids_of_the_whole(
    name, newline, tiny, real_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "tokenmill.text.resolve.ReadOptions", partial(ReadOptions, huge_document=100_000)
    )
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 100_000)
    path = tiny if name == "tiny" else real_tokenizer(name)
    text = newline.join(line.replace("\n", "") for line in sentences(5000))
    (tmp_path / "a.txt").write_bytes(text.encode())
    summary = tokenmill.pretrain(tmp_path / "a.txt", path, tmp_path / "o", val=0.3, workers=1)
    assert summary.splits["val"].documents and summary.splits["train"].documents
    joined = [i for ids in documents_by_place(tmp_path / "o").values() for i in ids]
    bos, eos = (BOS, EOS) if name == "tiny" else (1, 2)
    assert joined == [bos, *reference_encoder(path)(text), eos]
    assert tokenmill.verify(tmp_path / "o", retokenize=True, workers=1).retokenized > 10


@pytest.mark.parametrize("name", ["tiny", *slow("llama", "qwen3")])
@pytest.mark.parametrize("joint", ["\r\n", " ", "。"])
def test_a_long_record_is_encoded_in_parts_with_the_ids_of_the_whole(
    build, name, joint, tiny, real_tokenizer, tmp_path, monkeypatch
):
    for setting in (
        "text.encoder.LONG_TEXT",
        "tokenizer.long_texts.LONG_TEXT",
        "tokenizer.long_texts._PART_LENGTH",
    ):
        monkeypatch.setattr(f"tokenmill.{setting}", 1200)
    path = tiny if name == "tiny" else real_tokenizer(name)
    text = joint.join(each.replace("\n", "") for each in sentences(1500))
    text = text.replace(" ", "") if joint == "。" else text
    longest, encode = [], Tokenizer.encode_batch

    def watched(self, texts, **options):
        longest.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch", watched)
    build(["short", text], tokenizer=path)
    assert max(longest) < 6000
    ids = documents_by_place(tmp_path / "out")["in.jsonl", 2]
    assert ids[int(name != "qwen3") : -1] == reference_encoder(path)(text)


def test_limit_reads_only_the_first_records(build, small_shards, tmp_path):
    assert build(sentences(300), limit=7).records.read == 7
    assert lines_in(tmp_path / "out", "train") == set(range(1, 8))


def test_the_same_command_again_does_nothing(build, tmp_path):
    def stamps():
        return {p: p.stat().st_mtime_ns for p in (tmp_path / "out").rglob("*") if p.is_file()}

    build(sentences(20))
    before = stamps()
    assert build(sentences(20), workers=2).reused
    assert build(sentences(20), overwrite=True).reused
    assert stamps() == before


def test_a_different_run_is_named_and_needs_overwrite(build, tiny, tmp_path):
    build(["red"])
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "chat_template.jinja").write_text("x")
    for texts, options, named in [
        (["fox"], {}, r"in\.jsonl has changed"),
        (["red"], {"seq_len": 8}, "--seq-len was 2048"),
        (["red"], {"tokenizer": other}, "the tokenizer has changed"),
    ]:
        with pytest.raises(TokenmillError, match=f"{named}.*--overwrite"):
            build(texts, **options)


def test_overwrite_removes_only_what_tokenmill_wrote(build, small_shards, tmp_path):
    mine = [tmp_path / "out/notes.txt", tmp_path / "out/shards/notes.txt"]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    with pytest.raises(TokenmillError, match="not empty"):
        build(["red"])
    build(sentences(200), overwrite=True)
    build(["red"], overwrite=True)
    build(["red"], "fresh")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    rest = {k: v for k, v in data_bytes(tmp_path / "out").items() if "notes" not in k}
    assert rest == data_bytes(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer/tokenizer.json"])
def test_a_users_file_with_one_of_our_names_is_never_replaced(build, tmp_path, name):
    (tmp_path / "out/tokenizer").mkdir(parents=True)
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    with pytest.raises(TokenmillError, match="is not tokenmill's"):
        build(["red"], overwrite=True)
    assert (tmp_path / "out" / name).read_text() == '{"mine": 1}'


def test_a_failed_overwrite_keeps_the_tokenizer_that_it_was_given(build, tmp_path):
    build(["red"])
    options = {"tokenizer": tmp_path / "out/tokenizer", "overwrite": True}
    with pytest.raises(TokenmillError, match="Nothing was kept"):
        build(["fox"], field="typo", **options)
    assert build(["fox"], seq_len=np.int64(8), **options).seq_len == 8


def test_an_open_dataset_never_reads_its_replacement(build, tmp_path):
    build(["red"])
    dataset = tokenmill.open_dataset(tmp_path / "out")
    pickled = pickle.dumps(dataset)
    build(["blue fox"], overwrite=True)
    for read in (lambda: dataset[0], lambda: pickle.loads(pickled)):
        with pytest.raises(TokenmillError, match="changed since it was opened"):
            read()


def test_mapped_shards_hold_no_file_open(build, small_shards, tmp_path):
    build(sentences(500))
    before = psutil.Process().num_fds()
    dataset = tokenmill.open_dataset(tmp_path / "out")
    assert len(list(dataset.documents())) == 500 and len(dataset.manifest.shards) > 20
    assert psutil.Process().num_fds() <= before


def test_parquet_gives_a_group_field_with_an_underscore(tiny, tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"_id": [1], "text": ["red"]}), tmp_path / "a.parquet"
    )
    assert tokenmill.pretrain(
        tmp_path / "a.parquet", tiny, tmp_path / "o", group_by="_id"
    ).records.kept


def test_the_command_prints_json_and_keeps_warnings_apart(tiny, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "red"}, {"\x1b[2J": 1}])
    done = run_cli("pretrain", source, "-t", tiny, "-o", tmp_path / "o", "--json")
    assert json.loads(done.stdout)["records"]["reasons"] == {"no text field": 1}
    assert "warning: Rejected 1 of 2" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jsonl"], "missing.jsonl does not exist"),
        (["--seq-len", "0"], "--seq-len must be"),
        (["--val", "5"], "--val must be from 0 to 1"),
        (["--encoding", "klingon"], "--encoding klingon is unknown"),
    ],
)
def test_a_mistake_gives_one_message(tiny, tmp_path, arguments, message):
    source = write_texts(tmp_path / "a.jsonl", ["red"])
    done = run_cli("pretrain", source, *arguments, "-t", tiny, "-o", tmp_path / "o")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
