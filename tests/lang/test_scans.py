"""Scans, reductions with a user's function, arg-extremes and histograms, against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from gpu_support import BEST_WAYS, running
from tiers import slow

import terrazzo as tz

WAYS = [None, *(pytest.param(way, marks=slow) for way in (*BEST_WAYS, "simulated gfx950"))]


class Affine(NamedTuple):
    """The map h -> scale * h + shift. Integers wrap, so every grouping gives the same bits."""

    scale: tz.Value
    shift: tz.Value


@tz.function
def compose(earlier, later):
    return Affine(earlier.scale * later.scale, earlier.shift * later.scale.to(tz.int16) + later.shift)


def recurrence(scale, shift, axis, reverse=False):
    scale, states = (np.moveaxis(each, axis, 0)[:: -1 if reverse else 1].copy() for each in (scale, shift))
    for step in range(1, len(states)):
        states[step] += states[step - 1] * scale[step].astype(np.int16)
    return np.moveaxis(states[:: -1 if reverse else 1], 0, axis)


def affine_maps(shape):
    random = np.random.default_rng(1)
    return random.integers(-99, 99, shape, np.int32) | 1, random.integers(-99, 99, shape, np.int16)


@tz.kernel
def recur(scale, shift, out, M: tz.Const[int], N: tz.Const[int], axis: tz.Const[int], by_dot: tz.Const[bool]):
    whole = tz.span(0, M), tz.span(0, N)
    scales = scale[whole]
    if by_dot:
        identity = (tz.span(0, N)[:, None] == tz.span(0, N)).to(tz.int8)
        scales = tz.dot(scales.to(tz.int8), identity)
    maps = Affine(scales, shift[whole])
    out[0][whole] = tz.scan(compose, maps, axis).shift
    out[1][whole] = tz.scan(compose, maps, axis, reverse=True).shift
    out[2][whole] = tz.reduce(compose, maps, axis, keepdims=True).shift
    out[3][whole] = tz.reduce(compose, maps).shift


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("shape", "axis", "by_dot"),
    [
        ((1, 2048), 1, False),
        pytest.param((32, 64), 0, False, marks=slow),
        pytest.param((64, 32), 0, True, marks=slow),
        pytest.param((32, 64), 1, True, marks=slow),
        pytest.param((3, 96), 1, False, marks=slow),
    ],
)
def test_a_linear_recurrence_keeps_its_order(way, shape, axis, by_dot):
    assert_recurs(way, shape, axis, by_dot)


def test_a_recurrence_across_lanes_and_waves():
    assert_recurs("emulated gfx942", (1, 2048), 1, by_dot=False)


def assert_recurs(way, shape, axis, by_dot):
    scale, shift = affine_maps(shape)
    out = np.zeros((4, *shape), np.int16)
    with running(way):
        recur[1](scale, shift, out, *shape, axis, by_dot)
    forward = recurrence(scale, shift, axis)
    in_all = recurrence(scale.reshape(-1, 1), shift.reshape(-1, 1), 0)[-1]
    expected = forward, recurrence(scale, shift, axis, True), forward.take([-1], axis), in_all
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


@tz.function
def plus(earlier, later):
    return earlier + later


@tz.kernel
def on_vectors(scale, shift, out):
    some = tz.lanes(0, 13)
    x, maps = scale[some], Affine(scale[some], shift[some])
    out[0, some] = tz.scan(compose, maps).shift
    out[1, some] = tz.scan(compose, maps, reverse=True).shift
    out[2, some] = tz.cumsum(x)
    out[3, some] = tz.cumprod(x % 5 - 5, reverse=True)
    out[4, some] = tz.histogram(x // 8, 13, mask=x != 3)
    out[5, 0], out[5, 1], out[5, 2] = tz.reduce(compose, maps).shift, tz.argmax(x), tz.argmin(x // 64)
    out[5, tz.lanes(3, 1)] = tz.reduce(plus, x > 0, keepdims=True)


@pytest.mark.parametrize("way", WAYS)
def test_vectors(way):
    x, shift = affine_maps((13, 1))
    out = np.zeros((6, 13), np.int64)
    forward, backward = (recurrence(x, shift, 0, reverse)[:, 0] for reverse in (False, True))
    x = x[:, 0]
    with running(way):
        on_vectors[1](x, shift[:, 0], out)
    counts = np.bincount(x[(x >= 0) & (x != 3)] // 8, minlength=13)
    np.testing.assert_array_equal(
        out[:5], [forward, backward, x.cumsum(), (x % 5 - 5)[::-1].cumprod()[::-1], counts]
    )
    assert out[5, :4].tolist() == [forward[-1], x.argmax(), (x // 64).argmin(), (x > 0).sum()]


@tz.kernel
def summarize(x, sums, places, counts, N: tz.Const[int]):
    whole = tz.span(0, 8), tz.span(0, N)
    tile = x[whole]
    finite = tz.where(abs(tile) < 99, tile, 0)
    sums[0][whole] = tz.cumsum(finite, 1)
    sums[1][whole] = tz.cumsum(finite > 0, 0, reverse=True)
    sums[2][whole] = tz.scan(plus, finite + 4096 * (whole[1] == 0), 1)  # past what float16 holds exactly
    sums[3][whole] = tz.max(finite.reshape(2, 4, N), (0, -1), keepdims=True).reshape(4, 1)[whole[0] % 4]
    places[0, whole[0]], places[1, whole[0]] = tz.argmax(tile, 1), tz.argmin(tile, -1)
    places[2, 0], places[2, 1] = tz.argmax(tile), tz.argmin(finite)
    for row in range(2):
        counts[row, tz.span(0, 6)] = tz.histogram(finite.to(tz.int8) + row, 6, mask=whole[1] % 3 > 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("N", [64, pytest.param(48, marks=slow)])
def test_sums_places_and_counts(way, N):
    x = np.random.default_rng(2).integers(-9, 10, (8, N)).astype(np.float16)
    x[1, [5, 9, 40]] = np.inf, np.nan, -np.nan
    x[2], x[3, 7], x[4] = -np.inf, np.inf, np.copysign(0, x[4])
    sums, places, counts = (
        np.zeros((4, 8, N), np.float32),
        np.zeros((3, 8), np.int64),
        np.zeros((2, 6), np.int32),
    )
    with running(way):
        summarize[1](x, sums, places, counts, N)
    finite = np.where(np.isfinite(x), x, 0).astype(np.int64)
    tops = np.tile(finite.reshape(2, 4, N).max((0, 2)), 2)[:, None]
    expected = finite.cumsum(1), (finite > 0)[::-1].cumsum(0)[::-1], finite.cumsum(1) + 4096, tops
    np.testing.assert_array_equal(sums, np.broadcast_arrays(*expected))
    np.testing.assert_array_equal(places[:2], [x.argmax(1), x.argmin(1)])
    assert places[2, :2].tolist() == [x.argmax(), finite.argmin()]
    counted = finite[:, np.arange(N) % 3 > 0]
    assert counts.tolist() == [[(counted + row == number).sum() for number in range(6)] for row in range(2)]


@tz.function
def adds_a_total(earlier, later):
    return earlier + tz.sum(later)


@tz.function
def branches(earlier, later):
    return earlier if earlier > later else later


@pytest.mark.parametrize(("combine", "reason"), [(adds_a_total, "elementwise"), (branches, "tz.where")])
def test_a_function_that_is_not_elementwise_is_refused_at_its_line(combine, reason):
    @tz.kernel
    def run(x):
        x[tz.span(0, 4)] = tz.scan(combine, x[tz.span(0, 4)])

    with pytest.raises(tz.CompileError, match=reason) as raised:
        run[1](np.zeros(4, np.float32))
    assert raised.value.location.text.startswith("return earlier")


@tz.kernel
def recur_transposed(scale, shift, out):
    rows, columns = tz.span(0, 128), tz.span(0, 256)
    maps = Affine(scale[rows, columns].T, shift[rows, columns].T)
    out[rows, columns] = tz.scan(compose, maps, 1).shift.T


@slow
def test_waves_that_hold_alternate_steps_do_not_exchange_the_whole_tile():
    scale, shift = affine_maps((128, 256))
    out = np.zeros_like(shift)
    with running("simulated gfx942"):  # whose shared memory is a third of these tiles
        recur_transposed[1](scale, shift, out)
    np.testing.assert_array_equal(out, recurrence(scale, shift, 0))
