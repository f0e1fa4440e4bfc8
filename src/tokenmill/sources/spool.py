"""Temporary local copies of input that can be read only once.

A job hashes its input before it reads it, and shares it out by range, so a pipe or a generator is
first written to disk. A spool holds a lock on a file `tokenmill-spool-X.lock`, and names its copies
`tokenmill-spool-X-0`, `-1` and so on. Copies whose lock is free were left by a killed run, and the
next spool in that folder removes them.
"""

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

from tokenmill.core.errors import OUT_OF_SPACE_ERRORS, TokenmillError, TransientError
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import Part, cut_anywhere
from tokenmill.sources.input_file import InputFile, is_url, stamp_of
from tokenmill.sources.options import ReadOptions

_PREFIX = "tokenmill-spool-"
# Up to two suffixes at the end of a name, such as `.jsonl.gz`.
_SUFFIXES = re.compile(r"(\.\w{1,8}){0,2}\Z", re.ASCII)
# Under a limit, a copy's records are counted at this size, and again each time that it doubles.
_FIRST_COUNT_AT_BYTES = 2**20


class Spool:
    """A set of temporary files, which are deleted when it is closed or garbage-collected.

    Attributes:
        reading: How the copies will be read. A copy ends soon after its `limit` of records, so
            that an endless source can be previewed.
    """

    def __init__(self, folder: Path | None = None, reading: ReadOptions | None = None) -> None:
        """Make a store for temporary copies of input that can be read only once, such as a pipe.

        They go into `folder`, or the system's temporary one, and `close` deletes them. With a limit
        in `reading`, copying stops early. Nothing is written yet.
        """
        self.reading = reading or ReadOptions()
        self._folder = folder
        self._path_prefix = ""
        self._path_numbers = count()
        self._copies_by_name = Counter[str]()
        self._cleanup = ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def new_path(self, suffix: str = "") -> Path:
        """Return an unused path. A file or folder made there is deleted with the spool."""
        if not self._path_prefix:
            self._path_prefix = self._create_lock()
        return Path(f"{self._path_prefix}-{next(self._path_numbers)}{suffix}")

    def _create_lock(self) -> str:
        """Lock a new file that marks these copies as in use, and return its path without `.lock`.

        It also makes the folder, deletes the copies that killed runs left there, and registers the
        cleanup.
        """
        folder = Path(self._folder or tempfile.gettempdir()).absolute()
        new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_spools(folder)
        descriptor, path = tempfile.mkstemp(suffix=".lock", prefix=_PREFIX, dir=folder)
        self._cleanup.callback(os.close, descriptor)
        self._cleanup.callback(_remove_spool, Path(path), new_folders)
        # On a file system without locks, the file stays empty, and no other run removes it.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, b"locked")
        return path.removesuffix(".lock")

    def save_copy(
        self, name: str, blocks: Iterable[bytes], format_hint: str = "", location: str = ""
    ) -> InputFile:
        """Write `blocks` to a new file of the spool, and return it as a hashed input file.

        Args:
            name: What messages call the input. A repeated name gets a number, such as `#2`.
            format_hint: A file name or suffix. The copy gets its suffixes, which choose the format.
            location: The URL at which the same bytes can be had again, if there is one.

        Raises:
            TransientError: The disk has no room for the copy.
            TokenmillError: The input is empty, and is not a remote file.
        """
        suffixes = _SUFFIXES.search(format_hint)
        path = self.new_path(suffixes[0] if suffixes else "")
        try:
            is_complete = self._write(name, path, blocks)
        except BaseException as error:
            path.unlink(missing_ok=True)
            if getattr(error, "errno", None) in OUT_OF_SPACE_ERRORS:
                raise TransientError(
                    f"{name} can be read only once, and {path.parent} has no room for a copy. "
                    "Free some space there, or save the input as a file."
                ) from None
            raise
        if not path.stat().st_size and not is_url(name):
            raise TokenmillError(f"{name} is empty. Check what feeds it, and that it is read once.")
        self._copies_by_name[name] += 1
        if self._copies_by_name[name] > 1:
            name = f"{name} #{self._copies_by_name[name]}"
        if not (location and is_complete):
            location = f"<{name.strip('<>')}>"
        return _describe_copy(name, location, path).versioned(by_time=False)

    def _write(self, name: str, path: Path, blocks: Iterable[bytes]) -> bool:
        """Write the `blocks` of the input `name` to `path`, and return True if all were written.

        `path` must not exist. Return False if it stopped early, because the file has more records
        than `--limit`. That is checked only at 1 MiB and at each doubling, so the copy may end
        inside a record.
        """
        limit = self.reading.limit
        next_count_at = _FIRST_COUNT_AT_BYTES
        with path.open("xb") as file:
            for block in blocks:
                file.write(block)
                if limit and file.tell() >= next_count_at:
                    file.flush()
                    if self._has_more_records_than(limit, _describe_copy(name, name, path)):
                        return False
                    next_count_at *= 2
        return True

    def _has_more_records_than(self, limit: int, file: InputFile) -> bool:
        """Return True if more than `limit` records can be read from the unfinished copy `file`.

        Faulty records count too. A file that cannot be read that far gives False, and raises no
        TokenmillError.
        """
        whole_file = Part(file=0, size=0)
        with (
            suppress(TokenmillError),  # an unfinished copy may well look truncated
            open_input(file, self.reading.encoding) as (format, stream),
            closing(format.read(stream, whole_file, self.reading, cut_anywhere)) as records,
        ):
            # A huge text counts once, since its number of sections depends on the tokenizer.
            finished = (record for record in records if not record.unfinished)
            beyond_limit = islice(finished, limit, None)
            return next(beyond_limit, None) is not None
        return False


def _describe_copy(name: str, location: str, path: Path) -> InputFile:
    """Return an input file, without a version, that is read from the copy at `path`."""
    stamp = stamp_of(str(path))
    return InputFile(name, location, stamp.size, stamp=stamp, copy=str(path))


def _remove_spool(lock_file: Path, folders: Iterable[Path] = ()) -> None:
    """Delete `lock_file` and the temporary copies named after it, and then any empty `folders`.

    `folders` are removed in the given order, so a folder must come before its parent.
    """
    for path in lock_file.parent.glob(f"{lock_file.stem}-*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    lock_file.unlink(missing_ok=True)
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_abandoned_spools(folder: Path) -> None:
    """Delete the temporary copies in `folder` whose process has died, as its free lock shows."""
    for lock_file in folder.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError), lock_file.open("r+b") as file:
            was_locked = os.fstat(file.fileno()).st_size > 0
            if was_locked:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its owner lives
                _remove_spool(lock_file)
