"""Measure and reduce this process's memory use."""

import mmap
from contextlib import suppress
from pathlib import Path

from tokenmill.core.cgroups import THIS_PROCESS, cgroup_folders

# A cgroup's limits: the two of version 2, and that of version 1.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def resident_bytes() -> int | None:
    """Return this process's resident set size, or None on a system without `/proc`."""
    with suppress(OSError):
        resident_pages = int(Path("/proc/self/statm").read_bytes().split()[1])
        return resident_pages * mmap.PAGESIZE
    return None


def available_bytes(process: Path = THIS_PROCESS) -> int | None:
    """Return how much more memory a process can use, or None on a system without `/proc`.

    That is the machine's available memory, or less if a cgroup's limit is nearer. Other processes
    compete for it. `process` is the process's folder in `/proc`.
    """
    try:
        machine_kibibytes = _read_counters(process.parent / "meminfo")["MemAvailable"]
    except (OSError, KeyError):
        return None
    amounts = [machine_kibibytes * 1024]
    with suppress(OSError):  # this system has no cgroups
        for folder in cgroup_folders(process, "memory"):
            amounts += _room_below_limits(folder)
    return max(min(amounts), 0)


def _room_below_limits(folder: Path) -> list[int]:
    """Return the bytes that are left below each memory limit of a cgroup, which may have none.

    Cached files do not count as used, since the kernel drops them when memory is needed.
    """
    limit_files = [folder / name for name in _LIMIT_FILES]
    settings = [file.read_text().strip() for file in limit_files if file.exists()]
    limits = [int(setting) for setting in settings if setting != "max"]
    if not limits:
        return []
    counters = _read_counters(folder / "memory.stat")
    is_version_2 = "anon" in counters
    names = ("anon", "shmem") if is_version_2 else ("total_rss", "total_shmem")
    used = sum(counters.get(name, 0) for name in names)
    return [limit - used for limit in limits]


def _read_counters(file: Path) -> dict[str, int]:
    """Read a kernel file with a name and a number on each line. A unit such as kB is ignored."""
    counters = {}
    for line in file.read_text().splitlines():
        name, number = line.split()[:2]
        counters[name.removesuffix(":")] = int(number)
    return counters


def return_freed_memory() -> None:
    """Make glibc give freed memory back to the system. With another C library, do nothing.

    Parsing or dropping a tokenizer frees many megabytes that glibc would otherwise keep.
    """
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
