import sys
import threading
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from runtime.gpu_checks import add

import terrazzo as tz
from terrazzo.runtime.streams.cpu import wait_for_native_streams


@pytest.fixture
def streams():
    yield tz.Stream(name="first"), tz.Stream(name="second")
    tz.synchronize()


def line(offset):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.parametrize("has_run", [False, True])
def test_a_report_has_both_sites_and_the_missing_wait(has_run, streams):
    (first, second), (a, b, c) = streams, np.ones((3, 8), np.float32)
    with pytest.raises(tz.RaceError) as caught, tz.check_streams():
        first.copy(b, a)
        if has_run:
            wait_for_native_streams()  # unseen by the checker, as luck would be
        with second:
            add[1](a, b, c)
    assert str(caught.value).splitlines()[1:] == [
        f"  copy writes destination on first, at {line(-6)}",
        f"  add reads b on second, at {line(-3)}",
        "second should wait for first, or an event on it, between the two",
    ]
    tz.synchronize()
    assert (c == 1).all()  # the call was refused


def test_an_event_covers_only_what_came_before_it(streams):
    (first, second), (a, b, c) = streams, np.ones((3, 8))
    with pytest.raises(tz.RaceError), tz.check_streams():
        event = first.record()
        first.copy(b, a)
        second.wait(event)
        second.copy(c, b)


def test_shared_reads_and_interleaved_writes_are_no_race(streams):
    (first, second), source, out = streams, np.arange(8), np.zeros((8, 2), int)
    with tz.check_streams():
        first.copy(out[:, 0], source)
        second.copy(out[:, 1], source)
        with pytest.raises(tz.RaceError):
            second.copy(out[3], source[:2])
    assert np.equal(out.T, source).all()


@pytest.mark.parametrize(
    "touch", [torch.sum, torch.Tensor.zero_, lambda b: b[3].item(), lambda b: add[1](b, b, torch.empty(8))]
)
def test_the_host_touches_a_result_too_early(touch, streams):
    (first, _), (a, b) = streams, torch.ones(2, 8)
    with tz.check_streams():
        first.copy(b, a)
        with pytest.raises(tz.RaceError, match=rf"on the host, at {__file__}.*\nsynchronize first"):
            touch(b)
        first.record().synchronize()
        touch(b)


def test_queued_functions_say_what_they_touch(streams):
    (first, second), (a, b) = streams, np.ones((2, 8))
    with tz.check_streams():
        first.call(partial(a.fill, 2), writes=a)
        with pytest.raises(tz.RaceError, match="on first"):
            second.call(a.sum, reads=[a])
        second.wait(first)
        second.copy(b, a)
    assert (b == 2).all()


@pytest.mark.parametrize("is_later", [False, True])
def test_what_a_function_queues_comes_after_the_work_before_it(is_later, streams, hold):
    (first, second), (a, b, c), has_run = streams, np.arange(24).reshape(3, 8), threading.Event()

    def relay():
        try:
            second.copy(c, b)
        finally:
            has_run.set()

    with pytest.raises(tz.RaceError) if is_later else nullcontext(), tz.check_streams():
        release = hold(first)
        first.copy(b, a)
        first.call(relay)
        if is_later:
            first.copy(b, a)
        release()
        has_run.wait()
    assert is_later or np.array_equal(c, a)


def test_freeing_is_a_write_and_nothing_may_follow_it(streams):
    (first, second), out = streams, np.zeros(8, np.float32)
    with tz.check_streams():
        buffer = first.empty(8, np.float32)
        second.copy(out, buffer)
        with pytest.raises(tz.RaceError, match="frees buffer on first"):
            first.free(buffer)
        first.wait(second)
        first.free(buffer)
        with pytest.raises(tz.RaceError, match="used after it was freed"):
            first.copy(out, buffer)
        again = first.empty(8, np.float32)
        with pytest.raises(tz.RaceError, match="reuses buffer on first"):
            second.copy(again, out)
        first.copy(again, out)


def test_a_race_inside_a_graph_is_reported_where_it_was_recorded(streams):
    (first, second), (a, b, c) = streams, np.ones((3, 8))
    with tz.Graph().record() as graph:
        first.copy(b, a)
        second.copy(c, b)
    with pytest.raises(tz.RaceError) as caught, tz.check_streams():
        graph.replay()
    assert f"{line(-4)} (in a graph)" in str(caught.value) and line(-3) in str(caught.value)


def test_a_replay_races_with_other_work(streams):
    (first, second), (a, b) = streams, np.ones((2, 8))
    with tz.Graph().record() as graph:
        tz.copy(b, a)
    with pytest.raises(tz.RaceError, match="graph reads source on first"), tz.check_streams():
        with first:
            graph.replay()
        second.copy(a, np.zeros(8))
