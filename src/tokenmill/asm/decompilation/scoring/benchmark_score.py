"""`decompile score` on a benchmark: re-compilability and re-executability, by level."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.asm.decompilation.records import TaskKey
from tokenmill.asm.decompilation.scoring.execution import (
    C_DIALECT,
    ExecutionVerdict,
    execute_answer,
    require_working_toolchain,
)
from tokenmill.asm.decompilation.scoring.intervals import Interval, format_rate, wilson_interval
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.asm.decompilation.scoring.tallies import by_level, count_results
from tokenmill.asm.decompilation.scoring.toolchain import find_toolchain
from tokenmill.core.table import format_counts, table
from tokenmill.sources.guesses import Guess, guess_lines


class Passes(msgspec.Struct):
    """How many answers to a set of benchmark tasks compile, and how many pass their test.

    Attributes:
        tasks: The number of tasks.
        compilable: The answers that compile and define the function.
        executable: The answers that pass their test.
        compilable_interval: The 95% confidence interval of the share that compile, from 0 to 1.
        executable_interval: The same for the share that pass.
    """

    tasks: int
    compilable: int
    executable: int
    compilable_interval: Interval = (0.0, 1.0)
    executable_interval: Interval = (0.0, 1.0)

    def cells(self) -> list[object]:
        """Return a table's cells: the number of tasks, the share that compile, and that pass.

        Each share is text with its confidence interval, such as `41.5% (36.0-47.2)`.
        """
        return [
            self.tasks,
            format_rate(self.compilable, self.tasks, self.compilable_interval),
            format_rate(self.executable, self.tasks, self.executable_interval),
        ]


class Scored(msgspec.Struct):
    """The result of `asm.score` for a benchmark.

    Attributes:
        levels: The score at each optimization level.
        total: The score over all levels.
        results: The number of answers with each result, such as `passed` or `timed out`.
        sandboxed: Whether the answers ran in isolation.
        compiler: The compiler's version.
        dialect: The C standard that it was given with `-std`.
        guesses: What reading had to guess about the input.
    """

    levels: dict[str, Passes]
    total: Passes
    results: dict[str, int]
    sandboxed: bool
    compiler: str = ""
    dialect: str = ""
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the table that the command line prints."""
        heading = ("level", "tasks", "re-compilable", "re-executable")
        rows = [(level, *passes.cells()) for level, passes in self.levels.items()]
        rows.append(("all", *self.total.cells()))
        report = (
            f"{table([heading, *rows])}\n\n{format_counts(self.results)}\n"
            f"In brackets: 95% intervals. Compiler: {self.compiler}, -std={self.dialect}."
        )
        return "\n".join([report, *guess_lines(self.guesses)])


class BenchmarkJudge:
    """Judges answers to a benchmark by running its tests. `CorpusJudge` has the same interface.

    Attributes:
        source_files: The other files that judging reads. A benchmark has none.
    """

    def __init__(
        self, tasks: Mapping[TaskKey, dict[str, Any]], compiler: str | None, sandbox: Sandbox
    ) -> None:
        """Check that the compiler works in the sandbox, and raise a TokenmillError if not.

        `tasks` maps (task id, level) to a record with `c_func` and `c_test`. A `compiler` of None
        means the system's gcc.
        """
        self.source_files: list[Path] = []
        self._tasks = tasks
        self._toolchain = find_toolchain(compiler, sandbox)
        require_working_toolchain(self._toolchain)
        # A function's levels often get the same answer.
        self._execute_answer = cache(execute_answer)

    def task_keys(self) -> list[TaskKey]:
        """Return the keys of the tasks, in the order in which to judge them."""
        return list(self._tasks)

    def judge(self, key: TaskKey, answer: str) -> ExecutionVerdict:
        """Test a model's answer to the task `key`. Several threads may call this at once."""
        task = self._tasks[key]
        return self._execute_answer(answer, task["c_func"], task["c_test"], self._toolchain)

    def summarize(self, verdicts: Mapping[TaskKey, ExecutionVerdict]) -> Scored:
        """Return the score for each optimization level and in all, given each task's verdict.

        `verdicts` is keyed by (task id, level), and must not be empty. A task that it lacks is not
        counted at all.
        """
        levels = {level: _count_passes(at_level) for level, at_level in by_level(verdicts).items()}
        return Scored(
            levels=levels,
            total=_count_passes(verdicts),
            results=count_results(verdicts),
            sandboxed=self._toolchain.sandbox.isolated,
            compiler=self._toolchain.version,
            dialect=C_DIALECT,
        )


def _count_passes(verdicts: Mapping[TaskKey, ExecutionVerdict]) -> Passes:
    """Count the answers that compile and that pass, given the verdict for each (task id, level).

    `verdicts` must not be empty. The result also has 95% intervals.
    """
    task_ids = [task_id for task_id, _ in verdicts]
    compilable = [verdict.compilable for verdict in verdicts.values()]
    executable = [verdict.result == "passed" for verdict in verdicts.values()]
    return Passes(
        tasks=len(verdicts),
        compilable=sum(compilable),
        executable=sum(executable),
        compilable_interval=wilson_interval(compilable, task_ids),
        executable_interval=wilson_interval(executable, task_ids),
    )
