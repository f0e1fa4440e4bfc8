"""Measure how much of a command's run uses one core, and project its time on more cores.

The command is watched from outside, through Linux's `/proc`. Every few milliseconds, this counts
the *runnable* threads of all of its processes: those that are running, or waiting only for a core.
A thread that waits for the GIL, a pipe or the disk is not runnable. The count therefore says how
many cores the command could use at that moment, even while the watching occupies one.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SECONDS_BETWEEN_SAMPLES = 0.005
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Positions in /proc/PID/stat, counted from the field after the program's name.
STATE_FIELD = 0
RESIDENT_PAGES_FIELD = 21
# What reading /proc raises for a process or thread that has just ended.
ENDED = (FileNotFoundError, ProcessLookupError)


class Activity(NamedTuple):
    """What was seen of one run of a command.

    Attributes:
        seconds_by_threads: For each number of runnable threads, the time for which it held.
        largest_process_megabytes: The peak resident size of any one process. It includes the pages
            that the process shares with others.
    """

    seconds_by_threads: Counter
    largest_process_megabytes: float

    @property
    def serial_share(self):
        """The share of the run's time in which at most one thread was runnable."""
        serial_seconds = self.seconds_by_threads[0] + self.seconds_by_threads[1]
        return serial_seconds / self.seconds_by_threads.total()

    def seconds_with_a_core_for_each_thread(self):
        """Estimate how long the run would have taken if no thread had waited for a core.

        While there are more runnable threads than cores, the scheduler slows them all down equally,
        and this takes that slowing out. It cannot foresee contention for memory or for the disk.
        """
        cores = len(os.sched_getaffinity(0))
        return sum(
            seconds / max(threads / cores, 1)
            for threads, seconds in self.seconds_by_threads.items()
        )


def amdahl_seconds(seconds, serial_share, measured_cores, cores):
    """Project a run's time on `cores` cores from its `seconds` on `measured_cores`.

    This is Amdahl's law: the serial share takes as long as before, and all the rest is divided
    evenly among the cores. That is the best case.
    """
    return seconds * (serial_share + (1 - serial_share) * measured_cores / cores)


def watch(command):
    """Run `command`, and return its `Activity`. Exits with its messages if it fails."""
    if not Path("/proc/thread-self/children").exists():
        sys.exit("This needs a Linux kernel that lists each thread's children in /proc.")
    seconds_by_threads = Counter()
    largest_pages = 0
    with tempfile.TemporaryFile() as messages:
        previous_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=messages, stderr=messages)
        while process.poll() is None:
            time.sleep(SECONDS_BETWEEN_SAMPLES)
            runnable = 0
            for fields in thread_statuses(process.pid):
                if fields[STATE_FIELD] == "R":
                    runnable += 1
                largest_pages = max(largest_pages, int(fields[RESIDENT_PAGES_FIELD]))
            now = time.perf_counter()
            seconds_by_threads[runnable] += now - previous_time
            previous_time = now
        if process.returncode:
            messages.seek(0)
            sys.exit(messages.read().decode())
    return Activity(seconds_by_threads, largest_pages * PAGE_BYTES / 1e6)


def thread_statuses(process_id):
    """Return the fields of `stat` for each thread of a process and of all its descendants."""
    statuses = []
    unvisited = [process_id]
    while unvisited:
        folder = Path(f"/proc/{unvisited.pop()}/task")
        thread_ids = []
        with suppress(*ENDED):
            thread_ids = os.listdir(folder)
        for thread_id in thread_ids:
            with suppress(*ENDED):
                _, _, after_name = (folder / thread_id / "stat").read_text().rpartition(")")
                statuses.append(after_name.split())
                unvisited += (folder / thread_id / "children").read_text().split()
    return statuses
