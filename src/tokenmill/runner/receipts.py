"""Run each task of a job once: across workers, across kills, and from one build to the next.

A task's key is a hash of all that decides its result. When it ends, it leaves a receipt with that
result and the checksum of each file that it wrote. The output's ledger keeps the receipts, pointing
at the stretches of the published files, so a later job with some of the same keys reads those.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import xxhash

from tokenmill.core.atomic import link_or_copy, write_atomically
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import CheckedFile, FileInfo, checked_file, checksum, read_blocks
from tokenmill.core.progress import Advance, progress
from tokenmill.runner.executor import Workers, run_tasks
from tokenmill.runner.ledger import load, save
from tokenmill.runner.output import Output

Result = TypeVar("Result")


class Extent(msgspec.Struct, array_like=True):
    """A stretch of a file, which is named from the output's folder."""

    name: str
    start: int
    size: int
    checksum: str


class Receipt(msgspec.Struct, Generic[Result]):
    """Proof of a finished task. `files` has what it wrote, by suffix."""

    key: str
    result: Result
    files: dict[str, Extent]


class Task(NamedTuple):
    """A unit of work. `size` is its share of the progress; `payload` is what the work is given."""

    key: str
    size: int
    payload: Any


class TaskStopped(Exception):
    """The input of a task ends the run. `task` is the index of the first such, in input order."""

    task = 0


class TaskFiles:
    """The files of one task."""

    def __init__(self, root: Path, stem: str) -> None:
        self._root, self._stem = root, stem
        self.extents: dict[str, Extent] = {}

    @contextmanager
    def create(self, suffix: str) -> Iterator[CheckedFile]:
        name, written = f"{self._stem}.{suffix}", dict[str, FileInfo]()
        with checked_file(self._root, name, written) as file:
            yield file
        self.extents[suffix] = Extent(name, 0, written[name].size, written[name].checksum)

    def path(self, suffix: str) -> Path:
        return self._root / f"{self._stem}.{suffix}"


# It is pickled once for each worker, so what it caches lasts from task to task.
Work = Callable[[Any, TaskFiles, Advance], Result]


class _Body(msgspec.Struct, Generic[Result]):
    """What every executor runs for a task."""

    work: Work[Result]
    root: Path
    kept: str

    def __call__(self, task: Task, advance: Advance) -> Receipt[Result] | TaskStopped:
        if not (self.root / self.kept).is_dir():
            raise TokenmillError(
                f"A worker cannot see {self.root}. "
                "Every node must have the output's folder at the same path."
            )
        files = TaskFiles(self.root, f"{self.kept}/{task.key}")
        try:
            receipt = Receipt(task.key, self.work(task.payload, files, advance), files.extents)
        except TaskStopped as stopped:
            return stopped
        save(files.path("receipt"), receipt)
        return receipt


class Runner(Generic[Result]):
    """The tasks of one job, in input order. `done` has the sound receipts so far, by key."""

    def __init__(self, output: Output, tasks: Sequence[Task], result_type: Any) -> None:
        self._output, self._tasks = output, tasks
        self.done: dict[str, Receipt[Result]] = {}
        kind: Any = Receipt[result_type]
        earlier: dict[str, Receipt[Result]] = {}
        with suppress(msgspec.ValidationError):  # they are those of another command or revision
            stored = output.earlier.receipts if output.earlier else []
            earlier = {each.key: each for each in msgspec.convert(stored, list[kind])}
        output.kept.mkdir(exist_ok=True)
        for key in {task.key for task in tasks}:
            for receipt in (load(output.kept / f"{key}.receipt", kind), earlier.get(key)):
                if receipt and all(map(self._is_sound, receipt.files.values())):
                    self.done[key] = receipt
                    break
        self.reused = sum(task.key in self.done for task in tasks)

    def _is_sound(self, extent: Extent) -> bool:
        """A machine that loses power can lose what it had written, and a user can edit it."""
        if not extent.size:
            return True
        path, earlier = self._output.root / extent.name, self._output.earlier
        # A file that has grown still has the stretch, but `adopt` would take all of it.
        whole = earlier.files.get(extent.name, extent) if earlier else extent
        fits = path.is_file() and path.stat().st_size == whole.size
        return fits and checksum(self.read(extent)) == extent.checksum

    def pending(self) -> list[Task]:
        """The tasks still to do. Of those with one key, such as two copies of a file, the first."""
        firsts = {task.key: task for task in reversed(self._tasks)}
        return [t for t in self._tasks if t.key not in self.done and firsts[t.key] is t]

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
        """Do the pending tasks, or stop at the first whose result satisfies `until`.

        The driver calls `prepare` shortly before each task, in order, and `release` after it.
        """
        root, tasks = self._output.root, self.pending()
        body = _Body(work, root, self._output.kept.relative_to(root).as_posix())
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
                if stopped and all(task.key in self.done for task in tasks[: min(stopped)]):
                    first = stopped[min(stopped)]
                    first.task = self._tasks.index(tasks[min(stopped)])
                    raise first

    def receipts(self) -> list[Receipt[Result]]:
        """A receipt of its own for each task, in order, to be pointed at the published files."""
        receipts = (self.done[task.key] for task in self._tasks)
        return [Receipt(each.key, copy.copy(each.result), dict(each.files)) for each in receipts]

    def read(self, extent: Extent) -> Iterator[bytes]:
        """An empty stretch needs no file, since an empty list of faults is not published."""
        if extent.size:
            yield from read_blocks(self._output.root / extent.name, extent.start, extent.size)

    def append(self, file: CheckedFile, name: str, blocks: Iterable[bytes]) -> Extent:
        """Add to `file`, which is to be published as `name`, and say where the blocks lie in it."""
        start, digest = file.info.size, xxhash.xxh3_128()
        for block in blocks:
            digest.update(block)
            file.write(block)
        return Extent(name, start, file.info.size - start, digest.hexdigest())

    def join(self, receipts: Iterable[Receipt[Result]], suffix: str, name: str) -> None:
        """Stage `name` as the tasks' files of one suffix, end to end."""
        with checked_file(self._output.staged, name, {}) as file:
            for receipt in receipts:
                receipt.files[suffix] = self.append(file, name, self.read(receipt.files[suffix]))

    def adopt(self, extent: Extent, name: str) -> Extent:
        """Stage a task's whole file as `name`, without copying it."""
        if extent.size:
            link_or_copy(self._output.root / extent.name, self._output.staged / name)
        else:
            write_atomically(self._output.staged / name, b"")
        return msgspec.structs.replace(extent, name=name)
