"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tokenmill.errors import TokenmillError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write to a neighbour of `path`, and move it into place if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextmanager
def atomic_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `path` if the block ends well.

    A folder with anything in it needs `overwrite`. Even then only files of the same names are
    replaced, so nothing else of the user's is lost.
    """
    import tempfile

    if path.exists() and not path.is_dir():
        raise TokenmillError(f"{path} is a file. Give -o a folder.")
    if not overwrite and path.exists() and any(path.iterdir()):
        raise TokenmillError(
            f"{path} is not empty. Choose another folder, or pass --overwrite to write there: "
            "it replaces files of the same names."
        )
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{path.name}.", path.parent) as scratch:
        staged = Path(scratch, "files")
        staged.mkdir()
        yield staged
        if not path.exists():
            staged.rename(path)
            return
        for file in sorted(file for file in staged.rglob("*") if file.is_file()):
            target = path / file.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
