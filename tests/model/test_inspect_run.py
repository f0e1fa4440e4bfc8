"""`inspect --step` on a run of `model train`, against the batches that its model was given."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers
from helpers import torchrun
from record_batches import BatchRecorder
from tiny_models import Interrupt, make_dataset

import tokenmill
from tokenmill import TokenmillError, model

TESTS = Path(__file__).parents[1]
# With about 40 rows, an epoch ends within an accumulation, and in a batch that is not full.
OPTIONS = {"steps": 7, "batch_size": 9, "accumulate": 2, "seed": 3, "val_rows": 0}


def shown_rows(run, steps, **options):
    return {each.step: each.rows for each in tokenmill.inspect(run, step=steps, **options).steps}


def trained_rows(recorder):
    return {
        step: [row for batch in batches for row in batch]
        for step, batches in recorder.batches.items()
    }


@pytest.mark.parametrize(
    "trainer_option",
    [{}, {"data_seed": 8, "dataloader_drop_last": True}, {"train_sampling_strategy": "sequential"}],
)
def test_steps_are_the_trainers_batches(tmp_path, base, dataset, trainer_option):
    recorder = BatchRecorder(dataset)
    options = OPTIONS | {"trainer_option": trainer_option}
    model.train(base, dataset, tmp_path / "run", callbacks=[recorder], **options)
    assert len(recorder.rows) % 9
    assert shown_rows(tmp_path / "run", "0-6") == trained_rows(recorder)
    with pytest.raises(TokenmillError, match="steps 0 to 6, which its log calls 1 to 7"):
        tokenmill.inspect(tmp_path / "run", step=7)


def test_a_run_that_is_going_then_killed_then_resumed(tmp_path, base, dataset):
    run = tmp_path / "run"
    recorder = BatchRecorder(dataset)
    while_running = {}

    class InspectEachStep(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            while_running.update(shown_rows(run, state.global_step))

    options = OPTIONS | {"save_every": 4, "trainer_option": {"logging_steps": 2}}
    with pytest.raises(KeyboardInterrupt):
        callbacks = [recorder, Interrupt(5), InspectEachStep()]
        model.train(base, dataset, run, callbacks=callbacks, **options)
    assert while_running == trained_rows(recorder)
    killed = tokenmill.inspect(run, step="0-6")
    assert not killed.batches.run.finished
    assert [step.logged and step.logged.log_step for step in killed.steps[:5]] == [2, 2, 4, 4, None]

    resumed = BatchRecorder(dataset)
    model.train(base, dataset, run, callbacks=[resumed], **options)
    assert {step.step: step.rows for step in killed.steps[4:]} == trained_rows(resumed)
    history = json.loads((run / "training.json").read_text())["history"]
    [loss] = [entry["loss"] for entry in history if entry["step"] == 6]
    text = tokenmill.inspect(run, step=4).describe()
    assert "Step 4 (step 5 in the log)" in text
    assert f"The loss of {loss:.4f} at the log's step 6 is the mean of --step 4-5." in text


@pytest.mark.slow
def test_the_steps_of_two_processes(tmp_path, base, dataset):
    launch = [*torchrun(2), TESTS / "record_batches.py", base, dataset]
    done = subprocess.run(
        [*launch, tmp_path / "run", json.dumps(OPTIONS)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"run-{rank}.json").read_text()) for rank in (0, 1)]
    for step, rows in shown_rows(tmp_path / "run", "0-6").items():
        passes = zip(ranks[0][str(step)], ranks[1][str(step)], strict=True)
        assert rows == [row for first, second in passes for row in first + second]


def test_a_dataset_that_moved_or_was_rebuilt(tmp_path, base):
    data = make_dataset(tmp_path / "data", base)
    run = tmp_path / "run"
    model.train(base, data, run, steps=1, val_rows=0)
    expected = shown_rows(run, 0)
    with pytest.raises(TokenmillError, match="Leave out --batch-size"):
        shown_rows(run, 0, batch_size=4)

    shutil.move(data, tmp_path / "moved")
    with pytest.raises(TokenmillError, match="If it has moved, give --trained-on"):
        shown_rows(run, 0)
    make_dataset(data, base, seed=1)
    with pytest.raises(TokenmillError, match=r"has been rebuilt since.*--trained-on"):
        shown_rows(run, 0)
    assert shown_rows(run, 0, trained_on=tmp_path / "moved") == expected

    report = json.loads((run / "training.json").read_text())
    report["settings"]["trainer_option"] = {"ignore_data_skip": True}
    (run / "training.json").write_text(json.dumps(report))
    with pytest.raises(TokenmillError, match="ignore_data_skip, which can change the order"):
        shown_rows(run, 0, trained_on=tmp_path / "moved")


@pytest.mark.parametrize("release", ["7f576cd", "a66fb29"])
def test_the_run_of_a_release_needs_its_dataset_named(release):
    outputs = TESTS / f"compatibility/outputs-{release}"
    with pytest.raises(TokenmillError, match="Give --trained-on"):
        tokenmill.inspect(outputs / "adapter", step=0)
    shown = tokenmill.inspect(outputs / "adapter", step="0-3", trained_on=outputs / "model-dataset")
    assert len({row for step in shown.steps for row in step.rows}) == 16
    assert [step.logged.log_step for step in shown.steps] == [1, 2, 3, 4]


def test_a_run_on_a_dataset_at_a_url(tmp_path, base, dataset):
    url = f"local://{dataset}"
    recorder = BatchRecorder(dataset)
    model.train(base, url, tmp_path / "run", steps=1, val_rows=0, callbacks=[recorder])
    assert tokenmill.inspect(tmp_path / "run").summary.output == url
    assert shown_rows(tmp_path / "run", 0) == trained_rows(recorder)
