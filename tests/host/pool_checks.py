"""What any pool has to do. `test_threads.py` runs these in processes with and without PyTorch."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.threads import refresh_pool


@tz.kernel
def count(counts: tz.Tensor):
    tz.atomic_add(counts, tz.program_id(0), 1)


@tz.kernel
def meet(arrived: tz.Tensor, expected: int):
    """Ends only if `expected` threads are here at once."""
    tz.atomic_add(arrived, 0, 1)
    while tz.atomic_add(arrived, 0, 0) < expected:
        pass


@tz.kernel
def stall_all_but(free: int, threads: int, tickets: tz.Tensor, order: tz.Tensor):
    """Each thread stays in its first workgroup until all have begun, except the thread that took `free`."""
    ticket = tz.atomic_add(tickets, 0, 1)
    order[ticket] = tz.program_id(0)
    awaited = threads if ticket >= threads or tz.program_id(0) == free else tz.num_programs(0)
    while tz.atomic_add(tickets, 0, 0) < awaited:
        pass


@tz.kernel
def pass_on(source: tz.Tensor, out: tz.Tensor):
    out[tz.program_id(0)] = source[(tz.program_id(0) + 1) % source.shape[0]] + 1


@tz.program
def relay(a: tz.Tensor, b: tz.Tensor, rounds: int):
    for _ in range(rounds):
        pass_on[a.shape[0]](a, b)
        pass_on[a.shape[0]](b, a)


@tz.kernel
def fail_from(first: int):
    tz.require(tz.program_id(0) < first, f"workgroup {tz.program_id(0)} of {tz.num_programs(0)}")


@tz.kernel
def fail_if_set(flag: tz.Tensor):
    tz.require(flag[0] == 0, "it is set")


def assert_counts_once(workgroups):
    counts = np.zeros(workgroups, np.int32)
    count[workgroups](counts)
    assert (counts == 1).all(), counts


def assert_threads_meet(threads):
    arrived = np.zeros(1, np.int64)
    meet[threads](arrived, threads)
    assert arrived[0] == threads


def assert_walks(shares):
    """Each thread starts on its own share, and the owner of `shares[0]` takes the rest in this order."""
    threads, size = len(shares), 4
    tz.set_num_threads(threads)
    order = np.zeros(threads * size, np.int64)
    stall_all_but[len(order)](shares[0] * size, threads, np.zeros(1, np.int64), order)
    assert sorted(order[:threads]) == [*range(0, len(order), size)], order
    assert order[threads:].tolist() == [share * size + n for share in shares for n in range(1, size)], order


def thread_ids():
    time.sleep(0.1)  # a thread that has been joined is listed until it next runs
    return set(os.listdir("/proc/self/task"))


def thread_count():
    return len(thread_ids())


def has_backed_off():
    """Whether PyTorch's threads have stalled, as they do on busy cores, so that ours were started."""
    return refresh_pool().avoid_openmp_until > 0


def check_the_gil_is_released():
    arrived = np.zeros(1, np.int64)
    waiter = threading.Thread(target=meet[1], args=(arrived, 2))
    waiter.start()
    while not arrived[0]:
        time.sleep(0.001)
    meet[1](arrived, 2)
    waiter.join()
    assert arrived[0] == 2


def check_workgroups_run_at_once_and_sleepers_wake():
    for threads in (2, 3):
        tz.set_num_threads(threads)
        for pause in (0, 0.0001, 0.0003, 0.001, 0.02) * 3:
            time.sleep(pause)
            assert_threads_meet(threads)


def check_each_workgroup_runs_once():
    for threads in (1, 2, 3):
        tz.set_num_threads(threads)
        for workgroups in (*range(100), 1023, 100_003):
            assert_counts_once(workgroups)


def check_threads_walk_their_own_share_and_then_steal():
    for shares in ([0, 1, 2], [1, 2, 0], [2, 0, 1]):
        assert_walks(shares)


def check_many_threads():
    for threads in (64, 97):
        tz.set_num_threads(threads)
        for workgroups in (2, 31, threads - 1, threads, threads + 1, 31 * threads, 32 * threads - 1, 100_003):
            assert_counts_once(workgroups)


def check_a_launch_sees_the_writes_of_the_last(rounds):
    tz.set_num_threads(2)
    a, b = np.zeros((2, 7), np.int64)
    relay(a, b, rounds)
    assert (a == 2 * rounds).all()


def check_callers_at_once_while_the_count_changes():
    with ThreadPoolExecutor(3) as callers:
        calls = [callers.submit(assert_counts_once, 5000 + number) for number in range(200)]
        for number, call in enumerate(calls[::5]):
            tz.set_num_threads(1 + number % 3)
            call.result()
    assert not any(call.exception() for call in calls)


def check_errors_reach_their_own_caller():
    def fail(workgroups):
        with pytest.raises(ValueError, match=rf"^workgroup \d+ of {workgroups}\b"):
            fail_from[workgroups](workgroups // 2)
        assert_counts_once(workgroups)

    tz.set_num_threads(2)
    with ThreadPoolExecutor(2) as callers:
        list(callers.map(fail, range(2, 60)))


def check_graphs():
    """Launches that need every thread, launches that depend on each other, and a failure among them."""
    tz.set_num_threads(3)
    zeros, arrived, failing = np.zeros((3, 1), np.int64)
    a, b = np.zeros((2, 7), np.int64)
    with tz.Graph().record() as graph:
        for _ in range(2):
            relay(a, b, 5)
            fail_if_set[7](failing)
            tz.copy(arrived, zeros)
            meet[3](arrived, 3)
    failing[0] = 1
    with pytest.raises(ValueError, match="it is set"):
        graph.replay()
    failing[0] = 0
    graph.replay()
    assert (a == 20 + 10 + 20).all() and arrived[0] == 3


def in_a_fork(work):
    child = os.fork()
    if not child:
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def check_a_fork_runs_and_compiles():
    def work():
        assert_threads_meet(2)
        token, out = int.from_bytes(os.urandom(7)), np.zeros(1, np.int64)

        @tz.kernel
        def fresh(out: tz.Tensor):
            out[0] = token

        fresh[1](out)
        assert out[0] == token

    tz.set_num_threads(2)
    assert_threads_meet(2)
    arrived = np.zeros(1, np.int64)
    holder = threading.Thread(target=meet[2], args=(arrived, 3))  # it has the pool during the fork
    holder.start()
    while arrived[0] < 2:
        time.sleep(0.001)
    in_a_fork(lambda: (work(), in_a_fork(lambda: assert_threads_meet(2))))
    meet[1](arrived, 3)
    holder.join()
    work()


def check_all(rounds):
    check_the_gil_is_released()
    check_workgroups_run_at_once_and_sleepers_wake()
    check_each_workgroup_runs_once()
    check_threads_walk_their_own_share_and_then_steal()
    check_a_launch_sees_the_writes_of_the_last(rounds)
    check_callers_at_once_while_the_count_changes()
    check_errors_reach_their_own_caller()
    check_graphs()
    check_a_fork_runs_and_compiles()
