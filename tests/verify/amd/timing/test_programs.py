import amd_assembly  # noqa: F401  (skips without the gpu extra)
import ml_dtypes
import numpy as np
import pytest
import tiers

import terrazzo as tz


@tz.kernel
def double(given: tz.Tensor, count: tz.Tensor) -> None:
    count[0] = 2 * given[0]


@tz.kernel
def repeat(count: tz.Tensor, x: tz.Tensor) -> None:
    for at in range(count[0]):
        x[tz.span(256 * at, 256)] *= 2


@tz.program
def double_and_repeat(given: tz.Tensor, x: tz.Tensor) -> None:
    count = tz.workspace(1, tz.int32)
    double[1](given, count)
    repeat[1](count, x)


@tiers.slow
def test_a_launch_is_emulated_only_if_a_later_one_steers_by_it():
    x, times = np.ones(1 << 16, np.float32), []
    for given in (50, 100):
        with tz.verify.estimating("gfx950") as gpu:
            double_and_repeat(np.array([given], np.int32), x)
        first, second = gpu.estimates
        assert gpu.microseconds == first.microseconds + second.microseconds
        times.append(second.microseconds - second.launch_microseconds)
    assert times[1] == pytest.approx(2 * times[0], rel=0.1) and (x == 1).all()


@tiers.slow
def test_autotune_ranks_by_estimate_and_keeps_that_from_other_devices():
    @tz.autotune({"block": [1 << 14, 1024]}, progress=False)
    @tz.kernel
    def fill(out: tz.Tensor, block: tz.Const[int]) -> None:
        at = tz.span(tz.program_id(0) * block, block)
        out[at] = at * 0 + block

    out = np.zeros(1 << 16, np.int32)
    with tz.verify.estimating("gfx942") as gpu:
        fill[lambda out, block: len(out) // block](out)
    (ranking,) = fill.tunings
    assert ranking.choice == {"block": 1024} and "us, estimated" in str(ranking)
    assert [each.workgroups for each in gpu.estimates] == [64] and not out.any()
    with tz.emulate("gfx942"):
        fill[lambda out, block: len(out) // block](out)
    assert (out == 1 << 14).all()


@tiers.slow
def test_a_moe_at_real_size_reads_only_the_experts_that_it_is_routed_to():
    def weights(n, k):
        scales = np.ones((64, n // 128, k // 128), np.float32)
        return tz.QuantizedTensor(np.zeros((64, n, k), ml_dtypes.float8_e4m3fn), scales, "fp8-block128")

    w1, w2, x, times = weights(4096, 7168), weights(7168, 2048), np.zeros((8, 7168), ml_dtypes.bfloat16), []
    for experts in (16, 64):
        ids = np.arange(64, dtype=np.int32).reshape(8, 8) % experts
        with tz.verify.estimating("gfx950") as gpu:
            tz.ops.moe(x, w1, w2, np.ones((8, 8), np.float32), ids)
        at_peak = experts * 3 * 2048 * 7168 / 8e6
        assert at_peak < gpu.microseconds < 4 * at_peak
        times.append(gpu.microseconds)
    assert times[1] > 2 * times[0]
