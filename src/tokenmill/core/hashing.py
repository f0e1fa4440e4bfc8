"""Checksums of files and of values. Each is a 128-bit XXH3 hash, as 32 hexadecimal digits."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from tokenmill.core.atomic import atomic_file
from tokenmill.core.cpus import usable_cpus
from tokenmill.core.thread_map import thread_map

_BLOCK_BYTES = 2**18
# Stored checksums depend on the size of a range, so it must not change.
_RANGE_BYTES = 2**26
# Threads that read smaller blocks would spend their time waiting for the GIL.
_RANGE_BLOCK_BYTES = 2**20
_THREADS_WAITING = 4
_MOST_THREADS = 32


class FileInfo(msgspec.Struct, frozen=True):
    """What a file should hold: its size in bytes and its checksum."""

    size: int
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "FileInfo":
        """Read the file at `path`, and return its size and checksum."""
        return cls(path.stat().st_size, file_checksum(path))

    def damage(self, path: Path, *, read: bool = True) -> str | None:
        """Check the file at `path` against this size and checksum, and return None if it matches.

        Otherwise return a message such as "PATH is missing". With `read=False`, only the file's
        existence and size are checked.
        """
        if not path.is_file():
            return f"{path} is missing"
        size = path.stat().st_size
        if size != self.size:
            return f"{path} has {size:,} bytes instead of {self.size:,}"
        if read and file_checksum(path) != self.checksum:
            return f"{path} does not match its checksum"
        return None


class CheckedFile:
    """A binary file, open for writing, that computes its checksum as it is written."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = xxhash.xxh3_128()

    def write(self, content: bytes | memoryview) -> int:
        self._digest.update(content)
        return self._file.write(content)

    def flush(self) -> None:
        self._file.flush()

    @property
    def info(self) -> FileInfo:
        """The size and checksum of what has been written so far."""
        return FileInfo(self._file.tell(), self._digest.hexdigest())


@contextmanager
def checked_file(folder: Path, name: str, files: dict[str, FileInfo]) -> Iterator[CheckedFile]:
    """Yield a binary file to write, and record its size and checksum in `files[name]`.

    When the block ends, the file atomically becomes or replaces `folder / name`. If the block
    raises, that path and `files` stay as they were. Missing folders are created.
    """
    with atomic_file(folder / name) as file:
        checked = CheckedFile(file)
        yield checked
        files[name] = checked.info


def read_blocks(path: Path, start: int = 0, size: int = sys.maxsize) -> Iterator[bytes]:
    """Yield up to `size` bytes of a file, from the byte offset `start` on, in blocks."""
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while block := file.read(min(size, _BLOCK_BYTES)):
            size -= len(block)
            yield block


def checksum(blocks: Iterable[bytes]) -> str:
    """Return the 128-bit XXH3 hash of the concatenated `blocks`, as 32 hexadecimal digits."""
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    """Return the checksum of a file's content."""
    return checksum(read_blocks(path))


def hashing_threads() -> int:
    """Return how many threads should hash files: one for each CPU, and a few to wait for disks."""
    return min(usable_cpus() + _THREADS_WAITING, _MOST_THREADS)


def checksum_of_ranges(path: Path) -> str:
    """Return a checksum of a file's content that several threads compute at once.

    It is the checksum of the checksums of the file's ranges of 64 MiB. So it differs from
    `file_checksum`, and does not depend on the number of threads.
    """

    def hash_range(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        buffer = memoryview(bytearray(_RANGE_BLOCK_BYTES))
        unread = _RANGE_BYTES
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while size := file.readinto(buffer[:unread]):
                digest.update(buffer[:size])
                unread -= size
        return digest.digest()

    range_starts = range(0, path.stat().st_size, _RANGE_BYTES)
    return checksum(thread_map(hash_range, range_starts, hashing_threads()))


def value_checksum(*values: object) -> str:
    """Return a checksum of `values` encoded as JSON, as 32 hexadecimal digits.

    An object that JSON cannot hold, at any depth, is represented by its `identity` attribute.
    """
    return checksum([msgspec.json.encode(values, enc_hook=_identity_of)])


def _identity_of(value: object) -> object:
    """Return what stands for `value` in a checksum, or raise `TypeError` if nothing does."""
    if not hasattr(value, "identity"):
        raise TypeError(f"a {type(value).__name__} is not JSON and has no identity to hash")
    return value.identity
