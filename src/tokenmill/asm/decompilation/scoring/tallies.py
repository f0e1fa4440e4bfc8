"""Group and count the results of scored answers, for the summary of `decompile score`."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from tokenmill.asm.decompilation.records import TaskKey
from tokenmill.asm.decompilation.scoring.execution import ExecutionVerdict
from tokenmill.asm.decompilation.scoring.recompilation import RecompilationVerdict

Verdict = TypeVar("Verdict", ExecutionVerdict, RecompilationVerdict)


def by_level(verdicts: Mapping[TaskKey, Verdict]) -> dict[str, dict[TaskKey, Verdict]]:
    """Group the tasks' verdicts by optimization level, such as `O2`, with the levels sorted.

    A task's level is the last item of its key.
    """
    levels: dict[str, dict[TaskKey, Verdict]] = {}
    for key, verdict in verdicts.items():
        levels.setdefault(key[-1], {})[key] = verdict
    return dict(sorted(levels.items()))


def count_results(verdicts: Mapping[TaskKey, Verdict]) -> dict[str, int]:
    """Return how many tasks have each result, such as `passed`, with the commonest first."""
    counts = Counter[str](verdict.result for verdict in verdicts.values())
    return dict(counts.most_common())
