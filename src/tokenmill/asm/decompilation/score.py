"""`decompile score`: pair each answer with its task, and judge it in the sandbox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, overload

from tokenmill.asm.decompilation.input_functions import is_binary
from tokenmill.asm.decompilation.records import (
    BENCHMARK_KEY_FIELDS,
    CORPUS_KEY_FIELDS,
    TaskKey,
    read_all_records,
    write_records,
)
from tokenmill.asm.decompilation.scoring.benchmark_score import BenchmarkJudge, Scored
from tokenmill.asm.decompilation.scoring.corpus_score import CorpusJudge, Matched
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFile
from tokenmill.core.progress import progress, warn
from tokenmill.runner.executor import Workers
from tokenmill.runner.file_output import FileOutput
from tokenmill.sources.guesses import Guess
from tokenmill.sources.records import Record

_SECONDS_IN_A_DAY = 86_400
_NOTHING_TO_SCORE_AGAINST = (
    "Scoring needs a benchmark's tests or the sources of `asm build`, and a binary or a listing "
    "has neither. `decompile run` itself says whether each answer compiles, and how close it comes."
)


@overload
def score(
    benchmark: str | Path,
    answers: str | Path,
    *,
    root: None = ...,
    output: str | Path | None = ...,
    field: str = ...,
    limit: int | None = ...,
    compiler: str | None = ...,
    timeout: float = ...,
    workers: int | None = ...,
    sandbox: bool = ...,
    overwrite: bool = ...,
) -> Scored: ...
@overload
def score(
    benchmark: str | Path,
    answers: str | Path,
    *,
    root: str | Path,
    output: str | Path | None = ...,
    field: str = ...,
    limit: int | None = ...,
    compiler: str | None = ...,
    timeout: float = ...,
    workers: int | None = ...,
    sandbox: bool = ...,
    overwrite: bool = ...,
) -> Matched: ...
@with_shared_help
def score(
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
    """Compile each decompiled function in a sandbox, and run its test or compare its code.

    For a benchmark, an answer passes if the task's test runs to its end. For the records of `asm
    build`, the answer replaces the original function in a copy of that function's source file. The
    answer passes if it compiles to the same instructions as the original. A task without an answer
    fails.

    >>> score("benchmark.json", "answers.jsonl").total.executable
    >>> score("held-out.jsonl", "answers.jsonl", root="newlib").total.same

    Args:
        benchmark: A benchmark in LLM4Decompile's format, with the fields task_id, type, c_func and
            c_test, or the records of `asm build`.
        answers: The output of `decompile run`.
        root: For the records of `asm build`: the folder that it compiled.
        output: Write each task's result to this file.
        field: The field of `answers` that contains the C.
        limit: Score only the first N tasks.
        compiler: The compiler's name or path. Default: the system's gcc for a benchmark, and
            otherwise the compiler that the records name.
        timeout: The time limit for each compilation and each test run, in seconds.
        workers: The number of tasks to score in parallel. Default: one for each core.
        sandbox: Compile and run the generated C in a sandbox, which is the default. Without the
            sandbox, it runs with your permissions.
    """
    require_range("--timeout", timeout, 0.01, _SECONDS_IN_A_DAY)
    threads = Workers(workers).cores
    if limit is not None:
        require_range("--limit", limit, 1)
    out = None if output is None else FileOutput(output, overwrite=overwrite)

    key_fields: tuple[str, ...]
    text_fields: tuple[str, ...]
    if root is None:
        key_fields = BENCHMARK_KEY_FIELDS
        text_fields = ("c_func", "c_test")
        fix = "Give the benchmark first, then the answers. Records of `asm build` need --root."
    else:
        key_fields = CORPUS_KEY_FIELDS
        text_fields = ("asm",)
        fix = "Give the records of `asm build` first, then the answers. A benchmark has no --root."
    for path in (benchmark, answers):
        _refuse_binary_or_c_file(path)
    guesses: set[Guess] = set()
    tasks = _read_by_key(benchmark, key_fields, text_fields, fix, guesses)
    answer_fix = (
        f"Each answer needs its task's {' and '.join(key_fields)}. Name the field that holds the C "
        "with --field."
    )
    answer_records = _read_by_key(answers, key_fields, (field,), answer_fix, guesses)
    c_by_key = {key: record[field] for key, record in answer_records.items()}
    if unknown := [key for key in c_by_key if key not in tasks]:
        raise TokenmillError(
            f"{len(unknown):,} answers match no task of {benchmark}, such as task "
            f"{_describe_key(unknown[0])}. Score them against the benchmark that they answer."
        )
    tasks = dict(list(tasks.items())[:limit])

    answer_sandbox = Sandbox(timeout, isolated=sandbox)
    judge: BenchmarkJudge | CorpusJudge
    if root is None:
        judge = BenchmarkJudge(tasks, compiler, answer_sandbox)
    else:
        judge = CorpusJudge(tasks, Path(root), compiler, answer_sandbox)
    keys = judge.task_keys()
    if missing := sum(key not in c_by_key for key in keys):
        warn(
            f"{missing:,} of {len(keys):,} tasks have no answer, and fail. "
            "If the run had a --limit, give the same here."
        )

    with out.open(inputs=[benchmark, answers, *judge.source_files]) if out else nullcontext():
        verdicts = _judge_all(judge, {key: c_by_key.get(key, "") for key in keys}, threads)
        if out:
            results = (
                {name: task[name] for name in key_fields} | verdicts[key]._asdict()
                for key, task in tasks.items()
                if key in verdicts
            )
            write_records(out.staged_file, results)
            out.publish()
    summary = judge.summarize(verdicts)
    summary.guesses = sorted(guesses)
    return summary


def _refuse_binary_or_c_file(path: str | Path) -> None:
    """Raise a TokenmillError if `path` is the binary input or the C output of `decompile run`.

    A binary is recognized by its first bytes, and C by the suffix `.c`.
    """
    if is_binary(Path(path)):
        raise TokenmillError(f"{path} is compiled code. {_NOTHING_TO_SCORE_AGAINST}")
    if Path(path).suffix == ".c":
        raise TokenmillError(
            f"{path} is C, and scoring needs records that name their tasks. Give a benchmark or "
            "the records of `asm build`, and then answers from `decompile run -o answers.jsonl`."
        )


def _judge_all(
    judge: BenchmarkJudge | CorpusJudge, c_by_key: dict[TaskKey, str], threads: int
) -> dict[TaskKey, Any]:
    """Compile and check the C that a model wrote for each task, and map each key to its verdict.

    `threads` tasks run at once, with a progress bar. A verdict is a named tuple with `result` and
    `detail`: an `ExecutionVerdict` for a benchmark, or a `RecompilationVerdict` for a corpus.
    """
    verdicts = {}
    with ThreadPoolExecutor(threads) as pool, progress("score", len(c_by_key), "tasks") as advance:
        results = pool.map(judge.judge, c_by_key.keys(), c_by_key.values())
        for key, verdict in zip(c_by_key, results, strict=True):
            verdicts[key] = verdict
            advance(1)
    return verdicts


def _read_by_key(
    path: str | Path,
    key_fields: tuple[str, ...],
    text_fields: tuple[str, ...],
    fix: str,
    guesses: set[Guess],
) -> dict[TaskKey, dict[str, Any]]:
    """Read a file of tasks or answers, and map each record's key to all of its fields.

    The key is the values of the `key_fields`, as text without surrounding whitespace. A benchmark's
    task id `7.0` counts as `7`. Each of the `text_fields` must be text or null, which becomes "".
    What reading has to guess is added to `guesses`.

    Raises:
        TokenmillError: A key is repeated. Or the file is empty, or a field is missing or not text,
            in which case the message ends with the advice `fix`.
    """
    records: dict[TaskKey, dict[str, Any]] = {}
    for record in read_all_records(path, guesses):
        location = f"{path}, line {record.line}"
        fields = _checked_fields(record, key_fields, text_fields, location, fix)
        key = tuple(str(fields[name]).strip() for name in key_fields)
        if key_fields == BENCHMARK_KEY_FIELDS:
            task_id, level = key
            key = (task_id.removesuffix(".0"), level)  # Some tools write every number as a float.
        if key in records:
            raise TokenmillError(
                f"{location} repeats task {_describe_key(key)}. Keep one of the two."
            )
        records[key] = fields
    if not records:
        raise TokenmillError(f"{path} holds no records. {fix}")
    return records


def _checked_fields(
    record: Record,
    key_fields: tuple[str, ...],
    text_fields: tuple[str, ...],
    location: str,
    fix: str,
) -> dict[str, Any]:
    """Return a copy of a record's fields, after checking that it has the required ones.

    The record may have the `key_fields` and `text_fields` in another letter case, and the copy also
    has them under these exact names. A null text becomes "", as does the `c` of a record with
    `no_c`.

    Raises:
        TokenmillError: One is missing, or a text field is not text. The message starts with the
            record's `location`, and ends with advice, which is usually `fix`.
    """
    fields = dict(record.fields)
    for name in (*key_fields, *text_fields):
        own_name = record.find(name)
        # A corpus may stand for its own answers, and some of its records have no C.
        may_be_absent = name == "c" and "no_c" in fields
        if own_name is None and not may_be_absent:
            advice = _advice_for_missing_key(record, fix) if name in key_fields else fix
            raise TokenmillError(
                f"{location} has no {name!r} ({record.describe_fields()}). {advice}"
            )
        value = record.fields.get(own_name or name)
        if name in text_fields:
            if value is None:
                value = ""
            elif not isinstance(value, str):
                raise TokenmillError(f"{location}: {name!r} is not text. {fix}")
        fields[name] = value
    return fields


def _advice_for_missing_key(record: Record, fix: str) -> str:
    """Return the advice for a task or an answer that lacks a field which identifies the task.

    That is `fix`, unless the record is an answer to a binary or to another kind of task.
    """
    if record.find("ending") is None:  # Only `decompile run` writes this field.
        return fix
    if record.find("task_id"):
        return "It answers a benchmark. Give that first, then the answers, and no --root."
    if record.find("source_file"):
        return "It answers the records of `asm build`. Give those first, and their --root."
    return f"It answers a binary or a listing. {_NOTHING_TO_SCORE_AGAINST}"


def _describe_key(key: TaskKey) -> str:
    """Return a task's name for a message: `7 at O2`, or `main of a.c at O2`."""
    return f"{' of '.join(key[:-1])} at {key[-1]}"
