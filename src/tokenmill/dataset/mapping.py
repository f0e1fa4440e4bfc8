"""Map a file without keeping it open.

Python's `mmap` holds a descriptor for each mapping, and a corpus has more shards than a process
may have descriptors.
"""

import ctypes
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.dataset.tables import Table

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
# Linux allows a process 65,530 mappings, and its libraries and its memory need some.
MOST_MAPPED_FILES = 2**15
_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    def __init__(self, path: Path, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        read_only = (address, True)
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": read_only,
            "version": 3,
        }


def map_table(path: Path, dtype: DTypeLike) -> Table:
    with path.open("rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, dtype)
        return np.asarray(_Mapping(path, file.fileno(), size)).view(dtype)


class MappedFiles(dict[tuple[int, str], Table]):
    """The files of a dataset by shard and suffix, each mapped when it is first looked up.

    All datasets of the process share one cap. Beyond it, the oldest mapping is let go.
    """

    _oldest_first: ClassVar[deque[tuple["weakref.ref[MappedFiles]", tuple[int, str]]]] = deque()

    def __init__(self, map_file: Callable[[int, str], Table]) -> None:
        self._map_file = map_file

    def __missing__(self, key: tuple[int, str]) -> Table:
        while len(self._oldest_first) >= MOST_MAPPED_FILES:
            reference, oldest = self._oldest_first.popleft()
            if (owner := reference()) is not None:
                owner.pop(oldest, None)
        self[key] = table = self._map_file(*key)
        self._oldest_first.append((weakref.ref(self), key))
        return table
