import asyncio
import copy
import ctypes
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from runtime.gpu_checks import add, add_three, pick, random

import terrazzo as tz
from terrazzo.compat.weights import converted
from terrazzo.host.runtime import address_of
from terrazzo.host.scopes import PLAIN, current_scope
from terrazzo.runtime.streams import buffers, cpu, queues
from terrazzo.runtime.streams.cpu import MAX_FAILURES


def fail(error):
    raise error


def test_calls_return_at_once_and_run_in_order(hold):
    stream, (a, b, c) = tz.Stream(), np.zeros((3, 600), np.float32)
    release = hold(stream)
    with stream:
        tz.copy(a, np.arange(600, dtype=np.float32))
        add_three(a, a, a, b)
        add[3](a, b, c, -2.0)
    event = stream.record()
    assert not (event.query() or stream.query() or c.any())
    release()
    event.synchronize()
    assert np.array_equal(c, -5 * np.arange(600)) and stream.query() and tz.Event().query()


def test_a_stream_runs_without_the_gil():
    stream, source, result = tz.Stream(), np.ones(1 << 20, np.uint8), np.zeros(1 << 20, np.uint8)
    other = tz.Stream()
    for _ in range(20):
        other.copy(source.copy(), source)
    stream.wait(other)
    stream.copy(result, source)
    marker = stream.record()._marker
    address = address_of("stream_synchronize")
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)(marker.queue.address)  # keeps the GIL while it waits
    assert result.all()


def test_an_operator_reads_its_input_only_when_its_turn_comes(hold):
    stream, x, w = tz.Stream(), np.zeros((2, 3, 64), np.float32), random(16, 64).numpy()
    release, values = hold(stream), random(2, 3, 64).numpy()
    with stream:
        tz.copy(x, values)
        results = [tz.ops.linear(x.swapaxes(0, 1), w) for _ in range(2)]  # its rows have to be gathered
    release()
    stream.synchronize()
    for y in results:
        np.testing.assert_allclose(y, values.swapaxes(0, 1).astype(np.float64) @ w.T, atol=1e-4)


def test_pytorchs_operators_wait_for_the_current_stream():
    a, out = random(200), torch.zeros(200)
    with tz.Stream() as stream:
        stream.call(partial(time.sleep, 0.02))
        add[1](a, a, out)
        assert torch.equal(out + 1, 2 * a + 1)


def copied_late(stream, source):
    stream.call(partial(time.sleep, 0.02))
    tz.copy(result := torch.empty_like(source), source)
    return result


def test_pytorch_still_waits_when_another_task_has_left_its_stream():
    async def task(turns):
        with tz.Stream() as stream:
            for _ in range(turns):
                await asyncio.sleep(0)
            return copied_late(stream, torch.full((1,), 7.0 * turns)).item()

    async def both():
        return await asyncio.gather(task(1), task(3))

    assert asyncio.run(both()) == [7, 21]
    assert not torch._C._len_torch_dispatch_stack()


def test_a_custom_operator_may_mix_our_calls_with_pytorchs():
    library, x = torch.library.Library("stream_tests", "DEF"), random(50)
    library.define("increment(Tensor x) -> Tensor")
    library.impl("increment", lambda x: copied_late(stream, x) + 1, "CPU")
    with tz.Stream() as stream:
        assert torch.equal(torch.ops.stream_tests.increment(x), x + 1)


def test_a_registered_operator_returns_a_scale_that_queued_work_writes():
    import terrazzo.integrations.torch  # noqa: F401

    x, scale = random(2, 128), torch.tensor([[0.375]])
    torch.ops.terrazzo.quantize(x, "fp8-tensor", scale=scale)  # compiling would hide the delay
    with tz.Stream() as stream:
        assert torch.ops.terrazzo.quantize(x, "fp8-tensor", scale=copied_late(stream, scale))[1] == 0.375


def test_weights_that_one_stream_converts_are_ready_for_any():
    codes = random(50)
    with tz.Stream() as stream:
        result = converted(partial(copied_late, stream), codes)
    assert torch.equal(result, codes)


@pytest.mark.parametrize("seed", range(20))
def test_copies_between_any_strides(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(0 if seed == 7 else 1, 5, seed % 4)

    def view():
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1], len(shape))
        whole = np.array(rng.integers(-99, 99, (shape * abs(steps))[order]), np.int16)
        return whole, lambda each: each.transpose(np.argsort(order))[*(np.s_[::n] for n in steps), ...]

    (to, part), (source, its_part) = view(), view()
    expected = to.copy()
    part(expected)[...] = its_part(source)
    tz.copy(part(to), its_part(source))
    assert np.array_equal(to, expected)


def test_a_failure_comes_once_at_the_first_synchronisation_after_it():
    stream, table, out = tz.Stream(name="work"), torch.arange(5.0), torch.zeros(1)
    before = stream.record()
    with stream:
        pick[1](table, out, 9)
        pick[1](table, out, 3)
    before.synchronize()
    with pytest.raises(IndexError, match=r"(?s)index 9.*earlier work on work"):
        stream.synchronize()
    stream.synchronize()
    assert out == 3


def test_a_failure_reaches_those_that_waited_for_it():
    first, second, third = (tz.Stream() for _ in range(3))
    first.call(partial(fail, KeyError("lost")))
    early = second.record()
    second.wait(first)
    third.wait(second)
    early.synchronize()
    with pytest.raises(KeyError, match="lost"):
        third.synchronize()
    tz.synchronize()


@pytest.mark.parametrize("shape", ["two streams", "one stream twice", "a chain"])
def test_raising_one_awaited_failure_does_not_hide_another(shape):
    first, last = tz.Stream(), tz.Stream()
    second = first if shape == "one stream twice" else tz.Stream()
    first.call(partial(fail, KeyError("first")))
    early = first.record()
    (second if shape == "a chain" else last).wait(early)
    second.call(partial(fail, OSError("second")))
    last.wait(second)
    last.call((has_run := threading.Event()).set)
    has_run.wait()
    with pytest.raises(KeyError):
        early.synchronize()
    with pytest.raises(OSError, match="second"):
        last.synchronize()
    tz.synchronize()


def test_streams_that_waited_for_each_other_do_not_keep_each_other(hold):
    first, second = tz.Stream(), tz.Stream()
    release, alive = hold(first), weakref.ref(first._queue)
    second.wait(first)
    first.wait(second)
    release()
    tz.synchronize()
    del first
    assert alive() is None


@pytest.mark.parametrize("count", [2, 100])
def test_raising_one_failure_does_not_hide_a_later_one(count):
    stream, events, has_run = tz.Stream(), [], threading.Event()
    for number in range(count):
        stream.call(partial(fail, ValueError(f"number {number}")))
        events.append(stream.record())
    stream.call(has_run.set)
    has_run.wait()
    with pytest.raises(ValueError, match="number 0"):
        events[0].synchronize()
    with pytest.raises(ValueError, match=rf"(?s)number 1\b{'.*number 99' * (count == 100)}"):
        stream.synchronize()
    stream.synchronize()
    assert len(cpu._raised) < 4 * MAX_FAILURES


def test_a_dropped_streams_failure_is_still_raised():
    tz.Stream().call(partial(fail, OSError("disk")))
    with pytest.raises(OSError, match="disk"):
        tz.synchronize()


def test_a_failure_on_a_simulated_gpu():
    with tz.simulate("sm_90"), tz.Stream() as stream:
        pick[1](torch.ones(5), torch.ones(1), 9)
    with pytest.raises(IndexError, match="index 9"):
        stream.synchronize()


def test_ctrl_c_interrupts_a_wait_and_loses_no_work(hold):
    stream, done = tz.Stream(), []
    release = hold(stream)
    stream.call(partial(done.append, 1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            stream.synchronize()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    release()
    stream.synchronize()
    assert done == [1]


def test_ctrl_c_at_any_call_leaves_the_streams_sound():
    first, second = tz.Stream(), tz.Stream()

    def relay(value):
        buffer, out = first.empty(8, np.int64), np.zeros(8, np.int64)
        first.copy(buffer, np.full(8, value))
        second.wait(first)
        second.copy(out, buffer)
        first.wait(second)
        first.free(buffer)
        second.synchronize()
        return out

    def interrupt(frame, event, argument):
        if (
            event in ("call", "c_return")
            and "terrazzo" in frame.f_globals["__name__"]
            and next(calls) == moment
        ):
            raise KeyboardInterrupt

    for moment in range(0, 400, 2):
        calls = itertools.count()
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            relay(-1)
        sys.setprofile(None)
        assert current_scope.get() is PLAIN and (relay(moment) == moment).all()


def test_a_caller_cannot_run_ahead_without_limit(monkeypatch):
    monkeypatch.setattr(queues, "MAX_PENDING", 16)
    stream, done = tz.Stream(), []
    stream.call(partial(time.sleep, 0.02))
    for number in range(100):
        stream.call(partial(done.append, number))
        assert number - len(done) <= 16
    stream.synchronize()
    assert done == list(range(100))


def test_a_queued_function_may_flood_a_stream_that_waits_for_it(hold):
    first, second, (a, b) = tz.Stream(), tz.Stream(), np.array([[1], [0]])
    release = hold(first)
    first.call(lambda: [second.copy(b, a) for _ in range(4200)])
    second.wait(first)
    release()
    first.synchronize()
    second.synchronize()
    assert b == 1


@pytest.mark.parametrize("dtype", [np.float32, torch.bfloat16])
def test_a_freed_buffer_is_reused_at_once_only_by_its_stream(dtype, hold):
    def address(tensor):
        return tensor.ctypes.data if dtype is np.float32 else tensor.data_ptr()

    stream, other = tz.Stream(), tz.Stream()
    buffer = stream.empty((4, 300), dtype)
    hold(stream)
    stream.copy(buffer, stream.staging((4, 300), dtype))
    stream.free(buffer)
    at = address(buffer)
    del buffer
    assert address(other.empty((4, 300), dtype)) != at and at % 64 == 0
    again = stream.empty((300, 4), dtype)
    assert address(again) == at and again.shape == (300, 4) and again.dtype == dtype


def test_a_dropped_buffer_is_reused_without_a_synchronisation():
    stream = tz.Stream()
    stream.copy(buffer := stream.empty(12_345, np.uint8), np.ones(12_345, np.uint8))
    at = buffer.ctypes.data
    del buffer
    stream._queue.block_until(stream._queue.position())
    assert stream.empty(12_345, np.uint8).ctypes.data == at


def test_freed_buffers_of_ever_new_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(buffers, "KEPT_BYTES", 10_000)
    stream, alive = tz.Stream(), []
    for size in range(1000, 1100):
        stream.free(buffer := np.empty(size, np.uint8))
        alive.append(weakref.ref(buffer))
    assert 5 < sum(each() is not None for each in alive) < 12


ROW = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: tz.Stream("tpu"), ValueError, "device is 'tpu'"),
        (lambda s: tz.Stream(name=3), TypeError, "name is 3"),
        (lambda s: s.wait(None), TypeError, "other is None"),
        (lambda s: s.record(s), TypeError, "should be a tz.Event"),
        (lambda s: s.call(5), TypeError, "should be callable"),
        (lambda s: s.call(partial(asyncio.sleep, 0)), TypeError, "whose body a call does not run"),
        (lambda s: s.call(print, reads=[3]), TypeError, "reads is a int"),
        (lambda s: s.copy(ROW, np.zeros(4)), TypeError, "dtype of source is float64"),
        (lambda s: s.copy(ROW, ROW[:3].copy()), ValueError, r"source has shape \(3,\)"),
        (lambda s: s.copy(ROW[1:], ROW[:3]), ValueError, "shares memory"),
        (lambda s: s.copy(np.broadcast_to(ROW, (2, 4)), ROW), ValueError, "read-only"),
        (lambda s: s.copy(torch.ones(1).expand(4), ROW), ValueError, "should not repeat"),
        (lambda s: s.empty(-1, tz.uint8), ValueError, "none negative"),
        (lambda s: s.empty(2.5, tz.uint8), TypeError, "shape is 2.5"),
        (lambda s: s.empty(1 << 58, tz.uint8), MemoryError, "no memory for a buffer"),
        (lambda s: s.staging((1 << 40, 1 << 40), tz.uint8), MemoryError, "no memory for a buffer"),
        (lambda s: s.free(ROW[::2]), ValueError, "should be contiguous"),
        (lambda s: (s.free(ROW), s.free(ROW)), ValueError, "freed already"),
        (lambda s: (s.free(ROW[:3]), s.free(ROW[2:])), ValueError, "a part of it, has been freed"),
        (copy.copy, TypeError, "cannot be copied"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(tz.Stream())
