"""The released members of `terrazzo.runtime` behave as they did. The surface records only signatures."""

import ctypes

import numpy as np
import pytest
from terrazzo.runtime.specialization import Request, Specialization, specialize

import terrazzo as tz
from terrazzo.host.tensors import signature_of
from terrazzo.runtime.devices import HostDevice, use_device

VECTOR = signature_of(tz.int64, 1, True)
Service = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Context(ctypes.Structure):
    """The context of calling convention 1."""

    _fields_ = (
        ("unused", ctypes.c_void_p * 3),
        ("release", Service),
        ("unused_too", ctypes.c_void_p * 3),
        ("status", ctypes.c_int64),
        ("message", ctypes.c_char * 1024),
    )


@tz.program
def add(out: tz.Tensor, x: tz.Tensor, amount: int):
    tz.require(x[0] >= 0, "x is negative")
    out[0] = x[0] + amount


@tz.kernel
def fill(out: tz.Tensor, value: int):
    out[tz.program_id(0)] = value


@tz.program
def fill_all(out: tz.Tensor, value: int):
    fill[out.shape[0]](out, value)


class Recorder(HostDevice):
    def __init__(self, target):
        super().__init__(target)
        self.launches = []

    def run(self, launch):
        self.launches.append(launch)


def slots_of(array):
    return array.ctypes.data, array.size, 1


@pytest.fixture
def code():
    return add.specialize(out=VECTOR, x=VECTOR, amount=int)


def test_a_specialization_describes_itself_and_runs_on_slots(code):
    assert isinstance(code, Specialization) and isinstance(code.request, Request)
    assert (code.name, code.written, code.target) == ("add", {"out"}, code.host)
    assert all(read() == value for read, value in code.guards)
    assert specialize(code.request).address == code.address
    out, x = np.zeros(1, np.int64), np.array([4])
    assert code.run(*slots_of(out), *slots_of(x), 3) is None and out[0] == 7
    with pytest.raises(ValueError, match=r"amount is .*; it should fit in 64 bits"):
        code.run(*slots_of(out), *slots_of(x), 1 << 70)


def test_a_request_lists_its_slots_and_traces(code):
    request = code.request
    assert request.function is add and request.kinds == {"out": VECTOR, "x": VECTOR, "amount": int}
    assert request.slots() == [*((name, each) for name in ("out", "x") for each in "Qqq"), ("amount", "q")]
    assert request.place() is None and request.without_places().kinds == request.kinds
    assert request.trace(code.target).name == "add"


@pytest.mark.parametrize("order", [None, [1, 0]])
def test_a_call_with_other_addresses_takes_a_context_and_returns_a_status(code, order):
    context = Context(release=Service(lambda _: None))
    call = code.with_other_addresses((0, 1, 1, 0, 1, 1, 3), order)
    out, x = np.zeros(1, np.int64), np.array([4])
    addresses = [each.ctypes.data for each in ((x, out) if order else (out, x))]
    assert call(ctypes.addressof(context), *addresses) == 0 and out[0] == 7
    x[0] = -1
    assert call(ctypes.addressof(context), *addresses) == 1 and b"x is negative" in context.message


def test_a_host_device_gets_each_launch_even_with_other_addresses(code):
    first, second = np.zeros(3, np.int64), np.zeros(3, np.int64)
    with use_device(Recorder(code.target)) as device:
        fill_all(first, 5)
        call = fill_all.specialize(out=VECTOR, value=int).with_other_addresses((*slots_of(first), 5))
        assert call(0, second.ctypes.data) == 0
    for launch, array in zip(device.launches, (first, second), strict=True):
        assert launch.kernel.name == launch.kernel.function.name == "fill" and launch.grid == (3, 1, 1)
        assert launch.arguments[0] == array.ctypes.data and launch.arguments[-1] == 5
        out, errors = launch.memory
        assert (out.name, out.address, out.size, out.is_written) == ("out", array.ctypes.data, 24, True)
        assert launch.slots[-1] == errors.address
