"""An input file, its version, and the check that it stays as it is while a job reads it."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import file_checksum
from tokenmill.runner.job import JobInput
from tokenmill.sources import remote

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_LARGEST_HASHED_PREVIEW = 2**30
_BY_TIME = "modified "

# No write, and no swap for another file, leaves a file's size and both of its times as they were.
Stamp = tuple[int, int, int]


def stamp_of(file: str | int) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class InputFile(JobInput, frozen=True):
    """A file to read. A local one has the `stamp` that it had when it was found."""

    stamp: Stamp | None = None

    @classmethod
    def at(cls, path: str) -> "InputFile":
        if not os.path.isfile(path):
            raise TokenmillError(f"{path} is a pipe or a broken link. Input must be regular files.")
        location, stamp = os.path.realpath(path), stamp_of(path)
        if re.search("[\ud800-\udfff]", path + location):
            raise TokenmillError(f"The name {path} is not UTF-8. Rename the file.")
        return cls(os.path.normpath(path), location, stamp[0], stamp=stamp)

    @property
    def is_remote(self) -> bool:
        return remote.is_url(self.location)

    @property
    def suffix(self) -> str:
        """That of its format, in lower case: `.csv` for `A.CSV.gz`."""
        return PurePosixPath(_COMPRESSED_SUFFIX.sub("", self.name.lower())).suffix

    @property
    def is_named_compressed(self) -> bool:
        return bool(_COMPRESSED_SUFFIX.search(self.name.lower()))

    @property
    def is_hashed(self) -> bool:
        """Whether its version follows from its content alone, wherever it lies."""
        return bool(self.version) and not (self.is_remote or self.version.startswith(_BY_TIME))

    def versioned(self, *, by_time: bool) -> "InputFile":
        if self.stamp is None:
            return self
        version = f"{_BY_TIME}{self.stamp[1]}" if by_time else file_checksum(Path(self.location))
        if stamp_of(self.location) != self.stamp:
            raise self.changed()
        return msgspec.structs.replace(self, version=version)

    def changed(self) -> TokenmillError:
        return TokenmillError(
            f"{self.name} changed while it was read. Run again once nothing is writing to it."
        )

    def require_unchanged(self) -> Stamp:
        """Return its present stamp. A file that was only touched or copied is the same file."""
        try:
            stamp = stamp_of(self.location)
        except FileNotFoundError:
            raise self.changed() from None
        if stamp != self.stamp and not (
            self.is_hashed and _checksum_at(self.location, stamp) == self.version
        ):
            raise self.changed()
        return stamp


@lru_cache(1024)
def _checksum_at(location: str, stamp: Stamp) -> str:
    return file_checksum(Path(location))


def require_unchanged(files: Iterable[InputFile]) -> None:
    for file in files:
        if not file.is_remote:  # a remote one is asked about at the end of each read
            file.require_unchanged()


def with_versions(files: list[InputFile], *, preview: bool = False) -> list[InputFile]:
    """Hash each local file. A `preview` of a large corpus goes by modification times instead."""
    by_time = preview and sum(file.size for file in files) > _LARGEST_HASHED_PREVIEW
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(InputFile.versioned, by_time=by_time), files))
