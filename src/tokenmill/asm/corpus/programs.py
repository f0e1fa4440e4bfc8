"""Running a compiler or a binary tool: no shell, and a time limit that covers its children."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence

from tokenmill.core.errors import RecordError, TokenmillError, TransientError

_OUT_OF_ROOM = re.compile(b"No space left on device|File size limit exceeded|File too large")


def require_program(name: str, fix: str) -> None:
    if shutil.which(name) is None:
        raise TokenmillError(f"{name} was not found. {fix}")


def capture(command: Sequence[str], timeout: float) -> tuple[int, bytes, bytes]:
    """The exit status of `command`, what it prints, and its complaints."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "LC_ALL": "C"},
        process_group=0,
    ) as process:
        try:
            printed, complaints = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise RecordError("timed out", f"{command[0]} took over {timeout:g} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, printed, complaints


def run_program(command: Sequence[str], *, timeout: float, failure: str) -> str:
    """Return what `command` prints, or raise a RecordError whose reason is `failure`."""
    printed = output_of(command, timeout=timeout, failure=failure)[0]
    return os.fsencode(printed).decode(errors="replace")


def output_of(command: Sequence[str], *, timeout: float, failure: str) -> tuple[str, str]:
    """The same with its complaints too. Both keep the bytes of file names that are not UTF-8."""
    status, printed, complaints = capture(command, timeout)
    if status == 0:
        return os.fsdecode(printed), os.fsdecode(complaints)
    lines = complaints.decode(errors="replace").splitlines()
    errors = [line for line in lines if re.search(r"^\S.*\berror:|^error:", line, re.IGNORECASE)]
    cause = next(iter(errors + lines), f"{command[0]} ended with status {status}")
    # These say nothing about the file, so they may not be stored as its result.
    if _OUT_OF_ROOM.search(complaints) or status in (-signal.SIGKILL, -signal.SIGXFSZ):
        raise TransientError(f"{cause}. Free some disk space or memory, and run it again.")
    raise RecordError(failure, cause[:500])
