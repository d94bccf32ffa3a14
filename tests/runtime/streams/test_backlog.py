"""`deferring`, which holds calls back until its block ends."""

from contextlib import nullcontext

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.memory import Recycler
from terrazzo.host.scopes import on_host
from terrazzo.runtime.streams.backlog import deferring


@pytest.mark.parametrize("is_profiled", [False, True])
def test_calls_run_in_order_at_the_end_and_share_memory(is_profiled):
    x, out = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    before, order, recycler = out.copy(), np.int32([3, 0, 4, 1, 2]), Recycler(reuses_in_graphs=True)
    with tz.profile(None, summary=False) if is_profiled else nullcontext(), deferring(recycler):
        moved = x
        for _ in range(9):
            moved = tz.ops.gather_scale(moved, order)
        tz.copy(out, moved)
        np.testing.assert_array_equal(out, before)
    for _ in range(9):
        x = x[order]
    np.testing.assert_array_equal(out, x)
    assert sum(map(len, recycler._blocks.values())) == 2


def test_a_block_that_raises_runs_only_what_the_host_has_waited_for():
    source, first, second = np.ones(3), np.zeros(3), np.zeros(3)
    with pytest.raises(KeyError), deferring(Recycler()):
        tz.copy(first, source)
        with on_host("reading"):
            assert first.all()
        tz.copy(second, source)
        raise KeyError
    assert not second.any()


def test_a_failure_is_raised_at_the_end_and_stops_later_calls():
    x, out, good, bad = (
        np.ones((5, 7), np.float32),
        np.zeros((5, 7), np.float32),
        *np.int32([[0] * 5, [9] * 5]),
    )
    tz.ops.gather_scale(x, good)
    with pytest.raises(ValueError, match=r"indices\[0\] is 9"), deferring(Recycler()):
        tz.ops.gather_scale(x, bad)
        tz.copy(out, x)
    assert not out.any()
