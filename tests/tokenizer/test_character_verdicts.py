"""Each character is tested once for a tokenizer, and the cached verdicts never change an id."""

import json

import pytest
from corpora import reference_encoder

from tokenmill import Tokenizer
from tokenmill.tokenizer.fast import probed_engine
from tokenmill.tokenizer.fast.engine import FastEngine

# Thai signs, which are in no probe text.
SIGN = "\u0e5a"
OTHER_SIGN = "\u0e5b"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenmill.tokenizer.cache._SMALLEST_CACHED_BYTES", 0)
    # The random sample must not be what finds a mistake.
    monkeypatch.setattr("tokenmill.tokenizer.fast.checked_engine.CHECKED_SHARE", 0)
    return tmp_path / "cache/tokenmill"


@pytest.fixture
def tested(monkeypatch):
    """A list that gains each character that is put into a probe text."""
    characters = []
    make_probe = probed_engine.character_probe

    def record(character):
        characters.append(character)
        return make_probe(character)

    monkeypatch.setattr(probed_engine, "character_probe", record)
    return characters


def make_engine_misread(monkeypatch, substring):
    correct_encode = FastEngine.encode

    def encode(self, texts, parse_special):
        return correct_encode(self, [text.replace(substring, "?") for text in texts], parse_special)

    monkeypatch.setattr(FastEngine, "encode", encode)


def new_worker(path, workload="divided"):
    return Tokenizer.load(path).for_workload(workload)


def run_shard(tokenizer, text, parse_special=False):
    """Encode `text` as a worker does with a shard, and return its ids and the engine's report."""
    tokenizer.take_report()
    ids = tokenizer.encode(text, parse_special=parse_special)
    return ids, tokenizer.take_report()


def test_a_later_run_tests_only_new_characters(tiny, tested):
    run_shard(new_worker(tiny), f"a {SIGN}")
    assert tested.count(SIGN) == 1
    tested.clear()
    run_shard(new_worker(tiny), f"b {SIGN} {OTHER_SIGN}")
    assert tested == [OTHER_SIGN]


def test_concurrent_workers_keep_and_adopt_each_others_verdicts(tiny, tested):
    first, second = new_worker(tiny), new_worker(tiny)
    first.encode(SIGN)
    second.encode(OTHER_SIGN)
    first.take_report()
    second.take_report()
    tested.clear()
    for worker in (first, second, new_worker(tiny)):
        run_shard(worker, SIGN + OTHER_SIGN)
    assert tested == []


def test_a_misread_character_goes_to_the_reference_in_every_run(tiny, tested, monkeypatch):
    make_engine_misread(monkeypatch, SIGN)
    for text in (f"the {SIGN}", f"{SIGN} red"):
        tested.clear()
        ids, report = run_shard(new_worker(tiny), text)
        assert ids == reference_encoder(tiny)(text)
        assert (report.name, report.fault) == ("gigatoken", None)
    assert tested == []


def test_another_workers_verdict_does_not_hide_a_fault_from_the_next_run(tiny, monkeypatch):
    make_engine_misread(monkeypatch, f"x{SIGN}y")
    lucky, unlucky = new_worker(tiny), new_worker(tiny)
    lucky.encode(f"a {SIGN} b")
    unlucky.encode(f"x{SIGN}y")
    assert unlucky.take_report().fault
    assert not lucky.take_report().fault

    ids, report = run_shard(new_worker(tiny), f"x{SIGN}y")
    assert report.fault
    assert ids == reference_encoder(tiny)(f"x{SIGN}y")


def test_a_verdict_holds_for_one_engine_mode_file_and_installation(
    tiny, tested, tmp_path, monkeypatch
):
    run_shard(new_worker(tiny), SIGN)
    run_shard(new_worker(tiny, "undivided"), SIGN)
    run_shard(new_worker(tiny, "undivided"), SIGN, parse_special=True)
    assert tested.count(SIGN) == 3

    spec = json.loads((tiny / "tokenizer.json").read_text())
    del spec["model"]["merges"][-1]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    run_shard(new_worker(tmp_path), SIGN)
    assert tested.count(SIGN) == 4

    monkeypatch.setattr("tokenmill.tokenizer.cache._code_version", lambda: ["upgraded"])
    run_shard(new_worker(tiny), SIGN)
    assert tested.count(SIGN) == 5


def test_damaged_verdicts_are_not_believed(tiny, cache_folder, monkeypatch):
    make_engine_misread(monkeypatch, SIGN)
    run_shard(new_worker(tiny), f"{SIGN} and then, far from it, {OTHER_SIGN}")
    [entry] = (cache_folder / "characters").iterdir()
    content = entry.read_bytes()
    assert content.count(SIGN.encode()) == content.count(OTHER_SIGN.encode()) == 1
    swapped = content.replace(OTHER_SIGN.encode(), SIGN.encode())
    entry.write_bytes(swapped.replace(SIGN.encode(), OTHER_SIGN.encode(), 1))

    ids, _ = run_shard(new_worker(tiny), SIGN)
    assert ids == reference_encoder(tiny)(SIGN)
