"""The ledger, in which a finished output lists its files, and helpers to build and store one."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenmill.core.atomic import write_atomically
from tokenmill.core.hashing import FileInfo
from tokenmill.runner.job import Job

Stored = TypeVar("Stored")


class Ledger(msgspec.Struct):
    """The files that an output owns, and the job that made them.

    Attributes:
        files: Each file's size and checksum, by its path relative to the output's folder.
        job: The job that made the files. Without one, the output never counts as finished.
        result: What the command returned, so that a rerun can return it again.
        receipts: The tasks' receipts, which say where in the files each task's work lies.
    """

    files: dict[str, FileInfo]
    job: Job | None = None
    result: Any = None
    receipts: list[Any] = []

    def __post_init__(self) -> None:
        """Raise `ValueError` if a listed path leads out of the output's folder."""
        # A ledger may come with a downloaded folder, and what it lists gets deleted.
        if any(name.startswith("/") or ".." in name.split("/") for name in self.files):
            raise ValueError("it lists a file outside its folder")


def load_json(path: Path, kind: type[Stored]) -> Stored | None:
    """Return a JSON file's value as the type `kind`, or None if it is missing or does not fit."""
    with suppress(FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return msgspec.convert(json.loads(path.read_bytes()), kind, str_keys=True)
    return None


def save_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON, atomically."""
    # A file name that is not UTF-8 has lone surrogates, which msgspec neither writes nor reads.
    text = json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
    write_atomically(path, text.encode())


def files_in(folder: Path, patterns: Iterable[str] = ("**/*",)) -> list[str]:
    """Return the sorted paths, relative to `folder`, of the files that match any glob pattern."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def subfolders_of(*names: str) -> list[Path]:
    """Return the folders in relative paths, each once and before those that contain it.

    For `a/b/c` and `a/d`, they are `a/b` and `a`.
    """
    parents = {os.path.dirname(name) for name in names}
    folders = {folder for parent in map(Path, parents) for folder in (parent, *parent.parents)}
    return sorted(folders - {Path()}, reverse=True)


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, FileInfo]:
    """Return the size and checksum of each named file in `folder`. Missing files are left out."""
    return {name: FileInfo.of(folder / name) for name in names if (folder / name).is_file()}
