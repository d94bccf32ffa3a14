import os

import pytest

from terrazzo.host.threads import allowed_cores


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


CASES = {
    "no control groups": ("", {}, 16),
    "v2, unlimited": ("0::/", {"cpu.max": "max 100000\n"}, 16),
    "v2, rounded down": ("0::/", {"cpu.max": "350000 100000\n"}, 3),
    "v2, under one core": ("0::/", {"cpu.max": "5000 100000\n"}, 1),
    "v2, over the affinity": ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
    "v2, a stricter parent": ("0::/a/b", {"a/cpu.max": "2000 1000", "a/b/cpu.max": "8000 1000"}, 2),
    "v2, another group": ("0::/a", {"b/cpu.max": "2000 1000"}, 16),
    "v2, a colon in the name": ("0::/a:b", {"a:b/cpu.max": "2000 1000"}, 2),
    "v1": ("4:cpu,cpuacct:/job\n3:memory:/x", version_1("cpu,cpuacct/job", 400000), 4),
    "v1, mounted at the container's group": ("4:cpu:/docker/id", version_1("cpu", 200000), 2),
    "v1, unlimited": ("4:cpu:/", version_1("cpu", -1), 16),
    "garbage": ("nonsense", {"cpu.max": "1 0", **version_1("cpu", "x")}, 16),
}


@pytest.mark.parametrize("case", CASES)
def test_quotas(case, tmp_path, monkeypatch):
    groups, limits, expected = CASES[case]
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert allowed_cores(tmp_path) == expected
