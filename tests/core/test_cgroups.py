"""Control groups, on a copy of the files that Linux shows."""

import math

import pytest

from aiotune.core import cgroups, machine

V1 = "30 20 0:26 {root} {mount} rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct,memory"
V2 = "30 20 0:26 {root} {mount} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def lay_out(version, root, own, quotas):
        mount = tmp_path / "control groups"
        for path, quota in quotas.items():
            (folder := mount / path).mkdir(parents=True, exist_ok=True)
            if version == V1:
                files = {"cpu.cfs_quota_us": quota or -1, "cpu.cfs_period_us": 1000}
                files["memory.limit_in_bytes"] = quota or 2**63
            else:
                files = {"cpu.max": f"{quota or 'max'} 1000", "memory.max": quota or "max"}
            for name, value in files.items():
                (folder / name).write_text(f"{value}\n")
        line = version.format(root=root, mount=mount.as_posix().replace(" ", r"\040"))
        (tmp_path / "mounts").write_text(f"{line}\n")
        controllers = "4:cpu,cpuacct,memory" if version == V1 else "0:"
        (tmp_path / "own").write_text(f"5:pids:/other\n{controllers}:{own}\n")

    for name, file in (("_MOUNTS", "mounts"), ("_OWN_GROUPS", "own"), ("_USUAL_MOUNT", "none")):
        monkeypatch.setattr(cgroups, name, tmp_path / file)
    monkeypatch.setattr(cgroups, "_folders", cgroups._folders.__wrapped__)
    return lay_out


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("root", "own", "quotas", "strictest"),
    [
        ("/", "/", {"": 500}, 500),
        ("/", "/a/b", {"": None, "a": 3000, "a/b": 1500, "other": 10}, 1500),
        ("/", "/a/b", {"": None, "a": 700, "a/b": None}, 700),
        ("/docker/x", "/docker/x/job", {"": 4000, "job": 2500}, 2500),
        ("/docker/x", "/", {"": 4000}, 4000),
    ],
)
def test_the_strictest_group_counts(groups, version, root, own, quotas, strictest):
    groups(version, root, own, {"": None})
    unlimited = machine.usable_cores()
    assert cgroups.cpu_quota() == math.inf
    groups(version, root, own, quotas)
    assert (cgroups.cpu_quota(), cgroups.memory_limit()) == (strictest / 1000, strictest)
    assert machine.usable_cores() == min(unlimited, math.ceil(strictest / 1000))
