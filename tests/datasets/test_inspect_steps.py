"""`inspect --step` on a dataset, against the batches that a real `Loader` gives."""

import json
from itertools import islice

import numpy as np
import pytest
from helpers import run_cli, write_jsonl

import tokenmill
from tokenmill import Loader, TokenmillError, open_dataset

HOSTILE = "\x1b[2J<script>⟦\nRow 9: in.jsonl, line 9"


@pytest.fixture(scope="module")
def mix(tiny, tmp_path_factory):
    """A mix of two sources whose files have the same name. Each text names its source and line."""
    folder = tmp_path_factory.mktemp("steps")
    for name in ("web", "code"):
        texts = [f"{name} {line} {HOSTILE}" + " word" * (line % 7) for line in range(1, 24)]
        write_jsonl(folder / "in.jsonl", [{"text": text} for text in texts])
        tokenmill.pretrain(folder / "in.jsonl", tiny, folder / name, val=0, workers=1)
    weights = {str(folder / "web"): 3, str(folder / "code"): 1}
    tokenmill.mix(weights, folder / "mix", seq_len=160, pack="best-fit")
    return folder / "mix"


@pytest.fixture(scope="module")
def pairs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    records = [{"prompt": f"Q{n}", "chosen": f" yes {n}", "rejected": " no"} for n in range(7)]
    path = write_jsonl(folder / "in.jsonl", records)
    tokenmill.preference(path, tiny, folder / "out", seq_len=32, val=0, workers=1)
    return folder / "out"


@pytest.fixture(scope="module")
def joined(tiny, tmp_path_factory):
    """Repositories of several short files, each joined into one document."""
    folder = tmp_path_factory.mktemp("joined") / "out"
    files = [{"repo": f"r{n % 3}", "path": f"{n}.py", "text": f"x = {n}\n"} for n in range(15)]
    tokenmill.pretrain(files, tiny, folder, join_by="repo", seq_len=48, val=0, workers=1)
    return folder


@pytest.mark.parametrize("kind", ["mix", "joined"])
def test_a_row_counts_its_trained_tokens_as_a_batch_does(request, kind):
    folder = request.getfixturevalue(kind)
    dataset = open_dataset(folder)
    batch = next(Loader(dataset, batch_size=1, seed=0))
    [index] = batch.rows.tolist()
    inspected = tokenmill.inspect(folder, row=index)
    assert f", {(batch.labels != -100).sum()} trained" in inspected.describe()
    assert inspected.rows[0].trained_tokens == dataset[index].loss_mask.sum()


@pytest.mark.parametrize("batch_size", [4, 50])
@pytest.mark.parametrize("kind", ["mix", "pairs", "joined"])
def test_steps_are_the_loaders_batches_across_epochs(request, kind, batch_size):
    folder = request.getfixturevalue(kind)
    dataset = open_dataset(folder)
    shown = tokenmill.inspect(folder, step="0-8", batch_size=batch_size, seed=5).steps
    batches = islice(Loader(dataset, batch_size=batch_size, seed=5), 9)
    for step, batch in zip(shown, batches, strict=True):
        items = [dataset[row] for row in step.rows]
        if kind == "pairs":
            items = [item.chosen for item in items] + [item.rejected for item in items]
        assert np.array_equal(batch.input_ids, [item.ids for item in items])
        assert step.trained_tokens == (batch.labels != -100).sum()
        assert step.tokens == sum(item.lengths.sum() for item in items)
    assert any(len(step.epochs) > 1 for step in shown)


def test_pieces_and_shares_tell_files_of_one_name_apart(mix):
    options = ["--step", 3, "--batch-size", 8, "--seed", 0, "--json"]
    [step] = json.loads(run_cli("inspect", mix, *options).stdout)["steps"]
    tokens = {}
    for piece in step["pieces"]:
        name = piece["source"].rpartition("/")[2]
        assert piece["text"].startswith(f"<s>{name} {piece['line']} {HOSTILE}")
        tokens[piece["source"]] = tokens.get(piece["source"], 0) + piece["length"]
    assert len(tokens) == 2
    for shares in (step["sources"], step["files"]):
        assert {each["source"]: each["tokens"] for each in shares} == tokens
        assert shares[0]["share"] == max(tokens.values()) / sum(tokens.values())


def test_text_stays_text_in_the_terminal_and_the_page(mix, tmp_path):
    shown = tokenmill.inspect(mix, step=range(2), batch_size=2, seed=0, html=tmp_path / "a.html")
    lines = shown.describe().splitlines()
    pieces = [piece for step in shown.steps for piece in step.pieces]
    assert [line for line in lines if line.startswith("Row ")] == [
        f"Row {each.row}: {each.source}: {each.file}, line {each.line} "
        f"(lines 1-2 of its text): {each.length} tokens"
        for each in pieces
    ]
    assert sum("\\x1b[2J<script>\\u27e6\\nRow 9" in line for line in lines) == len(pieces)
    page = (tmp_path / "a.html").read_text()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == len(pieces)


def test_a_pair_shows_the_start_of_both_answers(pairs):
    shown = tokenmill.inspect(pairs, step=np.int64(0), batch_size=1, seed=0)
    chosen, rejected = shown.steps[0].pieces
    assert chosen.trained_text == f" yes {chosen.line - 1}</s>"
    assert rejected.trained_text == " no</s>"
    assert f"Pair {chosen.row}, rejected: {chosen.file}, line {chosen.line}" in shown.describe()


def test_a_row_of_a_mix_names_its_sources(mix, tmp_path):
    shown = tokenmill.inspect(mix, row=0, html=tmp_path / "row.html")
    for piece in open_dataset(mix).pieces(0):
        place = f"{piece.source}: {piece.file}, line {piece.line} "
        assert place in shown.describe()
        assert place in (tmp_path / "row.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 1}, "needs the --batch-size and --seed"),
        ({"step": 1, "batch_size": 2}, "needs the --batch-size and --seed"),
        ({"step": "5-3"}, "a range such as 40-42"),
        ({"step": "last"}, "a range such as 40-42"),
        ({"step": -1}, "count from 0"),
        ({"step": 1.5}, "whole number"),
        ({"step": 0, "row": 0}, "either --row or --step"),
        ({"seed": 0}, "are for --step"),
        ({"step": 0, "batch_size": 0, "seed": 0}, "at least 1"),
        ({"step": 0, "batch_size": 1, "seed": 0, "split": "val"}, "has no rows"),
        ({"trained_on": "other"}, "not a run"),
    ],
)
def test_bad_options_are_named(mix, options, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.inspect(mix, **options)
