"""Structured arguments, flat signatures and bound calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.binder import TensorView, flat_signature
from terrazzo.host.programs import recording, still_hold
from terrazzo.host.tensors import adopt


class Affine(NamedTuple):
    weight: Any
    bias: Any = None
    mode: str = "add"

    sign = 1


class Negated(NamedTuple):
    weight: Any
    bias: Any = None
    mode: str = "add"

    sign = -1


@dataclass(frozen=True)
class Checked:
    weight: Any
    bias: float
    mode: str = "add"

    sign = 1

    def __post_init__(self):
        assert isinstance(self.weight, np.ndarray)


class Wrapper:
    def __init__(self, weight):
        self._weight = weight

    def __terrazzo_argument__(self):
        return Affine(self._weight, 0.5, "subtract")


@tz.kernel
def apply(layers, x: tz.Tensor):
    at = tz.program_id(0)
    for layer in layers:
        value = x[at] * layer.weight[at] * layer.sign
        if layer.bias is not None:
            value = value + layer.bias if layer.mode == "add" else value - layer.bias
        x[at] = value


@tz.program
def apply_all(layers, x: tz.Tensor):
    apply[x.shape[0]](layers, x)


WEIGHT = np.float32([2, 3, 4])


@pytest.mark.parametrize("call", [apply[3], apply_all])
def test_structures_arrive_as_they_were_given(call):
    for layers, expected in [
        ((Affine(WEIGHT),), WEIGHT),
        ((Negated(WEIGHT),), -WEIGHT),
        ((Affine(WEIGHT, 1.0), Wrapper(WEIGHT)), (WEIGHT + 1) * WEIGHT - 0.5),
        ((Checked(WEIGHT, 7.0),), WEIGHT + 7),
        ((), [1, 1, 1]),
    ]:
        call(layers, x := np.ones(3, np.float32))
        np.testing.assert_array_equal(x, expected)


def test_leaves_are_named_by_their_paths_and_numbers_need_no_new_code():
    first, second = (
        apply_all.prepare((Affine(WEIGHT, bias),), np.ones(3, np.float32)) for bias in (1.0, 2.0)
    )
    assert first.code is second.code
    assert list(first.tensors) == ["layers[0].weight", "x"] and set(first.written) == {"x"}


def test_a_bad_leaf_is_refused_by_its_path():
    with pytest.raises(TypeError, match=r"layers\[0\]\.bias holds a list"):
        apply_all((Affine(WEIGHT, [1.0]),), np.ones(3, np.float32))

    @dataclass
    class Node:
        next: Any = None

    node = Node()
    node.next = node
    with pytest.raises(ValueError, match="may contain itself"):
        apply_all(node, np.ones(3, np.float32))


@tz.program
@flat_signature("x, offset: float = layer.bias, w=layer.weight, modes: constant = (layer.mode,)")
def apply_flat(layer, x: tz.Tensor):
    apply[x.shape[0]]((layer,), x)


def test_a_flat_signature_names_and_orders_the_slots():
    x = np.ones(3, np.float32)
    call = apply_flat.prepare(Wrapper(WEIGHT), x)
    assert list(call.slots) == [x.ctypes.data, 3, 1, 0.5, WEIGHT.ctypes.data, 3, 1]
    assert list(call.code.kinds)[:4] == ["x", "offset", "w", "modes"]
    call.run()
    np.testing.assert_array_equal(x, WEIGHT - 0.5)
    with pytest.raises(TypeError, match=r"layer\[0\] is not in the program's flat signature"):
        apply_flat((WEIGHT,), x)


def test_a_bound_call_repeats_on_other_memory():
    x, other_x, other_weight = np.ones(3, np.float32), np.full(3, 2, np.float32), -WEIGHT
    view = TensorView(*adopt(x, "x")[1].read(x, "x"), x)
    with recording() as calls:
        apply_flat(Affine(WEIGHT, 1.0), view)
    (call,) = calls
    assert call.leaves["x"] is view and still_hold(call.guards)
    call.repeater(["w", "x"])((other_weight.ctypes.data, other_x.ctypes.data), (other_weight, other_x))
    np.testing.assert_array_equal([x, other_x], [WEIGHT + 1, 1 - 2 * WEIGHT])


def test_a_dry_run_binds_nothing():
    with recording(dry=True) as calls:
        apply_flat("not", "tensors")
    assert not calls


GAIN = {"value": 2}


def gain():
    return GAIN["value"]


class GainedTuple(NamedTuple):
    x: Any

    @property
    def factor(self):
        return gain()


@dataclass
class Gained:
    x: Any
    offset = 0

    @property
    def factor(self):
        return gain()


@tz.kernel
def amplify(source, out: tz.Tensor):
    out[0] = source.x[0] * source.factor


@pytest.mark.parametrize("structure", [Gained, GainedTuple])
def test_a_property_is_compiled_again_when_what_it_reads_changes(structure, monkeypatch):
    out = np.zeros(1, np.int64)
    for value in (2, -3):
        monkeypatch.setitem(GAIN, "value", value)
        amplify[1](structure(np.int64([7])), out)
        assert out[0] == 7 * value


def test_an_instance_attribute_that_hides_its_classs_is_refused():
    source = Gained(np.int64([7]))
    source.offset = 1
    with pytest.raises(TypeError, match=r"source\.offset hides an attribute of Gained"):
        amplify[1](source, np.zeros(1, np.int64))
