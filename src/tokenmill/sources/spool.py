"""Local copies of input that can be read only once.

A job hashes its input before it reads it, and shares it out by range, so a pipe or a generator is
first written to disk. The copies of a run are named after a file that it holds locked. Those whose
lock is free were left by a killed run, and the next run removes them.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from itertools import count, islice
from pathlib import Path
from typing import Self

from tokenmill.core.errors import TokenmillError, TransientError
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import Part
from tokenmill.sources.input_file import InputFile, stamp_of
from tokenmill.sources.options import ReadOptions

BLOCK = 2**20
_PREFIX = "tokenmill-spool-"


class Spool:
    """Holds copies in `folder`, or in the system's temporary one, until it is closed or dropped.

    A copy ends soon after the `limit` of `reading`, so an endless source can be previewed.
    """

    def __init__(self, folder: Path | None = None, reading: ReadOptions | None = None) -> None:
        self._folder, self.reading = folder, reading or ReadOptions()
        self._stem, self._numbers, self._names = "", count(), Counter[str]()
        self._cleanup = ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def new_path(self, suffix: str = "") -> Path:
        """A name for a file or a folder that goes when the spool does."""
        self._stem = self._stem or self._start()
        return Path(f"{self._stem}-{next(self._numbers)}{suffix}")

    def _start(self) -> str:
        folder = Path(self._folder or tempfile.gettempdir()).absolute()
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        lock, path = tempfile.mkstemp(".lock", _PREFIX, folder)
        self._cleanup.callback(os.close, lock)
        self._cleanup.callback(_remove, Path(path), made)
        with suppress(OSError):  # without locks, it stays empty, and no other run removes it
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.write(lock, b"locked")
        return path.removesuffix(".lock")

    def keep(
        self, name: str, blocks: Iterable[bytes], like: str = "", location: str = ""
    ) -> InputFile:
        """Write a copy, whose format is that of a file named `like`.

        `location` is where the same bytes can be had again, if anywhere.
        """
        suffixes = re.search(r"(\.\w{1,8}){0,2}\Z", like, re.ASCII)
        path = self.new_path(suffixes[0] if suffixes else "")
        try:
            whole = self._write(name, path, blocks)
        except BaseException as error:
            path.unlink(missing_ok=True)
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise TransientError(
                    f"{name} can be read only once, and {path.parent} has no room for a copy. "
                    "Free some space there, or save the input as a file."
                ) from None
            raise
        if not path.stat().st_size:
            raise TokenmillError(f"{name} is empty. Check what feeds it, and that it is read once.")
        self._names[name] += 1
        if self._names[name] > 1:
            name = f"{name} #{self._names[name]}"
        location = location if location and whole else f"<{name.strip('<>')}>"
        return _as_input(name, location, path).versioned(by_time=False)

    def _write(self, name: str, path: Path, blocks: Iterable[bytes]) -> bool:
        """Return whether the source was read to its end."""
        look_at = BLOCK
        with path.open("xb") as file:
            for block in blocks:
                file.write(block)
                if self.reading.limit and file.tell() >= look_at:
                    file.flush()
                    if self._has_more_than(self.reading.limit, _as_input(name, name, path)):
                        return False
                    look_at *= 2
        return True

    def _has_more_than(self, limit: int, file: InputFile) -> bool:
        with (
            suppress(TokenmillError),  # it is cut short, after all
            open_input(file, self.reading.encoding) as (format, stream),
            closing(format.read(stream, Part(0, 0), self.reading, lambda *_: True)) as records,
        ):
            # Where a huge text is cut into sections depends on the tokenizer.
            whole = (record for record in records if not record.unfinished)
            return next(islice(whole, limit, None), None) is not None
        return False


def _as_input(name: str, location: str, path: Path) -> InputFile:
    stamp = stamp_of(str(path))
    return InputFile(name, location, stamp[0], stamp=stamp, copy=str(path))


def _remove(lock: Path, folders: Iterable[Path] = ()) -> None:
    for path in lock.parent.glob(f"{lock.stem}-*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_abandoned(folder: Path) -> None:
    for lock in folder.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError), lock.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(lock)
