"""Counts the CPUs that this process may use, within its affinity and its container's quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# The files that hold a control group's quota and period, by the kind of file system: version 1, then 2.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}
PROCESS = Path("/proc/self")


def allowed_cpus() -> int:
    """This process's share of the CPUs. The processes that `torchrun` starts on one host divide them."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cpus, _quota(PROCESS) or cpus) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@cache
def _quota(process: Path) -> int | None:
    """The smallest quota of the process's control groups and their ancestors, rounded up to whole CPUs."""
    quotas = []
    with suppress(OSError, ValueError):  # Only Linux has control groups.
        for folder, names in _control_groups(process):
            with suppress(OSError, ValueError):  # A group without a quota lacks the file, or says "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _control_groups(process: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folder of each group that holds the process, with the names of its quota files."""
    groups = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        kind, (root, place) = system.split()[0], mount.split()[3:5]
        if kind in groups:
            # A container may see only its own part of the tree, mounted as if it were the whole.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            for level in (below, *below.parents):
                yield place / level, _QUOTA_FILES[kind]
