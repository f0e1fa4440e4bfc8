"""The checks that decide whether a job may write to an output.

A job must not destroy its own input, a file of the user's, or the work of another job, and the
file system must let it write. Each `require_` function raises a `TokenmillError` that says what
to do instead.
"""

import errno
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import FileInfo
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import subfolders_of
from tokenmill.runner.work_folder import WorkFolder

_READ_ONLY_ERRORS = (errno.EROFS, errno.EACCES, errno.EPERM)


@dataclass(frozen=True)
class ExistingFiles:
    """Tells tokenmill's files in an output's folder from the user's.

    A file's `name` is its path relative to `root`, with forward slashes.

    Attributes:
        root: The output's folder.
        listed: The files that the earlier output's ledger lists, by name.
        is_repairable: Says whether a change to a listed file is damage, and not a user's edit.
    """

    root: Path
    listed: dict[str, FileInfo]
    is_repairable: Callable[[str], bool]

    def is_unedited(self, name: str) -> bool:
        """Return True if the file is listed, and is as it was written or merely damaged."""
        if name not in self.listed:
            return False
        return self.is_repairable(name) or not self.listed[name].damage(self.root / name)

    def is_user_file(self, name: str) -> bool:
        """Return True if the file exists, and tokenmill did not write it or the user edited it."""
        return (self.root / name).exists() and not self.is_unedited(name)

    def require_replaceable(self, names: list[str], *, expendable: set[str]) -> None:
        """Raise TokenmillError if writing the files `names` would replace something of the user's.

        `names` are relative to `root`. An existing file may be replaced if tokenmill wrote it and
        it is unedited, or if it is in `expendable`. A folder in a file's place always raises, and
        so does a file in a folder's place.
        """
        for name in names:
            path = self.root / name
            if not os.path.lexists(path):
                continue
            if path.is_dir() or not (name in expendable or self.is_unedited(name)):
                raise _in_the_way_error(path)
        # A file may lie where a folder is needed.
        for subfolder in subfolders_of(*names):
            folder = self.root / subfolder
            if not folder.is_dir() and os.path.lexists(folder):
                raise _in_the_way_error(folder)


def require_no_overlap(work: WorkFolder, names: Iterable[str], input_paths: set[Path]) -> None:
    """Raise TokenmillError if replacing the output's files `names` could destroy an input.

    `names` are relative to the output's folder, `work.root`. `input_paths` are the resolved paths
    of the files and folders that the job reads. None may lie in the hidden work folder, either.
    """
    work_prefix = f"{work.path.resolve()}{os.sep}"
    for path in input_paths:
        if str(path).startswith(work_prefix):  # such as a checkpoint
            raise overlap_error(path)
    root = work.root.resolve()
    for name in names:
        subfolders = [root / folder for folder in subfolders_of(name)]
        if not input_paths.isdisjoint([root / name, *subfolders]):
            raise overlap_error(work.root / name)


def require_same_job(output: Path, job: Job, earlier: Job) -> None:
    """Raise TokenmillError if `job` differs from the `earlier` job that wrote to `output`.

    The message lists the differences in command, options, tokenizer and inputs.
    """
    if differences := job.differences(earlier):
        raise TokenmillError(
            f"{output} holds the work of a different run: {'; '.join(differences)}. "
            "Choose another output, or pass --overwrite."
        )


def require_may_continue(output: Path, job: Job, interrupted: Job) -> None:
    """Raise if `job` would discard work that the `interrupted` job could still resume."""
    # This release cannot resume the work of another revision, so nothing is lost.
    is_outdated = job.command == interrupted.command and job.revision != interrupted.revision
    if not is_outdated:
        require_same_job(output, job, interrupted)


def why_read_only(folder: Path) -> str | None:
    """Return the system's message if `folder` is read-only or access is denied, or else None.

    It tries to create a temporary file there. Any other failure, such as a full disk, gives None.
    For a folder that does not exist yet, its nearest existing parent decides.
    """
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        if error.errno in _READ_ONLY_ERRORS:
            return error.strerror
    return None


def require_writable_subfolders(root: Path, names: Iterable[str]) -> None:
    """Raise TokenmillError if one of the files `names` lies in a read-only subfolder of `root`.

    `names` are relative to `root`, which is not itself checked. For a subfolder that does not exist
    yet, its nearest existing parent decides.
    """
    for subfolder in sorted({os.path.dirname(name) for name in names} - {""}):
        if reason := why_read_only(root / subfolder):
            raise TokenmillError(
                f"{root / subfolder} cannot be written ({reason}), so the output stays as it is. "
                "Make that folder writable, or choose another output."
            )


def overlap_error(path: Path) -> TokenmillError:
    return TokenmillError(f"{path} is both input and output. Choose another output.")


def _in_the_way_error(path: Path) -> TokenmillError:
    return TokenmillError(
        f"{path} is not tokenmill's, or is another command's, and it is in the way. "
        "Move it, or choose another output."
    )
