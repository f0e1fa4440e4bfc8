"""What the `decompile` commands print."""

from tokenmill.asm.decompiling import Decompiled
from tokenmill.asm.scoring import Scored, Tally
from tokenmill.report.table import table


def show_decompiled(done: Decompiled) -> str:
    return (
        f"Wrote {done.output}: {done.functions:,} functions ({_counts(done.endings)}), "
        f"{done.tokens:,} tokens in {done.seconds:,.1f} s."
    )


def show_scored(done: Scored) -> str:
    rows = [_row(level, tally) for level, tally in [*done.levels.items(), ("all", done.total)]]
    heading = ("level", "tasks", "re-compilable", "re-executable")
    return f"{table([heading, *rows])}\n\n{_counts(done.results)}"


def _row(level: str, tally: Tally) -> tuple[object, ...]:
    shares = (f"{count / tally.tasks:.1%}" for count in (tally.compilable, tally.executable))
    return (level, tally.tasks, *shares)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
