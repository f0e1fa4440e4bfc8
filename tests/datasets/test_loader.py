import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from corpora import sentences, write_texts
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tokenmill import Loader, TokenmillError
from tokenmill.core.permutation import derive_key, permute
from tokenmill.dataset.loader import collate
from tokenmill.dataset.reader import Row


@pytest.fixture(scope="module")
def dataset(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    source = write_texts(folder / "a.jsonl", sentences(60))
    tokenmill.pretrain(source, tiny, folder / "out", seq_len=64, pack="best-fit", val=0.2)
    return tokenmill.open_dataset(folder / "out")


def test_a_batch_keeps_documents_apart():
    rows = [
        Row(np.array([5, 6, 7, 8, 9]), np.array([1, 1, 1, 0, 1], bool), np.array([2, 3])),
        Row(np.array([4, 3, 2, 0, 0]), np.array([1, 1, 1, 0, 0], bool), np.array([3])),
    ]
    batch = collate(rows)
    assert batch.labels.tolist() == [[-100, 6, -100, -100, 9], [-100, 3, 2, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 0, 1, 2], [0, 1, 2, 0, 1]]
    assert (batch.cu_seq_lens.tolist(), batch.max_length) == ([0, 2, 5, 8, 10], 3)
    assert batch.cu_seq_lens.dtype == np.int32


def test_each_epoch_has_every_row_once_in_a_new_order(dataset):
    rows = [
        batch.input_ids[0].tolist() for batch in Loader(dataset, batch_size=1, seed=0, epochs=2)
    ]
    first, second = rows[: len(dataset)], rows[len(dataset) :]
    assert sorted(first) == sorted(second) == sorted(row.ids.tolist() for row in dataset)
    assert first != second
    other_seed = Loader(dataset, batch_size=1, seed=1, epochs=1)
    assert [batch.input_ids[0].tolist() for batch in other_seed] not in (first, second)


@pytest.mark.parametrize("world_size", [1, 2, 3, 6])
def test_resuming_at_any_step_gives_the_same_global_batches(dataset, world_size):
    unbroken = Loader(dataset, batch_size=6, seed=3, epochs=3)
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        batches.append(batch.labels.tolist())
        states.append(json.loads(json.dumps(unbroken.state_dict())))
    assert len(batches) == 3 * len(dataset) // 6
    for step, state in enumerate(states):
        ranks = [
            Loader(dataset, batch_size=6, seed=3, epochs=3, rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.load_state_dict(state)
        joined = [np.concatenate([b.labels for b in each]) for each in zip(*ranks, strict=True)]
        assert [batch.tolist() for batch in joined] == batches[step:]


def test_state_follows_a_moved_dataset_and_no_other(dataset, tmp_path):
    state = Loader(dataset, batch_size=2, seed=0).state_dict()
    moved = tokenmill.open_dataset(shutil.copytree(dataset.folder, tmp_path / "moved"))
    Loader(moved, batch_size=2, seed=0).load_state_dict(state)
    tokenmill.repack(dataset.folder, tmp_path / "other", seed=1)
    for other in (
        tokenmill.open_dataset(tmp_path / "other"),
        tokenmill.open_dataset(moved.folder, "val"),
    ):
        with pytest.raises(TokenmillError, match="another dataset"):
            Loader(other, batch_size=2, seed=0).load_state_dict(state)
    with pytest.raises(TokenmillError, match="seed 0"):
        Loader(dataset, batch_size=2, seed=1).load_state_dict(state)
    with pytest.raises(TokenmillError, match="must divide"):
        Loader(dataset, batch_size=4, seed=0, world_size=3)


def test_reading_needs_no_torch(dataset):
    script = (
        "import sys, tokenmill\n"
        "next(tokenmill.Loader(tokenmill.open_dataset(sys.argv[1]), batch_size=2, seed=0))\n"
        "print({'torch', 'transformers', 'tokenizers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, dataset.folder]) == b"set()\n"


@given(st.integers(1, 5000), st.integers(0, 2**64 - 1))
def test_the_permutation_is_one_to_one(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


def test_the_permutation_mixes():
    size = 100_003
    order = permute(np.arange(size), size, derive_key("epoch", 0, 0))
    for first, second in [
        (np.arange(size), order),
        (order[:-1], order[1:]),
        (order[:-64], order[64:]),
    ]:
        cells = np.histogram2d(first, second, 16)[0]
        assert 150 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 330  # chi-squared, ~225
    assert len(set(np.diff(order) % size)) > 0.6 * size  # 1 - 1/e of them for a random order
    small = [tuple(permute(range(3), 3, derive_key("epoch", seed, 0))) for seed in range(240)]
    assert all(20 < small.count(each) < 65 for each in itertools.permutations(range(3)))


def test_the_permutation_is_pinned():
    key = derive_key("epoch", 0, 0)
    assert permute(range(10), 10, key).tolist() == [6, 2, 5, 1, 0, 4, 7, 3, 8, 9]
    assert permute([0, 1, 10**12 - 1], 10**12, key).tolist() == [
        801161404741,
        110933287322,
        660351793663,
    ]
