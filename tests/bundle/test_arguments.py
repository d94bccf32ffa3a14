import math
import re

import pytest

import terrazzo as tz
from terrazzo.bundle.compiling.arguments import bind_arguments, split_assignments
from terrazzo.host.tensors import adopt


@tz.kernel
def kernel(x, count: int, option: tz.Const[object] = 7): ...


def bound(*texts, seen=None):
    return bind_arguments(kernel, split_assignments(texts), seen or {}, {"tz": tz, "FAST": (1, 2)})


@pytest.mark.parametrize(
    ("text", "dtype", "axes", "has_unit_stride"),
    [
        ("bf16[:,:]", tz.bfloat16, 2, True),
        ("e4m3[:]", tz.float8_e4m3fn, 1, True),
        ("uint8[:, :, ::]", tz.uint8, 3, False),
        ("i64[::]", tz.int64, 1, False),
    ],
)
def test_a_tensor_is_read_as_one_of_its_type(text, dtype, axes, has_unit_stride):
    tensor, library = adopt(bound(f"x={text}")["x"], "x")
    signature = library.read(tensor, "x")[0]
    assert (signature.dtype, signature.ndim, signature.has_unit_stride) == (dtype, axes, has_unit_stride)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("128", 128),
        ("1.0", 1.0),
        ("-inf", -math.inf),
        ("(64, 32)", (64, 32)),
        ("None", None),
        ("'a=b'", "a=b"),
        ("bf16", tz.bfloat16),
        ("tz.int8", tz.int8),
        ("FAST", (1, 2)),
    ],
)
def test_constants(text, value):
    found = bound("x=None", f"option={text}")["option"]
    assert found == value and type(found) is type(value)


def test_what_is_given_beats_what_was_seen_and_that_beats_a_default():
    assert bound("x=float") == {"x": 0.0, "count": 0, "option": 7}
    assert bound("x=2", seen={"x": 1, "option": 8}) == {"x": 2, "count": 0, "option": 8}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["x"], "'x' should be NAME=VALUE"),
        (["x=int", "x=int"], "x is given twice"),
        (["y=int"], "kernel has no argument y; it has x, count, option"),
        (["x=f32"], "x is 'f32'; it should be a tensor's type"),
        (["x=f31[:]"], "the dtype of x is 'f31'"),
        (["x=f32[4,4]"], "sizes are run-time values"),
        (["x=f32[" + ":," * 99 + ":]"], "at most 16 axes"),
        (["x=int", "option=fast"], "a string needs quotes"),
        (["x=int", "option=tz.absent"], "a name in the kernel's file"),
    ],
)
def test_mistakes_are_named(texts, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        bound(*texts)
