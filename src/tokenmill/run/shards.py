"""Take every shard through a job's work, once: the task body, its receipt and resume."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.atomic import atomic_file
from tokenmill.checksums import FileInfo
from tokenmill.errors import TokenmillError
from tokenmill.progress import Advance, log, progress, warn
from tokenmill.records import EngineReport, RecordCounts, Rejection
from tokenmill.run.executor import ExecutorChoice, run_tasks
from tokenmill.run.workspace import Workspace
from tokenmill.sources.files import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.plan import Shard, plan_shards
from tokenmill.sources.reader import RunEnded, ShardReader
from tokenmill.sources.rules import strict_error
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.cuts import cuts_cleanly
from tokenmill.tokenizer.engines import FAST_ENGINE


class ShardOutput(msgspec.Struct):
    """`files` are named from the output folder. Over shards, `counters` add and `peaks` don't."""

    files: dict[str, FileInfo]
    counters: dict[str, int]
    peaks: dict[str, int] = {}


# Given the tokenizer, the shard's records, its number and the folder to write in.
# It is pickled once for each worker.
Work = Callable[[Tokenizer, ShardReader, int, Path], ShardOutput]


class Receipt(msgspec.Struct):
    """Proof of a finished shard. Its lines count from the shard's start."""

    shard: Shard
    output: ShardOutput
    counts: RecordCounts
    lines: int
    engine: EngineReport
    examples: list[Rejection]
    rejections: FileInfo


class _Task(NamedTuple):
    number: int
    shard: Shard
    files: dict[int, InputFile]


class _Ended(NamedTuple):
    """A record stopped the shard. The driver works out its line, from the shards before it."""

    rejection: Rejection
    by_strict: bool


class Processed(msgspec.Struct):
    shards: list[Shard]
    receipts: list[Receipt]
    workspace: Workspace
    resumed: int

    def lines_before(self) -> list[int]:
        before = [0]
        for shard, receipt in zip(self.shards[1:], self.receipts, strict=False):
            before.append(before[-1] + receipt.lines if shard[0].start else 0)
        return before

    def counts(self) -> RecordCounts:
        return RecordCounts.total(receipt.counts for receipt in self.receipts)

    def counters(self) -> dict[str, int]:
        totals = Counter[str]()
        for receipt in self.receipts:
            totals.update(receipt.output.counters)
            for name, peak in receipt.output.peaks.items():
                totals[name] = max(totals[name], peak)
        return dict(sorted(totals.items()))

    def engine(self) -> EngineReport:
        total = EngineReport.total([receipt.engine for receipt in self.receipts])
        return msgspec.structs.replace(total, fault=self.workspace.load(_FAULT_FILE, str))

    def examples(self) -> list[Rejection]:
        """The first rejection for each reason, the very first one first."""
        first: dict[str, Rejection] = {}
        for receipt, before in zip(self.receipts, self.lines_before(), strict=True):
            for example in receipt.examples:
                first.setdefault(example.reason, _moved(example, before))
        return list(first.values())

    def write_rejections(self, write: Callable[[bytes], object]) -> None:
        """Give every rejection as a line of JSON, in input order."""
        decode = msgspec.json.Decoder(Rejection).decode
        for number, before in enumerate(self.lines_before()):
            with _rejections_file(self.workspace, number).open("rb") as lines:
                for line in lines:
                    write(msgspec.json.encode(_moved(decode(line), before)) + b"\n")


_FAULT_FILE = "engine-fault.json"


def _moved(rejection: Rejection, lines: int) -> Rejection:
    return msgspec.structs.replace(rejection, line=rejection.line + lines)


def _rejections_file(workspace: Workspace, number: int) -> Path:
    return workspace.folder / f"{number:05d}.rejected"


class _Body(msgspec.Struct):
    """What every executor runs for a shard."""

    work: Work
    tokenizer: Tokenizer
    reading: ReadOptions
    parse_special: bool
    strict: bool
    workspace: Workspace
    folder: Path

    def __call__(self, task: _Task, advance: Advance) -> Receipt | _Ended:
        if not self.workspace.folder.is_dir():
            raise TokenmillError(
                f"A worker cannot see {self.workspace.folder}. "
                "Every node must have the output's folder at the same path."
            )
        examples: dict[str, Rejection] = {}
        listing = _rejections_file(self.workspace, task.number)

        def note(rejection: Rejection) -> None:
            examples.setdefault(rejection.reason, rejection)
            if self.strict:
                raise RunEnded(rejection)
            rejections.write(msgspec.json.encode(rejection) + b"\n")

        can_cut = partial(cuts_cleanly, self.tokenizer, self.parse_special)
        reader = ShardReader(
            task.shard,
            task.files,
            self.reading,
            on_rejection=note,
            advance=advance,
            can_cut=can_cut,
        )
        self.tokenizer.take_report()
        try:
            with atomic_file(listing) as rejections:
                output = self.work(self.tokenizer, reader, task.number, self.folder)
        except RunEnded as ended:
            return _Ended(ended.rejection, by_strict=self.strict and bool(examples))
        engine, listed = self.tokenizer.take_report(), FileInfo.of(listing)
        receipt = Receipt(
            task.shard, output, reader.counts, reader.lines, engine, [*examples.values()], listed
        )
        self.workspace.save(f"{task.number:05d}.receipt", receipt)
        return receipt


def process_shards(
    work: Work,
    tokenizer: Tokenizer,
    files: list[InputFile],
    reading: ReadOptions,
    workspace: Workspace,
    folder: Path,
    *,
    label: str,
    parse_special: bool = False,
    strict: bool = False,
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    shards: list[Shard] | None = None,
) -> Processed:
    """Do the shards that have no sound receipt. If the fast engine is caught out, redo its work."""
    plan = shards or plan_shards(files, reading)
    folder = folder.absolute()
    done: dict[int, Receipt] = {}
    for number, shard in enumerate(plan):
        # Another version of tokenmill may have planned other shards.
        if (receipt := _sound_receipt(workspace, folder, number)) and receipt.shard == shard:
            done[number] = receipt
    if resumed := len(done):
        log.info("Resuming: %d of %d shards are finished.", resumed, len(plan))

    def caught_out() -> bool:
        """Record a new fault, and forget what the fast engine did."""
        faults = (receipt.engine.fault for receipt in done.values())
        if not (fault := workspace.load(_FAULT_FILE, str) or next(filter(None, faults), None)):
            return False
        warn(f"{fault}. The reference engine does all of the work instead, which is slower.")
        workspace.save(_FAULT_FILE, fault)
        for number in [n for n, receipt in done.items() if receipt.engine.name == FAST_ENGINE]:
            del done[number]
        return True

    def run_pending(tokenizer: Tokenizer, *, stop_at_fault: bool) -> None:
        body = _Body(work, tokenizer, reading, parse_special, strict, workspace, folder)
        tasks = [
            _Task(number, shard, {part.file: files[part.file] for part in shard})
            for number, shard in enumerate(plan)
            if number not in done
        ]
        ended: dict[int, _Ended] = {}
        with (
            progress(label, sum(part.size for task in tasks for part in task.shard)) as advance,
            closing(
                run_tasks(
                    body,
                    tasks,
                    workers=workers,
                    executor=executor,
                    on_progress=advance,
                    preload=partial(tokenizer.encode, "", parse_special=parse_special),
                )
            ) as results,
        ):
            for index, result in results:
                if isinstance(result, _Ended):
                    ended[tasks[index].number] = result
                else:
                    done[tasks[index].number] = result
                    if result.engine.fault and stop_at_fault:
                        return
                if ended and all(number in done for number in range(min(ended))):
                    earlier = [done[number] for number in range(min(ended))]
                    before = Processed(plan, earlier, workspace, resumed).lines_before()[-1]
                    rejection, by_strict = ended[min(ended)]
                    rejection = _moved(rejection, before)
                    raise strict_error(rejection) if by_strict else TokenmillError(str(rejection))

    if not (faulty := caught_out()):
        run_pending(tokenizer, stop_at_fault=True)
    if faulty or caught_out():
        run_pending(Tokenizer.load(tokenizer, "reference"), stop_at_fault=False)
    return Processed(plan, [done[number] for number in range(len(plan))], workspace, resumed)


def _sound_receipt(workspace: Workspace, folder: Path, number: int) -> Receipt | None:
    """Files are checked, because a machine that loses power can lose what it had written."""
    receipt = workspace.load(f"{number:05d}.receipt", Receipt)
    if receipt is None or receipt.rejections.damage(_rejections_file(workspace, number)):
        return None
    damaged = any(info.damage(folder / name) for name, info in receipt.output.files.items())
    return None if damaged else receipt
