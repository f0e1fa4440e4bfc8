"""Find the cgroups that limit a process's CPU time or memory.

Docker, Kubernetes and systemd set such limits, and leave all of the host's cores and memory visible
to the process. A limit may be set on the process's own cgroup or on any above it.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

THIS_PROCESS = Path("/proc/self")


def cgroup_folders(process: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of each mounted cgroup that may limit a process.

    `process` is its folder in `/proc`, and `controller` is "cpu" or "memory". Its own cgroup comes
    first, and then each above it as far as the mount point. A folder may lack the controller's
    files. Raises OSError if the system has no cgroups.
    """
    # A line is `ID:CONTROLLERS:PATH`. Version 2 of cgroups names no controllers.
    group_by_file_system = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            group_by_file_system["cgroup2"] = PurePosixPath(group)
        elif controller in controllers.split(","):
            group_by_file_system["cgroup"] = PurePosixPath(group)

    # A line is `ID PARENT DEVICE ROOT MOUNT_POINT ... - FILE_SYSTEM ...`.
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, description = line.partition(" - ")
        own_group = group_by_file_system.get(description.partition(" ")[0])
        if own_group is None:
            continue
        # A container mounts only its own part of the tree of groups.
        mounted_group, mount_point = mount.split(" ")[3:5]
        if own_group.is_relative_to(mounted_group):
            below_mount = own_group.relative_to(mounted_group)
            for each in (below_mount, *below_mount.parents):
                yield Path(mount_point, each)
