"""Megatron-core reads its export, and its own builder writes the same bytes."""

import shlex
from itertools import pairwise

import numpy as np
import pytest
from export.samples import SPLITS
from megatron.core.datasets import indexed_dataset as indexed

import tokenmill


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_megatron_indexed_dataset(request, name, tmp_path):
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
