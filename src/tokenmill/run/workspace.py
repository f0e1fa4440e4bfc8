"""The folder in which an unfinished run keeps its job and its receipts."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenmill.atomic import write_atomically
from tokenmill.errors import PassingError, TokenmillError
from tokenmill.progress import warn
from tokenmill.store.manifest import Job

Stored = TypeVar("Stored")


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    """Hold `lock` for the block. The system frees it if this process dies."""
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TokenmillError(
                    f"Another run is writing {output}. Wait for it, or choose another output."
                ) from None
            if not os.fstat(file.fileno()).st_nlink:
                continue  # its last holder removed it just now
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def another_job(output: Path, differences: list[str]) -> TokenmillError:
    return TokenmillError(
        f"{output} holds the work of a different run: {'; '.join(differences)}. "
        "Choose another output, or pass --overwrite."
    )


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def load(self, name: str, kind: type[Stored]) -> Stored | None:
        with suppress(FileNotFoundError, ValueError):
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        return None

    def save(self, name: str, value: object) -> None:
        write_atomically(self.folder / name, msgspec.json.encode(value))

    def resumes(self, job: Job, output: Path, *, overwrite: bool) -> bool:
        """Whether the work here is this job's. Another's may be dropped if that run failed."""
        earlier = self.load("job.json", Job)
        if earlier is None:
            return False
        if differences := job.differences(earlier):
            if not (overwrite or (self.folder / "failure.json").exists()):
                raise another_job(output, differences)
            warn(f"Starting afresh: {'; '.join(differences)}.")
        return not differences

    def start(self, job: Job) -> None:
        """Forget all earlier work. The old job goes first, so that a kill leaves no stale pair."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "job.json").unlink(missing_ok=True)
        for entry in self.folder.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        self.save("job.json", job)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Remove the workspace if the block ends well; else keep it for the next run."""
        (self.folder / "failure.json").unlink(missing_ok=True)
        try:
            yield
        except TokenmillError as error:
            if not isinstance(error, PassingError):
                self.save("failure.json", ascii(error))
            raise
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
