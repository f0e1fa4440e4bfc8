"""A lock that the system frees when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    """Hold the file `lock` for the block. Folders made for it go again if they stay empty."""
    made = [folder for folder in lock.parents if not folder.exists()]
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TokenmillError(
                    f"Another run is writing {output}. Wait for it, or choose another output."
                ) from None
            except OSError:
                warn(f"{output} is on a file system without locks. Start no second run on it.")
            if not os.fstat(file.fileno()).st_nlink:
                continue  # its last holder removed it just now
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
                with suppress(OSError):
                    for folder in made:
                        folder.rmdir()
            return
