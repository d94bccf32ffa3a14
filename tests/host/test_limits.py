import resource

import pytest

from terrazzo.host.limits import free_memory

V1 = "sys/fs/cgroup/memory/memory."
CASES = {
    "no limit": ({"sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.current": "5"}, 8192),
    "v2, on a parent": (
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/memory.max": "5000",
            "sys/fs/cgroup/a/memory.current": "4000",
            "sys/fs/cgroup/a/memory.stat": "anon 3700\nfile 300\ninactive_file 200\nactive_file 50\n",
        },
        1250,
    ),
    "v1": (
        {
            f"{V1}limit_in_bytes": "3000",
            f"{V1}usage_in_bytes": "1000",
            f"{V1}stat": "active_file 1\ntotal_active_file 20\n",
        },
        2020,
    ),
    "over its limit": ({f"{V1}limit_in_bytes": "3000", f"{V1}usage_in_bytes": "3100"}, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_free_memory_is_the_least_that_any_limit_leaves(case, tmp_path):
    files, expected = CASES[case]
    for name, text in {"proc/meminfo": "MemFree:  1 kB\nMemAvailable:    8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == expected


def test_a_limit_on_address_space_counts(tmp_path, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text("VmSize:\t  3 kB\nVmData:\t  1 kB\n")
    limits = {resource.RLIMIT_AS: 5000}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), 0))
    assert free_memory(tmp_path) == 5000 - 3072
