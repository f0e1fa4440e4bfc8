"""Count the CPUs that this process may use, within its affinity and its cgroup's CPU quota.

The libraries that count CPUs, such as loky and Ray, read only the topmost cgroup's quota, so they
are not used.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from tokenmill.core.cgroups import THIS_PROCESS, cgroup_folders


def usable_cpus() -> int:
    """Return how many workers or threads can run at once. It is at least 1."""
    visible = visible_cpus()
    return min(visible, cpu_quota() or visible)


def visible_cpus() -> int:
    """Return the number of CPUs on which this process may be scheduled."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota(process: Path = THIS_PROCESS) -> int | None:
    """Return the tightest cgroup quota on a process in whole CPUs, rounded up, or None if none.

    `process` is its folder in `/proc`.
    """
    try:
        quotas = [_quota_of(folder) for folder in cgroup_folders(process, "cpu")]
    except OSError:  # this system has no cgroups
        return None
    return min(filter(None, quotas), default=None)


def _quota_of(folder: Path) -> int | None:
    """Return one cgroup's own quota in whole CPUs, rounded up.

    `folder` may be a cgroup of version 1 or 2. Returns None if it sets no quota, or cannot be read.
    """
    with suppress(OSError):
        if (folder / "cpu.max").exists():  # version 2
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text()
        if quota not in ("max", "-1"):
            return math.ceil(int(quota) / int(period))
    return None
