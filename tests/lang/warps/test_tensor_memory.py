"""Accumulators in tensor memory: against NumPy, and in the PTX against the encodings of CuTe and Triton."""

import re

import numpy as np
import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import running
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

import terrazzo as tz

WAYS = [pytest.param("simulated sm_100", id="simulated"), "emulated sm_100"]


@tz.function
def whole(view: tz.Tensor) -> tz.Tile:
    return view[tz.span(0, view.shape[0]), tz.span(0, view.shape[1])]


@tz.function
def staged(source: tz.Tensor, shape: tuple, flipped: bool = False) -> tz.Tensor:
    tile = source[tz.span(0, shape[0]), tz.span(0, shape[1])]
    tile = tile.T if flipped else tile
    buffer = tz.swizzled_shared(tile.shape, source.dtype)
    buffer[tz.span(0, tile.shape[0]), tz.span(0, tile.shape[1])] = tile
    return buffer


@tz.function
def staged_scales(source: tz.Tensor, shape: tuple) -> tz.Tensor:
    view = tz.shared(tz.scale_layout(shape), source.dtype)
    view[tz.span(0, shape[0]), tz.span(0, shape[1])] = source[tz.span(0, shape[0]), tz.span(0, shape[1])]
    return view


@tz.kernel
def twice(
    a: tz.Tensor,
    b: tz.Tensor,
    scales: tuple | None,
    out: tz.Tensor,
    TILE: tz.Const[tuple],
    flipped: tz.Const[bool] = False,
    mistake: tz.Const[str] = "",
) -> None:
    """Twice `a @ b.T`, by one workgroup with no roles."""
    N, K, blocks, threads = TILE
    tz.set_workgroup(threads)
    acc, done = tz.tensor_memory((128, N), out.dtype), tz.mbarriers(1)[0]
    left, right = staged(a, (128, K), flipped), staged(b, (N, K), flipped)
    if scales is not None:
        scales = staged_scales(scales[0], (128, blocks)), staged_scales(scales[1], (max(N, 128), blocks))
    tz.barrier()
    for turn in range(2):
        pair = (whole(left).T, whole(right)) if flipped else (whole(left), whole(right).T)
        acc.dot(*pair, accumulate=turn > 0 or mistake == "adds at first", scales=scales)
    if mistake == "overwrites":
        tz.barrier()
        left[0, 0] = 0
    if mistake == "ends":
        return
    done.arrive()
    if mistake == "reads early":
        tz.barrier()
    else:
        done.wait(0)
    for first in tz.unrolled(0, N, 128):
        out[tz.span(0, 128), tz.span(first, min(N, 128))] = acc.columns(first, min(N, 128)).load()


def normal(dtype, *shape):
    values = np.random.default_rng(shape).standard_normal(shape)
    return (values * (30 if dtype is np.int8 else 1)).astype(dtype)


def assert_close(out, expected):
    assert np.abs(out - expected).max() <= 2e-6 * np.abs(expected).max()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "N", "K", "threads", "flipped"),
    [
        (bfloat16, 32, 128, 256, False),
        pytest.param(np.float16, 256, 32, 512, True, marks=tiers.slow),
        pytest.param(np.float16, 16, 16, 128, False, marks=tiers.slow),
        pytest.param(bfloat16, 16, 64, 128, True, marks=tiers.slow),
        pytest.param(float8_e4m3fn, 64, 64, 128, False, marks=tiers.slow),
        pytest.param(float8_e5m2, 16, 64, 128, True, marks=tiers.slow),
        pytest.param(np.int8, 256, 128, 256, True, marks=tiers.slow),
    ],
)
def test_a_product(way, dtype, N, K, threads, flipped):
    a, b = normal(dtype, 128, K), normal(dtype, N, K)
    out = np.empty((128, N), np.int32 if dtype is np.int8 else np.float32)
    with running(way):
        twice[1](a, b, None, out, (N, K, 0, threads), flipped)
    assert_close(out, 2 * a.astype(np.float64) @ b.astype(np.float64).T)


def block_scaled(element, scale_dtype, block, lines, K):
    codes, rng = normal(element, lines, K), np.random.default_rng(lines)
    scales = rng.uniform(0.1, 8, (lines, K // block)).astype(scale_dtype)
    values = codes.astype(np.float64) * scales.astype(np.float64).repeat(block, axis=1)
    if element is float4_e2m1fn:
        codes = codes.view(np.uint8)[:, ::2] | codes.view(np.uint8)[:, 1::2] << 4
    return codes, scales, values


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("element", "scale_dtype", "block", "N", "K"),
    [
        pytest.param(float8_e4m3fn, float8_e8m0fnu, 32, 32, 256, marks=tiers.slow),
        pytest.param(float4_e2m1fn, float8_e8m0fnu, 32, 128, 256, marks=tiers.slow),
        (float4_e2m1fn, float8_e4m3fn, 16, 256, 128),
    ],
)
def test_a_block_scaled_product(way, element, scale_dtype, block, N, K):
    (a, a_scales, left), (b, b_scales, right) = (
        block_scaled(element, scale_dtype, block, n, K) for n in (128, N)
    )
    out = np.empty((128, N), np.float32)
    with running(way):
        twice[1](a, b, (a_scales, b_scales), out, (N, a.shape[1], K // block, 256))
    assert_close(out, 2 * left @ right.T)


def test_the_layout_of_scales_is_cutes():
    """Sm1xxBlockScaledBasicChunk is ((32, 4), 4) : ((16, 4), 1)."""
    layout = tz.scale_layout((256, 8))
    places = [(1, 0), (32, 0), (0, 1), (128, 0), (0, 4)]
    assert [layout(each) for each in places] == [16, 4, 1, 512, 1024]


@tiers.slow
def test_the_descriptors_are_tritons():
    """Triton 3.9 gives these for NVFP4 tiles of (128, 128) and (256, 128)."""
    with_tools("sm_100")
    (a, a_scales, _), (b, b_scales, _) = (
        block_scaled(float4_e2m1fn, float8_e4m3fn, 16, n, 128) for n in (128, 256)
    )
    report = twice.report("sm_100")(
        a, b, (a_scales, b_scales), np.empty((128, 256), np.float32), (256, 64, 8, 256)
    )
    numbers = {int(each) for each in re.findall(r" (-?\d+);", report.kernels[0].binary.assembly)}
    assert 138413184 in numbers
    assert {16392, -2147467232} <= {each >> 32 for each in numbers}


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ("reads early", "product-in-flight", "may still write byte .* of tensor memory"),
        ("overwrites", "product-in-flight", "may still read byte 0 of the shared array"),
        pytest.param("ends", "product-in-flight", "frees its tensor memory", marks=tiers.slow),
        pytest.param("adds at first", "uninitialised", "of tensor memory", marks=tiers.slow),
    ],
)
def test_a_mistake_is_found(mistake, kind, message):
    a, b, out = normal(np.float16, 128, 16), normal(np.float16, 16, 16), np.empty((128, 16), np.float32)
    with (
        tz.simulate("sm_100"),
        pytest.raises(tz.verify.SimulationError, match=f"{kind} in twice: .*{message}"),
    ):
        twice[1](a, b, None, out, (16, 16, 0, 128), False, mistake)


@tz.kernel
def misuse(x: tz.Tensor, what: tz.Const[str]) -> None:
    tz.set_workgroup(64 if what == "few threads" else 128)
    acc = tz.tensor_memory((64 if what == "rows" else 128, 128))
    buffer = tz.swizzled_shared((128, 128), tz.float32 if what == "dtype" else tz.float8_e4m3fn)
    if what == "too much":
        tz.Ring(((128, 256), tz.float32, "tensor"), stages=2).wait()[0].load()
    tile = whole(buffer)
    if what == "computed":
        tile = (tile * 2).to(tile.dtype)
    scales = tz.shared((128, 4), tz.float8_e8m0fnu)
    acc.columns(32 if what == "columns" else 0, 64 if what in ("columns", "shape") else 128).dot(
        tile, tile.T, 1 if what == "accumulate" else False, (scales, scales) if what == "scales" else None
    )
    x[tz.span(0, 128), tz.span(0, 128)] = acc.load()


@pytest.mark.parametrize(
    ("chip", "what", "message"),
    [
        ("sm_90", "", "sm_90 has no tensor memory"),
        ("sm_100", "rows", "with 128 rows"),
        ("sm_100", "dtype", "no product of float32; it takes float16"),
        ("sm_100", "too much", "take 640 columns of tensor memory; sm_100 has 512"),
        ("sm_100", "computed", "reads a and b in place"),
        ("sm_100", "columns", "cannot take 64 columns from 32"),
        ("sm_100", "shape", r"cannot add \(128, 128\) times \(128, 128\) to \(128, 64\)"),
        ("sm_100", "accumulate", "it should be a bool"),
        ("sm_100", "scales", r"with tz.scale_layout\(\(128, 4\)\)"),
        ("sm_100", "few threads", "at least 128 threads, not 64"),
    ],
)
def test_a_misuse_is_refused(chip, what, message):
    with tz.simulate(chip), pytest.raises(tz.CompileError, match=message):
        misuse[1](np.empty((128, 128), np.float32), what)


@tiers.slow
def test_no_more_workgroups_of_clusters_fit_on_an_sm_than_its_columns_serve():
    @tz.kernel
    def wide(x):
        tz.set_workgroup(128, cluster=(2,))
        x[tz.span(0, 128), tz.span(0, 16)] = tz.tensor_memory((128, 256)).columns(0, 16).load()

    (kernel,) = wide.report("sm_100")(np.empty((128, 16), np.float32)).kernels
    assert (228 << 10) // (kernel.shared_bytes + 1024) == 512 // 256
