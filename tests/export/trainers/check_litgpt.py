"""litgpt's data module reads the litdata export with the saved settings."""

import jsonargparse
import pytest
from export import samples
from litgpt.args import TrainArgs
from litgpt.data import DataModule


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_every_window_reaches_a_batch(exported, name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # for its cache
    built, output = exported(name, "litdata")
    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--data", type=DataModule)
    parser.add_argument("--train", type=TrainArgs)
    settings = parser.instantiate_classes(parser.parse_path(output / "settings.yaml"))
    data = settings.data
    data.num_workers = 1
    data.connect(batch_size=1, max_seq_length=settings.train.max_seq_length)
    loaders = data.train_dataloader(), data.val_dataloader()
    for split, loader in zip(samples.SPLITS, loaders, strict=True):
        found = [batch[0].long().tolist() for batch in loader]
        assert sorted(found) == sorted(samples.windows(built, split))
