import mmap
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from gemm_support import BF16, FP8, NAN_CODES, exact_values, random_quantized, worst_row
from tiers import slow
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.ops import linear
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.packing import Packing
from terrazzo.runtime.status import status
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import PATHS

# Either side of each change of schedule, register block, scale block and workgroup.
TOKENS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 33, 50)
SHAPES = ((1, 1), (5, 31), (13, 131), (97, 128), (130, 192), (259, 576))


def tokens_of(rng, shape, dtype):
    if isinstance(dtype, str):
        return random_quantized(rng, shape, dtype)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 6, (*shape[:-1], 1))).astype(dtype)


def weights_of(rng, shape, kind):
    if kind == "packed":
        return random_quantized(rng, shape).packed()
    return (
        random_quantized(rng, shape, kind)
        if isinstance(kind, str)
        else rng.standard_normal(shape).astype(kind)
    )


def sweep(x_kind, w_kind, has_bias, tokens=TOKENS):
    rng = np.random.default_rng(0)
    for rows, depth in SHAPES:
        w = weights_of(rng, (rows, depth), w_kind)
        bias = rng.standard_normal(rows).astype(np.float32) if has_bias else None
        for count in tokens:
            x = tokens_of(rng, (count, depth), x_kind)
            result = linear(x, w, bias, out_dtype=np.float32)
            assert worst_row(result, x, w, bias) < 1e-5, (count, rows, depth)


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "has_bias"),
    [(BF16, "packed", False), ("fp8-group128", "fp8-block128", True), (BF16, BF16, False)],
)
def test_every_path(cpu_path, x_kind, w_kind, has_bias):
    sweep(x_kind, w_kind, has_bias)


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "has_bias"),
    [
        (np.float32, "packed", False),
        (np.float32, "fp8-block128", False),
        (np.float16, "fp8-group128", True),
        ("fp8-block128", "packed", False),
        (BF16, BF16, True),
        (np.float32, np.float32, False),
        ("fp8-group128", np.float16, False),
    ],
)
def test_every_kind_of_operand(x_kind, w_kind, has_bias):
    sweep(x_kind, w_kind, has_bias, (*TOKENS, 300))


@pytest.mark.parametrize(("path", "fast_subnormals"), [("avx2", False), ("avx512", True), ("amx", True)])
def test_the_other_vendors_decoder(path, fast_subnormals):
    target = replace(PATHS[path], fast_subnormals=fast_subnormals).on(host_target().machine)
    with use_target(target):
        sweep(BF16, "packed", False)
        sweep(np.float32, "fp8-block128", False)


@pytest.mark.parametrize(("x_kind", "w_kind"), [("int8-row", "int8-row"), (np.float32, "packed")])
def test_byte_products_and_second_passes_of_avx512(x_kind, w_kind):
    with use_target(PATHS["avx512-bf16"].on(host_target().machine)):
        sweep(x_kind, w_kind, True)


@pytest.mark.parametrize(
    ("path", "x_dtype", "fast", "instructions"),
    [
        ("generic", BF16, False, ["mulps"]),
        ("avx2", BF16, True, [r"vfmadd\w+ps.*ymm", "vpmaddwd.*ymm"]),
        ("avx512", BF16, True, [r"vfmadd\w+ps.*zmm", "vpmaddwd.*zmm"]),
        ("avx512-bf16", BF16, False, ["vdpbf16ps", "vperm[it]2b"]),
        ("avx512-bf16", np.float32, True, ["vpdpwssd"]),
        ("amx", BF16, False, ["tdpbf16ps", "tilezero", "ldtilecfg"]),
        ("neon", BF16, False, ["fmla", "bfdot"]),
    ],
)
def test_each_path_compiles_to_its_instructions(path, x_dtype, fast, instructions):
    w, x = weights_of(np.random.default_rng(0), (1, 1), "fp8-block128"), np.ones((1, 1), x_dtype)
    packed = tz.QuantizedOperand(w.data, w.scale, w.scheme, None, Packing(path, False), 1, 1)
    arguments = tz.QuantizedOperand(x), packed, None, x, fast
    assembly = linear_program.report(path)(*arguments).assembly
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []


def test_the_judge_sees_a_mispaired_sum():
    rng = np.random.default_rng(0)
    x, w = tokens_of(rng, (3, 128), np.float32), weights_of(rng, (40, 128), "fp8-block128")
    assert worst_row(np.roll(x, 16, axis=1) @ exact_values(w).T, x, w) > 0.5


def test_random_sizes():
    rng = np.random.default_rng(1)
    for _ in range(150):
        count, rows, depth = (int(2 ** rng.uniform(0, top)) for top in (7, 9, 10))
        x, w = tokens_of(rng, (count, depth), BF16), weights_of(rng, (rows, depth), "packed")
        assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5, (count, rows, depth)


@pytest.mark.parametrize(("count", "rows", "depth"), [(8, 40, 12800), (1, 20, 200_000), (2100, 30, 140)])
def test_long_sums_and_many_tokens(count, rows, depth):
    rng = np.random.default_rng(2)
    x, w = tokens_of(rng, (count, depth), np.float32), random_quantized(rng, (rows, depth))
    assert worst_row(linear(x, w), x, w) < 1e-5


@pytest.mark.parametrize("count", [1, 20])
def test_bfloat16_result_is_the_float32_one_rounded(count):
    rng = np.random.default_rng(3)
    x, w = tokens_of(rng, (count, 300), BF16), weights_of(rng, (200, 300), "packed")
    result = linear(x, w)
    assert result.dtype == BF16
    assert worst_row(result, x, w) < 4e-3
    assert np.array_equal(result, linear(x, w, out_dtype=np.float32).astype(BF16))


@with_vectors
def test_aiter_block_scale_vectors(cpu_path, vectors):
    case = vectors("gemm_a8w8_blockscale")
    x = tz.QuantizedTensor(case["XQ"], case["x_scale"], "fp8-group128")
    w = tz.QuantizedTensor(case["WQ"], case["w_scale"], "fp8-block128")
    first = tz.QuantizedTensor(case["XQ"][:3], case["x_scale"][:3], "fp8-group128")
    for tokens in (x, first):
        expected = case["expected"][: tokens.shape[0]]
        error = linear(tokens, w, torch.zeros(336), out_dtype=torch.float32) - expected
        assert (error.norm(dim=1) / expected.norm(dim=1)).max() < 1e-5


@pytest.fixture(params=[False, True], ids=["ieee", "flush-to-zero"])
def float_mode(request):
    torch.set_flush_denormal(request.param)
    yield
    torch.set_flush_denormal(False)


def test_every_code_at_every_position_decodes_exactly(cpu_path, float_mode):
    finite = np.array([code for code in range(256) if code not in NAN_CODES], np.uint8)
    codes = np.stack([np.roll(finite, shift) for shift in range(254)]).view(FP8)
    w = tz.QuantizedTensor(codes, np.ones((2, 2), np.float32), "fp8-block128").packed()
    identity, expected = np.eye(254, dtype=BF16), codes.astype(np.float32).T
    assert np.array_equal(linear(identity, w, out_dtype=np.float32), expected)
    singly = [linear(row, w, out_dtype=np.float32) for row in identity]
    assert np.array_equal(singly, expected)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("count", [1, 4, 9, 40])
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(count, precision):
    rng = np.random.default_rng(4)
    w, x = random_quantized(rng, (140, 200)), rng.standard_normal((count, 200), np.float32)
    w.data.view(np.uint8)[[0, 77, 139], [199, 64, 3]] = 0x7F, 0xFF, 0x7F
    x[:, 64] = 0
    x[count // 2, 150] = np.nan if count > 1 else 1
    expected = np.isnan(exact_values(x) @ exact_values(w).T)
    for weights in (w, w.packed()):
        assert np.array_equal(np.isnan(linear(x, weights, precision=precision)), expected)


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize(
    ("x_size", "scale_size"), [(1e30, 1e-28), (1e-30, 1e30), (1e-15, 1e-15), (1e17, 1e17)]
)
def test_extreme_magnitudes(count, x_size, scale_size):
    rng = np.random.default_rng(5)
    w = random_quantized(rng, (30, 300))
    w = tz.QuantizedTensor(w.data, w.scale * np.float32(scale_size), w.scheme).packed()
    x = (rng.standard_normal((count, 300)) * x_size).astype(np.float32)
    assert worst_row(linear(x, w), x, w) < 1e-5


@pytest.mark.parametrize("count", [1, 20])
def test_infinite_activation(count):
    codes = np.array([[1, 2], [-1, 2], [0, 2]], FP8)
    w = tz.QuantizedTensor(codes, np.ones((1, 1), np.float32), "fp8-block128").packed()
    x = np.array([[np.inf, 1]] * count, np.float32)
    assert np.array_equal(linear(x, w), [[np.inf, -np.inf, np.nan]] * count, equal_nan=True)


def test_fast_on_gaussian_operands(cpu_path):
    rng = np.random.default_rng(6)
    values = rng.standard_normal((150, 700), np.float32)
    small_codes = tz.QuantizedTensor((values / 8).astype(FP8), np.ones((2, 6), np.float32), "fp8-block128")
    for w in (tz.quantize(values, "fp8-block128"), small_codes):
        for count in (1, 17, 70):
            x = rng.standard_normal((count, 700), np.float32)
            assert worst_row(linear(x, w, precision="fast"), x, w) < 5e-4


@pytest.mark.parametrize("x_kind", [np.float32, "fp8-group128"])
def test_fast_cannot_overflow_its_integers(x_kind):
    signs = np.random.default_rng(7).choice([-1.0, 1.0], (40, 256)).astype(np.float32)
    w = tz.quantize(signs, "fp8-block128")
    spike = np.where(np.arange(256) % 128 < 9, signs, 0)
    for values in (signs, spike, np.zeros_like(signs)):
        x = tz.quantize(values, x_kind) if isinstance(x_kind, str) else values
        assert worst_row(linear(x, w, out_dtype=np.float32, precision="fast"), x, w) < 5e-4


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_results_do_not_depend_on_threads(precision):
    rng = np.random.default_rng(8)
    w, before = weights_of(rng, (1000, 520), "packed"), tz.get_num_threads()
    try:
        for count in (1, 3, 6, 24, 300):
            x, results = tokens_of(rng, (count, 520), np.float32), []
            for threads in (1, 2, 5):
                tz.set_num_threads(threads)
                results.append(linear(x, w, precision=precision).tobytes())
            assert len(set(results)) == 1
    finally:
        tz.set_num_threads(before)


@pytest.mark.parametrize(("count", "rows", "depth"), [(0, 5, 7), (3, 0, 7), (3, 5, 0), (30, 5, 0), (0, 0, 0)])
def test_empty_sizes(count, rows, depth):
    rng = np.random.default_rng(9)
    x, bias = np.ones((count, depth), np.float32), np.arange(rows, dtype=np.float32)
    result = linear(x, random_quantized(rng, (rows, depth)).packed(), bias)
    assert np.array_equal(result, np.broadcast_to(bias, (count, rows)))


@pytest.mark.parametrize("count", [2, 21])
def test_strided_operands(count):
    rng = np.random.default_rng(10)
    w = random_quantized(rng, (140, 260))
    x, bias = rng.standard_normal((count, 260), np.float32), rng.standard_normal(140, np.float32)
    expected = linear(x, w, bias)

    def sliced(array):
        return np.pad(array.view(f"u{array.itemsize}"), 3).view(array.dtype)[(slice(3, -3),) * array.ndim]

    def scattered(array):
        return np.asfortranarray(np.flip(array).repeat(2, axis=-1))[..., ::2][
            (slice(None, None, -1),) * array.ndim
        ]

    for view in (sliced, scattered):
        moved = tz.QuantizedTensor(view(w.data), view(w.scale), w.scheme)
        assert np.array_equal(linear(view(x), moved, view(bias)), expected)
        assert np.array_equal(moved.packed().data.view(np.uint8), w.data.view(np.uint8))
    assert np.array_equal(linear(np.broadcast_to(x[0], x.shape), w, bias)[-1], expected[0])


@pytest.mark.parametrize(
    ("x_kind", "w_dtype"),
    [(np.float32, np.float32), (BF16, BF16), pytest.param("fp8-row", np.float16, marks=slow)],
)
def test_weights_stored_as_k_by_n(x_kind, w_dtype):
    rng = np.random.default_rng(12)
    for rows, depth in (*SHAPES, (300, 8200)):  # the last takes two slabs
        framed = np.pad(rng.standard_normal((depth, rows)), 3, constant_values=np.nan).astype(w_dtype)
        stored, bias = framed[3:-3, 3:-3], rng.standard_normal(rows).astype(np.float32)
        for count in (1, 8, 9, 30, 1160 if depth == 31 else 2):
            x = tokens_of(rng, (count, depth), x_kind)
            for w in (stored.T, stored[::-1].T, stored[:, ::-1].T):
                assert worst_row(linear(x, w, bias, np.float32), x, w, bias) < 1e-5, (count, rows, depth)


@pytest.mark.parametrize("x_kind", [np.float32, "fp8-group128"])
def test_leading_axes(x_kind):
    rng = np.random.default_rng(11)
    w, x = weights_of(rng, (9, 140), "packed"), tokens_of(rng, (2, 1, 3, 140), x_kind)
    if x_kind is np.float32:
        others = [x[0, 0, 0], x[:, :, ::2], x.swapaxes(0, 2), x[:, :0]]
    else:
        others = [tz.QuantizedTensor(x.data.swapaxes(0, 2), x.scale.swapaxes(0, 2), x.scheme)]
    for tokens in (x, *others):
        assert worst_row(linear(tokens, w, out_dtype=np.float32), tokens, w) < 1e-5


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype).reshape(shape)


@pytest.mark.parametrize("count", [2, 9])
def test_rows_more_than_4_gib_apart(count):
    rng = np.random.default_rng(12)
    w = untouched((3_728_272, 576), BF16)[::1_242_757]
    x = untouched((count, 1 << 28), BF16)[:, -576:]
    w[:], x[:] = rng.standard_normal(w.shape), rng.standard_normal(x.shape)
    assert worst_row(linear(x, w, np.zeros(4, np.float32), out_dtype=np.float32), x, w) < 1e-5


def test_new_sizes_compile_nothing():
    rng = np.random.default_rng(13)
    linear(tokens_of(rng, (2, 64), BF16), weights_of(rng, (8, 64), "packed"))
    before = status()["compilations"]
    for count in (1, 5, 600):
        linear(tokens_of(rng, (count, 300), BF16), weights_of(rng, (150, 300), "packed"))
    assert status()["compilations"] == before
