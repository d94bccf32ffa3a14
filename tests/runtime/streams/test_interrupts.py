"""Wherever Ctrl-C falls in a `with` block, the calls after it are plain calls."""

import inspect
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from interrupting import interrupts
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

import terrazzo as tz
from terrazzo.host.memory import current_recycler, recycling
from terrazzo.host.provider import chosen_target
from terrazzo.host.scopes import PLAIN, current_scope, observers
from terrazzo.runtime.devices import chosen_device


@tz.kernel
def increment(x: tz.Tensor):
    x[0] += 1


def assert_plain():
    assert current_scope.get() is PLAIN
    assert chosen_target.get() is chosen_device.get() is current_recycler.get() is None
    assert not is_in_torch_dispatch_mode()
    assert observers == _get_current_dispatch_mode_stack() == []
    increment[1](x := np.zeros(1))
    assert x[0] == 1


BLOCKS = {
    "graph": lambda: tz.Graph().record(),
    "check_streams": tz.check_streams,
    "profile": lambda: tz.profile(None, summary=False),
    "simulate": lambda: tz.simulate("gfx942"),
    "recycling": recycling,
}


@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
def test_each_kind_of_block(make):
    def work():
        with make():
            pass

    work()
    for _ in interrupts(work):
        assert_plain()


@pytest.mark.parametrize("fails", [False, True])
def test_nested_streams(fails):
    outer, inner, x = tz.Stream(), tz.Stream(), torch.zeros(1)

    def work():
        with pytest.raises(ZeroDivisionError) if fails else ExitStack(), outer, inner:
            increment[1](x)
            x.add_(1 / (not fails))

    work()
    for _ in interrupts(work):
        assert_plain()
        tz.synchronize()


def test_an_outer_stream_stays_current():
    outer, inner = tz.Stream(), tz.Stream()

    def work():
        with inner:
            pass

    with outer:
        scope = current_scope.get()
        for _ in interrupts(work):
            assert current_scope.get() is scope
    assert_plain()


@pytest.mark.parametrize("make", [tz.Stream, BLOCKS["graph"]])
def test_blocks_that_are_entered_without_a_with_statement(make):
    block = make()
    assert hasattr(block, "__exit__")
    block.__enter__()
    assert hasattr(block, "__exit__") and current_scope.get() is not PLAIN
    block.__exit__(None, None, None)
    assert_plain()
    with ExitStack() as stack:
        stack.enter_context(make())
        assert current_scope.get() is not PLAIN
    assert_plain()


def test_dropping_an_earlier_look_at_exit_leaves_no_stream():
    stream = tz.Stream()
    members = inspect.getmembers(stream)
    with stream:
        del members
        assert current_scope.get() is not PLAIN
    assert_plain()
