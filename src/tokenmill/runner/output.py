"""The one way in which a command writes anything.

1. Lock the output, and finish any publication that a kill cut short.
2. Read the ledger of the earlier output. If this very job made it, and it is intact, stop there.
3. Build the new files in a hidden work folder.
4. Publish: record which files are to move, move the earlier ones aside, and move the new ones in.
5. Remove the work folder, and the earlier files with it.

So a run that fails changes nothing, and only files that a ledger lists are ever deleted.

`permission` has the checks, `work_folder` the layout of the work, and `publishing` the moves.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Self

from tokenmill.core.errors import OUT_OF_SPACE_ERRORS, TokenmillError, TransientError
from tokenmill.core.hashing import hashing_threads
from tokenmill.core.progress import warn
from tokenmill.core.thread_map import thread_map
from tokenmill.runner import publishing
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import Ledger, describe_files, files_in, load_json, save_json
from tokenmill.runner.lock import locked
from tokenmill.runner.older_releases import infer_folder_ledger, remove_old_leftovers
from tokenmill.runner.permission import (
    ExistingFiles,
    overlap_error,
    require_may_continue,
    require_no_overlap,
    require_same_job,
    require_writable_subfolders,
    why_read_only,
)
from tokenmill.runner.work_folder import WorkFolder

# A scheme and one slash, since `Path` turns `s3://bucket` into `s3:/bucket`.
_URL = re.compile(r"[A-Za-z][\w+]+:/")
# In bytes. Ctrl-C has to wait for a thread's file, and an export may be one file of many gigabytes.
_LARGEST_HASHED_IN_THREAD = 2**28


class Output:
    """A folder that a command writes.

    >>> with Output("out", overwrite=False).open(job, inputs=["in.jsonl"]) as output:
    ...     if not output.finished:
    ...         (output.staged / "train.bin").write_bytes(b"")
    ...         output.publish(summary)

    In every method, a file's `name` is its path relative to `root`, with forward slashes.

    Attributes:
        path: The output as the user typed it.
        root: The absolute folder in which the published files appear.
        work: The hidden work folder.
        staged: The folder in which to write the files to publish.
        kept: The folder for files that outlive a failed run. Whoever uses it creates it.
        earlier: Once the output is open, the ledger of what was already there, if anything was.
        finished: That same ledger if the job has nothing left to do, or else None.
    """

    ledger_name = ".tokenmill.json"
    # The files that the user may edit or delete while the output still counts as finished.
    incidental: tuple[str, ...] = ()
    # Whether a corrected job can use the work of one that stopped on bad input or options.
    shares_work = True

    def __init__(self, path: str | Path, *, overwrite: bool, reserved: Sequence[str] = ()) -> None:
        """Check that `path` can be an output. Nothing is written until `open`.

        Args:
            path: The value of `-o`.
            overwrite: Whether the output of another job may be replaced.
            reserved: Glob patterns for the files that the command writes, or that a reader would
                mistake for part of the output. A user's file with such a name is refused before
                any work is done.
        """
        if _URL.match(str(path)):
            raise TokenmillError(
                f"{path} is a URL, and tokenmill writes only local files. Mount the storage and "
                "write there, or write locally and copy the result."
            )
        self.path = Path(path)
        if os.path.islink(os.path.realpath(self.path)):
            raise TokenmillError(f"{path} is a loop of symbolic links. Choose another output.")
        self.reserved = reserved
        self._overwrite = overwrite
        self.root, hidden_prefix = self._locate()
        # `root` may be a link to a folder that does not exist yet, and that must be created.
        self._real_root = Path(os.path.realpath(self.root))
        self._lock_file = self.root / f"{hidden_prefix}.lock"
        self._work_folder = WorkFolder(self.root / f"{hidden_prefix}-work")
        self.work = self._work_folder.path
        self.staged = self._work_folder.staged
        self.kept = self._work_folder.kept
        self.earlier: Ledger | None = None
        self.finished: Ledger | None = None

    # What a command calls

    @contextmanager
    def open(self, job: Job | None = None, inputs: Iterable[str | Path] = ()) -> Iterator[Self]:
        """Lock the output for the block, and yield it, ready for `job` to write its files.

        If the output already holds this job's intact result, `finished` is set and there is nothing
        to do. Otherwise write the files into the empty folder `staged`, and call `publish` within
        the block: whatever is not published is deleted. If the block raises, the files in the
        folder `kept` stay for a rerun. A read-only output can be opened too, without a lock, but
        only by the job that finished it.

        Args:
            job: The job that is to write here. With None, the output never counts as finished.
            inputs: The files and folders that the command reads, which it must not replace.

        Raises:
            TokenmillError: If another run has the lock, or if writing here would destroy an input,
                a user's file or, without `overwrite`, the work of another job. Also if there is
                work to do, and the output is read-only.
        """
        self._job = job
        input_paths = _resolved_paths(inputs)
        if self.path.resolve() in input_paths:
            raise overlap_error(self.path)
        if read_only_reason := why_read_only(self._real_root):
            self._require_finished(job, read_only_reason)
            yield self
            return
        try:
            with locked(self._real_root / self._lock_file.name, self.path):
                publishing.finish_moves(self._work_folder)
                self.read_earlier(job)
                self._refuse_overlap(input_paths)
                if job and self.finished:
                    self._clean_up_after_finished(job)
                    yield self
                    return
                self._require_permission()
                remove_old_leftovers(self.path)
                self._work_folder.start(job)
                try:
                    yield self
                except BaseException as error:
                    self._clean_up_after_error(error)
                    raise
                self._work_folder.remove()
        except OSError as error:
            # A failed `write` does not say which file it was for.
            if error.errno in OUT_OF_SPACE_ERRORS and error.filename is None:
                error.filename = str(self.path)
            raise

    def read_earlier(self, job: Job | None) -> None:
        """Read the ledger of what is already in the output, which lists its files and its job.

        It is stored in `earlier`, or None if there is none. It is also stored in `finished` if that
        job equals `job` and its files are intact. This takes no lock and writes nothing.
        """
        self.earlier = self._read_ledger()
        self.finished = None
        if job and self.earlier and self.earlier.job and not job.differences(self.earlier.job):
            self._damage = self._find_damage(self.earlier) or self._work_to_retry(self.earlier)
            if self._damage is None:
                self.finished = self.earlier

    def is_user_file(self, name: str) -> bool:
        """Return True if the file exists, and tokenmill did not write it or the user edited it."""
        return self._existing.is_user_file(name)

    def spool_folder(self) -> Path | None:
        """Return the folder for copies of piped input, which are made before the output is open.

        It is the work folder, where every node of a cluster can see them. It is not created here.
        For a read-only output it is None, since the copies then only serve to recognise a finished
        job.
        """
        if why_read_only(self._real_root):
            return None
        return self._real_root / self.work.name

    def final_path(self, name: str) -> Path:
        """Return where the file will be once it is published, as the user would type it."""
        return self.path / name

    def link_preview(self, name: str, kept: Path) -> Path:
        """Show a result before the job ends, by a symbolic link `name` in the output's folder.

        The output must be open. The link points at `kept`, an absolute path in the hidden work
        folder. It lasts until the output is published or built again.

        Returns:
            The path to tell the user, which is `kept` itself if the link could not be made, as when
            `name` is taken.
        """
        with suppress(OSError):
            (self.root / name).symlink_to(kept.relative_to(self.root))
            return self.final_path(name)
        return kept

    def scratch(self) -> Path:
        """Create and return a folder for temporary files, on the output's disk."""
        return Path(tempfile.mkdtemp(dir=self.work))

    def publish(self, result: object = None, receipts: Sequence[object] = ()) -> Ledger:
        """Move the files in the folder `staged` into the output, in place of the earlier ones.

        Call it once, within `open`. It deletes the work folder, including the folder `kept` and
        those from `scratch`. Returns the new ledger, which lists the files and is stored with them.
        Raises TokenmillError if a file of the user's is in the way.

        Args:
            result: What the command returns, which must be storable as JSON. A rerun finds it in
                `finished.result` as plain dicts and lists. It is stored only if `open` got a job.
            receipts: The tasks' receipts, for a later build to reuse.
        """
        files = describe_files(self.staged, files_in(self.staged))
        ledger = Ledger(files, self._job, result if self._job else None, list(receipts))
        self._write_ledger(ledger)
        self._move_in(list(files))
        return ledger

    # What subclasses override

    def _locate(self) -> tuple[Path, str]:
        """Check `path`, and return `root` and the prefix of the hidden files' names."""
        if self.path.exists() and not self.path.is_dir():
            raise TokenmillError(f"{self.path} is a file. Give -o a folder.")
        return self.path.absolute(), ".tokenmill"

    def _read_ledger(self) -> Ledger | None:
        """Return the ledger of the earlier output, or None if there is no such output."""
        return load_json(self.root / self.ledger_name, Ledger) or infer_folder_ledger(self.root)

    def _write_ledger(self, ledger: Ledger) -> None:
        save_json(self.staged / self.ledger_name, ledger)

    def _shared(self) -> set[str]:
        """Return the files that may be replaced but never deleted, such as another output's."""
        return set()

    def _is_repairable(self, name: str) -> bool:
        """Return True if a change to this listed file is damage to repair, and not an edit."""
        return False

    def _work_to_retry(self, ledger: Ledger) -> str | None:
        """Return why the job that wrote `ledger` is to run again although its files are intact."""
        return None

    def _is_occupied(self) -> bool:
        """Return True if the folder holds anything but this output's hidden files and previews."""
        previews = self._work_folder.preview_links()
        ours = {self._lock_file, self.work, self.root / self.ledger_name, *previews}
        return any(path not in ours for path in self.root.iterdir())

    def _occupied_error(self) -> TokenmillError:
        return TokenmillError(
            f"{self.path} is not empty. Choose another folder, or pass --overwrite, which leaves "
            "your own files as they are."
        )

    # Deciding whether the job may write here

    @property
    def _existing(self) -> ExistingFiles:
        listed = self.earlier.files if self.earlier else {}
        return ExistingFiles(self.root, listed, self._is_repairable)

    def _find_damage(self, ledger: Ledger) -> str | None:
        """Return a message about one of the ledger's files that is missing or changed.

        The result is None if all are intact. Each is read and hashed, except for those in
        `incidental`, which the user may edit or delete.
        """

        def damage_of(name: str) -> str | None:
            return ledger.files[name].damage(self.root / name)

        names = [name for name in ledger.files if name not in self.incidental]
        small = [name for name in names if ledger.files[name].size <= _LARGEST_HASHED_IN_THREAD]
        large = [name for name in names if ledger.files[name].size > _LARGEST_HASHED_IN_THREAD]
        damages = chain(thread_map(damage_of, small, hashing_threads()), map(damage_of, large))
        return next(filter(None, damages), None)

    def _refuse_overlap(self, input_paths: set[Path]) -> None:
        """Raise if publishing could replace or delete one of these resolved files or folders."""
        names = [*self._existing.listed, *self._shared(), *files_in(self.root, self.reserved)]
        require_no_overlap(self._work_folder, names, input_paths)

    def _require_finished(self, job: Job | None, read_only_reason: str) -> None:
        """Accept a read-only output only if it already holds the intact result of `job`.

        In that case `finished` is set. Otherwise a TokenmillError is raised, which quotes
        `read_only_reason`, the system's reason why the output cannot be written.
        """
        self.read_earlier(job)
        if self.finished:
            return
        why_unfinished = ""
        if job and self.earlier and self.earlier.job:
            causes = "; ".join(job.differences(self.earlier.job)) or self._damage
            why_unfinished = f", and it does not hold this run's result: {causes}"
        raise TokenmillError(
            f"{self.path} cannot be written ({read_only_reason}){why_unfinished}. "
            "Make it writable, or choose another output."
        )

    def _require_permission(self) -> None:
        """Raise TokenmillError unless the job may write to this output.

        The job is the one given to `open`, and `read_earlier` must have found it not finished.
        Without `overwrite`, it may not replace another job's result or unfinished work. Nor may it
        start afresh in a folder that holds other files. Even with `overwrite`, a file of the user's
        must not have a name that the command writes.
        """
        if not self._overwrite:
            unfinished = self._work_folder.unfinished()
            if self._is_occupied():
                self._require_repair_or_resume(has_unfinished_work=unfinished is not None)
            if unfinished and unfinished.job and not unfinished.refused:
                if self._job is None:
                    raise self._occupied_error()
                require_may_continue(self.path, self._job, unfinished.job)
        self._require_replaceable(files_in(self.root, self.reserved))

    def _require_repair_or_resume(self, *, has_unfinished_work: bool) -> None:
        """Raise TokenmillError unless the job may write to a non-empty output without `overwrite`.

        It may rebuild its own damaged result, with a warning, unless the user has edited one of the
        files. It may also resume in a folder that has no result yet, if `has_unfinished_work` says
        that an interrupted run left work there.
        """
        earlier = self.earlier
        if self._job and earlier and earlier.job:
            for name in earlier.files:
                if name not in self.incidental and self.is_user_file(name):
                    raise TokenmillError(
                        f"{self.root / name} has changed since {earlier.job.command} wrote it. "
                        "Choose another output, or pass --overwrite."
                    )
            require_same_job(self.path, self._job, earlier.job)
            warn(f"Building again, because {self._damage}.")
        elif earlier or not has_unfinished_work or self.path.is_file():
            raise self._occupied_error()

    def _require_replaceable(self, names: list[str]) -> None:
        """Raise TokenmillError if writing the files `names` would replace something of the user's.

        `names` are relative to the output's folder. The earlier output's unedited files may be
        replaced, and with `overwrite` its edited ones too. It also raises if one of `names`, or a
        file of the earlier output, lies in a read-only subfolder.
        """
        existing = self._existing
        expendable = self._shared() | {link.name for link in self._work_folder.preview_links()}
        if self.earlier:
            expendable.add(self.ledger_name)
        if self._overwrite:
            expendable.update(existing.listed)
        existing.require_replaceable(names, expendable=expendable)
        require_writable_subfolders(self.root, [*names, *existing.listed])

    # Ending a run

    def _move_in(self, names: list[str]) -> None:
        """Move the files `names` and their ledger from `staged` into the output's folder.

        The earlier output's files are removed. One that the user has edited stays, with a warning,
        unless one of `names` takes its place.
        """
        self._require_replaceable(names)
        existing = self._existing
        arriving = [name for name in (*names, self.ledger_name) if (self.staged / name).exists()]
        # The file of a `FileOutput` is not moved aside, since it is replaced in one step.
        own_path = self.path.absolute()
        replaced = [name for name in names if self.root / name != own_path]
        leaving = [self.ledger_name, *replaced]
        obsolete = existing.listed.keys() - set(names) - self._shared()
        for name in sorted(obsolete):
            if existing.is_unedited(name):
                leaving.append(name)
            elif (self.root / name).exists():
                warn(
                    f"{self.root / name} was edited, so it was not deleted. It is not part of the "
                    "new output."
                )
        if self.earlier:
            publishing.flush_staged(self._work_folder)
        publishing.publish(self._work_folder, publishing.MovePlan(leaving, arriving))

    def _clean_up_after_error(self, error: BaseException) -> None:
        """Tidy the work folder after the job raised `error`, keeping what a rerun can use.

        If the files were being moved into place, that is completed. If the user's input or options
        caused the error, the work is marked so that a corrected command may reuse it without
        `--overwrite`.
        """
        publishing.finish_moves(self._work_folder)
        self._work_folder.trim()
        is_user_error = isinstance(error, TokenmillError) and not isinstance(error, TransientError)
        if is_user_error and self.shares_work:
            self._work_folder.mark_refused(self._job)

    def _clean_up_after_finished(self, finished: Job) -> None:
        """Remove the work folder when the job `finished`, which has nothing to do, is rerun.

        If the folder holds another job's unfinished work, whatever that job can resume from is
        kept. An interrupted `--overwrite` must still resume after the finished job has been rerun.
        """
        unfinished = self._work_folder.unfinished()
        if unfinished and unfinished.job and finished.differences(unfinished.job):
            self._work_folder.trim()
        else:
            self._work_folder.remove()


def _resolved_paths(paths: Iterable[str | Path]) -> set[Path]:
    """Return the set of `paths` made absolute, with all symbolic links resolved.

    The paths need not exist. This is `os.path.realpath`, made faster for many files in one folder.
    """
    resolve_folder = cache(lambda folder: Path(os.path.realpath(folder)))
    resolved = set()
    for path in paths:
        folder, name = os.path.split(path)
        if name == ".." or os.path.islink(path):
            resolved.add(Path(os.path.realpath(path)))
        else:
            resolved.add(resolve_folder(folder) / name)
    return resolved
