import os

import pytest

from lowcross import cpus

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


def version_1(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("system", "root", "group", "files", "processes", "expected"),
    [
        (V2, "/", "0::/", {"cpu.max": "200000 100000"}, 1, 2),
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, 1, 64),
        (V2, "/", "0::/", {"cpu.max": "50000 100000"}, 4, 1),
        (V2, "/", "0::/", {"cpu.max": "12800000 100000"}, 4, 16),
        (V2, "/", "0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 1, 3),
        (V1, "/", "3:cpuset:/\n2:cpu,cpuacct:/a/b", version_1(400000, "a") | version_1(-1, "a/b"), 2, 2),
        (V1, "/docker/a", "2:cpu,cpuacct:/docker/a", version_1(200000), 1, 2),
        (V1, "/docker/a", "2:cpu,cpuacct:/", version_1(200000), 1, 2),
        (V1, "/", "2:cpu,cpuacct:/", version_1(-1), 1, 64),
    ],
)
def test_the_quota_and_the_affinity_bound_the_cpus(
    system, root, group, files, processes, expected, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(group)
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 {root} {tmp_path}/groups rw shared:9 - {system}\n")
    for name, content in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{content}\n")
    monkeypatch.setattr(cpus, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert cpus.allowed_cpus() == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [("max", 2_048_000), (1_500_000, 500_000), (10**9, 2_048_000)]
)
def test_spare_memory_is_the_machines_or_the_containers(limit, expected, tmp_path, monkeypatch):
    (process := tmp_path / "self").mkdir()
    (process / "cgroup").write_text("0::/")
    (process / "mountinfo").write_text(f"37 36 0:33 / {tmp_path} rw shared:9 - {V2}\n")
    for name, content in (
        ("memory.max", limit),
        ("memory.current", 10**6),
        ("meminfo", "MemAvailable:  2000 kB"),
    ):
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cpus, "PROCESS", process)
    assert cpus.spare_memory() == expected
