"""examples/train_loop.py, under torchrun on the CPU, with two stages and a file of garbage."""

import json
import os
import random
import runpy
import string
import subprocess
import sys
import weakref
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from corpora import sentences, write_texts
from helpers import torchrun

import tokenmill

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "train_loop.py"
BATCH_SIZE = 8
SEED = 1
MODEL = SimpleNamespace(width=32, layers=1, seed=SEED)


@pytest.fixture(scope="module")
def stages(tiny, tmp_path_factory):
    """The folders of two stages. Only the second has the source with a file of garbage."""
    folder = tmp_path_factory.mktemp("stages")
    garbage = "".join(random.Random(0).choices(string.ascii_uppercase, k=120))
    files = {
        "web": [write_texts(folder / "web.jsonl", sentences(600, longest=20))],
        "books": [write_texts(folder / "books.jsonl", sentences(300, seed=1))],
        "crawl": [
            write_texts(folder / "clean.jsonl", sentences(80, seed=2)),
            write_texts(folder / "garbage.jsonl", [garbage]),
        ],
    }
    for name, inputs in files.items():
        val = 0 if name == "crawl" else 0.06
        options = {"seq_len": 128, "pack": "best-fit", "val": val, "workers": 1}
        tokenmill.pretrain(inputs, tiny, folder / name, **options)
    main, anneal = folder / "main", folder / "anneal"
    tokenmill.mix({folder / "web": 0.6, folder / "books": 0.4}, main, tokens=25_000)
    tokenmill.mix({folder / "books": "0.3x", folder / "crawl": "1x"}, anneal, after=main)
    return main, anneal


def start(stages, output, *, ranks, micro_batches):
    """Start the example on loopback, and return torchrun's process, whose output is a pipe."""
    options = [f"--{name}={value}" for name, value in vars(MODEL).items()]
    options += [f"--batch-size={BATCH_SIZE}", f"--micro-batches={micro_batches}"]
    options += ["--anneal", "--save-every=5", "--learning-rate=0.01"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [*torchrun(ranks), SCRIPT, *stages, "-o", output, *options],
        stdout=subprocess.PIPE,
        env={**os.environ, **environment},
    )


def finish(process):
    """Wait for a run to succeed, and return the lines that it logged."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return [json.loads(line) for line in output.splitlines()]


def losses_by_step(log):
    return {(line["stage"], line["step"]): line["loss"] for line in log if "loss" in line}


@pytest.fixture(scope="module")
def unbroken(stages, tmp_path_factory):
    """The output folder and the log of a run on one rank, without accumulation."""
    output = tmp_path_factory.mktemp("unbroken")
    log = finish(start(stages, output, ranks=1, micro_batches=1))
    return SimpleNamespace(output=output, log=log)


def test_a_run_killed_on_two_ranks_resumes_on_one_with_the_same_losses(stages, unbroken, tmp_path):
    with start(stages, tmp_path, ranks=2, micro_batches=2) as process:
        before = [json.loads(process.stdout.readline()) for _ in range(8)]
        launcher = psutil.Process(process.pid)
        for each in [launcher, *launcher.children(recursive=True)]:
            each.kill()
        before += map(json.loads, process.stdout)
    after = finish(start(stages, tmp_path, ranks=1, micro_batches=4))

    expected = losses_by_step(unbroken.log)
    assert after[0]["step"] > 0, "it started again"
    assert len(losses_by_step(before)) < len(expected), "it was killed too late"
    assert losses_by_step(before + after).keys() == expected.keys()
    for log in (before, after):
        losses = losses_by_step(log)
        assert losses == pytest.approx({step: expected[step] for step in losses}, rel=1e-4)
    assert after[-1]["validation"] == pytest.approx(unbroken.log[-1]["validation"], rel=1e-4)


def test_inspect_names_the_garbage_from_its_loss_spike(stages, unbroken):
    losses = {step: loss for (stage, step), loss in losses_by_step(unbroken.log).items() if stage}
    spike = max(losses, key=losses.get)
    steps_with_garbage = []
    for step in losses:
        [shown] = tokenmill.inspect(stages[1], step=step, batch_size=BATCH_SIZE, seed=SEED).steps
        if any(each.file.endswith("garbage.jsonl") for each in shown.files):
            steps_with_garbage.append(step)
    assert steps_with_garbage == [spike]
    assert losses.pop(spike) > 1.1 * max(losses.values())


def test_validation_loss_is_the_mean_over_each_piece_on_its_own(stages, unbroken):
    dataset = tokenmill.open_dataset(stages[0], "val")
    assert len(dataset) % BATCH_SIZE
    model = runpy.run_path(str(SCRIPT))["build_model"](dataset.manifest.vocab_size, MODEL)
    model.load_state_dict(torch.load(max(unbroken.output.iterdir()) / "training.pt")["model"])
    losses, tokens = defaultdict(float), Counter()
    for index, row in enumerate(dataset):
        pieces = dataset.pieces(index)
        row_ids = torch.from_numpy(row.ids[None, : row.lengths.sum()])
        for piece, ids in zip(pieces, row_ids.split(row.lengths.tolist(), dim=1), strict=True):
            if labels := piece.length - 1:
                losses[piece.source] += model(ids, labels=ids).loss.item() * labels
                tokens[piece.source] += labels
    expected = {source: losses[source] / tokens[source] for source in tokens}
    assert len(expected) == 2
    assert unbroken.log[-1]["validation"] == pytest.approx(expected, rel=1e-5)


def test_mix_continues_from_a_checkpoint(stages, unbroken, tmp_path):
    state = unbroken.output / "stage-00-step-0000005" / "loader.json"
    web = stages[0].with_name("web")
    tokenmill.mix({web: 1}, tmp_path / "rest", after=stages[0], state=state)
    assert tokenmill.open_dataset(tmp_path / "rest").manifest.stage.position == 5 * BATCH_SIZE


def test_the_ddp_wrapper_is_freed_before_the_process_group(stages, tmp_path, monkeypatch):
    """Check the order of shutdown, since the deadlock from a wrong order is too rare to test."""
    dist = torch.distributed
    init_process_group = dist.init_process_group
    destroy_process_group = dist.destroy_process_group
    wrappers = []
    alive_at_destroy = []

    class RecordedWrapper(torch.nn.parallel.DistributedDataParallel):
        def __init__(self, model):
            super().__init__(model)
            wrappers.append(weakref.ref(self))

    def init_with_one_rank(backend):
        init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def record_and_destroy():
        alive_at_destroy.extend(wrapper() is not None for wrapper in wrappers)
        destroy_process_group()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", RecordedWrapper)
    monkeypatch.setattr(dist, "init_process_group", init_with_one_rank)
    monkeypatch.setattr(dist, "destroy_process_group", record_and_destroy)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), f"{stages[0]}=2", "-o", str(tmp_path)])

    runpy.run_path(str(SCRIPT), run_name="__main__")

    assert alive_at_destroy == [False]


def test_no_step_or_row_is_lost_silently(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    count_steps = runpy.run_path(str(SCRIPT))["count_steps"]
    with pytest.raises(SystemExit, match="main has 319 rows, and 20 steps need 320"):
        count_steps("main", 20, 319, 16)
    assert count_steps("main", 20, 320, 16) == 20
    assert capsys.readouterr().err == ""
    assert count_steps("main", None, 319, 16) == 19
    assert "19 steps leave 15 of 319 rows untrained" in capsys.readouterr().err
