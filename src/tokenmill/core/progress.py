"""What a job says on standard error while it runs: progress and warnings."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tokenmill")

Advance = Callable[[int], None]

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 0.1
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Styled(str):
    """Text with colour codes of our own, and with the user's already spelled out."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    if isinstance(text, Styled):
        return text
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    log.warning("%s", printable(message))


@contextmanager
def progress(label: str, total: int, unit: str = "B") -> Iterator[Advance]:
    """Yield a function that adds to the work done: a bar on a terminal, else a line now and then.

    It shows only where the `tokenmill` logger is at INFO, as the command line sets it.
    """
    started = last_line = time.monotonic()
    done = 0

    def pace() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        shown = f"{rate / 1e6:,.1f} MB/s" if unit == "B" else f"{rate:,.1f} {unit}/s"
        return f"{shown}, {max(total - done, 0) / rate:,.0f} s left" if rate else ""

    def log_line(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %.0f%%, %s", label, 100 * done / max(total, 1), pace())

    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield log_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = (label, BarColumn(), TaskProgressColumn(), "{task.description}")
    # Redrawn by hand, because a thread to do it would keep workers from being forked.
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=total)

        def move_bar(amount: int) -> None:
            nonlocal done, last_line
            done += amount
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_REDRAWS:
                last_line = time.monotonic()
                bar.update(task, completed=done, description=pace(), refresh=True)

        yield move_bar
