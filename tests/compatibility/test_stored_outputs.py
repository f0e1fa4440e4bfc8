"""What the release wrote still opens. `cases.STORED_COMMANDS` has the commands that wrote it."""

import json
import shutil
from itertools import islice

import pytest
from compatibility import cases

import tokenmill

THEN = cases.recorded("stored")
CASES = cases.recorded("cases")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(cases.STORED, tmp_path / "stored")


def test_the_dataset_gives_its_rows_and_resumes(stored):
    tokenmill.verify(stored / "dataset", workers=1)
    assert cases.digest_dataset(stored / "dataset") == CASES["concat"]["digests"]
    loader = tokenmill.Loader(tokenmill.open_dataset(stored / "dataset"), batch_size=4, seed=9)
    loader.load_state_dict(THEN["loader state"])
    assert cases.digest_batches(islice(loader, 20)) == THEN["next batches"]


def test_the_dataset_exports_as_it_did(stored, tmp_path):
    tokenmill.export(stored / "dataset", tmp_path / "out", format="megatron")
    assert cases.digest_files(stored / "megatron").items() <= (
        cases.digest_files(tmp_path / "out").items()
    )


def test_pretrain_reads_the_pieces_of_split(stored, tmp_path):
    pieces, tokenizer = stored / "split.jsonl", stored / "megatron/tokenizer"
    summary = tokenmill.pretrain(pieces, tokenizer, tmp_path / "out", val=0, workers=1)
    assert summary.records.kept == len(pieces.read_bytes().splitlines())


def test_the_extended_tokenizer_gives_its_ids(stored):
    tokenizer = tokenmill.Tokenizer.load(stored / "extended")
    ids = tokenizer.encode(cases.SAMPLE)
    assert ids == THEN["extended ids"]
    assert tokenizer.decode(ids) == cases.SAMPLE
    extension = json.loads((stored / "extended/extension.json").read_bytes())
    assert max(ids) >= extension["base_vocab_size"]


def test_sft_reads_the_asm_records(stored, tmp_path):
    records, tokenizer = stored / "asm.jsonl", stored / "inputs/tokenizer"
    summary = tokenmill.sft(records, tokenizer, tmp_path / "out", seq_len=1024, val=0, workers=1)
    assert summary.records.kept == len(records.read_bytes().splitlines())
    assert (
        cases.digest_dataset(tmp_path / "out")["train ids"]
        == (CASES["sft-asm"]["digests"]["train ids"])
    )


def test_the_adapter_merges(stored, tmp_path):
    pytest.importorskip("peft")
    tokenmill.model.merge(stored / "adapter", tmp_path / "out", base=stored / "inputs/base")
    expected = pytest.approx(THEN["merged logits"], abs=1e-3)
    assert cases.merged_logits(tmp_path / "out") == expected
    assert cases.merged_logits(stored / "inputs/base") != expected
