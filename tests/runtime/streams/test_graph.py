import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from runtime.gpu_checks import add, add_three, pick

import terrazzo as tz


@pytest.mark.parametrize("device", [nullcontext, lambda: tz.simulate("gfx950")], ids=["cpu", "simulated"])
def test_a_replay_sees_new_contents(device):
    a, b, c = np.ones((3, 64), np.float32)
    with device(), tz.Graph().record() as graph:
        add[1](a, a, b, 2.0)
        tz.copy(c, b)
    assert (c == 3).all() and len(graph) == 2
    a[:] = -2
    graph.replay()
    assert (c == -6).all()


def test_a_replay_on_a_stream_keeps_the_graph_and_its_tensors(hold):
    stream, a, out = tz.Stream(), np.ones(600, np.float32), np.zeros(600, np.float32)
    with tz.Graph().record() as graph:
        add_three(a, a, out, out)
    release, alive = hold(stream), weakref.ref(a)
    with stream:
        graph.replay()
    del a, graph
    assert alive() is not None and (out == 2).all()
    release()
    stream.synchronize()
    assert alive() is None and (out == 4).all()


def test_branches_run_at_the_same_time():
    meeting, arrivals, streams = threading.Barrier(2, timeout=120), [], (tz.Stream(), tz.Stream())
    with tz.Graph().record() as graph:
        for stream in streams:
            stream.call(lambda: arrivals.append(meeting.wait()))
    graph.replay()
    assert sorted(arrivals) == [0, 0, 1, 1]


def test_a_graph_may_replay_another():
    total, one = np.zeros(8, np.float32), np.ones(8, np.float32)
    with tz.Graph().record() as inner:
        add[1](total, one, total)
    with tz.Graph().record() as outer:
        inner.replay()
        inner.replay()
    outer.replay()
    assert (total == 5).all()


@pytest.mark.parametrize("spans_streams", [False, True])
def test_a_failed_replay_raises_and_the_next_is_clean(spans_streams):
    divisors, results, first = [1], [], tz.Stream()
    second = tz.Stream() if spans_streams else first
    with tz.Graph().record() as graph:
        for stream in (first, second):
            stream.call(lambda: results.append(6 // divisors[0]))
    divisors[0] = 0
    with pytest.raises(ZeroDivisionError):
        graph.replay()
    divisors[0] = 2
    graph.replay()
    tz.synchronize()
    assert results == [6, 6, 3, 3]


def test_what_a_replay_could_not_repeat_is_refused():
    stream, a = tz.Stream(), torch.ones(4)
    earlier = stream.record()
    for action, message in [
        (lambda: a + 1, "cannot be recorded in a graph"),
        (lambda: stream.wait(earlier), "only for an event that was recorded in it"),
        (stream.query, "a query cannot be recorded"),
        (lambda: stream.free(a), "none can be freed"),
        (lambda: tz.Graph().record().__enter__(), "inside another recording"),
    ]:
        with pytest.raises(RuntimeError, match=message), tz.Graph().record() as graph:
            action()
        with pytest.raises(RuntimeError, match="no finished recording"):
            graph.replay()


def test_a_tensor_that_has_moved_is_noticed():
    table, out = torch.ones(4), torch.zeros(1)
    with tz.Graph().record() as graph:
        pick[1](table, out, 2)
    with pytest.raises(RuntimeError, match="recorded already"), graph.record():
        pass
    table.resize_(1 << 16)
    with pytest.raises(RuntimeError, match="has moved"):
        graph.replay()
