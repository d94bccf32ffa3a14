"""Dots on warpgroup atoms: against NumPy, and in the PTX against the facts of CuTe and Triton."""

import re

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import running

import terrazzo as tz
from terrazzo.layout import Swizzle, SwizzledLayout
from terrazzo.passes.warpgroups import waits

FP8 = ml_dtypes.float8_e4m3fn
WAYS = ["simulated sm_90"]


@tz.kernel
def matmul(
    a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, TILE: tz.Const[tuple], precision: tz.Const[str] = "exact"
) -> None:
    BLOCK_M, BLOCK_N, BLOCK_K, threads = TILE
    tz.set_workgroup(threads)
    rows, cols = tz.span(0, BLOCK_M), tz.span(0, BLOCK_N)
    acc = tz.zeros((BLOCK_M, BLOCK_N), out.dtype)
    for k in range(0, a.shape[1], BLOCK_K):
        ks = tz.span(k, BLOCK_K)
        acc = tz.dot(a[rows, ks], b[ks, cols], acc, precision=precision)
    out[rows, cols] = acc


def operands(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(shape) * (30 if dtype is np.int8 else 1)).astype(dtype) for shape in shapes]


def assert_product(out, a, b, tolerance=1e-5):
    expected = a.astype(np.float64) @ b.astype(np.float64)
    assert np.linalg.norm(out - expected) <= tolerance * np.linalg.norm(expected)


def remarks_of(kernel, *arguments):
    """Where each dot runs, in the variant that these arguments launch."""
    with tz.simulate("sm_90") as device:
        run, launched = device.run, []
        device.run = lambda launch: launched.append(launch.kernel) or run(launch)
        kernel[1](*arguments)
    return [each.text for each in launched[0].function.remarks if each.kind == "matrix"]


def slow(*values):
    return pytest.param(*values, marks=tiers.slow)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "orders", "tile", "K"),
    [
        (np.float16, "CC", (128, 128, 64, 256), 328),
        (ml_dtypes.bfloat16, "FF", (64, 32, 32, 256), 104),
        slow(np.float16, "CF", (128, 24, 16, 128), 48),
        slow(np.float16, "FC", (64, 8, 128, 256), 136),
        slow(np.float16, "CC", (64, 512, 32, 128), 64),
        slow(np.float16, "CC", (192, 112, 48, 512), 101),
        slow(np.float16, "CC", (64, 64, 64, 128), 0),
        slow(np.int8, "CF", (64, 64, 256, 128), 512),
        slow(np.int8, "FC", (128, 32, 32, 256), 96),
    ],
)
def test_a_plain_gemm_runs_on_warpgroups(way, dtype, orders, tile, K):
    M, N = tile[0] - 16, tile[1]
    a, b = map(np.require, operands(dtype, (M, K), (K, N)), (None, None), orders)
    out = np.ones((M, N), np.int32 if dtype is np.int8 else np.float32)
    with running(way):
        matmul[1](a, b, out, tile)
    assert_product(out, a, b)
    assert all(each.startswith("on wgmma") for each in remarks_of(matmul, a, b, out, tile))


@tz.kernel
def from_views(
    a: tz.Tensor,
    b: tz.Tensor,
    out: tz.Tensor,
    swizzle_bits: tz.Const[int],
    synchronizes: tz.Const[bool] = True,
) -> None:
    """a.T @ a[:, 64:] and b @ b[32:].T, from buffers in panels: M-major, N-major, and K-major twice."""
    tz.set_workgroup(128)
    row = 8 << swizzle_bits
    rows, columns = tz.span(0, 64), tz.span(0, 128)
    layout = tz.Layout((64, (row, 128 // row)), (row, (1, 64 * row)))
    buffer = tz.shared(SwizzledLayout(Swizzle(swizzle_bits, 3, 3), layout), a.dtype)
    buffer[rows, columns] = a[rows, columns]
    if synchronizes:
        tz.barrier()
    tile = buffer[rows, columns]
    out[columns, rows] = tz.dot(tile.T, buffer[rows, tz.span(64, 64)])
    b[rows, tz.span(0, 32)] = tz.dot(tile[:, 32:64], buffer[tz.span(32, 32), tz.span(96, 32)].T)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("swizzle_bits", [0, slow(1), slow(2), 3])
def test_views_are_read_where_they_lie(way, swizzle_bits):
    (a,), b, out = (
        operands(np.float16, (64, 128)),
        np.empty((64, 32), np.float32),
        np.empty((128, 64), np.float32),
    )
    with running(way):
        from_views[1](a, b, out, swizzle_bits)
    assert_product(out, a.T, a[:, 64:])
    assert_product(b, a[:, 32:64], a[32:, 96:].T)
    assert all("both operands" in each for each in remarks_of(from_views, a, b, out, swizzle_bits))


@tz.kernel
def overwritten(a: tz.Tensor, out: tz.Tensor) -> None:
    span, buffer = tz.span(0, 64), tz.swizzled_shared((64, 64), a.dtype)
    buffer[span, span] = a[span, span]
    tz.barrier()
    tile = buffer[span, span]
    tz.barrier()
    buffer[span, span] = tz.zeros((64, 64), a.dtype)
    out[span, span] = tz.dot(tile, tile)


def test_a_view_that_changes_before_the_dot_is_read_in_time():
    (a,), out = operands(np.float16, (64, 64)), np.empty((64, 64), np.float32)
    (remark,) = remarks_of(overwritten, a, out)
    assert "may change before the dot" in remark
    assert_product(out, a, a)


@tz.kernel
def computed(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, N: tz.Const[int]) -> None:
    rows, cols, acc = tz.span(0, 64), tz.span(0, N), tz.zeros((64, N))
    for k in range(0, a.shape[1], 32):
        ks = tz.span(k, 32)
        acc = tz.dot(a[rows, ks], b[ks, cols].to(a.dtype), acc)
    out[rows, cols] = acc


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("N", "how"), [(64, "transposed"), slow(32, "written to shared memory")])
def test_b_may_be_computed(way, N, how):
    (a,), (b,), out = (
        operands(np.float16, (64, 96)),
        operands(np.int8, (96, N)),
        np.empty((64, N), np.float32),
    )
    with running(way):
        computed[1](a, b, out, N)
    assert_product(out, a, b)
    assert how in remarks_of(computed, a, b, out, N)[0]


@tz.kernel
def chained(q: tz.Tensor, k: tz.Tensor, out: tz.Tensor) -> None:
    """(q @ k.T) @ k, where k comes from outside the loop, and a is first loaded and then computed."""
    rows, keys, features = tz.span(0, 128), tz.span(0, 16), tz.span(0, 32)
    tile, acc = k[keys, features], tz.zeros((128, 32))
    for head in range(q.shape[0]):
        acc = tz.dot(tz.dot(q[head, rows, features], tile.T).to(k.dtype), tile, acc)
    out[rows, features] = acc


@pytest.mark.parametrize("way", WAYS)
def test_a_may_come_from_registers(way):
    (q, k), out = operands(np.float16, (2, 128, 32), (16, 32)), np.empty((128, 32), np.float32)
    with running(way):
        chained[1](q, k, out)
    assert_product(out, q.astype(np.float64).sum(0) @ k.T, k, 1e-3)


@tz.kernel
def scaled(
    a: tz.Tensor, b: tz.Tensor, scales: tz.Tensor, out: tz.Tensor, precision: tz.Const[str] = "fast"
) -> None:
    span, ks = tz.span(0, 64), tz.span(0, 256)
    by_row, by_column = scales[0, span], scales[1, span]
    out[span, span] = tz.dot(
        a[span, ks], b[span, ks].T, out[span, span], (by_row, by_column), precision=precision
    )


@pytest.mark.parametrize("way", WAYS)
def test_fast_float8_is_promoted_and_scaled(way):
    (a, b), (scales, start) = operands(FP8, (64, 256), (64, 256)), operands(np.float32, (2, 64), (64, 64))
    out = start.copy()
    with running(way):
        scaled[1](a, b, scales, out)
    assert_product(out - start, a * scales[0, :, None], b.T * scales[1], 5e-4)
    assert scaled.report("sm_90")(a, b, scales, out).thread_ir.count("steps=4") == 2


def test_float8_keeps_its_accuracy_unless_asked():
    (a, b), out = operands(FP8, (64, 32), (32, 8)), np.empty((64, 8), np.float32)
    (remark,) = remarks_of(matmul, a, b, out, (64, 8, 32, 128))
    assert remark.startswith("on mma.m16n8k32.e4m3") and 'precision="fast"' in remark
    with pytest.raises(tz.CompileError, match="precision is 'high'; it should be 'exact' or 'fast'"):
        matmul[1](a, b, out, (64, 8, 32, 128), "high")


def test_the_main_loop_overlaps_and_has_tritons_descriptors():
    (a, b), out = operands(np.float16, (128, 64), (64, 128)), np.empty((128, 128), np.float32)
    with_tools("sm_90")
    variant = matmul.report("sm_90")(a, b, out, (128, 128, 64, 256)).kernels[0].specialized
    assert not variant.report.resources.serialized and not variant.report.resources.spilled_registers
    assembly = variant.binary.assembly
    assert re.search(r"wgmma.wait_group.sync.aligned\s+1;", assembly)
    # The 128-byte swizzle, with groups 1,024 bytes apart; b is N-major, with panels 8,192 bytes apart.
    assert str(0x4000004000000000) in assembly and str(0x4000004002000000) in assembly
    assert len(re.findall(r"m64n128k16.f32.f16.f16 .*, 1, 1, 1, 0, 1;", assembly)) == 4


# The simulator's findings


def test_a_missing_barrier_before_a_product_is_a_race():
    (a,), b, out = (
        operands(np.float16, (64, 128)),
        np.empty((64, 32), np.float32),
        np.empty((128, 64), np.float32),
    )
    with pytest.raises(tz.verify.SimulationError, match="race"), tz.simulate("sm_90"):
        from_views[1](a, b, out, 3, False)


@pytest.mark.parametrize(
    ("pending", "message"), [(2, "may still read byte"), slow(None, "is read before it has been awaited")]
)
def test_waits_that_are_too_weak_are_found(monkeypatch, tmp_path, pending, message):
    place_waits = waits.place_waits

    def weakened(function):
        place_waits(function)
        for op in (each for each in function.body.walk() if each.name == "await_products"):
            op.attrs["pending"] = 1 if op.results else pending or 1

    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path))
    monkeypatch.setattr(waits, "place_waits", weakened)
    (a, b), out = operands(np.float16, (64, 128), (128, 64)), np.empty((64, 64), np.float32)
    with (
        pytest.raises(tz.verify.SimulationError, match=f"product-in-flight.*{message}"),
        tz.simulate("sm_90"),
    ):
        tz.kernel(matmul.python)[1](a, b, out, (64, 64, 32, 128))
