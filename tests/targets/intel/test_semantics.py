"""What the SPIR-V emitter does its own way, run on Intel's OpenCL runtime."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from targets.intel.opencl import on_opencl

import terrazzo as tz

pytestmark = tiers.slow
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes_keep_nan_and_order_zeros(dtype):
    @tz.kernel
    def extremes(a, b, out):
        each = tz.span(0, 64)
        out[0, each], out[1, each] = tz.minimum(a[each], b[each]), tz.maximum(a[each], b[each])

    values = np.array([np.nan, -np.inf, -2, -0.0, 0.0, 1e-40, 3, np.inf], dtype)
    a, b, out = np.repeat(values, 8), np.tile(values, 8), np.zeros((2, 64), dtype)
    with on_opencl():
        extremes[1](a, b, out)
    np.testing.assert_array_equal(out, [np.minimum(a, b), np.maximum(a, b)])
    zeros, signs = (a == 0) & (b == 0), (np.signbit(a), np.signbit(b))
    np.testing.assert_array_equal(
        np.signbit(out)[:, zeros], np.array([np.any(signs, 0), np.all(signs, 0)])[:, zeros]
    )


def test_arithmetic_rounds_each_step_correctly():
    @tz.kernel
    def arithmetic(x, out):
        each = tz.span(0, 1024)
        a, b, c = x[0, each], x[1, each], x[2, each]
        out[0, each], out[1, each], out[2, each] = a / b, tz.sqrt(abs(a)), a * b + c

    a, b, c = x = np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    with on_opencl():
        arithmetic[1](x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, [a / b, np.sqrt(abs(a)), a * b + c])


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64])
def test_atomics(dtype):
    @tz.kernel
    def gather_up(x, out):
        each = tz.span(0, 32)
        row = x[tz.program_id(0), each]
        tz.atomic_add(out[0], each, row)
        tz.atomic_max(out[1], each, row, order="acq_rel")
        tz.atomic_min(out[2], each, row)
        tz.atomic_add(out[3], 1, x[tz.program_id(0), 0])

    x = np.random.default_rng(0).integers(-4, 5, (20, 31)).astype(dtype)
    out, expected = np.zeros((4, 31), dtype), np.zeros((4, 31))
    with on_opencl():
        gather_up[20](x, out)
    exact = x.astype(float)
    expected[:3], expected[3, 1] = (
        (exact.sum(0), exact.max(0).clip(0), exact.min(0).clip(max=0)),
        exact[:, 0].sum(),
    )
    np.testing.assert_array_equal(out.astype(float), expected)


def test_vectors_of_any_size():
    @tz.kernel
    def pick(x, which, out, flags):
        thread = tz.thread_id()
        row = x[thread, tz.lanes(0, 64)]
        turned = tz.wave_shuffle(row[:2], tz.lane_id() + 1)
        out[thread, 0] = row[which[thread]]
        out[thread, tz.lanes(1, 2)] = turned
        flags[thread, tz.lanes(0, 64)] = (row > 0) < (row[5] > 0)

    rng = np.random.default_rng(0)
    x, which = rng.integers(-99, 99, (256, 64), np.int8), rng.integers(0, 64, 256)
    out, flags = np.zeros((256, 3), np.int8), np.zeros((256, 64), bool)
    with on_opencl():
        pick[1](x, which, out, flags)
    np.testing.assert_array_equal(out[:, 0], x[np.arange(256), which])
    np.testing.assert_array_equal(out[:, 1:], np.roll(x[:, :2].reshape(16, 16, 2), -1, 1).reshape(256, 2))
    np.testing.assert_array_equal(flags, (x > 0) < (x[:, 5:6] > 0))


@tz.kernel
def rotate(x, indices, out):
    staged, thread, total = tz.shared(256, tz.float32), tz.thread_id(), 0.0
    for step in range(indices.shape[0]):
        staged[thread] = x[indices[step, thread]]
        tz.barrier()
        value = staged[(thread + 17) % 256]
        tz.barrier()
        if indices[step, thread] % 3 == 0:
            continue
        total += value * x[indices[step, thread] // 2]
    out[thread] = total


def test_a_workgroup_with_barriers_fails_as_one():
    rng = np.random.default_rng(0)
    x, indices = rng.integers(-9, 9, 50).astype(np.float32), rng.integers(0, 50, (3, 256))
    out, after_failure = np.full((2, 256), 0.5, np.float32)
    with on_opencl():
        rotate[1](x, indices, out)
        terms = np.roll(x[indices], -17, 1) * x[indices // 2]
        np.testing.assert_array_equal(out, np.where(indices % 3, terms, 0).sum(0))
        indices[1, 70] = 51
        with pytest.raises(IndexError, match="51"):
            rotate[1](x, indices, after_failure)
    assert (after_failure == 0.5).all()


@pytest.mark.parametrize("value", [True, False, -7, 0.375])
def test_scalar_arguments(value):
    @tz.kernel
    def put(out, value):
        out[0] = value

    out = np.array([not value], type(value))
    with on_opencl():
        put[1](out, value)
    assert out[0] == value


def test_printing(capsys):
    @tz.kernel
    def show(x):
        tz.print("first", x[0], "tile", x[tz.span(0, 4)])

    x = np.arange(4, dtype=np.int32) - 2
    show[1](x)
    expected = capsys.readouterr().out
    with on_opencl():
        show[1](x)
    assert capsys.readouterr().out == expected and "-2" in expected
