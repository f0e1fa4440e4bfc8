"""gigatoken's cache of words is sized by the memory that each worker can have."""

import pytest

from tokenmill.core.memory import available_bytes
from tokenmill.tokenizer.fast import word_cache

MB = 10**6
MIB = 2**20


@pytest.mark.parametrize(
    ("resident", "available", "cpus", "expected"),
    [
        (182 * MB, 64_000 * MB, 8, 90 * MB),
        (92 * MB, 64_000 * MB, 8, 120 * MB),
        (200 * MB, 9_600 * MB, 64, 50 * MB),
        (200 * MB, 10 * MB, 8, 16 * MIB),
        (3_000 * MB, 64_000 * MB, 8, 56 * MIB),
        (200 * MB, None, 8, 56 * MIB),
    ],
)
def test_the_allowance_follows_the_memory(resident, available, cpus, expected, monkeypatch):
    monkeypatch.setattr(word_cache, "available_bytes", lambda: available)
    monkeypatch.setattr(word_cache, "usable_cpus", lambda: cpus)
    assert word_cache.word_cache_allowance(resident) == expected


@pytest.fixture
def process(tmp_path):
    """A process's folder in a made-up `/proc`, on a machine with 1,000 MiB available."""
    (tmp_path / "meminfo").write_text("MemTotal:  4096000 kB\nMemAvailable:  1024000 kB\n")
    (tmp_path / "self").mkdir()
    return tmp_path / "self"


def put_in_cgroup(process, version, pod_limit, job_limit):
    """Put `process` in the cgroup `pod/job`. Each group uses 100 MiB, besides cached files."""
    mount = process / "mount"
    if version == 2:
        groups, file_system = "0::/pod/job\n", "cgroup2 cgroup2 rw"
        limit_file, no_limit = "memory.max", "max"
        counters = f"anon {90 * MIB}\nfile {300 * MIB}\nshmem {10 * MIB}\n"
    else:
        groups, file_system = "5:cpu:/other\n4:memory:/pod/job\n", "cgroup cgroup rw,memory"
        limit_file, no_limit = "memory.limit_in_bytes", 2**63 - 4096
        counters = (
            f"shmem 1\ntotal_cache {300 * MIB}\ntotal_rss {90 * MIB}\ntotal_shmem {10 * MIB}\n"
        )
    (process / "cgroup").write_text(groups)
    (process / "mountinfo").write_text(f"37 22 0:33 / {mount} rw shared:9 - {file_system}\n")
    for group, limit in {"pod": pod_limit, "pod/job": job_limit}.items():
        (mount / group).mkdir(parents=True)
        (mount / group / limit_file).write_text(f"{limit * MIB if limit else no_limit}\n")
        (mount / group / "memory.stat").write_text(counters)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("pod_limit", "job_limit", "expected"),
    [(None, None, 1000), (None, 500, 400), (300, 500, 200), (9000, None, 1000), (None, 50, 0)],
)
def test_the_nearest_memory_limit_counts(process, version, pod_limit, job_limit, expected):
    put_in_cgroup(process, version, pod_limit, job_limit)
    assert available_bytes(process) == expected * MIB


def test_the_limit_at_which_a_cgroup_is_throttled_counts_too(process):
    put_in_cgroup(process, 2, None, 500)
    (process / "mount/pod/job/memory.high").write_text(f"{250 * MIB}\n")
    assert available_bytes(process) == 150 * MIB


def test_systems_without_cgroups_or_proc(process):
    assert available_bytes(process) == 1000 * MIB
    (process.parent / "meminfo").unlink()
    assert available_bytes(process) is None
