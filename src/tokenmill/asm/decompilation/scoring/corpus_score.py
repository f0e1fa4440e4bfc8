"""`decompile score --root`: count the answers that compile to their function's own instructions."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from tokenmill.asm.corpus.compiler import ALL_LEVELS, Compiler
from tokenmill.asm.corpus.function_records import FunctionRecord
from tokenmill.asm.decompilation.records import TaskKey
from tokenmill.asm.decompilation.scoring.function_site import FunctionSite
from tokenmill.asm.decompilation.scoring.intervals import Interval, format_rate, wilson_interval
from tokenmill.asm.decompilation.scoring.recompilation import BaselineBuild, RecompilationVerdict
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.asm.decompilation.scoring.source_copy import SourceCopy
from tokenmill.asm.decompilation.scoring.tallies import by_level, count_results
from tokenmill.asm.decompilation.scoring.toolchain import Toolchain, find_toolchain
from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.core.table import format_counts, table
from tokenmill.sources.guesses import Guess, guess_lines

# gcc, cc or clang, perhaps with a target and a version: `x86_64-linux-gnu-gcc-13`.
_COMPILER_NAME = re.compile(r"([\w.]+-)*(gcc|cc|clang)(-[\d.]+)?")
# Records are judged file by file, so only the latest files and builds are needed again.
_CACHED_BUILDS = 64


class Matches(msgspec.Struct):
    """How many answers to a set of corpus records compile, and how many to the same instructions.

    Attributes:
        tasks: The number of records.
        compilable: The answers that compile and define the function.
        same: The answers that compile to the original's code.
        compilable_interval: The 95% confidence interval of the share that compile, from 0 to 1.
        same_interval: The same for the share that give the original's code.
        similarity: The mean similarity, from 0 to 1, of the answers that compile to other code.
            None if there are none.
    """

    tasks: int
    compilable: int
    same: int
    compilable_interval: Interval
    same_interval: Interval
    similarity: float | None

    def cells(self) -> list[object]:
        """Return a table's cells: tasks, share that compile, share that match, mean similarity.

        The first is a number, and the others are text, such as `41.5% (36.0-47.2)` for a share.
        """
        return [
            self.tasks,
            format_rate(self.compilable, self.tasks, self.compilable_interval),
            format_rate(self.same, self.tasks, self.same_interval),
            "-" if self.similarity is None else f"{self.similarity:.2f}",
        ]


class Matched(msgspec.Struct):
    """The result of `asm.score` for the records of `asm build`.

    Attributes:
        levels: The score at each optimization level.
        total: The score over all levels.
        results: The number of answers with each result, such as `same` or `differs`.
        without_c: The records that were left out because they have no C, and so no place in the
            source for an answer.
        sandboxed: Whether the answers were compiled in isolation.
        compiler: The version of each compiler that was used.
        guesses: What reading had to guess about the input.
    """

    levels: dict[str, Matches]
    total: Matches
    results: dict[str, int]
    without_c: int
    sandboxed: bool
    compiler: str
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the table that the command line prints."""
        heading = ("level", "functions", "compile", "same instructions", "similarity of the rest")
        rows = [(level, *matches.cells()) for level, matches in self.levels.items()]
        rows.append(("all", *self.total.cells()))
        left_out = f"; left out for having no C: {self.without_c:,}" if self.without_c else ""
        report = (
            f"{table([heading, *rows])}\n\n{format_counts(self.results)}{left_out}\n"
            f"In brackets: 95% intervals. Compiler: {self.compiler}."
        )
        return "\n".join([report, *guess_lines(self.guesses)])


class CorpusJudge:
    """Judges answers to the records of `asm build` by compiling them in their source files.

    Attributes:
        source_files: The files that define the records' functions.
    """

    def __init__(
        self,
        tasks: Mapping[TaskKey, dict[str, Any]],
        root: Path,
        compiler: str | None,
        sandbox: Sandbox,
    ) -> None:
        """Check the records against their sources, and check that their compilers start.

        Args:
            tasks: Each record's fields, by (name, source file, level). One without C is skipped.
            root: The folder that `asm build` compiled.
            compiler: The compiler to use, or None for the one that each record names.
            sandbox: Where the compiler runs.

        Raises:
            TokenmillError: No record has C, a record does not fit its source file, or a compiler
                cannot be used.
        """
        if not root.is_dir():
            raise TokenmillError(f"{root} is not a folder. Give --root the folder of `asm build`.")
        self._root = root.resolve()
        self._sandbox = sandbox
        self._records = {key: _parse_record(task) for key, task in tasks.items() if task.get("c")}
        self._records_without_c = len(tasks) - len(self._records)
        if not self._records:
            raise TokenmillError(
                "No record has its C source, so no answer can be compiled in its place. Give the "
                "records that `asm build` wrote."
            )

        read_source = cache(self._read_source)
        self._sites: dict[TaskKey, FunctionSite] = {}
        self._levels_by_file: dict[str, set[str]] = defaultdict(set)
        for key, record in self._records.items():
            path, content = read_source(record.defined_in or record.source_file)
            self._sites[key] = FunctionSite(record, path, content)
            self._levels_by_file[record.source_file].add(record.opt)
        self.source_files = list({site.path for site in self._sites.values()})

        # Both are keyed by the compiler that a record names, even where `compiler` overrides it.
        self._toolchains: dict[str, Toolchain] = {}
        self._compilers: dict[str, Compiler] = {}
        for recorded in {_recorded_compiler(record) for record in self._records.values()}:
            if not compiler:
                _require_trusted_compiler(recorded, self._root)
            program = compiler or recorded
            self._toolchains[recorded] = find_toolchain(program, sandbox)
            self._compilers[recorded] = Compiler.find(program)

        # The records whose function compiles to other instructions than it did for `asm build`.
        self._outdated_records: list[FunctionRecord] = []
        self._source_copy = lru_cache(_CACHED_BUILDS)(self._make_source_copy)
        self._baseline = lru_cache(_CACHED_BUILDS)(self._make_baseline)

    def task_keys(self) -> list[TaskKey]:
        """Return the keys of the records with C, by source file and level so that builds recur."""
        return sorted(self._records, key=lambda key: key[1:])

    def judge(self, key: TaskKey, answer: str) -> RecompilationVerdict:
        """Compile a model's answer to the record `key`, and compare it with the original's code.

        `key` is one of `task_keys()`: (function name, source file, level). Several threads may call
        this at once.

        Raises:
            TokenmillError: The unchanged source does not compile, or no longer gives the function.
        """
        record = self._records[key]
        baseline = self._baseline(
            record.source_file, _recorded_compiler(record), tuple(record.flags), record.opt
        )
        if not baseline.defines(record):
            raise TokenmillError(
                f"{record.source_file} no longer compiles to a function {record.name} at "
                f"{record.opt}. Give the --root and --compiler that `asm build` had, or build the "
                "records again."
            )
        if not baseline.has_same_instructions(record):
            self._outdated_records.append(record)
        return baseline.judge(record, self._sites[key], answer)

    def summarize(self, verdicts: Mapping[TaskKey, RecompilationVerdict]) -> Matched:
        """Return the score for each optimization level and in all, given each record's verdict.

        `verdicts` has the keys that `judge` takes, and must not be empty. A record that it lacks is
        not counted at all.

        Warn if `judge` found that any original function compiled to other instructions than its
        record has.
        """
        if self._outdated_records:
            file, name = min((each.source_file, each.name) for each in self._outdated_records)
            warn(
                f"{len(self._outdated_records):,} functions, such as {name} of {file}, now compile "
                "to other instructions than their records have, and answers are compared with the "
                "new ones. Has the compiler or a header changed since `asm build`?"
            )
        levels = {level: _count_matches(at_level) for level, at_level in by_level(verdicts).items()}
        versions = {toolchain.version for toolchain in self._toolchains.values()}
        return Matched(
            levels=levels,
            total=_count_matches(verdicts),
            results=count_results(verdicts),
            without_c=self._records_without_c,
            sandboxed=self._sandbox.isolated,
            compiler="; ".join(sorted(versions)),
        )

    def _read_source(self, name: str) -> tuple[Path, bytes]:
        """Return the resolved path and the content of a file that is named from the root."""
        path = (self._root / name).resolve()
        if not path.is_file():
            raise TokenmillError(f"There is no {path}. Give --root the folder of `asm build`.")
        return path, path.read_bytes()

    def _make_source_copy(
        self, source_file: str, recorded_compiler: str, flags: tuple[str, ...]
    ) -> SourceCopy:
        """Load a C file and its headers into memory, ready to be compiled in the sandbox.

        `source_file` is relative to the root. `recorded_compiler` and `flags` are as the file's
        records give them. The headers are those of every optimization level in these records.
        """
        compiler = msgspec.structs.replace(
            self._compilers[recorded_compiler],
            flags=list(flags),
            levels=sorted(self._levels_by_file[source_file]),
        )
        return SourceCopy(self._root, source_file, compiler, self._toolchains[recorded_compiler])

    def _make_baseline(
        self, source_file: str, recorded_compiler: str, flags: tuple[str, ...], level: str
    ) -> BaselineBuild:
        """Compile a C file unchanged in the sandbox, with a record's compiler, flags and level."""
        source = self._source_copy(source_file, recorded_compiler, flags)
        return BaselineBuild(source, level, self._sandbox.timeout)


def _parse_record(fields: dict[str, Any]) -> FunctionRecord:
    """Validate one JSON record of `asm build`, and return it as a `FunctionRecord`.

    Null fields count as absent. Its file names stay relative, in the file system's encoding.

    Raises:
        TokenmillError: A field has the wrong type, the level is unknown, or there is no `span`.
    """
    # Parquet and other tools write null for a field that a record lacks.
    present = {name: value for name, value in fields.items() if value is not None}
    subject = f"The record of {fields['name']} in {fields['source_file']}"
    try:
        record = msgspec.convert(present, FunctionRecord, strict=False)
    except msgspec.ValidationError as error:
        raise TokenmillError(f"{subject} is not as `asm build` wrote it: {error}.") from None
    if record.opt not in ALL_LEVELS:
        raise TokenmillError(
            f"{subject} has the optimization level {record.opt!r}, which `asm build` does not "
            "support."
        )
    if record.span is None:
        raise TokenmillError(
            f"{subject} has no `span`, which says where its function is. Run `asm build` again: "
            "earlier releases did not write one. The answers can stay."
        )
    # A file's name is its UTF-8 bytes, whatever the locale.
    record.source_file = os.fsdecode(record.source_file.encode())
    if record.defined_in:
        record.defined_in = os.fsdecode(record.defined_in.encode())
    return record


def _recorded_compiler(record: FunctionRecord) -> str:
    """Return the compiler that a record names, or gcc if it names none."""
    return record.compiler or "gcc"


def _require_trusted_compiler(program: str, root: Path) -> None:
    """Raise a TokenmillError unless `program` is named like a compiler and is not under `root`.

    `program` must be a bare name or an absolute path. `root` must be a resolved path.

    Records are data, and may come with the sources, so they must not have just any program run.
    """
    path = Path(program)
    is_bare_name = path.name == program
    is_in_root = path.parent.resolve().is_relative_to(root) or path.resolve().is_relative_to(root)
    is_outside_root = path.is_absolute() and not is_in_root
    if not ((is_bare_name or is_outside_root) and _COMPILER_NAME.fullmatch(path.name)):
        raise TokenmillError(
            f"The records were compiled by {program!r}. To run that, name it with --compiler."
        )


def _count_matches(verdicts: Mapping[TaskKey, RecompilationVerdict]) -> Matches:
    """Count the model's answers that compile, and those that give the original's instructions.

    `verdicts` is keyed by (function name, source file, optimization level), and must not be empty.
    The result also has 95% intervals, and the mean similarity of the answers that differ.
    """
    functions = [(name, source_file) for name, source_file, _ in verdicts]
    compilable = [verdict.similarity is not None for verdict in verdicts.values()]
    same = [verdict.result == "same" for verdict in verdicts.values()]
    similarities = [
        verdict.similarity or 0 for verdict in verdicts.values() if verdict.result == "differs"
    ]
    return Matches(
        tasks=len(verdicts),
        compilable=sum(compilable),
        same=sum(same),
        compilable_interval=wilson_interval(compilable, functions),
        same_interval=wilson_interval(same, functions),
        similarity=round(fmean(similarities), 4) if similarities else None,
    )
