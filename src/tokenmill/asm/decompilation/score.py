"""`decompile score`: meet answers with their tasks, and judge each in the sandbox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, overload

from tokenmill.asm.decompilation.benchmark_score import BenchmarkJudge, Scored
from tokenmill.asm.decompilation.corpus_score import CorpusJudge, Matched
from tokenmill.asm.decompilation.records import Key, every_record, write_records
from tokenmill.asm.decompilation.sandbox import Sandbox
from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import Flag, OutputFile
from tokenmill.core.progress import progress, warn
from tokenmill.runner.executor import Workers
from tokenmill.runner.output import FileOutput

_TASK, _FUNCTION = ("task_id", "type"), ("name", "source_file", "opt")


@overload
def score(
    benchmark: str | Path, answers: str | Path, *, root: None = None, **options: Any
) -> Scored: ...
@overload
def score(
    benchmark: str | Path, answers: str | Path, *, root: str | Path, **options: Any
) -> Matched: ...
def score(  # type: ignore[misc]
    benchmark: str | Path,
    answers: str | Path,
    *,
    root: Annotated[str | Path | None, Flag("DIR")] = None,
    output: OutputFile | None = None,
    field: str = "c",
    limit: int | None = None,
    compiler: str | None = None,
    timeout: float = 10.0,
    workers: int | None = None,
    sandbox: bool = True,
    overwrite: bool = False,
) -> Scored | Matched:
    """Compile each answer in a sandbox, and run its test or compare its instructions.

    An answer to a benchmark passes if the task's test runs to its end. One to an `asm build` record
    is compiled in its function's place under `root`. A task without an answer fails.

    >>> score("benchmark.json", "answers.jsonl").total.executable
    >>> score("held-out.jsonl", "answers.jsonl", root="newlib").total.same

    Args:
        benchmark: Records with task_id, type, c_func and c_test, as LLM4Decompile's, or those of
            `asm build`.
        answers: The output of `decompile run`.
        root: For the records of `asm build`: the folder that it compiled.
        output: Write each task's result to this file.
        field: The answers' field with the C.
        limit: Score only the first so many tasks.
        compiler: A name or a path. Default: the system's gcc, or the one that the records name.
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
    names: tuple[str, ...]
    texts: tuple[str, ...]
    if root is None:
        names, texts = _TASK, ("c_func", "c_test")
        fix = "Give the benchmark first, then the answers. Records of `asm build` need --root."
    else:
        names, texts = _FUNCTION, ("asm",)
        fix = "Give the records of `asm build` first, then the answers. A benchmark has no --root."
    tasks = _read(benchmark, names, texts, fix)
    given = _read(answers, names, (field,), "Name the field that holds the C with --field.")
    if unknown := [key for key in given if key not in tasks]:
        raise TokenmillError(
            f"{len(unknown):,} answers match no task of {benchmark}, such as task "
            f"{_shown(unknown[0])}. Score them against the benchmark that they answer."
        )
    tasks, box = dict(list(tasks.items())[:limit]), Sandbox(timeout, isolated=sandbox)
    judge = (
        BenchmarkJudge(tasks, compiler, box)
        if root is None
        else CorpusJudge(tasks, Path(root), compiler, box)
    )
    keys = judge.order()
    if missing := sum(key not in given for key in keys):
        warn(
            f"{missing:,} of {len(keys):,} tasks have no answer, and fail. "
            "If the run had a --limit, give the same here."
        )
    verdicts: dict[Key, Any] = {}
    with out.open(inputs=[benchmark, answers, *judge.files]) if out else nullcontext():
        with ThreadPoolExecutor(cores) as pool, progress("score", len(keys), "tasks") as advance:
            judged = pool.map(judge.judge, keys, (given.get(k, {}).get(field, "") for k in keys))
            for key, verdict in zip(keys, judged, strict=True):
                verdicts[key] = verdict
                advance(1)
        if out:
            details = (
                {name: task[name] for name in names} | verdicts[key]._asdict()
                for key, task in tasks.items()
                if key in verdicts
            )
            write_records(out.staged_file, details)
            out.publish()
    return judge.summary(verdicts)


def _read(
    path: str | Path, names: tuple[str, ...], texts: tuple[str, ...], fix: str
) -> dict[Key, dict[str, Any]]:
    """Each record by the values of its fields `names`."""
    found: dict[Key, dict[str, Any]] = {}
    for record in every_record(path):
        place, fields = f"{path}, line {record.line}", dict(record.fields)
        for name in (*names, *texts):
            spelling = record.find(name)
            # A corpus may stand for its own answers, and some of its records have no C.
            if spelling is None and not (name == "c" and "no_c" in fields):
                raise TokenmillError(f"{place} has no {name!r} ({record.describe_fields()}). {fix}")
            value = fields[name] = record.fields.get(spelling or name)
            if name in texts and not isinstance(value, str):
                if value is not None:
                    raise TokenmillError(f"{place}: {name!r} is not text. {fix}")
                fields[name] = ""
        key = tuple(str(fields[name]).strip() for name in names)
        if names == _TASK:  # Some tools write every number as a float.
            key = key[0].removesuffix(".0"), key[1]
        if key in found:
            raise TokenmillError(f"{place} repeats task {_shown(key)}. Keep one of the two.")
        found[key] = fields
    if not found:
        raise TokenmillError(f"{path} holds no records. {fix}")
    return found


def _shown(key: Key) -> str:
    return f"{' of '.join(key[:-1])} at {key[-1]}"
