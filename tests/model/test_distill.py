import json
import os
import random
import subprocess

import pytest
import torch
from helpers import torchrun, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import LETTERS, Interrupt, load, make_model, make_tokenizer

from tokenmill import Tokenizer, model
from tokenmill.core.errors import TokenmillError
from tokenmill.model.new_tokens import decompose_new_tokens
from tokenmill.model.snippets import SnippetDataset

BRIEF = {"steps": 30, "seq_len": 24, "batch_size": 8, "layer": 2}


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(LETTERS[:4], [4, 2, 1, 1], k=30)) for _ in range(count)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "texts.jsonl"
    return write_jsonl(path, ({"text": text} for text in texts(0, 100)))


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("more"), 272, LETTERS[:4])


def resized(folder, more, **options):
    return model.resize(make_model(folder / "base", **options), more, folder / "wide").output


def distance_from_base(folder, base, more):
    """Between the last hidden states after a text in new tokens and in old ones."""
    states = []
    for name, tokenizer in ((folder, more), (base, base)):
        network, encode = load(name).base_model, Tokenizer.load(tokenizer).encode
        ids = (torch.tensor([[0, *encode(text[:8])]]) for text in texts(1, 20))
        states.append(torch.stack([network(each).last_hidden_state[0, -1] for each in ids]))
    return float((states[0] - states[1]).detach().square().mean())


@pytest.mark.parametrize(
    ("family", "tied", "read_only"),
    [("llama", True, False), ("phi", False, False), ("llama", True, True)],
)
def test_the_model_reads_new_tokens_as_old_ones(tmp_path, corpus, more, family, tied, read_only):
    wide = resized(tmp_path, more, family=family, tied=tied)

    done = model.distill(wide, corpus, tmp_path / "out", read_only=read_only, **BRIEF)

    before, after = load(wide), load(done.output)
    for name, old in before.state_dict().items():
        kept = slice(256) if len(old) == 272 else slice(None)
        assert after.state_dict()[name][kept].equal(old[kept]), name
    assert (after.lm_head.weight is after.model.embed_tokens.weight) == (tied and not read_only)
    assert (done.new_rows, done.unseen_rows) == (16, 0) and done.val_loss < done.val_loss_before
    distances = [distance_from_base(each, tmp_path / "base", more) for each in (wide, done.output)]
    if read_only or not tied:  # A tied row has the head to serve too.
        assert distances[1] < 0.9 * distances[0]
    if read_only:
        assert after.generation_config.suppress_tokens == list(range(256, 272))
    else:
        losses = [model.evaluate(each, corpus, limit=10).loss for each in (wide, done.output)]
        assert losses[1] < losses[0] - 1


def test_an_interrupted_run_resumes_to_the_same_rows(tmp_path, corpus, more):
    wide, options = resized(tmp_path, more), BRIEF | {"steps": 6, "save_every": 2}
    model.distill(wide, corpus, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        model.distill(wide, corpus, tmp_path / "out", callbacks=[Interrupt(5)], **options)
    resumed = model.distill(wide, corpus, tmp_path / "out", **options)
    assert resumed.resumed_from_step == 4
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("out", "whole")))
    assert (
        model.distill(wide, corpus, tmp_path / "out", callbacks=[Interrupt(0)], **options)
        == resumed
    )
    with pytest.raises(TokenmillError, match="--on has changed"):
        model.distill(wide, [{"text": "aaee"}], tmp_path / "out", **options)


def test_refusals_leave_no_output(tmp_path, corpus, more):
    wide = resized(tmp_path, more)
    for source, text, options, message in [
        (tmp_path / "base", corpus, {}, "has no new tokens"),
        (wide, [{"text": "12345"}], {}, "none of the model's 16 new tokens"),
        (wide, corpus, {"layer": 3}, "the model has 2"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            model.distill(source, text, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()


@given(st.text(LETTERS + " é", max_size=60), st.integers(4, 30))
def test_both_sides_of_a_snippet_spell_the_same_up_to_each_token(more, text, length):
    tokenizer, new = Tokenizer.load(more, "reference"), range(256, 272)
    base_ids = dict(zip(new, decompose_new_tokens(tokenizer, new), strict=True))
    options = {"start_ids": [0], "length": length, "count": 2, "seed": 0}
    for ids, old, ends in SnippetDataset([text + " aa"], tokenizer, base_ids, **options):
        assert old.max() < 256 <= ids.max() and len(old) <= length + 3
        for place, end in enumerate(ends):
            assert tokenizer.decode(ids[: place + 1].tolist()) == tokenizer.decode(
                old[: end + 1].tolist()
            )


def test_the_held_out_loss_does_not_depend_on_the_batch_size(tmp_path, corpus, more):
    wide = resized(tmp_path, more)
    options = BRIEF | {"steps": 1, "on": corpus, "read_only": True}
    small, large = (
        model.distill(wide, output=tmp_path / str(size), **options | {"batch_size": size})
        for size in (3, 32)
    )
    assert small.val_loss_before == pytest.approx(large.val_loss_before, rel=1e-6)


@pytest.mark.slow
def test_two_processes_print_one_summary(tmp_path, corpus, more):
    wide = resized(tmp_path, more)
    launch = [*torchrun(2), "-m", "tokenmill", "model", "distill", wide]
    options = "--steps 30 --seq-len 24 --layer 2 --json"

    done = subprocess.run(
        [*launch, "--on", corpus, "-o", tmp_path / "out", *options.split()],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )

    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert summary["val_loss"] < summary["val_loss_before"]
