"""OLMo-core builds its datasets from the saved settings, and collates them."""

import runpy

import pytest
from export import samples
from olmo_core.data import DataCollator
from olmo_core.data.utils import get_labels


def batch_of(output, split):
    config = runpy.run_path(output / "settings.py")[split]
    dataset = config.replace(work_dir="work").build()
    dataset.prepare()
    batch = DataCollator(dataset.pad_token_id)([dataset[n] for n in range(len(dataset))])
    return batch["input_ids"].tolist(), get_labels(batch).tolist(), batch["doc_lens"].tolist()


@pytest.mark.parametrize("name", ["text", "narrow", "wide"])
@pytest.mark.parametrize("split", samples.SPLITS)
def test_windows(exported, name, split):
    built, output = exported(name, "olmo")
    rows, targets, lengths = batch_of(output, split)
    assert rows == samples.windows(built, split)
    assert targets == [[*ids[1:], -100] for ids in rows]
    assert [[n for n in row if n] for row in lengths] == [
        [len(piece) for piece, _ in row] for row in samples.rows(built, split)[: len(rows)]
    ]


@pytest.mark.parametrize("name", ["chats", "packed_chats", "mixed"])
@pytest.mark.parametrize("split", samples.SPLITS)
def test_packed_documents(exported, name, split):
    """Every chat has an EOS in its middle, where OLMo-core would cut it but for the bounds."""
    built, output = exported(name, "olmo")
    found = []
    for ids, targets, lengths in zip(*batch_of(output, split), strict=True):
        for document, shifted in samples.cut(lengths, ids, targets):
            if len(document) > 1:  # each token of padding is a document
                found.append((document, [-100, *shifted[:-1]]))
    assert sorted(found) == sorted(samples.documents(built, split, most=64))
