"""The C files under a folder, each with the files that the compiler says it includes."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.asm.corpus.compiler import Compiler, readable_name
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import file_checksum, value_checksum
from tokenmill.core.progress import progress
from tokenmill.sources.input_file import InputFile, Stamp, stamp_of


def c_files(root: Path, only: Sequence[str]) -> list[str]:
    """Paths relative to `root`, in order. In a pattern of `only`, `*` stays within one folder."""
    names = [name for name in _walk(root) if name.endswith(".c")]
    if not names:
        raise TokenmillError(
            f"There are no .c files under {root}. Give the folder that holds them."
        )
    for pattern in only:
        if not any(_matches(name, pattern) for name in names):
            raise TokenmillError(
                f"--only {pattern} matches no .c file under {root}. "
                "Write it from that folder, as in src/*.c."
            )
    return [name for name in names if not only or any(_matches(name, p) for p in only)]


class Unit(NamedTuple):
    """A C file, named from the root. `version` changes with its flags and all that it reads."""

    name: str
    flags: list[str]
    version: str
    reads: list[tuple[str, Stamp]]

    def require_unchanged(self) -> None:
        for path, stamp in self.reads:
            if not os.path.exists(path) or stamp_of(path) != stamp:
                raise InputFile(readable_name(path), path, 0).changed()


def find_units(
    root: Path, flags: dict[str, list[str]], compiler: Compiler, threads: int
) -> list[Unit]:
    """`flags` has each file's, by its name."""

    @cache
    def look(path: str) -> tuple[tuple[str, Stamp], str] | None:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        return (path, stamp_of(path)), file_checksum(Path(path))

    def unit(name: str) -> Unit:
        paths = msgspec.structs.replace(compiler, flags=flags[name]).dependencies(root, name)
        found = list(filter(None, map(look, paths)))
        version = value_checksum(len(paths), [content for _, content in found], ascii(flags[name]))
        return Unit(name, flags[name], version, [read for read, _ in found])

    units = []
    with ThreadPoolExecutor(threads) as pool, progress("Scanning", len(flags), "files") as advance:
        for each in pool.map(unit, flags):
            units.append(each)
            advance(1)
    return units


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
