"""Exports, read by the trainers' own packages. `real_readers.sh` installs them and runs this."""

import os
import shlex
from itertools import pairwise

import numpy as np
import pytest

import tokenmill

pytestmark = pytest.mark.slow
SPLITS = ("train", "val")


def reader(module):
    """In the readers' own environment, a missing package is a failure."""
    return (
        __import__(module, fromlist=["_"])
        if os.getenv("REAL_READERS")
        else pytest.importorskip(module)
    )


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_megatron_indexed_dataset(request, name, tmp_path):
    indexed = reader("megatron.core.datasets.indexed_dataset")
    built = request.getfixturevalue(name)
    summary = tokenmill.export(built.folder, tmp_path / "my export", format="megatron")
    arguments = dict(pairwise(shlex.split(" ".join(summary.settings))))
    for split, flag in zip(SPLITS, ("--train-data-path", "--valid-data-path"), strict=True):
        dataset, documents = indexed.IndexedDataset(arguments[flag]), built.documents(split)
        assert [dataset[i].tolist() for i in range(len(dataset))] == documents

        builder = indexed.IndexedDatasetBuilder(str(tmp_path / "own.bin"), dataset.index.dtype)
        for ids in documents:
            builder.add_document(np.array(ids), [len(ids)])
        builder.finalize(str(tmp_path / "own.idx"))
        for suffix in (".bin", ".idx"):
            with open(arguments[flag] + suffix, "rb") as file:
                assert file.read() == (tmp_path / f"own{suffix}").read_bytes()


@pytest.mark.parametrize(("name", "token_size"), [("narrow", 2), ("wide", 4)])
def test_datatrove_folder_dataset(request, name, token_size, tmp_path):
    folder_dataset = reader("datatrove.utils.dataset").DatatroveFolderDataset
    built = request.getfixturevalue(name)
    summary = tokenmill.export(built.folder, tmp_path, format="datatrove")
    assert any(f"seq_len=32, token_size={token_size}" in note for note in summary.notes)
    for split in SPLITS:
        dataset = folder_dataset(
            str(tmp_path / split), seq_len=32, token_size=token_size, return_positions=True
        )
        tokens = built.tokens(split)
        starts = [n == 0 for ids in built.documents(split) for n in range(len(ids))]
        assert len(dataset) == len(tokens) // 33
        for row in range(len(dataset)):
            window = slice(33 * row, 33 * row + 33)
            assert dataset[row]["input_ids"].tolist() == tokens[window]
            assert (dataset[row]["positions"] == 0).tolist()[1:] == starts[window][1:]


@pytest.mark.parametrize("name", ["chats", "packed_chats"])
def test_trl_trains_on_the_labels_with_the_printed_settings(request, name, monkeypatch, tmp_path):
    datasets, trl, transformers = map(reader, ("datasets", "trl", "transformers"))
    from tiny_models import make_network

    built = request.getfixturevalue(name)
    summary = tokenmill.export(built.folder, tmp_path / "out", format="parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    training = (
        f"output_dir={str(tmp_path / 'run')!r}, use_cpu=True, bf16=False, report_to=[], "
        "num_train_epochs=1, per_device_train_batch_size=4, learning_rate=0.01, save_strategy='no')"
    )
    scope = {"datasets": datasets, "trl": trl}
    exec("\n".join([*summary.settings[:-1], training]), scope)
    data, batches = scope["data"], []
    assert set(data) == {"train", "validation"}

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *others):
            batches.append(dict(inputs))
            return super().training_step(model, inputs, *others)

    trainer = Trainer(
        make_network(64),
        scope["args"],
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer"),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before

    seen = [document for batch in batches for document in documents_in(batch)]
    assert len(batches) > 3
    assert sorted(ids for ids, _ in seen) == sorted(built.documents("train"))
    for ids, labels in seen:
        assert labels == np.where(built.expected[tuple(ids)], ids, -100).tolist()


def documents_in(batch):
    """Each document's ids and labels, as the model will tell them apart."""
    ids, labels = batch["input_ids"].numpy(), batch["labels"].numpy()
    if "attention_mask" in batch:
        masks = batch["attention_mask"].bool().numpy()
        assert (labels[~masks] == -100).all()
        return [(ids[n, mask].tolist(), labels[n, mask].tolist()) for n, mask in enumerate(masks)]
    edges = [*np.flatnonzero(batch["position_ids"][0] == 0), ids.shape[1]]
    return [(ids[0, a:b].tolist(), labels[0, a:b].tolist()) for a, b in pairwise(edges)]
