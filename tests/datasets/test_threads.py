"""The driver's passes over all documents give the same result in any number of threads."""

import threading
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tokenmill.build.buckets import Buckets
from tokenmill.core.hashing import FileInfo
from tokenmill.core.thread_map import thread_map

ENTRY = np.dtype([("key", "<u8"), ("key2", "<u8"), ("number", "<u8")])


def test_thread_map_keeps_the_order_and_reads_only_a_little_ahead():
    second_has_finished = threading.Event()
    taken = []

    def items():
        for item in range(100):
            taken.append(item)
            yield item

    def square(item):
        if item == 0:
            assert second_has_finished.wait(60)
        second_has_finished.set()
        return item**2

    results = thread_map(square, items(), threads=2)
    assert next(results) == 0
    assert taken == [0, 1, 2]
    assert list(results) == [item**2 for item in range(1, 100)]


def test_thread_map_raises_the_error_and_leaves_no_thread():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(thread_map(lambda item: 1 / item, [3, 2, 1, 0, 1], threads=3))
    assert threading.active_count() == before


def test_large_files_are_checked_where_ctrl_c_can_interrupt(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("Some words. " * 500)
    tokenmill.pretrain("in.txt", tiny, "out", seq_len=64, val=0)
    monkeypatch.setattr("tokenmill.runner.output._LARGEST_HASHED_IN_THREAD", 1000)
    in_main_thread = {}
    damage = FileInfo.damage

    def watched_damage(info, path, **options):
        in_main_thread[info.size] = threading.current_thread() is threading.main_thread()
        return damage(info, path, **options)

    monkeypatch.setattr(FileInfo, "damage", watched_damage)
    assert tokenmill.pretrain("in.txt", tiny, "out", seq_len=64, val=0).reused
    assert in_main_thread == {size: size > 1000 for size in in_main_thread}
    assert set(in_main_thread.values()) == {False, True}

    ids = Path("out/shards/00000.ids")
    original = ids.read_bytes()
    ids.write_bytes(original[::-1])
    assert not tokenmill.pretrain("in.txt", tiny, "out", seq_len=64, val=0).reused
    assert ids.read_bytes() == original


def test_verify_starts_no_thread_with_one_worker(tiny, tmp_path, monkeypatch):
    records = [{"text": f"Document {number}."} for number in range(40)]
    tokenmill.pretrain(records, tiny, tmp_path / "out", seq_len=64, val=0.5)
    monkeypatch.setattr("tokenmill.build.sizing._FEWEST_DOCUMENTS_PER_THREAD", 1)
    monkeypatch.setattr("tokenmill.build.sizing.usable_cpus", lambda: 4)
    monkeypatch.setattr("tokenmill.core.thread_map.ThreadPoolExecutor", None)
    assert tokenmill.verify(tmp_path / "out", workers=1).documents == 40


@pytest.fixture(params=[1, 3])
def filled(request, tmp_path, monkeypatch):
    """Buckets, and their entries. Keys repeat, or differ only in their last bits or in `key2`."""
    monkeypatch.setattr("tokenmill.build.buckets.BUCKET_ENTRIES", 50)
    random = np.random.default_rng(0)
    entries = np.zeros(1000, ENTRY)
    entries["key"] = random.choice(random.integers(0, 2**64 - 4, 60, np.uint64), len(entries))
    entries["key"][::3] = entries["key"][0]  # one bucket is far larger than expected
    entries["key"] += random.integers(0, 3, len(entries), np.uint64)
    entries["key2"] = random.random(len(entries)) < 0.02
    entries["number"] = range(len(entries))
    buckets = Buckets(tmp_path, len(entries), threads=request.param)
    for chunk in np.array_split(entries, 37):
        buckets.add(chunk)
    return buckets, entries.tolist()


def test_buckets_sort_stably(filled):
    buckets, entries = filled
    found = [entry for chunk in buckets.sorted() for entry in chunk.tolist()]
    assert found == sorted(entries, key=lambda entry: entry[0])


def test_buckets_find_the_first_entry_with_both_keys(filled):
    buckets, entries = filled
    first_by_keys = {}
    for key, key2, number in entries:
        first_by_keys.setdefault((key, key2), number)
    found = []
    for chunk, firsts in buckets.with_firsts():
        found += zip(chunk["number"].tolist(), firsts["number"].tolist(), strict=True)
    assert sorted(found) == [(number, first_by_keys[key, key2]) for key, key2, number in entries]
