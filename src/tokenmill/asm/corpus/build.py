"""`asm build`: compile a folder of C into a corpus of listings, with one task for each C file."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.asm.corpus.build_summary import BuildSummary, CompileFailure
from tokenmill.asm.corpus.compile_commands import database_flags, find_database
from tokenmill.asm.corpus.compiler import ALL_LEVELS, DEFAULT_LEVELS, Compiler
from tokenmill.asm.corpus.flags import parse_cflags, warn_of_intel_syntax
from tokenmill.asm.corpus.function_records import FunctionRecord, compile_to_records
from tokenmill.asm.corpus.names import printable_name
from tokenmill.asm.corpus.programs import TIMED_OUT, program_version
from tokenmill.asm.corpus.source_tree import ScannedCFile, find_c_files, scan_c_files
from tokenmill.core.counters import Counters
from tokenmill.core.errors import RecordError, TokenmillError, require_choice, require_range
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OptionGroup, OutputFile
from tokenmill.core.progress import Advance
from tokenmill.listings.forms import FORMS, Form
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.runner.file_output import FileOutput
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import Ledger
from tokenmill.runner.receipts import Task, TaskFiles, TaskRunner

_FAILURES_IN_SUMMARY = 20
_SECONDS_IN_A_DAY = 86_400
# Every line of a listing is an instruction, except headings (`<f>:`) and labels (`.L1:`).
_INSTRUCTION_START = re.compile(r"^[^<.\n]", re.MULTILINE)


class CompileOptions(OptionGroup, frozen=True):
    """The options of `asm build` that decide the records of every C file.

    `only` and `compile_commands` are in the job's identity through its inputs instead: the first
    decides which files are inputs, and each input's version covers its flags from the second. A
    change to either then leaves the other files' results valid.

    Attributes:
        cflags: The words of `--cflags`, with their paths resolved.
        opt: The optimization levels, sorted.
        func0: Whether each function is renamed to `func0`.
        listing: The form of the listings.
        comments: Whether the C keeps its comments.
        timeout: The seconds after which a compilation counts as failed.
        compiler: The compiler's name, its version, and the version of objdump.
    """

    cflags: list[str]
    opt: list[str]
    func0: bool
    listing: Form
    comments: bool
    timeout: float
    compiler: tuple[str, str, str]

    @classmethod
    def of(cls, compiler: Compiler) -> "CompileOptions":
        """Return the settings of `compiler` and its tools' versions, as a job stores them.

        This runs `objdump --version`.
        """
        objdump_version = program_version(compiler.objdump)
        return cls(
            cflags=[printable_name(flag) for flag in compiler.flags],
            opt=compiler.levels,
            func0=compiler.func0,
            listing=compiler.form,
            comments=compiler.comments,
            timeout=compiler.timeout,
            compiler=(printable_name(compiler.program), compiler.version, objdump_version),
        )


class _CompileCounters(Counters):
    """Counts for one C file or for all. `BuildSummary` explains the fields."""

    without_functions: int = 0
    records: int = 0
    records_with_c: int = 0
    records_that_inline: int = 0
    instructions: int = 0


class _CFileResult(msgspec.Struct):
    """The result of one C file's task, which its receipt stores.

    Attributes:
        counters: What the file gave.
        without_c: The number of its records that have no C, for each reason.
        failure: Why the file gave no records, if it failed.
    """

    counters: _CompileCounters = msgspec.field(name="found")
    without_c: dict[str, int]
    failure: CompileFailure | None = None

    def timed_out(self) -> bool:
        """Return True if the file failed for lack of time, which a busy machine can cause."""
        return self.failure is not None and self.failure.reason == TIMED_OUT


class _CorpusOutput(FileOutput):
    """The corpus's file. It does not count as finished while a C file has timed out."""

    def _work_to_retry(self, ledger: Ledger) -> str | None:
        timed_out = msgspec.convert(ledger.result, BuildSummary).timed_out
        return f"{timed_out:,} file(s) timed out" if timed_out else None


class _CompileCFile(msgspec.Struct):
    """The work of one task. It is a struct so that it can be pickled for the workers."""

    compiler: Compiler
    root: Path

    def __call__(self, c_file: ScannedCFile, files: TaskFiles, advance: Advance) -> _CFileResult:
        """Compile `c_file`, write its records to the task's file `records`, and count them.

        A file that does not compile, or that times out, raises nothing: it gives no records, and a
        result with a `failure`. A source file that has changed since the scan does raise an error.

        The result has only counts, not the records. `advance(1)` reports the file as done.
        """
        compiler = self.compiler.with_flags(c_file.flags)
        records: list[FunctionRecord] = []
        failure = None
        try:
            records = compile_to_records(compiler, self.root, c_file.name)
        except RecordError as error:
            failure = CompileFailure(printable_name(c_file.name), error.reason, error.detail)
        c_file.require_unchanged()
        with files.create("records") as file:
            file.write(_as_json_lines(records))
        advance(1)

        counters = _CompileCounters(records=len(records))
        if not records and not failure:
            counters.without_functions = 1
        for record in records:
            counters.instructions += len(_INSTRUCTION_START.findall(record.asm))
            if record.c is not None:
                counters.records_with_c += 1
            if record.c and record.inlines:
                counters.records_that_inline += 1
        without_c = Counter(record.no_c for record in records if record.no_c)
        return _CFileResult(counters, dict(without_c), failure)


@with_shared_help
def build(
    root: str | Path,
    output: OutputFile,
    *,
    cflags: Annotated[str, Flag("FLAGS")] = "",
    compile_commands: Annotated[str | Path | None, Flag("FILE")] = None,
    compiler: str = "gcc",
    opt: Annotated[Sequence[str] | None, Flag("LEVELS")] = None,
    only: Annotated[Sequence[str] | None, Flag("GLOB")] = None,
    func0: bool = False,
    listing: Form = "raw",
    comments: bool = True,
    timeout: float = 60,
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> BuildSummary:
    """Compile and disassemble a folder of C, to make pairs of assembly and source.

    It writes a JSON line for each function at each optimization level. Running it again with the
    same arguments resumes an interrupted run, and retries files that timed out. With `overwrite`, a
    file is compiled again only if it, or something that it includes, has changed.

    >>> build("newlib", "asm.jsonl", cflags="-I libc/include", func0=True).records

    Args:
        root: A folder with C files, at any depth.
        output: The file to write.
        cflags: Flags for the compiler. Include folders may be relative to `root`.
        compile_commands: A compile_commands.json with each file's flags, or `none` to use no such
            file. Default: the one in `root` or in its `build` folder, if there is one.
        compiler: gcc, clang, a cross compiler or a path.
        opt: Optimization levels. Default: O0,O1,O2,O3.
        only: Compile only the files or folders under `root` that match these patterns.
        func0: Rename each function to func0, in both its assembly and its C, as LLM4Decompile's
            benchmark does.
        listing: The form of the assembly. `raw` has objdump's addresses. `labelled` has labels
            instead, and also lists the constants that the function reads.
        comments: Keep the comments in the C, which is the default. A model cannot infer comments
            from assembly.
        timeout: The time limit for one compilation, in seconds.
    """
    out = _CorpusOutput(output, overwrite=overwrite)
    pool = Workers(workers, executor)
    root = Path(root).resolve()
    if not root.is_dir():
        raise TokenmillError(f"{root} is not a folder. Give the folder that holds the C files.")
    require_choice("--listing", listing, FORMS)
    require_range("--timeout", timeout, 0.001, _SECONDS_IN_A_DAY)
    c_compiler = Compiler.find(
        compiler,
        flags=parse_cflags(cflags, root),
        levels=_parse_levels(opt),
        func0=func0,
        timeout=timeout,
        form=listing,
        comments=comments,
    )
    c_compiler.require_working(root)

    if isinstance(only, str):
        only = [only]
    names = find_c_files(root, only or [])
    database = find_database(compile_commands, root)
    flags_from_database = database_flags(database, root, names) if database else {}
    flags_by_name = {name: flags_from_database.get(name, []) + c_compiler.flags for name in names}
    warn_of_intel_syntax([flag for flags in flags_by_name.values() for flag in flags])
    c_files = scan_c_files(root, flags_by_name, c_compiler, pool.cores)

    options = CompileOptions.of(c_compiler)
    job = Job.of("asm build", options, inputs=[c_file.as_job_input() for c_file in c_files])
    paths_read: list[str | Path] = [*{path for c_file in c_files for path in c_file.stamps}]
    if database:
        paths_read.append(database)
    with out.open(job, paths_read):
        if out.finished:
            return _summary_of_finished_run(out, out.finished.result)
        tasks = [
            Task(job.task_key(options, c_file.as_job_input()), 1, c_file) for c_file in c_files
        ]
        runner = TaskRunner[_CFileResult](out, tasks, _CFileResult, retry_if=_CFileResult.timed_out)
        runner.run(_CompileCFile(c_compiler, root), "Compiling", "files", pool)
        for c_file in c_files:
            c_file.require_unchanged()

        receipts = runner.receipts()
        results = [receipt.result for receipt in receipts]
        failures = [result.failure for result in results if result.failure]
        if not any(result.counters.records for result in results):
            raise _no_functions_error(out, failures, len(c_files))
        if failures:
            (out.staged / _failures_name(out)).write_bytes(_as_json_lines(failures))
        runner.join(receipts, "records", out.path.name)

        summary = _summarize(out, results, files_resumed=runner.reused)
        if database:
            summary.compile_commands = printable_name(str(database))
            summary.files_in_database = len(flags_from_database)
        out.publish(summary, receipts)
    return summary


def _parse_levels(opt: Sequence[str] | None) -> list[str]:
    """Return the distinct optimization levels in `opt`, sorted. None or [] gives O0 to O3.

    An item may hold several levels, separated by commas. `O2`, `-O2`, `o2` and `2` all give `O2`. A
    level other than these four and `Os` raises a TokenmillError.
    """
    text = opt if isinstance(opt, str) else ",".join(opt or DEFAULT_LEVELS)
    levels = {"O" + word.strip().lstrip("-Oo") for word in text.split(",")}
    for level in levels:
        require_choice("--opt", level, ALL_LEVELS)
    return sorted(levels)


def _summarize(out: FileOutput, results: list[_CFileResult], files_resumed: int) -> BuildSummary:
    """Add up the results of compiling each C file into the summary of `asm build`.

    `files_resumed` is how many of the results came from an earlier run. `out` only supplies the
    paths that the summary names: nothing is written.
    """
    counters = _CompileCounters.total(result.counters for result in results)
    failures = [result.failure for result in results if result.failure]
    without_c = Counter[str]()
    for result in results:
        without_c.update(result.without_c)
    return BuildSummary(
        output=str(out.path),
        files=len(results),
        compiled=len(results) - len(failures),
        failed=len(failures),
        without_functions=counters.without_functions,
        records=counters.records,
        records_with_c=counters.records_with_c,
        instructions=counters.instructions,
        failures=failures[:_FAILURES_IN_SUMMARY],
        failures_file=str(out.final_path(_failures_name(out))) if failures else None,
        files_resumed=files_resumed,
        without_c=dict(without_c),
        records_that_inline=counters.records_that_inline,
        timed_out=sum(result.timed_out() for result in results),
    )


def _summary_of_finished_run(out: FileOutput, stored_summary: object) -> BuildSummary:
    """Rebuild the summary of a build that had already finished, from its stored JSON value.

    Its paths are updated to those of `out`, and every file counts as resumed.
    """
    summary = msgspec.convert(stored_summary, BuildSummary)
    summary.output = str(out.path)
    summary.files_resumed = summary.files
    summary.failures_file = str(out.final_path(_failures_name(out))) if summary.failed else None
    return summary


def _no_functions_error(
    out: FileOutput, failures: list[CompileFailure], file_count: int
) -> TokenmillError:
    """Return, without raising it, the error for a build whose `file_count` files gave no records.

    If there are `failures`, they are also written to a file beside the output, which the message
    names.
    """
    if not failures:
        return TokenmillError(
            "None of the C files defines a function, so there is nothing to write."
        )
    failures_file = out.kept / "failures"
    failures_file.write_bytes(_as_json_lines(failures))
    first = failures[0]
    return TokenmillError(
        f"{len(failures):,} of {file_count:,} files failed, and no function was found. The first: "
        f"{first.source_file} {first.reason} ({first.detail}). "
        f"All are in {out.link_preview(_failures_name(out), failures_file)}. "
        "Pass include folders and definitions with --cflags, or more time with --timeout."
    )


def _failures_name(out: FileOutput) -> str:
    """Return the name of the file beside the corpus that lists the C files that failed."""
    return f"{out.path.stem}.failed.jsonl"


def _as_json_lines(structs: Sequence[msgspec.Struct]) -> bytes:
    return msgspec.json.Encoder().encode_lines(structs)
