"""`decompile score`: re-compilability and re-executability, by level of optimisation."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.asm.decompilation.intervals import Interval, interval, show_rate
from tokenmill.asm.decompilation.judge import DIALECT, Verdict, judge, require_working
from tokenmill.asm.decompilation.records import every_record, write_records
from tokenmill.asm.decompilation.sandbox import Sandbox
from tokenmill.asm.decompilation.toolchain import find_toolchain
from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import OutputFile
from tokenmill.core.progress import progress, warn
from tokenmill.core.table import count_list, table
from tokenmill.runner.executor import Workers
from tokenmill.runner.output import FileOutput

TaskKey = tuple[str, str]


class Passes(msgspec.Struct):
    """Of so many tasks, how many answers compile, and how many pass their test.

    Each interval holds the true share, from 0 to 1, with 95% confidence.
    """

    tasks: int
    compilable: int
    executable: int
    compilable_interval: Interval = (0.0, 1.0)
    executable_interval: Interval = (0.0, 1.0)


class Scored(msgspec.Struct):
    """The score for each level of optimisation and in all. `results` counts the verdicts."""

    levels: dict[str, Passes]
    total: Passes
    results: dict[str, int]
    sandboxed: bool
    compiler: str = ""
    dialect: str = ""

    def describe(self) -> str:
        rows = [
            (
                level,
                n.tasks,
                show_rate(n.compilable, n.tasks, n.compilable_interval),
                show_rate(n.executable, n.tasks, n.executable_interval),
            )
            for level, n in [*self.levels.items(), ("all", self.total)]
        ]
        heading = ("level", "tasks", "re-compilable", "re-executable")
        return (
            f"{table([heading, *rows])}\n\n{count_list(self.results)}\n"
            f"In brackets: 95% intervals. Compiler: {self.compiler}, -std={self.dialect}."
        )


def score(
    benchmark: str | Path,
    answers: str | Path,
    *,
    output: OutputFile | None = None,
    field: str = "c",
    limit: int | None = None,
    compiler: str | None = None,
    timeout: float = 10.0,
    workers: int | None = None,
    sandbox: bool = True,
    overwrite: bool = False,
) -> Scored:
    """Compile and test each answer in a sandbox, by LLM4Decompile's rules.

    Answers meet tasks by `task_id` and `type`. A task without an answer fails.

    >>> score("benchmark.json", "answers.jsonl").total.executable

    Args:
        benchmark: Records with task_id, type, c_func and c_test, as LLM4Decompile's.
        answers: The output of `decompile run`.
        output: Write each task's result to this file.
        field: The answers' field with the C.
        limit: Score only the first so many tasks.
        compiler: A name or a path. Default: the system's gcc.
        timeout: Seconds for each step of a task.
        workers: Tasks at once. Default: one for each core.
        sandbox: Without it, generated C can do whatever you can.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    require_range("--timeout", timeout, 0.01, 86400)
    cores = Workers(workers).cores
    if limit is not None:
        require_range("--limit", limit, 1)
    out = None if output is None else FileOutput(output, overwrite=overwrite)
    tasks = _read(benchmark, ("c_func", "c_test"), "Give the benchmark first, then the answers.")
    given = _read(answers, (field,), "Name the field that holds the C with --field.")
    if unknown := [key for key in given if key not in tasks]:
        raise TokenmillError(
            f"{len(unknown):,} answers match no task of {benchmark}, such as task "
            f"{' at '.join(unknown[0])}. Score them against the benchmark that they answer."
        )
    tasks = dict(list(tasks.items())[:limit])
    if missing := len(tasks.keys() - given.keys()):
        warn(
            f"{missing:,} of {len(tasks):,} tasks have no answer, and fail. "
            "If the run had a --limit, give the same here."
        )
    tools = find_toolchain(compiler, Sandbox(timeout, isolated=sandbox))
    require_working(tools)

    judge_once = cache(judge)  # A function's levels often get the same answer.

    def judge_task(key: TaskKey) -> Verdict:
        answer = given[key][field] if key in given else ""
        return judge_once(answer, tasks[key]["c_func"], tasks[key]["c_test"], tools)

    verdicts: dict[TaskKey, Verdict] = {}
    with out.open(inputs=[benchmark, answers]) if out else nullcontext():
        with ThreadPoolExecutor(cores) as pool, progress("score", len(tasks), "tasks") as advance:
            for key, verdict in zip(tasks, pool.map(judge_task, tasks), strict=True):
                verdicts[key] = verdict
                advance(1)
        if out:
            write_records(out.staged_file, _details(tasks, verdicts))
            out.publish()
    return Scored(
        levels={
            level: _passes({key: verdict for key, verdict in verdicts.items() if key[1] == level})
            for level in sorted({level for _, level in tasks})
        },
        total=_passes(verdicts),
        results=dict(Counter(verdict.result for verdict in verdicts.values()).most_common()),
        sandboxed=sandbox,
        compiler=tools.version,
        dialect=DIALECT,
    )


def _read(path: str | Path, texts: tuple[str, ...], fix: str) -> dict[TaskKey, dict[str, Any]]:
    found: dict[TaskKey, dict[str, Any]] = {}
    for record in every_record(path):
        place, fields = f"{path}, line {record.line}", {}
        for name in ("task_id", "type", *texts):
            if (spelling := record.find(name)) is None:
                raise TokenmillError(f"{place} has no {name!r} ({record.describe_fields()}). {fix}")
            value = fields[name] = record.fields[spelling]
            if name in texts and not isinstance(value, str):
                if value is not None:
                    raise TokenmillError(f"{place}: {name!r} is not text. {fix}")
                fields[name] = ""
        key = (str(fields["task_id"]).strip().removesuffix(".0"), str(fields["type"]).strip())
        if key in found:
            raise TokenmillError(f"{place} repeats task {' at '.join(key)}. Keep one of the two.")
        found[key] = fields
    if not found:
        raise TokenmillError(f"{path} holds no records. {fix}")
    return found


def _passes(verdicts: dict[TaskKey, Verdict]) -> Passes:
    functions = [task_id for task_id, _ in verdicts]
    compilable = [verdict.compilable for verdict in verdicts.values()]
    executable = [verdict.result == "passed" for verdict in verdicts.values()]
    return Passes(
        tasks=len(verdicts),
        compilable=sum(compilable),
        executable=sum(executable),
        compilable_interval=interval(compilable, functions),
        executable_interval=interval(executable, functions),
    )


def _details(
    tasks: dict[TaskKey, dict[str, Any]], verdicts: dict[TaskKey, Verdict]
) -> Iterator[dict[str, Any]]:
    for key, task in tasks.items():
        yield {"task_id": task["task_id"], "type": task["type"], **verdicts[key]._asdict()}
