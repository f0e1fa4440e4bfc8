"""What a finished output says of itself, and how such notes are stored."""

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
    """The files that an output owns, named from its folder, and the job that made them.

    Without a `job`, the output never counts as finished. `result` is what the command returned,
    and `receipts` say where in the files the work of each task lies.
    """

    files: dict[str, FileInfo]
    job: Job | None = None
    result: Any = None
    receipts: list[Any] = []

    def __post_init__(self) -> None:
        # A ledger may come with a downloaded folder, and what it lists gets deleted.
        if any(name.startswith("/") or ".." in name.split("/") for name in self.files):
            raise ValueError("it lists a file outside its folder")


def load(path: Path, kind: type[Stored]) -> Stored | None:
    """What a JSON file holds, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def save(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.encode(value))


def files_in(folder: Path, patterns: Iterable[str] = ("**/*",)) -> list[str]:
    """The names of the files that match any of the glob `patterns`, from `folder`, in order."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, FileInfo]:
    return {name: FileInfo.of(folder / name) for name in names if (folder / name).is_file()}
