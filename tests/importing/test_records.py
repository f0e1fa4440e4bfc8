"""Records with `input_ids` are imported, and the result is an ordinary dataset."""

import pytest
from corpora import documents_by_place, sentences, write_texts
from helpers import read_jsonl, write_jsonl
from importing.token_writers import EOS, PAD, encoded, run_import, write_flat

import tokenmill
from tokenmill import TokenmillError

IDS = [5, 6, 7, 8, 9]
PLAIN = [(IDS, None)]
ANSWER = [(IDS, [0, 0, 1, 1, 1])]
TWO = [([5, 6], None), ([7, 8, 9], None)]

SHAPES = [
    ({"input_ids": IDS, "labels": None}, PLAIN),
    ({"input_ids": "[5, 6, 7.0, 8, 9]", "labels": IDS, "attention_mask": ""}, PLAIN),
    ({"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}, ANSWER),
    ({"input_ids": IDS, "loss_mask": [False, False, True, True, True]}, ANSWER),
    (
        {"input_ids": IDS, "assistant_masks": [0, 1, 1, 1, 1], "completion_mask": [1, 0, 1, 1, 1]},
        ANSWER,
    ),
    ({"input_ids": [PAD, *IDS, PAD], "attention_mask": [0, 1, 1, 1, 1, 1, 0]}, PLAIN),
    ({"input_ids": [*IDS, PAD], "labels": [*IDS, 0], "attention_mask": [1] * 5 + [0]}, PLAIN),
    ({"input_ids": IDS, "seq_lengths": [2, 0, 3]}, TWO),
    ({"input_ids": [PAD, *IDS], "seq_lengths": [2, 3], "attention_mask": [0] + [1] * 5}, TWO),
    ({"input_ids": IDS, "position_ids": [0, 1, 0, 1, 2]}, TWO),
    ({"input_ids": [*IDS, PAD], "attention_mask": [1, 1, 2, 2, 2, 0]}, TWO),
    ({"input_ids": IDS, "seq_start_id": [0], "loss_mask": [0, 1, 1, 1, 0]}, ANSWER),
]


def stored(folder):
    documents = tokenmill.open_dataset(folder).documents()
    return sorted(
        (ids.tolist(), None if mask is None else mask.tolist()) for ids, mask in documents
    )


@pytest.mark.parametrize(("record", "expected"), SHAPES)
def test_each_trainers_columns(record, expected, tiny, tmp_path):
    summary = run_import([{**record, "note": "x"}], tiny, tmp_path, strict=True)
    assert stored(tmp_path) == expected
    assert "note" in [field.name for field in summary.fields.unread]


FAULTS = [
    ({"text": "Words."}, "no input_ids"),
    ({"input_ids": []}, "empty document"),
    ({"input_ids": [PAD], "attention_mask": [0]}, "empty document"),
    *(
        ({"input_ids": ids}, "malformed column")
        for ids in ([IDS], [5, None], [5.5], ["5"], 5, "five", [[5], 6], [2**70], {"a": 5})
    ),
    ({"input_ids": IDS, "labels": [5, 6]}, "malformed column"),
    ({"input_ids": IDS, "seq_lengths": [2, 2]}, "malformed column"),
    ({"input_ids": IDS, "seq_start_id": [0, 6]}, "malformed column"),
    ({"input_ids": IDS, "labels": [-100, 7, 8, 9, EOS]}, "labels are shifted"),
    ({"input_ids": IDS, "labels": [5, 6, 70, 8, 9]}, "labels differ from the ids"),
]


def test_a_faulty_record_is_rejected_with_its_line(tiny, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [*(each for each, _ in FAULTS), {"input_ids": IDS}])
    run_import(source, tiny, tmp_path / "out")
    listed = [
        (each["line"], each["reason"]) for each in read_jsonl(tmp_path / "out/rejected.jsonl")
    ]
    assert listed == list(enumerate((reason for _, reason in FAULTS), 1))
    assert stored(tmp_path / "out") == PLAIN


def test_another_field_is_advised(tiny, tmp_path):
    records = [{"encoded": {"tokens": IDS}}]
    with pytest.raises(TokenmillError, match="Name the field of the ids with --field"):
        run_import(records, tiny, tmp_path)
    run_import(records, tiny, tmp_path, field="encoded.tokens")
    assert stored(tmp_path) == PLAIN


def test_a_mask_that_starts_late_in_a_shard(tiny, tmp_path):
    plain = [{"input_ids": IDS}] * 4100  # more than a batch
    answer = {"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}
    run_import([*plain, answer, *plain], tiny, tmp_path)
    found = stored(tmp_path)
    assert found == [*ANSWER, *[(IDS, [1] * 5)] * 8200]


def test_a_masked_document_is_cut_only_on_request(tiny, tmp_path):
    records = [{"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}]
    for number, advice in enumerate([{"seq_len": 5}, {"seq_len": 3, "pack": "concat"}]):
        output = tmp_path / str(number)
        with pytest.raises(TokenmillError, match="--seq-len 5 or more, or --pack concat"):
            run_import(records, tiny, output, seq_len=3)
        run_import(records, tiny, output, **advice)
        assert stored(output) == ANSWER
    tokenmill.repack(output, tmp_path / "repacked", seq_len=2)
    rows = tokenmill.open_dataset(tmp_path / "repacked")
    assert [row.loss_mask.tolist() for row in rows] == [[0, 0], [1, 1], [1, 0]]


def test_a_test_set_is_left_out(tiny, tmp_path):
    source = write_flat(tmp_path / "a.bin", encoded(tiny))
    texts = sentences(60)
    longest = max(texts, key=len)
    test_set = write_texts(tmp_path / "test.jsonl", [longest])
    run_import(source, tiny, tmp_path / "out", exclude=test_set)
    [rejection] = read_jsonl(tmp_path / "out/rejected.jsonl")
    assert rejection["line"] == texts.index(longest) + 1
    assert len(documents_by_place(tmp_path / "out")) == 59
    tokenmill.verify(tmp_path / "out", retokenize=True, workers=1)


def test_inspect_gives_the_command_and_export_the_text(tiny, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/input.txt").write_text("The raw text, which is skipped.")
    write_flat(tmp_path / "in/a.bin", encoded(tiny), "u4")
    run_import(tmp_path / "in", tiny, tmp_path / "out", dtype="uint32")
    shown = tokenmill.inspect(tmp_path / "out").describe()
    assert "tokenmill import " in shown and "--dtype uint32" in shown
    assert "would give a different dataset" not in shown
    write_flat(tmp_path / "in/b.bin", encoded(tiny))
    assert "It would also read" in tokenmill.inspect(tmp_path / "out").describe()

    tokenmill.export(tmp_path / "out", tmp_path / "text", format="jsonl")
    lines = read_jsonl(tmp_path / "text/train.jsonl")
    assert {each["line"]: each["text"] for each in lines} == dict(enumerate(sentences(60), 1))


def test_an_import_equals_and_mixes_with_what_pretrain_builds(tiny, tmp_path):
    texts = write_texts(tmp_path / "texts.jsonl", sentences(60))
    tokenmill.pretrain(texts, tiny, tmp_path / "built", val=0, workers=1)
    source = write_flat(tmp_path / "a.bin", documents_by_place(tmp_path / "built").values())
    run_import(source, tiny, tmp_path / "same")
    for name in ("shards/00000.ids", "train.spans", "tokenizer/tokenizer_config.json"):
        assert (tmp_path / "same" / name).read_bytes() == (tmp_path / "built" / name).read_bytes()

    run_import(source, tiny, tmp_path / "held", val=0.3)
    sources = {tmp_path / "built": "1x", tmp_path / "held": "1x"}
    mixed = tokenmill.mix(sources, tmp_path / "mixed", workers=1)
    assert mixed.sources[0].withheld == mixed.splits["val"].documents > 0
    tokenmill.repack(tmp_path / "mixed", tmp_path / "small", compact=True)
    assert tokenmill.verify(tmp_path / "small", retokenize=True, workers=1).leaks == 0
    assert "a.bin, document " in tokenmill.inspect(tmp_path / "held", row=0).describe()
    tokenmill.export(tmp_path / "same", tmp_path / "export", format="nanogpt")
    assert (tmp_path / "export/train.bin").stat().st_size == source.stat().st_size
