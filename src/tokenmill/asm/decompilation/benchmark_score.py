"""`decompile score` on a benchmark: re-compilability and re-executability, by level."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.asm.decompilation.intervals import Interval, interval, rate_cells
from tokenmill.asm.decompilation.judge import DIALECT, Verdict, judge, require_working
from tokenmill.asm.decompilation.records import Key
from tokenmill.asm.decompilation.sandbox import Sandbox
from tokenmill.asm.decompilation.toolchain import find_toolchain
from tokenmill.core.table import count_list, table


class Passes(msgspec.Struct):
    """Of so many tasks, how many answers compile, and how many pass their test.

    Each interval holds the true share, from 0 to 1, with 95% confidence.
    """

    tasks: int
    compilable: int
    executable: int
    compilable_interval: Interval = (0.0, 1.0)
    executable_interval: Interval = (0.0, 1.0)

    def cells(self) -> list[object]:
        rates = (
            (self.compilable, self.compilable_interval),
            (self.executable, self.executable_interval),
        )
        return rate_cells(self.tasks, *rates)


class Scored(msgspec.Struct):
    """The score for each level of optimisation and in all. `results` counts the verdicts."""

    levels: dict[str, Passes]
    total: Passes
    results: dict[str, int]
    sandboxed: bool
    compiler: str = ""
    dialect: str = ""

    def describe(self) -> str:
        rows = [(level, *n.cells()) for level, n in [*self.levels.items(), ("all", self.total)]]
        heading = ("level", "tasks", "re-compilable", "re-executable")
        return (
            f"{table([heading, *rows])}\n\n{count_list(self.results)}\n"
            f"In brackets: 95% intervals. Compiler: {self.compiler}, -std={self.dialect}."
        )


class BenchmarkJudge:
    """Judges answers to `tasks` by their tests."""

    def __init__(
        self, tasks: Mapping[Key, dict[str, Any]], compiler: str | None, sandbox: Sandbox
    ) -> None:
        self.records, self._tools = tasks, find_toolchain(compiler, sandbox)
        require_working(self._tools)
        self.files: list[Path] = []
        self._judge = cache(judge)  # A function's levels often get the same answer.

    def order(self) -> list[Key]:
        return list(self.records)

    def judge(self, key: Key, answer: str) -> Verdict:
        task = self.records[key]
        return self._judge(answer, task["c_func"], task["c_test"], self._tools)

    def summary(self, verdicts: Mapping[Key, Verdict]) -> Scored:
        return Scored(
            levels={
                level: _passes({key: each for key, each in verdicts.items() if key[1] == level})
                for level in sorted({level for _, level in verdicts})
            },
            total=_passes(verdicts),
            results=dict(Counter(each.result for each in verdicts.values()).most_common()),
            sandboxed=self._tools.sandbox.isolated,
            compiler=self._tools.version,
            dialect=DIALECT,
        )


def _passes(verdicts: Mapping[Key, Verdict]) -> Passes:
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
