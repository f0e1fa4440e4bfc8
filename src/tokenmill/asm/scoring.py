"""`decompile score`: re-compilability and re-executability, by level of optimisation."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.asm.answers import every_record, require_free, write_answers
from tokenmill.asm.judge import Verdict, judge, require_working
from tokenmill.asm.sandbox import Sandbox
from tokenmill.errors import TokenmillError, require_range
from tokenmill.progress import progress, warn
from tokenmill.run.executor import check_executor, usable_cores

TaskKey = tuple[str, str]


class Tally(msgspec.Struct):
    tasks: int
    compilable: int
    executable: int


class Scored(msgspec.Struct):
    levels: dict[str, Tally]
    total: Tally
    results: dict[str, int]
    sandboxed: bool


def score(
    benchmark: str | Path,
    answers: str | Path,
    *,
    output: str | Path | None = None,
    field: str = "c",
    limit: int | None = None,
    timeout: float = 10.0,
    workers: int | None = None,
    sandbox: bool = True,
    overwrite: bool = False,
) -> Scored:
    """Compile each answer and run it against its task's test, by LLM4Decompile's rules.

    Answers meet tasks by `task_id` and `type`, and hold their C in `field`. A task without an
    answer fails. `limit` scores only the first tasks. `output` receives each task's result.
    """
    require_range("--timeout", timeout, 0.01, 86400)
    check_executor(workers, "local")
    if limit is not None:
        require_range("--limit", limit, 1)
    require_free(output, overwrite, benchmark, answers)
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
    box = Sandbox(timeout, isolated=sandbox)
    require_working(box)

    def judge_task(key: TaskKey) -> Verdict:
        answer = given[key][field] if key in given else ""
        return judge(answer, tasks[key]["c_func"], tasks[key]["c_test"], box)

    verdicts: dict[TaskKey, Verdict] = {}
    with (
        ThreadPoolExecutor(workers or usable_cores()) as pool,
        progress("score", len(tasks), "tasks") as advance,
    ):
        for key, verdict in zip(tasks, pool.map(judge_task, tasks), strict=True):
            verdicts[key] = verdict
            advance(1)
    if output is not None:
        write_answers(Path(output), _details(tasks, verdicts))
    return Scored(
        levels={
            level: _tally([verdict for key, verdict in verdicts.items() if key[1] == level])
            for level in sorted({level for _, level in tasks})
        },
        total=_tally(list(verdicts.values())),
        results=dict(Counter(verdict.result for verdict in verdicts.values()).most_common()),
        sandboxed=sandbox,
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


def _tally(verdicts: list[Verdict]) -> Tally:
    return Tally(
        tasks=len(verdicts),
        compilable=sum(verdict.compilable for verdict in verdicts),
        executable=sum(verdict.result == "passed" for verdict in verdicts),
    )


def _details(
    tasks: dict[TaskKey, dict[str, Any]], verdicts: dict[TaskKey, Verdict]
) -> Iterator[dict[str, Any]]:
    for key, task in tasks.items():
        yield {"task_id": task["task_id"], "type": task["type"], **verdicts[key]._asdict()}
