"""Topologies are made up. Threads are really bound only in the last test, where CPUs pose as nodes."""

import mmap
import os
import sys
import threading

import numpy as np
import pytest
from host.test_threads import printed

from terrazzo.host import numa, threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux places memory by node")

# Two sockets, whose CPUs' second hardware threads are numbered after all the first.
SOCKETS = {0: "0-23,48-71", 1: "24-47,72-95"}
FIRST, SECOND = {*range(24), *range(48, 72)}, {*range(24, 48), *range(72, 96)}


@pytest.fixture
def plan_on(tmp_path, monkeypatch):
    def plan(cpus=SOCKETS, affinity=range(96), memories="0-7", policy="default", **settings):
        files = {f"sys/devices/system/node/node{number}/cpulist": text for number, text in cpus.items()}
        if cpus:
            files["sys/devices/system/node/has_cpu"] = ",".join(str(n) for n, text in cpus.items() if text)
        files["proc/self/status"] = f"Mems_allowed:\tff\nMems_allowed_list:\t{memories}\nThreads:\t3"
        files["proc/self/numa_maps"] = f"55d0 {policy} file=/usr/bin/python mapped=2 N0=2\n7f00 bind:1 anon=1"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setenv(numa.VARIABLE, settings.get("variable", ""))
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(affinity))
        monkeypatch.setattr(threads, "torch_openmp", lambda: settings.get("openmp"))
        monkeypatch.setattr(threads, "get_num_threads", lambda: settings.get("threads", 48))
        return numa.plan(tmp_path)

    return plan


@pytest.mark.parametrize(
    ("machine", "nodes"),
    [
        ({}, {0: FIRST, 1: SECOND}),
        ({"policy": "local", "variable": "1", "threads": 2}, {0: FIRST, 1: SECOND}),
        ({"affinity": [3, 24, 95]}, {0: {3}, 1: {24, 95}}),
        ({"cpus": {0: "0,2", 1: "", 8: "1", 10: "3"}, "memories": "0-10"}, {0: {0, 2}, 8: {1}, 10: {3}}),
        ({"cpus": {0: "0", 1: "1", 2: "2"}, "affinity": [1, 2]}, {1: {1}, 2: {2}}),
    ],
)
def test_nodes_hold_their_allowed_cpus(plan_on, machine, nodes):
    plan = plan_on(**machine)
    assert list(plan.nodes.items()) == list(nodes.items())
    assert all(f"{number} ({len(cpus)} CPUs)" in str(plan) for number, cpus in nodes.items())


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"cpus": {}}, "has one node"),
        ({"cpus": {0: "0-95", 1: ""}}, "has one node"),
        ({"variable": "0"}, "TERRAZZO_NUMA is 0"),
        ({"affinity": SECOND}, "CPUs are on one node"),
        ({"memories": "1"}, "allowed memory"),
        ({"policy": "interleave:0-1"}, "memory policy, interleave:0-1"),
        ({"policy": "bind:0"}, "memory policy, bind:0"),
        ({"policy": "prefer (many):0-1"}, "memory policy, prefer"),
        ({"cpus": {0: "0-599", 1: "600-1199"}, "affinity": range(1200)}, "1024 CPUs"),
        ({"openmp": object()}, "PyTorch's"),
        ({"threads": 1}, "fewer threads than nodes"),
    ],
)
def test_why_nothing_is_placed(plan_on, machine, reason):
    plan = plan_on(**machine)
    assert not plan.nodes and str(plan).startswith("off: ") and reason in str(plan)


def test_a_bad_setting(plan_on):
    with pytest.raises(ValueError, match="TERRAZZO_NUMA is 'yes'; it should be 0 or 1"):
        plan_on(variable="yes")


@pytest.fixture
def bound(monkeypatch):
    """Nodes of one and of three CPUs. Threads only pretend to move there, and the pool's nodes are listed."""
    nodes, calls, here = {0: frozenset([0]), 1: frozenset([1, 2, 3])}, [], threading.local()
    monkeypatch.setattr(numa, "plan", lambda: numa.Plan(nodes))
    monkeypatch.setattr(os, "sched_setaffinity", lambda process, cpus: setattr(here, "cpus", cpus))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: here.cpus)
    monkeypatch.setattr(threads, "bind_to_nodes", calls.append)
    return calls


@pytest.mark.parametrize("sections", [1, 2])
def test_each_node_first_writes_its_rows_of_every_expert(bound, monkeypatch, sections):
    monkeypatch.setattr(np, "copyto", lambda target, source: target.fill(len(os.sched_getaffinity(0))))
    with numa.Spreader(0) as spreader:
        writers = spreader.spread(np.zeros((3, 32, mmap.PAGESIZE), np.uint8), sections)
    rows = np.tile(np.repeat([1, 3, 3, 3], 8 // sections), sections)
    assert (writers == rows[:, None]).all()
    assert bound == [({0}, {1, 2, 3})]


@pytest.mark.parametrize("shape", [(333, 1001), (2, 3, 301, 515)])
def test_a_copy_is_equal_aligned_and_read_only(bound, shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32).view("V4")
    with numa.Spreader(array.nbytes) as spreader:
        copy = spreader.spread(array, 2)
        for unfit in (array[..., :1, :].copy(), array.ravel(), array[..., :0, :], array[..., ::2]):
            assert spreader.spread(unfit) is unfit
    assert (copy.dtype, copy.shape, copy.tobytes()) == (array.dtype, shape, array.tobytes())
    assert not (np.shares_memory(copy, array) or copy.flags.writeable or copy.ctypes.data % 64)


def test_weights_that_would_not_fit_stay_where_they_are(bound, caplog):
    array = np.ones((1000, 1000))
    with numa.Spreader(1 << 60) as spreader:
        assert spreader.spread(array) is array
    assert not bound and "not placed by NUMA node" in caplog.text


def test_threads_keep_to_their_node_and_steal_there_first(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    body = """
        import pool_checks
        from terrazzo.host.threads import bind_to_nodes, is_bound_to_nodes
        first, second = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, [first, second])
        before = pool_checks.thread_ids()

        def masks():
            workers = pool_checks.thread_ids() - before
            return sorted(sorted(os.sched_getaffinity(int(each))) for each in workers)

        assert not is_bound_to_nodes()
        bind_to_nodes((frozenset([first]), frozenset([second])))
        for shares in ([0, 1, 2, 3, 4], [2, 0, 1, 3, 4], [4, 3, 0, 1, 2]):
            pool_checks.assert_walks(shares)
        assert masks() == [[first], [first], [second], [second]] and is_bound_to_nodes()
        assert os.sched_getaffinity(0) == {first, second}
        pool_checks.in_a_fork(lambda: pool_checks.assert_walks([4, 3, 0, 1, 2]))

        os.sched_setaffinity(0, [second])  # the user's mask wins
        pool_checks.assert_walks([1, 0, 2, 3])
        while len(pool_checks.thread_ids() - before) > 3:  # the old pool's are ending
            pass
        assert masks() == [[second]] * 3 and os.sched_getaffinity(0) == {second}

        os.sched_setaffinity(0, [first, second])
        bind_to_nodes(tuple(map(frozenset, ([first], range(2, 900), [second], range(900, 1024)))))
        pool_checks.check_many_threads()
        print("done")
    """
    assert printed(tmp_path, body) == ["done"]
