"""The guards of specialised GPU kernels: which variant a launch gets, and that each is right."""

import numpy as np
import pytest
from gpu_support import running
from numpy.lib.stride_tricks import as_strided
from tiers import slow

import terrazzo as tz
from terrazzo.host.provider import target_named
from terrazzo.passes.gpu.specialize import describe_assumptions
from terrazzo.runtime.devices import HostDevice, use_device


@tz.kernel
def scale_rows(x: tz.Tensor, scale: tz.Tensor, out: tz.Tensor, first: int, seed: int):
    tz.set_workgroup(64)
    rows, cols = tz.span(16 * tz.program_id(0), 16), tz.span(0, 32)
    out[rows, cols] = x[rows, cols + first] * scale[rows][:, None] + seed


def aligned(*shape, skip=0):
    count = int(np.prod(shape))
    memory = np.random.default_rng(count).standard_normal(count + 8).astype(np.float32)
    return memory[-memory.ctypes.data % 16 // 4 + skip :][:count].reshape(shape)


class Picker(HostDevice):
    def run(self, launch):
        self.kernel = launch.kernel


CASES = {
    "dense": (aligned(16, 24), 0, "specialized"),
    "an odd number of rows": (aligned(15, 24), 4, "specialized"),
    "no rows": (aligned(16, 24)[:0], 0, "specialized"),
    "padded rows": (aligned(16, 28)[:, :24], 0, "specialized"),
    "transposed": (aligned(24, 16).T, 1, "specialized"),
    "off by one element": (aligned(16, 24, skip=1), 0, "near"),
    "an odd stride": (aligned(16, 25)[:, :24], 0, "near"),
    "an odd extent": (aligned(16, 24)[:, :23], 0, "near"),
    "an odd start": (aligned(16, 24), -1, "near"),
    "transposed and odd": (aligned(24, 15).T, 0, "near"),
    "a negative stride": (aligned(16, 24)[::-1], 0, "aligned"),
    "a zero stride": (np.broadcast_to(aligned(24), (16, 24)), 0, "aligned"),
    "overlapping rows": (as_strided(aligned(16, 24), (16, 24), (80, 4)), 0, "aligned"),
    "reversed and odd": (aligned(16, 23)[::-1], 0, ""),
    "no unit stride": (aligned(16, 48)[:, ::2], 0, ""),
}


@pytest.mark.parametrize("way", ["emulated gfx942", pytest.param("simulated sm_90", marks=slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_launch_takes_the_best_variant_whose_assumptions_hold(case, way):
    x, first, variant = CASES[case]
    scale, out = aligned(17, skip=1), aligned(17, 32)
    with use_device(Picker(target_named("gfx942"))) as picker:
        scale_rows[2](x, scale, out, first, 3)
    assert picker.kernel.variant == variant
    padded = np.zeros((17, 48), np.float32)
    padded[: len(x), 8 : 8 + x.shape[1]] = x
    with running(way):
        scale_rows[2](x, scale, out, first, 3)
    np.testing.assert_allclose(out, padded[:, 8 + first :][:, :32] * scale[:, None] + 3, atol=1e-6)


def test_a_slice_with_loaded_bounds_is_still_near():
    @tz.kernel
    def negate_sequences(x: tz.Tensor, bounds: tz.Tensor):
        tz.set_workgroup(64)
        sequence = x[bounds[tz.program_id(0), 0] : bounds[tz.program_id(0), 1]]
        sequence[tz.span(0, 16), tz.span(0, 32)] *= -1

    x, bounds = aligned(30, 24), np.array([[1, 6], [9, 7], [-10, 2**40]])
    (kernel,) = negate_sequences.report("gfx942")(x, bounds).kernels
    assert len(kernel.specialized.function.near) == 2
    expected = x.copy()
    expected[np.r_[1:6, 20:30]] *= -1
    with running("emulated gfx942"):
        negate_sequences[3](x, bounds)
    assert np.array_equal(x, expected)


def test_a_guard_does_not_divide_by_a_zero_that_the_kernel_checks():
    @tz.kernel
    def fill_share(x: tz.Tensor, shares: int):
        if shares >= 0:
            x.reshape(len(x) // shares, 1 << shares)[tz.span(0, 2), tz.span(0, 4)] = 1

    x = np.zeros(16, np.int32)
    with running("simulated gfx942"):
        fill_share[1](x, -1)
        with pytest.raises(ZeroDivisionError):
            fill_share[1](x, 0)
    assert not x.any()


@pytest.mark.parametrize(
    ("rows", "stride", "variant"),
    [
        (2**24 - 19, 32, "specialized"),
        (2**24 - 18, 32, "aligned"),
        (2**31, 2**31, "aligned"),
        (4, 2**60, "aligned"),
    ],
)
def test_a_tensor_of_2_gib_keeps_only_its_alignment(rows, stride, variant):
    x = as_strided(aligned(32), (rows, 32), (4 * stride, 4))
    with use_device(Picker(target_named("gfx942"))) as picker:
        scale_rows[1](x, aligned(16), aligned(16, 32), 0, 0)
    assert picker.kernel.variant == variant


@pytest.mark.parametrize(
    ("workgroups", "first", "seed", "variant"),
    [(2**20, -(2**31), 2**62 + 1, "specialized"), (2**20 + 1, 0, 0, "aligned"), (1, 2**31, 0, "aligned")],
)
def test_only_integers_that_reach_an_address_have_to_be_small(workgroups, first, seed, variant):
    with use_device(Picker(target_named("gfx942"))) as picker:
        scale_rows[workgroups](aligned(16, 32), aligned(16), aligned(16, 32), first, seed)
    assert picker.kernel.variant == variant


def test_a_report_has_the_general_kernel_and_says_what_the_specialised_one_assumes():
    x = aligned(16, 32)
    (general,) = scale_rows.report("gfx942")(x, x[0], x, 0, 0).kernels
    assert not general.function.facts and general.specialized.function.variant == "specialized"
    assert describe_assumptions(general.specialized.function) == [
        "out, x aligned to 16 bytes",
        "first, out.layout.stride[0], out.shape[1], x.layout.stride[0], x.shape[1] divisible by 4",
        "first within 32 bits",
        "tensors under 2 GiB, whose rows do not overlap; a grid up to 1,048,576 wide",
    ]
