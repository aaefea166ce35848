"""Counts the CPUs and the memory that this process may use, within its container's limits."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

# The files that hold a control group's quota and period, by the kind of file system: version 1, then 2.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}
# The same for its limit of memory, and the memory that it uses.
_MEMORY_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    "cgroup2": ("memory.max", "memory.current"),
}
PROCESS = Path("/proc/self")


def allowed_cpus() -> int:
    """This process's share of the CPUs. The processes that `torchrun` starts on one host divide them."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cpus, _quota(PROCESS) or cpus) // local_ranks(), 1)


def local_ranks() -> int:
    """How many processes `torchrun` has started on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@cache
def _quota(process: Path) -> int | None:
    """The smallest quota of the process's control groups and their ancestors, rounded up to whole CPUs."""
    limits = _limits(process, "cpu", _QUOTA_FILES)
    return min((math.ceil(quota / period) for quota, period in limits if quota > 0), default=None)


def resident_memory() -> float:
    """The bytes that this process holds, or 0 where the system does not tell."""
    return _bytes(PROCESS / "status", "VmRSS") or 0


def spare_memory() -> float:
    """The bytes that are still free for it, or infinity where the system does not tell."""
    spare = [limit - used for limit, used in _limits(PROCESS, "memory", _MEMORY_FILES)]
    return min([_bytes(PROCESS.parent / "meminfo", "MemAvailable") or math.inf, *spare])


def _bytes(path: Path, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"{name}:\s*(\d+) kB", path.read_text(errors="replace")):
            return 1024 * int(found[1])
    return None


def _limits(process: Path, controller: str, files: Mapping[str, tuple[str, ...]]) -> list[tuple[int, int]]:
    """The two numbers in the files of each control group that has a limit."""
    limits = []
    with suppress(OSError, ValueError):  # Only Linux has control groups.
        for folder, kind in _control_groups(process, controller):
            with suppress(OSError, ValueError):  # A group without a limit lacks the file, or says "max".
                first, second = map(int, " ".join((folder / n).read_text() for n in files[kind]).split())
                limits.append((first, second))
    return limits


def _control_groups(process: Path, controller: str) -> Iterator[tuple[Path, str]]:
    """The folder of each group that holds the process, with the kind of its file system."""
    groups = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        kind, (root, place) = system.split()[0], mount.split()[3:5]
        if kind in groups:
            # A container may see only its own part of the tree, mounted as if it were the whole.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            for level in (below, *below.parents):
                yield place / level, kind
