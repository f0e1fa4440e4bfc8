"""Time a whole command, and watch the memory of all of its processes."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import psutil

TOKENMILL = [sys.executable, "-m", "tokenmill"]


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str

    def __str__(self):
        return f"{self.seconds:7.2f} s {self.cpu_seconds:7.2f} CPU-s {self.peak_megabytes:6.0f} MB"


def measure(command, **options):
    """Memory is the sum of the processes' resident sizes, sampled ten times a second."""
    before, started = os.times(), time.perf_counter()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )
    finished, peaks = threading.Event(), [0]

    def watch():
        while not finished.wait(0.1):
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peaks.append(sum(each.memory_info().rss for each in family))

    threading.Thread(target=watch, daemon=True).start()
    output, errors = process.communicate()
    seconds, after = time.perf_counter() - started, os.times()
    finished.set()
    if process.returncode:
        sys.exit(errors.decode())
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return Measured(seconds, cpu, max(peaks) / 1e6, output.decode())


def median(runs):
    return sorted(runs)[len(runs) // 2]
