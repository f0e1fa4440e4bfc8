"""Write files so that they appear whole or not at all, even if the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_BUFFER_BYTES = 2**18


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an exception.

    Until then it is a hidden `.partial` file in the same folder. Missing folders are created.
    """
    with _replacement_for(path) as partial, partial.open("wb", _BUFFER_BYTES) as file:
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace the file `path` in one step, creating its folder if necessary."""
    with atomic_file(path) as file:
        file.write(content)


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy if the file system cannot link them.

    Missing folders are created, and an existing `target` is replaced in one step, which leaves
    other hard links to it as they were. Use it only for files that never change, since the two
    names may share their bytes.
    """
    if source.is_symlink():
        source = source.resolve()
    with suppress(OSError):  # the target exists, its folder does not, or links are impossible
        os.link(source, target)
        return
    with _replacement_for(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


@contextmanager
def _replacement_for(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `path`, and move that file over it if the block succeeds.

    Missing folders are created. The hidden file is never left behind by an exception.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
