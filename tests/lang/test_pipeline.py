"""The copy pipeline, over every copy atom."""

from contextlib import nullcontext

import numpy as np
import pytest
import tiers
from gpu_support import TMA_WAYS, running

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

ATOMS = [(name, number) for name, chip in CHIPS.items() for number in range(len(chip.copy_atoms))]


@tz.function
def inverted(chunk):
    return ~chunk


@tz.kernel
def copy_through(
    source,
    out,
    shape: tz.Const[tuple],
    number: tz.Const,
    stages: tz.Const,
    backwards: tz.Const,
    threads: tz.Const,
):
    """Twice over, and one step past the end."""
    if threads is not None:
        tz.set_workgroup(threads)
    atom, (height, width) = None if number is None else tz.target().copy_atoms[number], shape
    steps = tz.cdiv(source.shape[1], width)
    for top in range(0, 2 * height, height):
        pipeline = tz.Pipeline(tz.Feed(source[top:], shape), stages=stages, atom=atom, backwards=backwards)
        for step in range(steps + 1):
            (tile,) = pipeline.next()
            column = (steps - 1 - step if backwards and step < steps else step) * width
            out[tz.span(top, height), tz.span(column, width)] = tile[tz.span(0, height), tz.span(0, width)]


def assert_copies(shape, number, stages, backwards, dtype=np.int16, threads=None):
    source = np.random.default_rng(0).integers(-99, 99, (shape[0] + 3, 4 * shape[1] + 16)).astype(dtype)
    out = np.full((2 * shape[0], 6 * shape[1]), 7, dtype)
    copy_through[1](source, out, shape, number, stages, backwards, threads)
    expected = np.zeros_like(out)
    expected[: len(source), : source.shape[1]] = source
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("chip", "number"), ATOMS)
@pytest.mark.parametrize("how", ["simulated", "emulated"])
def test_each_atom(how, chip, number):
    fewest = 1 + CHIPS[chip].copy_atoms[number].is_asynchronous
    with running(f"{how} {chip}"):
        assert_copies((64, 64), number, 3, False)
        assert_copies((4, 32), number, fewest, True, np.int8)
        assert_copies((16, 128), number, 4, True, np.int32)


def test_more_copies_in_flight_than_a_counter_holds():
    with running("emulated gfx950"):
        assert_copies((64, 128), 0, 8, False, threads=64)


@pytest.mark.parametrize("backwards", [False, True])
def test_on_the_cpu(backwards):
    assert_copies((8, 32), None, 3, backwards)


@tz.kernel
def one_tile(source, out, convert: tz.Const = None, stages: tz.Const = 2):
    (tile,) = tz.Pipeline(tz.Feed(source, (16, 16), convert=convert), stages=stages).next()
    whole = tz.span(0, 16)
    out[whole, whole] = tile[whole, whole]


def test_conversion_takes_an_atom_that_goes_through_registers():
    source, out = np.arange(256, dtype=np.int32).reshape(16, 16), np.zeros((16, 16), np.int32)
    with tz.simulate("gfx1250"):
        one_tile[1](source, out, inverted)
    np.testing.assert_array_equal(out, ~source)
    with tz.simulate("sm_90"), pytest.raises(tz.CompileError, match=r"cp\.async is asynchronous"):
        one_tile[1](source, out, inverted)


@tz.function
def doubled_in_width(chunk):
    return chunk.to(tz.int16) * 3


@tz.function
def quadrupled_in_width(chunk):
    return chunk.to(tz.float32) * 3


@tz.function
def halved_in_width(chunk):
    return chunk[:8]


@tz.kernel
def widened_tile(source, out, convert: tz.Const):
    (tile,) = tz.Pipeline(tz.Feed(source, (128, 64), convert=convert)).next()
    out[tz.span(0, 128), tz.span(0, 64)] = tile[tz.span(0, 128), tz.span(0, 64)]


@pytest.mark.parametrize(
    ("way", "convert"),
    [
        (None, doubled_in_width),
        ("simulated gfx1201", doubled_in_width),
        ("simulated gfx942", quadrupled_in_width),
    ],
)
def test_conversion_may_widen(way, convert):
    source = np.random.default_rng(0).integers(-128, 128, (125, 48), np.int8)
    out = np.ones((128, 64), np.float32)
    with running(way):
        widened_tile[1](source, out, convert)
        with pytest.raises(tz.CompileError, match="16 bytes, or of 32 or 64"):
            widened_tile[1](source, out, halved_in_width)
    np.testing.assert_array_equal(out, np.pad(source * 3.0, ((0, 3), (0, 16))))


def test_sources_that_cannot_be_copied_are_refused():
    source, out = np.zeros((16, 32), np.int32), np.zeros((16, 16), np.int32)
    with tz.simulate("gfx950"):
        for view in (source[:, 1:17], source[:, :15], source[::-1]):
            with pytest.raises(ValueError, match="multiples of 16 bytes"):
                one_tile[1](view, out)
        with pytest.raises(tz.CompileError, match="last stride of 1"):
            one_tile[1](source.T, out)
        with pytest.raises(tz.CompileError, match="stages is 9"):
            one_tile[1](source, out, stages=9)


@tz.kernel
def product_down_the_rows(a, b, out, number: tz.Const, backwards: tz.Const):
    atom, whole, acc = (
        None if number is None else tz.target().copy_atoms[number],
        tz.span(0, 64),
        tz.zeros((64, 64)),
    )
    feeds = tz.Feed(a, (64, 64)), tz.Feed(b, (64, 64), axis=0)
    pipeline = tz.Pipeline(*feeds, atom=atom, backwards=backwards)
    for _ in range(0, len(b), 64):
        a_tile, b_tile = pipeline.next()
        acc = tz.dot(a_tile[whole, whole], b_tile[whole, whole], acc)
    out[whole, whole] = acc


@pytest.mark.parametrize(
    ("chip", "number"),
    [
        (None, None),
        *(pytest.param(*each, marks=() if each == ("gfx1250", 0) else tiers.slow) for each in ATOMS),
    ],
)
def test_a_feed_that_moves_down(chip, number):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((50, 136), (136, 40)))
    for how, backwards in (("simulated", False), ("emulated", True)):
        out = np.empty((50, 40), np.float32)
        with running(f"{how} {chip}") if chip else nullcontext():
            product_down_the_rows[1](a, b, out, number, backwards)
        np.testing.assert_array_equal(out, a.astype(np.float64) @ b)


@tz.kernel
def windows(source, out, top: int, stop: int, axis: tz.Const[int], backwards: tz.Const[bool]):
    """Each workgroup starts its pipeline twice, at corners of its own, and reads three tiles each time."""
    for turn in range(2):
        first = top + 3 * turn + tz.program_id(0)
        feed = tz.Feed(source[2:][first:, 8 * tz.program_id(0) : stop], (64, 64), axis=axis)
        pipeline = tz.Pipeline(feed, stages=3, backwards=backwards)
        for step in range(3):
            (tile,), whole = pipeline.next(), tz.span(0, 64)
            out[tz.program_id(0), turn, step, whole, whole] = tile[whole, whole]


@pytest.mark.parametrize("way", TMA_WAYS)
@pytest.mark.parametrize(("axis", "backwards"), [(1, True), pytest.param(0, False, marks=tiers.slow)])
def test_slices_are_fed_by_tma_where_the_program_can_map_them(way, axis, backwards):
    source = np.random.default_rng(0).integers(-99, 99, (90, 128)).astype(np.float16)
    for top, stop in ((-40, 104), (5, 8), (86, 128)):
        out, launched = np.ones((2, 2, 3, 64, 64), np.float16), []
        with running(way) as device:
            device.run = lambda launch, run=device.run, seen=launched: (seen.append(launch), run(launch))
            windows[2](source, out, top, stop, axis, backwards)
        assert [each.kernel.tensor_maps for each in launched] == [1]
        for workgroup, turn in np.ndindex(2, 2):
            view = source[2:][top + 3 * turn + workgroup :, 8 * workgroup : stop]
            count, padded = -(-view.shape[axis] // 64), np.pad(view, (0, 192))
            order = [*range(count)][:: -1 if backwards else 1] + [2] * 3
            corners = [(0, 64 * n) if axis else (64 * n, 0) for n in order[:3]]
            wanted = [padded[row : row + 64, column : column + 64] for row, column in corners]
            np.testing.assert_array_equal(out[workgroup, turn], wanted)


def test_a_kernel_that_tma_feeds_fails_as_any_other():
    source, out = np.zeros((90, 128), np.float16), np.zeros((2, 2, 2, 64, 64), np.float16)
    with tz.simulate("sm_90"), pytest.raises(IndexError, match="index 2 is outside axis 2"):
        windows[2](source, out, 0, 128, 1, True)
    (kernel,) = windows.report("sm_90")(source, out, 0, 128, 1, True).kernels
    assert kernel.tensor_maps == 0 and "cp.async.bulk.tensor" in kernel.specialized.binary.assembly
    assert "trap" not in kernel.specialized.binary.assembly
