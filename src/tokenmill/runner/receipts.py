"""Run each task of a job only once: across workers, across kills, and from one build to the next.

1. A task's key is a hash of everything that decides its result.
2. A task writes its files in the output's `kept` folder, and then a receipt with its result and
   the checksum of each file. A run that resumes after a kill finds those receipts.
3. The driver stages the tasks' files, and points each receipt at its byte ranges in them.
4. The output's ledger keeps the receipts. A later job that has some of the same keys reads those
   byte ranges of the published files, and does not run the tasks again.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import xxhash

from tokenmill.core.atomic import link_or_copy, write_atomically
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import (
    CheckedFile,
    FileInfo,
    checked_file,
    checksum,
    hashing_threads,
    read_blocks,
)
from tokenmill.core.progress import Advance, progress
from tokenmill.core.thread_map import thread_map
from tokenmill.runner.executor import Workers, run_tasks
from tokenmill.runner.ledger import load_json, save_json
from tokenmill.runner.output import Output

Result = TypeVar("Result")


class Extent(msgspec.Struct, array_like=True):
    """A range of bytes in a file.

    Attributes:
        name: The file's path, relative to the output's folder.
        start: The offset of the first byte.
        size: The number of bytes.
        checksum: The checksum of those bytes.
    """

    name: str
    start: int
    size: int
    checksum: str


class Receipt(msgspec.Struct, Generic[Result]):
    """The proof that a task has finished.

    Attributes:
        key: The task's key.
        result: What the task returned.
        files: Where the bytes of each file that it wrote are, by that file's suffix.
    """

    key: str
    result: Result
    files: dict[str, Extent]


class Task(NamedTuple):
    """A unit of work.

    Attributes:
        key: A hash of everything that decides the result, from `Job.task_key`.
        size: The task's share of the progress bar, such as its number of input bytes.
        payload: What the work function is given. It must be picklable.
    """

    key: str
    size: int
    payload: Any


class TaskStopped(Exception):
    """Raised by a task whose input must end the run, such as a bad record under `--strict`.

    The driver raises the one from the earliest task, so the error does not depend on timing.

    Attributes:
        task: That task's index among all of the job's tasks. The driver sets it.
    """

    task = 0


class TaskFiles:
    """The files that one task writes, which differ only in their suffix.

    Attributes:
        extents: The size and checksum of each file that has been written, by its suffix.
    """

    def __init__(self, root: Path, stem: str) -> None:
        """Name the files `stem.SUFFIX`, where `stem` is relative to the output's folder `root`."""
        self._root = root
        self._stem = stem
        self.extents: dict[str, Extent] = {}

    @contextmanager
    def create(self, suffix: str) -> Iterator[CheckedFile]:
        """Yield a new binary file for the task to write, whose name ends in a dot and `suffix`.

        `suffix` is a word such as "ids". When the block ends, its name, size and checksum are
        stored in `extents[suffix]`.
        """
        name = f"{self._stem}.{suffix}"
        written: dict[str, FileInfo] = {}
        with checked_file(self._root, name, written) as file:
            yield file
        info = written[name]
        self.extents[suffix] = Extent(name, start=0, size=info.size, checksum=info.checksum)

    def path(self, suffix: str) -> Path:
        """Return the path of the task's file with this suffix."""
        return self._root / f"{self._stem}.{suffix}"


# What a job does for each task. It takes the payload, the task's files and a progress callback.
# It is pickled once for each worker, so what it caches lasts from task to task.
Work = Callable[[Any, TaskFiles, Advance], Result]


class _WorkWithReceipt(msgspec.Struct, Generic[Result]):
    """What a worker runs for each task: the job's work, and then the writing of its receipt.

    Attributes:
        work: The job's work.
        root: The output's folder.
        kept: The folder for the tasks' files, relative to `root`.
    """

    work: Work[Result]
    root: Path
    kept: str

    def __call__(self, task: Task, advance: Advance) -> Receipt[Result] | TaskStopped:
        """Run the task, and save and return a receipt with its result and its files' checksums.

        `advance` takes the task's progress. If the task raises `TaskStopped`, that is returned
        instead. Raises TokenmillError if this worker cannot see the output's folder.
        """
        if not (self.root / self.kept).is_dir():
            raise TokenmillError(
                f"A worker cannot see {self.root}. "
                "Every node must have the output's folder at the same path."
            )
        files = TaskFiles(self.root, f"{self.kept}/{task.key}")
        try:
            result = self.work(task.payload, files, advance)
        except TaskStopped as stopped:
            return stopped
        receipt = Receipt(task.key, result, files.extents)
        save_json(files.path("receipt"), receipt)
        return receipt


class _WorkWithoutFiles(msgspec.Struct, Generic[Result]):
    """What a worker runs for each task of a job that has no output, and so stores nothing."""

    work: Work[Result]

    def __call__(self, task: Task, advance: Advance) -> Receipt[Result] | TaskStopped:
        """Run the task, and return a receipt with its key and result, which is not saved.

        `advance` takes the task's progress. The task cannot create files. If it raises
        `TaskStopped`, that is returned instead.
        """
        nowhere = TaskFiles(Path(os.devnull), task.key)  # creating a file there fails
        try:
            return Receipt(task.key, self.work(task.payload, nowhere, advance), files={})
        except TaskStopped as stopped:
            return stopped


class TaskRunner(Generic[Result]):
    """Runs the tasks of one job that have no receipt yet, and stages the files of all of them.

    Attributes:
        done: The receipts of the finished tasks, by key.
        reused: The number of tasks that an earlier run had already finished.
    """

    def __init__(
        self,
        output: Output | None,
        tasks: Sequence[Task],
        result_type: Any,
        *,
        retry_if: Callable[[Result], bool] = lambda result: False,
    ) -> None:
        """Find which of `tasks` an earlier run has finished, so that they need not run again.

        A finished task left a receipt with its result and its files' checksums. Those whose files
        are intact are put in `done`, by the task's key, and `reused` counts them.

        Args:
            output: The job's output, which must be open. With None, nothing is stored or reused,
                and the tasks can have no files.
            tasks: All of the job's tasks, in input order.
            result_type: The type of a task's result, for reading receipts from JSON.
            retry_if: If this is true of an earlier run's result, its task is run again.
        """
        self._retry_if = retry_if
        self._tasks = tasks
        self._has_output = output is not None
        self.done: dict[str, Receipt[Result]] = {}
        if output is not None:
            self._output = output
            self._find_receipts(Receipt[result_type])
        self.reused = sum(1 for task in tasks if task.key in self.done)

    def _find_receipts(self, receipt_type: Any) -> None:
        """Add to `done` the finished tasks of earlier runs, if their files are intact.

        It looks in the work folder, and then in the published output. `receipt_type` is
        `Receipt[...]` with the type of a task's result, for decoding JSON.
        """
        published = self._published_receipts(receipt_type)
        self._output.kept.mkdir(exist_ok=True)

        def intact_receipt(key: str) -> Receipt[Result] | None:
            unpublished = load_json(self._output.kept / f"{key}.receipt", receipt_type)
            for receipt in (unpublished, published.get(key)):
                if receipt is None or self._retry_if(receipt.result):
                    continue
                if all(map(self._is_intact, receipt.files.values())):
                    return receipt
            return None

        saved_keys = {path.stem for path in self._output.kept.glob("*.receipt")}
        keys = {task.key for task in self._tasks} & (saved_keys | published.keys())
        for receipt in thread_map(intact_receipt, keys, hashing_threads()):
            if receipt is not None:
                self.done[receipt.key] = receipt

    def _published_receipts(self, receipt_type: Any) -> dict[str, Receipt[Result]]:
        """Return the records of finished tasks that the existing output stores, by task key.

        They are decoded as `receipt_type`. The result is empty if there is no output yet, or if
        they do not fit that type.
        """
        if self._output.earlier is None:
            return {}
        try:
            # The ledger is JSON, in which a result's integer keys have become strings.
            stored = self._output.earlier.receipts
            receipts = msgspec.convert(stored, list[receipt_type], str_keys=True)
        except msgspec.ValidationError:  # they are those of another command or revision
            return {}
        return {receipt.key: receipt for receipt in receipts}

    def _is_intact(self, extent: Extent) -> bool:
        """Return True if a byte range that a task wrote still has its checksum.

        Its file must also still exist with its original size, unless the range is empty. A machine
        that loses power can lose what it had written, and a user can edit it.
        """
        if extent.size == 0:
            return True
        # A file that has grown still has the extent, but `stage_file` would take all of it.
        earlier = self._output.earlier
        if earlier and extent.name in earlier.files:
            file_size = earlier.files[extent.name].size
        else:
            file_size = extent.size
        path = self._output.root / extent.name
        if not path.is_file() or path.stat().st_size != file_size:
            return False
        return checksum(self.read(extent)) == extent.checksum

    def pending(self) -> list[Task]:
        """Return the tasks that are not finished yet, in order.

        Of tasks with the same key, such as those for two copies of a file, only the first is
        listed.
        """
        by_key: dict[str, Task] = {}
        for task in self._tasks:
            if task.key not in self.done:
                by_key.setdefault(task.key, task)
        return list(by_key.values())

    def run(
        self,
        work: Work[Result],
        label: str,
        unit: str,
        workers: Workers,
        *,
        until: Callable[[Result], object] = lambda result: False,
        prepare: Callable[[Task], Task] = lambda task: task,
        release: Callable[[Task], None] = lambda task: None,
    ) -> None:
        """Run the unfinished tasks in parallel, with a progress bar.

        The tasks are those given to the constructor, and those with one key run only once. Nothing
        is returned. Each task's receipt, which has its result and its files, is put in `done` under
        the task's key.

        Args:
            work: Called in a worker as `work(task.payload, files, advance)`, and returns the task's
                result, which must be storable as JSON. `files.create(suffix)` opens a file of the
                task's, and `advance(amount)` reports progress. It must be picklable.
            label: The progress bar's label.
            unit: What the tasks' sizes count, such as "B" for bytes.
            workers: Where to run the tasks.
            until: If this is true of a result, return at once and leave the other tasks pending.
                Results are tested as they arrive, and those of earlier runs are not tested.
            prepare: Called in the driver shortly before each task, in order. The worker gets the
                task that it returns.
            release: Called in the driver after each task, to free what `prepare` set up. It gets
                the original task, and not the one that `prepare` returned. It is not called for
                tasks that an error or `until` cuts short.

        Raises:
            TaskStopped: That of the earliest task to raise one, once all before it have finished.
                Any other exception of `work` is raised at once.
        """
        tasks = self.pending()
        body: Callable[[Task, Advance], Receipt[Result] | TaskStopped] = _WorkWithoutFiles(work)
        if self._has_output:
            root = self._output.root
            body = _WorkWithReceipt(work, root, kept=self._output.kept.relative_to(root).as_posix())
        stopped: dict[int, TaskStopped] = {}
        with (
            progress(label, sum(task.size for task in tasks), unit) as advance,
            closing(run_tasks(body, tasks, workers, advance, prepare)) as outcomes,
        ):
            for index, outcome in outcomes:
                release(tasks[index])
                if isinstance(outcome, TaskStopped):
                    stopped[index] = outcome
                else:
                    self.done[outcome.key] = outcome
                    if until(outcome.result):
                        return
                if stopped:
                    self._raise_earliest(stopped, tasks)

    def _raise_earliest(self, stopped: dict[int, TaskStopped], tasks: list[Task]) -> None:
        """Raise the error of the earliest stopped task, unless a task before it is unfinished.

        `stopped` has one or more errors, by index in `tasks`. The error's `task` is set to the
        task's index among all the job's tasks. Waiting makes the error independent of the workers'
        timing.
        """
        earliest = min(stopped)
        if all(task.key in self.done for task in tasks[:earliest]):
            error = stopped[earliest]
            error.task = self._tasks.index(tasks[earliest])
            raise error

    def receipts(self) -> list[Receipt[Result]]:
        """Return a copy of every task's receipt, in order. All the tasks must be finished.

        The caller points the copies at the staged files, and publishes them. Tasks with the same
        key get separate copies, since their bytes end up in different places.
        """
        receipts = (self.done[task.key] for task in self._tasks)
        return [Receipt(each.key, copy.copy(each.result), dict(each.files)) for each in receipts]

    def read(self, extent: Extent) -> Iterator[bytes]:
        """Yield the bytes of an extent, in blocks."""
        # An empty extent may have no file, since an empty list of rejections is not published.
        if extent.size:
            yield from read_blocks(self._output.root / extent.name, extent.start, extent.size)

    def append(self, file: CheckedFile, name: str, blocks: Iterable[bytes]) -> Extent:
        """Write `blocks` to the end of `file`, and return their offset, size and checksum.

        `name` is the path, relative to the output's folder, that the file will be published as. It
        is only copied into the result.
        """
        start = file.info.size
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(block)
            file.write(block)
        return Extent(name, start=start, size=file.info.size - start, checksum=digest.hexdigest())

    def join(self, receipts: Iterable[Receipt[Result]], suffix: str, name: str) -> None:
        """Concatenate the tasks' files with this `suffix` into one file of the new output.

        It is written as `name` in the output's `staged` folder, in the order of `receipts`. Each
        receipt's `files[suffix]` is changed to point at its byte range in the new file.
        """
        with checked_file(self._output.staged, name, {}) as file:
            for receipt in receipts:
                blocks = self.read(receipt.files[suffix])
                receipt.files[suffix] = self.append(file, name, blocks)

    def stage_file(self, extent: Extent, name: str) -> Extent:
        """Add a task's file to the new output as `name`, by a hard link if possible.

        `extent` is the file's entry in the task's receipt, and must cover the whole file. Returns
        that entry with the new name.
        """
        if extent.size:
            link_or_copy(self._output.root / extent.name, self._output.staged / name)
        else:
            write_atomically(self._output.staged / name, b"")
        return msgspec.structs.replace(extent, name=name)
