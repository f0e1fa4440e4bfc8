"""Checksums of files: XXH3, 128 bits."""

from pathlib import Path

import msgspec
import xxhash


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "FileInfo":
        return cls(path.stat().st_size, file_checksum(path))

    def damage(self, path: Path, *, read: bool = True) -> str | None:
        """Say how the file at `path` differs from this one, if it does."""
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != self.size:
            return f"{path} has {size:,} bytes instead of {self.size:,}"
        if read and file_checksum(path) != self.checksum:
            return f"{path} does not match its checksum"
        return None


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**18):
            digest.update(block)
    return digest.hexdigest()
