"""This process's memory."""

import mmap
from contextlib import suppress
from pathlib import Path


def resident_bytes() -> int | None:
    """None where the system does not say."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return None


def return_freed_memory() -> None:
    """A tokenizer that is parsed or dropped leaves many freed megabytes that glibc would keep."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
