"""The folders of `datasets` and the hub."""

import pytest
from corpora import write_texts
from helpers import import_datasets

from tokenmill import TokenmillError
from tokenmill.sources.corpus import Corpus

datasets = import_datasets()


def texts(source, **options):
    return list(Corpus(source, **options).texts())


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_texts(root / name, [name])
    return root


def test_a_saved_dataset_is_its_rows_and_none_of_its_leftovers(tmp_path):
    datasets.Dataset.from_dict({"text": ["old"]}).save_to_disk(tmp_path)
    datasets.Dataset.from_dict({"text": list("abcd")}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert len(list(tmp_path.glob("*.arrow"))) == 4
    assert texts(tmp_path) == texts(f"{tmp_path}/*") == list("abcd")
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(TokenmillError, match=r"00001-of-00002\.arrow is missing"):
        texts(tmp_path)


def test_held_out_splits_are_read_only_when_asked_for(tmp_path, caplog):
    names = ("train", "test", "validation")
    splits = datasets.DatasetDict({n: datasets.Dataset.from_dict({"text": [n]}) for n in names})
    splits.save_to_disk(tmp_path)
    for source in (splits, tmp_path):
        caplog.clear()
        assert texts(source) == ["train"]
        assert "Left out the held-out splits" in caplog.text and "validation" in caplog.text
        assert texts(source, evaluation=True) == ["test", "validation"]
    assert texts(tmp_path / "test") == ["test"]


def test_a_hub_folder_is_known_by_its_shards_or_its_card(tmp_path):
    kept = ["contest/latest.jsonl", "eval_set/train_sft-00000-of-00001.jsonl"]
    assert texts(folder_of(tmp_path / "a", *kept, "x/test_sft-00000-of-00001.jsonl")) == kept
    card = folder_of(tmp_path / "b", "my_train.jsonl", "my_test.jsonl", "dev/0.jsonl")
    (card / "README.md").write_text("---\nlicense: mit\n---\n")
    assert texts(card) == ["my_train.jsonl"]


def test_a_plain_folder_or_a_glob_is_read_whole_with_a_warning(tmp_path, caplog):
    folder_of(tmp_path, "train.jsonl", "test.jsonl")
    for source in (tmp_path, f"{tmp_path}/*.jsonl"):
        caplog.clear()
        assert texts(source) == ["test.jsonl", "train.jsonl"]
        assert "all are read, even test.jsonl" in caplog.text
