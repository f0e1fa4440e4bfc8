"""Checks with the trainers' own code. `../real_readers.sh` runs each file where it can import."""

import copy

import pytest

import tokenmill

pytest.register_assert_rewrite("export.trainers.common")


@pytest.fixture
def exported(request, small_files, tmp_path, monkeypatch):
    """Exports the dataset of a fixture, and returns it with the export's folder."""
    monkeypatch.chdir(tmp_path)

    def exported(name, format):
        built, output = request.getfixturevalue(name), tmp_path / "my export"
        tokenmill.export(built.folder, output, format=format)
        return built, output

    return exported


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """The batch and the loss of each step that a `Trainer` takes, and the model before it."""
    import datasets
    import transformers

    taken, step = [], transformers.Trainer.training_step

    def record(trainer, model, batch, *others, **options):
        before = dict(batch), None if taken else copy.deepcopy(model).eval()
        loss = step(trainer, model, batch, *others, **options)
        taken.append((*before, loss.item()))
        return loss

    monkeypatch.setattr(transformers.Trainer, "training_step", record)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return taken
