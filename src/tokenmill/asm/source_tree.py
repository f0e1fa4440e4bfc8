"""The C files under a folder, and a hash of everything that they may include."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import xxhash

from tokenmill.errors import TokenmillError

_INCLUDABLE = (".c", ".h", ".inc", ".def", ".t")


def c_files(root: Path, only: Sequence[str]) -> list[str]:
    """Paths relative to `root`, in order. In a pattern of `only`, `*` stays within one folder."""
    names = [name for name in _walk(root) if name.endswith(".c")]
    if not names:
        raise TokenmillError(f"There are no .c files under {root}.")
    for pattern in only:
        if not any(_matches(name, pattern) for name in names):
            raise TokenmillError(f"--only {pattern} matches no .c file under {root}.")
    return [name for name in names if not only or any(_matches(name, p) for p in only)]


def content_hash(folders: Sequence[Path]) -> str:
    digest = xxhash.xxh3_128()
    for folder in folders:
        for name in _walk(folder):
            path = folder / name
            if name.endswith(_INCLUDABLE) and path.is_file() and os.access(path, os.R_OK):
                digest.update(os.fsencode(name) + b"\0" + xxhash.xxh3_128_digest(path.read_bytes()))
    return digest.hexdigest()


def _matches(name: str, pattern: str) -> bool:
    """A pattern that names a folder takes all that is under it."""
    parts, wanted = name.split("/"), Path(pattern).parts
    return len(parts) >= len(wanted) and all(
        part == glob or fnmatchcase(part, glob) for part, glob in zip(parts, wanted, strict=False)
    )


def _walk(root: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for folder, subfolders, files in os.walk(root, onerror=fail):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = os.path.relpath(folder, root).removeprefix(".")
        yield from (os.path.join(prefix, n) for n in sorted(files) if not n.startswith("."))
