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
SIMULATED = "simulated sm_90"
WAYS = [SIMULATED, pytest.param("emulated sm_90", marks=tiers.slow)]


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


def launch(way, kernel, *arguments):
    """Run one workgroup, and return the variant that ran."""
    with running(way) as device:
        run, launched = device.run, []
        device.run = lambda launch: launched.append(launch.kernel) or run(launch)
        kernel[1](*arguments)
    return launched[0]


def remarks_of(variant):
    return {each.text for each in variant.function.remarks if each.kind == "matrix"}


def operations_of(variant, name):
    return [op for op in variant.function.body.walk() if op.name == name]


def slow(*values):
    return pytest.param(*values, marks=tiers.slow)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "orders", "tile", "K"),
    [
        (np.float16, "CC", (128, 16, 64, 256), 328),
        slow(np.float16, "CC", (128, 128, 64, 256), 328),
        slow(ml_dtypes.bfloat16, "FF", (64, 32, 32, 256), 104),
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
    variant = launch(way, matmul, a, b, out, tile)
    assert_product(out, a, b)
    assert {each[:8] for each in remarks_of(variant)} == {"on wgmma"}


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


@tiers.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("swizzle_bits", [0, 1, 2, 3])
def test_views_are_read_where_they_lie(way, swizzle_bits):
    (a,), b, out = (
        operands(np.float16, (64, 128)),
        np.empty((64, 32), np.float32),
        np.empty((128, 64), np.float32),
    )
    variant = launch(way, from_views, a, b, out, swizzle_bits)
    assert_product(out, a.T, a[:, 64:])
    assert_product(b, a[:, 32:64], a[32:, 96:].T)
    assert remarks_of(variant) == {"on wgmma.f32.f16.f16, with both operands in shared memory"}


# Where b starts in a 96 x 64 buffer, with None for a row that is known only at run time; and whether it is
# read there. Rows have to start a group of eight, and nothing may be masked.
CORNERS = {
    (8, 8): True,
    (64, 32): True,
    (None, 16): True,
    (3, 0): False,
    (0, 4): False,
    (80, 0): False,
    (0, 40): False,
}
STARTS = tuple(CORNERS)


@tz.kernel
def from_corners(a: tz.Tensor, out: tz.Tensor, step: int) -> None:
    rows, ks = tz.span(0, 64), tz.span(0, 32)
    buffer = tz.swizzled_shared((96, 64), a.dtype)
    buffer[tz.span(0, 96), rows] = a[tz.span(0, 96), rows]
    tz.barrier()
    for number, (top, left) in enumerate(STARTS):
        b = buffer[tz.span((step & 3) * 8 if top is None else top, 32), tz.span(left, 32)]
        out[number, 0, rows, ks] = tz.dot(buffer[16:][rows, ks], b)
        b = buffer[tz.span((step & 3) * 8 if top is None else top, 32), tz.span(left, 32)]
        out[number, 1, rows, ks] = tz.dot(buffer[ks, rows].T, b.T)


@tiers.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_tile_may_start_anywhere_in_a_view(way):
    (a,), out = operands(np.float16, (96, 64)), np.empty((len(CORNERS), 2, 64, 32), np.float32)
    variant = launch(way, from_corners, a, out, 5)
    for (top, left), (by_rows, by_columns) in zip(CORNERS, out, strict=True):
        b = np.pad(a, (0, 32))[8 if top is None else top :, left:][:32, :32]
        assert_product(by_rows, a[16:80, :32], b)
        assert_product(by_columns, a[:32].T, b.T)
    places = [each.text.startswith("on wgmma") for each in variant.function.remarks if each.kind == "matrix"]
    assert places[::2] == places[1::2] == list(CORNERS.values())


@tz.kernel
def from_pipeline(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor) -> None:
    pipeline = tz.Pipeline(tz.Feed(a, (64, 32)), tz.Feed(b, (32, 64), axis=0), stages=3)
    span, ks, acc = tz.span(0, 64), tz.span(0, 32), tz.zeros((64, 64))
    for _ in range(0, a.shape[1], 32):
        a_stage, b_stage = pipeline.next()
        acc = tz.dot(a_stage[span, ks], b_stage[ks, span], acc)
    out[span, span] = acc


@tiers.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_pipelines_stages_are_read_where_they_lie(way):
    (a, b), out = operands(np.float16, (64, 136), (136, 64)), np.empty((64, 64), np.float32)
    (remark,) = remarks_of(launch(way, from_pipeline, a, b, out))
    assert "both operands" in remark
    assert_product(out, a, b)


@tz.kernel
def overwritten(a: tz.Tensor, out: tz.Tensor) -> None:
    span, buffer = tz.span(0, 64), tz.swizzled_shared((64, 64), a.dtype)
    buffer[span, span] = a[span, span]
    tz.barrier()
    tile = buffer[span, span]
    tz.barrier()
    buffer[span, span] = tz.zeros((64, 64), a.dtype)
    out[span, span] = tz.dot(tile, tile)


@tiers.slow
def test_a_view_that_changes_before_the_dot_is_read_in_time():
    (a,), out = operands(np.float16, (64, 64)), np.empty((64, 64), np.float32)
    (remark,) = remarks_of(launch(SIMULATED, overwritten, a, out))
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
@pytest.mark.parametrize(("N", "how"), [slow(64, "transposed"), slow(32, "written to shared memory")])
def test_b_may_be_computed(way, N, how):
    (a,), (b,), out = (
        operands(np.float16, (64, 96)),
        operands(np.int8, (96, N)),
        np.empty((64, N), np.float32),
    )
    (remark,) = remarks_of(launch(way, computed, a, b, out, N))
    assert_product(out, a, b)
    assert how in remark


@tz.kernel
def chained(q: tz.Tensor, k: tz.Tensor, out: tz.Tensor) -> None:
    """(q @ k.T) @ k, where k comes from outside the loop, and a is first loaded and then computed."""
    rows, keys, features = tz.span(0, 128), tz.span(0, 16), tz.span(0, 32)
    tile, acc = k[keys, features], tz.zeros((128, 32))
    for head in range(q.shape[0]):
        acc = tz.dot(tz.dot(q[head, rows, features], tile.T).to(k.dtype), tile, acc)
    out[rows, features] = acc


@tiers.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_may_come_from_registers(way):
    (q, k), out = operands(np.float16, (2, 128, 32), (16, 32)), np.empty((128, 32), np.float32)
    (loop,) = operations_of(launch(way, chained, q, k, out), "loop")[-1:]
    assert sum(op.name == "barrier" for op in loop.blocks[0].walk()) == 1  # k is written before the loop
    assert_product(out, q.astype(np.float64).sum(0) @ k.T, k, 1e-3)


@tz.kernel
def scaled(a: tz.Tensor, b: tz.Tensor, scales: tz.Tensor, out: tz.Tensor, N: tz.Const[int]) -> None:
    tz.set_workgroup(128)
    rows, cols, ks = tz.span(0, 64), tz.span(0, N), tz.span(0, 256)
    buffer = tz.swizzled_shared((N, 256), b.dtype)
    buffer[cols, ks] = b[cols, ks]
    tz.barrier()
    by = scales[0, rows], scales[1, cols]
    out[rows, cols] = tz.dot(a[rows, ks], buffer[cols, ks].T, out[rows, cols], by, precision="fast")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("N", [24, slow(112)])
def test_fast_float8_is_promoted_every_128_and_takes_any_width_at_once(way, N):
    (a, b), (scales, start) = operands(FP8, (64, 256), (N, 256)), operands(np.float32, (2, 128), (64, N))
    variant = launch(way, scaled, a, b, scales, out := start.copy(), N)
    assert_product(out - start, a * scales[0, :64, None], b.T * scales[1, :N], 5e-4)
    products = [op.attrs["product"] for op in operations_of(variant, "start_product")]
    assert [(each.columns, each.steps, each.accumulates) for each in products] == [(N, 4, False)] * 2


@tz.function
def produce(ring: tz.Ring, K: int) -> None:
    for k in range(0, K, 64):
        ring.put((0, k), (k, 0))


@tz.function
def consume(ring: tz.Ring, K: int, out: tz.Tensor, lags: bool) -> None:
    span, acc = tz.span(0, 64), tz.zeros((64, 64))
    for k in range(0, K, 64):
        a, b = ring.wait()
        acc = tz.dot(a[span, span], b[span, span], acc)
        if k > 0 or not lags:
            ring.release(overlap=True)
    out[span, span] = acc


@tz.kernel
def overlapped(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, lags: tz.Const[bool]) -> None:
    tz.set_workgroup(256)
    ring, K = tz.Ring(tz.TensorMap(a, (64, 64)), tz.TensorMap(b, (64, 64)), stages=2), a.shape[1]
    tz.run_roles(tz.Role(consume, ring, K, out, lags, threads=128), tz.Role(produce, ring, K, threads=32))


@tiers.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_ring_may_lag_so_that_products_overlap(way):
    (a, b), out = operands(np.float16, (64, 320), (320, 64)), np.empty((64, 64), np.float32)
    with_tools("sm_90")
    variant = launch(way, overlapped, a, b, out, True)
    assert_product(out, a, b)
    assert 1 in [op.attrs["pending"] for op in operations_of(variant, "await_products")]
    assert not operations_of(variant, "proxy_fence") and not variant.binary.resources.serialized
    with pytest.raises(RuntimeError, match=r"product-in-flight|wgmma"):
        launch(way, overlapped, a, b, out, False)


def test_float8_keeps_its_accuracy_unless_asked():
    (a, b), out = operands(FP8, (64, 32), (32, 8)), np.empty((64, 8), np.float32)
    (remark,) = remarks_of(launch(SIMULATED, matmul, a, b, out, (64, 8, 32, 128)))
    assert remark.startswith("on mma.m16n8k32.e4m3") and 'precision="fast"' in remark
    with pytest.raises(tz.CompileError, match="precision is 'high'; it should be 'exact' or 'fast'"):
        matmul[1](a, b, out, (64, 8, 32, 128), "high")


@tiers.slow
def test_the_main_loop_overlaps_and_has_tritons_descriptors():
    (a, b), out = operands(np.float16, (128, 64), (64, 128)), np.empty((128, 128), np.float32)
    with_tools("sm_90")
    variant = matmul.report("sm_90")(a, b, out, (128, 128, 64, 256)).kernels[0].specialized
    assert not variant.report.resources.serialized and not variant.report.resources.spilled_registers
    assembly = variant.binary.assembly
    assert re.search(r"wgmma.wait_group.sync.aligned\s+1;", assembly)
    # The 128-byte swizzle, with groups 1,024 bytes apart; b is N-major, with panels 8,192 bytes apart.
    assert str(0x4000004000000000) in assembly
    assert 8192 >> 4 in {int(each) >> 16 for each in re.findall(r"add.s32 .*, (\d+);", assembly)}
    assert len(re.findall(r"m64n128k16.f32.f16.f16 .*, 1, 1, 1, 0, 1;", assembly)) == 4


# The simulator's findings


@tiers.slow
def test_a_missing_barrier_before_a_product_is_a_race():
    (a,), b, out = (
        operands(np.float16, (64, 128)),
        np.empty((64, 32), np.float32),
        np.empty((128, 64), np.float32),
    )
    with pytest.raises(tz.verify.SimulationError, match="race"), tz.simulate("sm_90"):
        from_views[1](a, b, out, 3, False)


@pytest.mark.parametrize(
    ("pending", "message"), [slow(2, "may still read byte"), slow(None, "is read before it has been awaited")]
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
