"""Parquet and Arrow give the records of the JSON Lines that they came from."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from corpora import all_rows, documents_by_place, sentences, write_texts
from helpers import import_datasets

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.find import find_files
from tokenmill.sources.formats.format import Part
from tokenmill.sources.options import UNREAD, ReadOptions
from tokenmill.sources.plan import plan_shards
from tokenmill.sources.reader import ShardReader


def chat(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    return {
        "messages": [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


CHATS = [chat("tide", {"port": "Hull"}), chat("wait", {"seconds": 3})]


def fields_of(source):
    return [record.fields for record in Corpus(source).records()]


def saved(table, folder):
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    return folder / "a.parquet"


def test_the_nulls_that_pad_structs_are_dropped(tmp_path):
    table = pyarrow.Table.from_pylist(CHATS)
    assert table.to_pylist() != CHATS
    assert fields_of(saved(table, tmp_path)) == CHATS


def test_other_nulls_stay_and_maps_are_objects(tmp_path):
    pairs = pyarrow.array([[("k", 1), ("none", None)]], pyarrow.map_("string", "int64"))
    table = pyarrow.table({"a": [None], "b": [[{"x": 1}, None]], "c": pairs})
    assert fields_of(saved(table, tmp_path)) == [
        {"a": None, "b": [{"x": 1}, None], "c": {"k": 1, "none": None}}
    ]


def test_the_json_columns_of_datasets_are_parsed(tmp_path):
    datasets = import_datasets()
    chats = [*CHATS, chat("clear", {"alarm": None})]
    datasets.Dataset.from_list(chats, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    assert "arrow.json" in str(pyarrow.parquet.read_schema(tmp_path / "a.parquet"))
    assert fields_of(tmp_path / "a.parquet") == chats


def test_a_json_column_that_only_the_metadata_marks(tmp_path):
    features = {"a": {"_type": "List", "feature": {"b": {"_type": "Json"}}}}
    table = pyarrow.table(
        {"a": [[{"b": '{"x": 1}'}], [{"b": "{"}], [{"b": "NaN"}]], "text": ["{}"] * 3},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    corpus = Corpus(saved(table, tmp_path))
    first, _ = corpus.records()
    assert first.fields == {"a": [{"b": {"x": 1}}], "text": "{}"}
    assert corpus.counts.reasons == {"malformed JSON": 1}


def test_a_dotted_path_reads_its_column_and_the_others_keep_their_names(tmp_path):
    row = {"id": 1, "body": "a", "Meta": {"source": "web"}, "met": 2, "a.b": {"c": 3}}
    files = find_files(saved(pyarrow.Table.from_pylist([row]), tmp_path))
    options = ReadOptions(columns=("body", "meta.source", "a.b.c"))
    reader = ShardReader([Part(0, 0)], {0: files[0]}, options, on_rejection=print)
    [[record]] = reader.batches()
    assert record.fields == row | {"id": UNREAD, "met": UNREAD}
    assert record.describe_fields() == "fields found: 'id', 'body', 'Meta', 'met', 'a.b'"


@pytest.mark.parametrize("length", [1, 100_000])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_bare_list_of_messages_is_a_conversation(tmp_path, name, count, length):
    lists = [[{"role": "user", "content": "a" * length}, {"role": "assistant", "content": "b"}]]
    lists *= count
    lines = "".join(json.dumps(each) + "\n" for each in lists)
    (tmp_path / name).write_text(lines if name == "a.jsonl" else json.dumps(lists))
    assert fields_of(tmp_path / name) == [{"messages": each} for each in lists]


def write_arrow(path, table, kind):
    opener = pyarrow.ipc.new_file if kind == "file" else pyarrow.ipc.new_stream
    options = pyarrow.ipc.IpcWriteOptions(compression="lz4" if kind == "file" else None)
    if kind == "dictionary":
        table = pyarrow.table({"text": table["text"].dictionary_encode()})
    with opener(path, table.schema, options=options) as writer:
        writer.write_table(table, 20)
    return path


@pytest.mark.parametrize("kind", ["file", "stream", "dictionary"])
def test_arrow_in_shards_gives_the_documents_of_json_lines(kind, tiny, tmp_path, small_shards):
    texts = sentences(200)
    arrow = write_arrow(tmp_path / "a.arrow", pyarrow.table({"text": texts}), kind)
    assert (len(plan_shards(find_files(arrow), ReadOptions())) > 3) == (kind != "dictionary")
    found = []
    for source in (arrow, write_texts(tmp_path / "a.jsonl", texts)):
        tokenmill.pretrain(source, tiny, out := tmp_path / source.suffix[1:], workers=1)
        found.append(({n: ids for (_, n), ids in documents_by_place(out).items()}, all_rows(out)))
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_is_unpadded_and_refused_when_cut_short(kind, tmp_path):
    path = write_arrow(tmp_path / "a.arrow", pyarrow.Table.from_pylist(CHATS), kind)
    assert fields_of(path) == CHATS
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(TokenmillError, match=r"a\.arrow is truncated"):
        fields_of(path)
