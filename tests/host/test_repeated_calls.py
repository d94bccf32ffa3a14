"""From its third call on, a kernel with like arguments takes the fast path, which has to miss no change."""

import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import torch

import terrazzo as tz
from terrazzo.host.tensors import adopt, key_reader

BIAS = 1


@tz.kernel
def scale(x: tz.Tensor, out: tz.Tensor, gain: float):
    out[tz.program_id(0)] = x[tz.program_id(0)] * gain + BIAS


def warm(x, out):
    for _ in range(3):
        scale[2](x, out, 2.0)


def test_other_addresses_values_grids_and_globals_count(monkeypatch):
    x, out = np.arange(8, dtype=np.float32).reshape(2, 4), np.zeros((2, 4), np.float32)
    warm(x[0], out[0])
    with monkeypatch.context() as patch:
        patch.setattr(scale, "_prepare", None)  # the slow path would fail
        scale[2](gain=2.0, out=out[1], x=x[1])
    assert out.tolist() == [[1, 3, 0, 0], [9, 11, 0, 0]]
    scale[3](x[1], out[1], 2.0)
    scale[2](x[1], out[1], -1.0)
    assert out[1].tolist() == [-3, -4, 13, 0]
    monkeypatch.setitem(globals(), "BIAS", 5)
    scale[2](x[0], out[0], 2.0)
    assert out[0].tolist() == [5, 7, 0, 0]
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        scale[2](x[0], out[0], 2.0)


def test_what_dlpack_does_not_tell_of_a_tensor_counts():
    x, out = torch.ones(4), torch.zeros(4)
    warm(x, out)
    version = out._version
    scale[2](torch.arange(8.0)[4:], out, 2.0)
    assert out.tolist() == [9, 11, 0, 0] and out._version > version
    with torch.inference_mode():
        scale[2](x, unversioned := torch.zeros(4), 2.0)
    assert unversioned[0] == 3
    (freed := torch.ones(8)[4:]).untyped_storage().resize_(0)
    for tensor, problem in (
        (x._neg_view(), "lazily negated"),
        (freed, "has no memory"),
        (x.to("meta"), "on device meta"),
        (x.to_sparse(), "sparse"),
    ):
        with pytest.raises((ValueError, TypeError), match=problem):
            scale[2](tensor, out, 2.0)


def test_values_that_are_checked_differently_have_different_keys():
    x = adopt(torch.ones(4, 4), "x")[0]
    values = [None, 0, 0.0, -0.0, False, "0", (), (0,), (0.0,), ((0,),), x, x.T, x[0], x.int(), (x,)]
    keys = [key_reader()("first", (value,))[0] for value in values]
    assert len(set(keys)) == len(values) and keys[-5] == key_reader()("first", x.clone(), ())[0]
    watched = torch.ones(1, requires_grad=True)
    addresses = key_reader()(None, x[1], (2.0, (watched, (x,))))[1]
    assert addresses == (x[1].data_ptr(), watched.data_ptr(), x.data_ptr())


def test_reading_keys_leaks_nothing():
    x = adopt(torch.ones(4), "x")[0]
    values = (x, 1 << 70, 2.5, (x, None), x._neg_view(), x.to("meta"))

    def read():
        for _ in range(300):
            key_reader()(x, values)
            with suppress(KeyError):
                key_reader()(x, (*values, {}))

    read()
    counts = [*map(sys.getrefcount, values)]
    tracemalloc.start()
    read()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 8000 and [*map(sys.getrefcount, values)] == counts
