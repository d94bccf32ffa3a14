"""What only a CPU does with tiles: updates in place, tall register blocks, and transposes by blocks."""

import ml_dtypes
import numpy as np
import pytest
import tiers

import terrazzo as tz
from terrazzo.bench.examples import load_example
from terrazzo.host.provider import use_target
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import PATHS

EVERY_PATH = ["avx2", *(pytest.param(name, marks=tiers.slow) for name in PATHS if name != "avx2")]


def on_this_host(path):
    return use_target(PATHS[path].on(host_target().machine))


@tz.kernel
def recur(x, out, n):
    whole = tz.span(0, 16), tz.span(0, 16)
    a, b, c, fixed = [x[number, whole[0], whole[1]] for number in range(4)]
    for _ in range(n):
        older = a
        a = tz.dot(b, c, a) % 7  # `older` is read later
        c = tz.dot(c, b, c) % 5  # the accumulator is an operand too
        doubled = fixed * 2  # `fixed` has to outlive the loop's iterations
        b = (b.T + b + older + doubled + tz.max(doubled)) % 9
    for number, tile in enumerate((a, b, c)):
        out[number, whole[0], whole[1]] = tile


def test_a_tile_is_overwritten_only_after_its_last_read():
    x, out = np.random.default_rng(0).integers(-4, 5, (4, 16, 16), np.int32), np.zeros((3, 16, 16), np.int32)
    recur[1](x, out, 3)
    a, b, c, fixed = x
    for _ in range(3):
        a, c, b = (b @ c + a) % 7, (c @ b + c) % 5, (b.T + b + a + 2 * fixed + 2 * fixed.max()) % 9
    np.testing.assert_array_equal(out, [a, b, c])


def test_a_result_that_is_asked_for_twice_is_not_overwritten():
    @tz.kernel
    def twice(x, out):
        rows, cols = tz.span(0, 8), tz.span(0, 8)
        tile = x[rows, cols]
        for n in tz.unrolled(2):
            sums, tops = tz.cumsum(tile, 1) + 1, tz.max(tile, 1) + 1
            out[n, rows, cols] = sums * tz.min(sums) + tops[:, None]

    x, out = np.random.default_rng(0).integers(-4, 5, (8, 8)), np.zeros((2, 8, 8), np.int64)
    twice[1](x, out)
    sums = x.cumsum(1) + 1
    np.testing.assert_array_equal(out, [sums * sums.min() + x.max(1, keepdims=True) + 1] * 2)


@pytest.mark.parametrize("path", EVERY_PATH)
@pytest.mark.parametrize("height", [64, 128])
def test_tall_products(path, height):
    numbers = np.random.default_rng(1)
    a, b = (numbers.integers(-4, 5, shape).astype(np.float32) for shape in ((131, 150), (150, 35)))
    out = np.zeros((131, 35), np.float32)
    with on_this_host(path):
        load_example("03_matmul")["matmul"][tz.cdiv(131, height), 2](a, b, out, height, 32, 64)
    np.testing.assert_array_equal(out, a @ b)


def test_transposed_and_strided_operands():
    a, b = np.random.default_rng(4).integers(-4, 5, (2, 40, 42)).astype(np.float32)
    for left, right in ((a.T[:, :21], b.T[:21, :35]), (a[:, ::2], b[:21, ::2])):
        out = np.zeros((len(left), right.shape[1]), np.float32)
        load_example("03_matmul")["matmul"][3, 3](left, right, out, 16, 16, 16)
        np.testing.assert_array_equal(out, left @ right)


def test_an_accumulator_and_its_operands_have_one_buffer_each():
    x = np.zeros((64, 64), np.float32)
    report = load_example("03_matmul")["matmul"].report("avx2")(x, x, x, 64, 64, 64)
    assert report.kernels[0].function.report["scratch_bytes"] == 4 * x.nbytes  # and one for the loop's result


@tz.kernel
def transposes(x, out):
    for number, dtype in enumerate((tz.int8, tz.bfloat16, tz.float32, tz.float64)):
        out[number, tz.span(0, 32), tz.span(0, 16)] = x[tz.span(0, 16), tz.span(0, 32)].to(dtype).T


@pytest.mark.parametrize("path", EVERY_PATH)
def test_transposes(path):
    x, out = np.random.default_rng(2).integers(-128, 128, (16, 32)), np.zeros((4, 32, 16))
    with on_this_host(path):
        transposes[1](x, out)
    np.testing.assert_array_equal(out, [x.T] * 4)


@pytest.mark.parametrize("path", [pytest.param(name, marks=tiers.slow) for name in PATHS])
def test_attention_on_every_bfloat16_atom(path):
    q, k, v = np.random.default_rng(3).standard_normal((3, 1, 100, 32)).astype(ml_dtypes.bfloat16)
    out = np.zeros(q.shape, np.float32)
    with on_this_host(path):
        load_example("04_attention")["attend"][2, 1](q, k, v, out, 32, 64, 32)
    q, k, v = (each[0].astype(np.float64) for each in (q, k, v))
    weights = np.tril(np.exp(q @ k.T / 32**0.5))
    np.testing.assert_allclose(out[0], weights / weights.sum(1, keepdims=True) @ v, atol=1e-2)
