import os
import sys
from pathlib import Path

import pytest
from runtime.processes import run, write_script

import terrazzo as tz

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, affinity or GNU OpenMP")

PARALLEL_TORCH = """
import torch
torch.set_num_threads(2)
torch.ones(1 << 20).exp().sum()
"""


def printed(folder, body, first="", **environment):
    script = write_script(folder, body, first)
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(tz.__file__).parents[1])])
    return run(script, PYTHONPATH=path, PYTHONWARNINGS="ignore", **environment)


def test_our_own_pool(tmp_path):
    body = """
        import pool_checks
        pool_checks.check_all(rounds=100_000)
        pool_checks.check_many_threads()
        print(status()["pool"])
    """
    assert printed(tmp_path, body)[0] == "Terrazzo's"


@on_linux
def test_torch_imported_first_lends_its_threads(tmp_path):
    body = """
        import pool_checks
        from terrazzo.host.threads import allowed_cores
        before = pool_checks.thread_count()
        assert counts_once() and tz.get_num_threads() == min(2, allowed_cores())
        pool_checks.assert_threads_meet(tz.get_num_threads())
        assert pool_checks.thread_count() == before or pool_checks.has_backed_off()
        torch.set_num_threads(1)
        assert tz.get_num_threads() == 1
        pool_checks.check_all(rounds=100)
        print(status()["pool"])
    """
    assert printed(tmp_path, body, PARALLEL_TORCH)[0] == "PyTorch's"


@on_linux
def test_torch_imported_later_takes_over_from_our_threads(tmp_path):
    body = f"""
import pool_checks
tz.set_num_threads(2)
before = pool_checks.thread_ids()
pool_checks.assert_threads_meet(2)
(ours,) = pool_checks.thread_ids() - before
{PARALLEL_TORCH}
before = pool_checks.thread_ids()
pool_checks.meet[2](torch.zeros(1, dtype=torch.int64), 2)
while ours in os.listdir("/proc/self/task"):
    time.sleep(0.01)
print(pool_checks.thread_ids() <= before or pool_checks.has_backed_off())
"""
    assert printed(tmp_path, body) == ["True"]


@on_linux
def test_a_fork_of_torch_that_imports_us_afterwards(tmp_path):
    first = f"""{PARALLEL_TORCH}
import os
if child := os.fork():
    raise SystemExit(os.waitpid(child, 0)[1] != 0)
if not int(open("/proc/self/stat").read().rpartition(")")[2].split()[6]):
    print("unknown", flush=True)
    os._exit(0)
"""
    result = printed(tmp_path, "tz.set_num_threads(2)\nprint(counts_once())", first)
    if result == ["unknown"]:
        pytest.skip("this kernel does not tell a process that it was forked")
    assert result == ["True"]


@on_linux
def test_a_fork_can_use_torch_after_we_have_used_its_threads(tmp_path):
    body = """
        import pool_checks
        assert counts_once()
        for _ in range(2):
            pool_checks.in_a_fork(lambda: print(int(torch.ones(1 << 20).cos().ceil().sum()), flush=True))
            assert torch.ones(1 << 20).sum() == 1 << 20
    """
    assert printed(tmp_path, body, "import torch\ntorch.set_num_threads(2)") == [str(1 << 20)] * 2


@on_linux
def test_threads_that_stall_are_avoided_and_tried_again(tmp_path):
    body = """
        import ctypes, pool_checks
        from terrazzo.host import threads
        tz.set_num_threads(2)
        assert counts_once()
        stall, teams = 0, []

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        def parallel(function, job, team, flags):  # GOMP_parallel, with a thread that comes late
            teams.append(team)
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(job)
            time.sleep(stall)

        pool = threads.refresh_pool()
        pool.granted.openmp_parallel = ctypes.cast(parallel, ctypes.c_void_p).value
        counts = np.zeros(1000, np.int32)
        for launches, workgroups in ((9, 1000), (1, 1000), (9, 1)):  # all but a graph's first share a team
            with tz.Graph().record() as graph:
                for _ in range(launches):
                    count[workgroups](counts)
            teams.clear()
            graph.replay()
            assert len(teams) == min(launches, 2) * (workgroups > 1) or pool.avoid_openmp_until, teams
        assert not teams and counts[0] == 38 and (counts[1:] == 20).all()

        pool.avoid_openmp_until, stall = 0, 0.3
        assert counts_once() and teams == [2]
        pool_checks.assert_threads_meet(2)  # which takes our own threads
        print(len(teams))
        pool.avoid_openmp_until, stall = 0, 0  # as when its time is up
        print(counts_once(), len(teams))
    """
    assert printed(tmp_path, body) == ["1", "True", "2"]


@on_linux
@pytest.mark.parametrize("chooser", ["tz", "torch"])
def test_fewer_threads_under_a_limit_on_memory(tmp_path, chooser):
    body = f"""
        import logging, resource
        from terrazzo.host import threads
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        torch.set_num_threads({256 if chooser == "torch" else 1})
        tz.set_num_threads(1)
        assert counts_once()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20), resource.RLIM_INFINITY))
        threads._chosen().value, threads.allowed_cores = {256 if chooser == "tz" else 0}, lambda: 256
        print(1 < tz.get_num_threads() < 256, counts_once(), counts_once(), np.ones(1 << 20).all())
    """
    words = printed(tmp_path, body, "import torch")
    assert words[-4:] == ["True"] * 4
    assert " ".join(words).count("threads, not 256: a limit on memory") == 1


@on_linux
def test_affinity_the_environment_and_retired_workers(tmp_path):
    body = """
        import pool_checks, pytest
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = pool_checks.thread_count()
        print(counts_once(), tz.get_num_threads(), pool_checks.thread_count() - before)
        os.environ["TERRAZZO_NUM_THREADS"] = "3"
        print(tz.get_num_threads(), counts_once(), pool_checks.thread_count() - before)
        for os.environ["TERRAZZO_NUM_THREADS"] in ("0", "-1", "many", "1.5", "99999"):
            with pytest.raises(ValueError, match="TERRAZZO_NUM_THREADS"):
                tz.get_num_threads()
        pool_checks.in_a_fork(counts_once)
        tz.set_num_threads(1)
        while pool_checks.thread_count() > before:
            time.sleep(0.01)
    """
    assert printed(tmp_path, body) == ["True", "1", "0", "3", "True", "2"]


def test_python_exits_while_workgroups_run(tmp_path):
    body = """
        import pool_checks
        tz.set_num_threads(2)
        arrived = np.zeros(1, np.int64)
        threading.Thread(target=pool_checks.meet[2], args=(arrived, 3), daemon=True).start()
        while arrived[0] < 2:
            time.sleep(0.001)
        print("leaving")
    """
    assert printed(tmp_path, body) == ["leaving"]


@pytest.mark.parametrize(
    ("n", "error"),
    [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)],
)
def test_bad_thread_counts(n, error):
    before = tz.get_num_threads()
    with pytest.raises(error, match=r"^n is"):
        tz.set_num_threads(n)
    assert tz.get_num_threads() == before
