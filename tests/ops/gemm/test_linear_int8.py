"""`precision="int8"`, on every CPU path."""

import re

import numpy as np
import pytest
from gemm_support import BF16, FP8, exact_values, random_quantized, worst_row
from tiers import slow

import terrazzo as tz
from terrazzo.host.threads import keeping_num_threads
from terrazzo.ops.gemm.fused_qkv import fused_qkv
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.gemm.requantize import requantized
from terrazzo.ops.packing import Packing
from terrazzo.targets.cpu.paths import EXTENDED_PATHS

# Through each GEMV's mainloop, and each of the blocked GEMM's register tiles.
SOME_M = 1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 50
SCHEMES = (
    "fp8-block128",
    "int4-group32",
    "int8-row",
    "mxfp4",
    "nvfp4",
    "mxfp8",
    "int4-group128",
    "int8-group16",
)
ROUNDED = "int8-group32"


def in_int8(x, w, bias=None):
    return tz.ops.linear(x, w, bias, np.float32, "int8")


def gaussian(rng, shape, dtype=np.float32):
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-20, 20, (shape[0], 1))).astype(dtype)


def group_steps(values, levels):
    """For each value, its group of 32's largest magnitude over `levels`."""
    padded = np.pad(abs(values), ((0, 0), (0, -values.shape[1] % 32)))
    peaks = padded.reshape(len(values), padded.shape[1] // 32, 32).max(axis=-1)
    return peaks.repeat(32, axis=1)[:, : values.shape[1]] / levels


def check_every_element(result, x, w):
    """No result errs by more than the worst case of the documented rounding."""
    x_values, w_values = exact_values(x), exact_values(w)
    x_error = group_steps(x_values, 35) / 2
    w_error = group_steps(w_values, 56) / 2 * (w.scheme.element.bits == 8 and w.scheme != ROUNDED)
    if w.offset is not None:  # offsets meet x before it is rounded
        scaled = exact_values(tz.QuantizedTensor(w.data, w.scale, w.scheme))
        w_error = group_steps(scaled, 56) / 2 * (w.scheme.element.bits == 8)
    else:
        scaled = w_values
    bound = x_error @ (abs(scaled) + w_error).T + abs(x_values) @ (w_error + 1e-5 * abs(w_values)).T
    assert (abs(result - x_values @ w_values.T) <= bound).all()


def sweep(scheme, is_packed, x_dtype=np.float32):
    rng = np.random.default_rng(0)
    for N, K in ((1, 2), (3, 0), (13, 134), (97, 128), (131, 208), (259, 576)):
        w = random_quantized(rng, (N, K), scheme)
        given = w.packed() if is_packed else w
        for M in (0, *SOME_M):
            x = gaussian(rng, (M, K), x_dtype)
            result = in_int8(x, given)
            check_every_element(result, x, w)
            assert K < 128 or worst_row(result, x, w) < 3e-2, (M, N, K)


@pytest.mark.parametrize(
    ("scheme", "is_packed", "x_dtype"),
    [
        ("fp8-block128", True, np.float32),
        ("int4-group32", True, np.float32),
        *[pytest.param(each, True, BF16, marks=slow) for each in SCHEMES],
        *[pytest.param(each, False, np.float32, marks=slow) for each in SCHEMES],
    ],
)
def test_every_code_and_ragged_sizes(scheme, is_packed, x_dtype):
    sweep(scheme, is_packed, x_dtype)


@slow
@pytest.mark.parametrize("scheme", ["fp8-block128", "int4-group32", "int8-row", "nvfp4"])
def test_every_path(int8_path, scheme):
    sweep(scheme, True)


@pytest.mark.parametrize("scheme", ["fp8-block128", "int4-group32"])
def test_gaussian_operands_meet_the_documented_error(scheme):
    rng = np.random.default_rng(1)
    w = random_quantized(rng, (256, 1024), scheme)
    if scheme == "fp8-block128":
        w = tz.quantize(rng.standard_normal(w.shape).astype(np.float32), scheme)
    x = gaussian(rng, (300, 1024))
    assert worst_row(in_int8(x, w.packed()), x, w) < 2e-2


@pytest.mark.parametrize("M", [1, 8, 40])
def test_4_bit_weights_are_not_rounded(M):
    rng = np.random.default_rng(M)
    w = random_quantized(rng, (70, 320), "int4-group32")
    codes = rng.integers(-127, 128, (M, 10, 32))
    codes[:, :, 5] = 127
    x = (codes * 2.0 ** rng.integers(-6, 6, (M, 10, 1))).reshape(M, 320).astype(np.float32)
    assert worst_row(in_int8(x, w.packed()), x, w) < 1e-5


def sign_patterns():
    """Rows that drive a sum of byte products, or one pair of them, as far as it can go."""
    k = np.arange(128)
    spreads = [k >= 0, k % 4 < 2, k % 4 >= 2, k % 32 < 2, k % 32 == 1, k % 32 < 6, k % 8 < 2, k % 2 == 0]
    return np.array([each * signs for each in spreads for signs in (1, -1, (-1) ** k, (-1) ** (k // 2))])


@pytest.mark.parametrize("scheme", ["fp8-block128", "int4-group32"])
def test_no_sum_overflows_where_all_signs_agree(scheme):
    signs = sign_patterns()
    if scheme == "fp8-block128":
        magnitudes = np.array([448, 416, 352, 256, 240, 176, 2.0**-9])[:, None, None]
        codes = (signs * magnitudes).reshape(-1, 128).astype(FP8)
        w = tz.QuantizedTensor(codes, np.ones((2, 1), np.float32), scheme)
    else:
        nibbles = np.clip(8 * signs, -8, 7).astype(np.uint8) & 15
        ones = np.ones((len(signs), 4), np.float32)
        w = tz.QuantizedTensor(nibbles[:, ::2] | nibbles[:, 1::2] << 4, ones, scheme, offset=0 * ones)
    x = signs.astype(np.float32) * 3
    for rows in (x, x[:1], x[1:9]):
        check_every_element(in_int8(rows, w.packed()), rows, w)
        check_every_element(in_int8(rows, rounded := requantized(w)), rows, rounded)


def check_requantized(scheme, shape):
    rng = np.random.default_rng(7)
    w = random_quantized(rng, shape, scheme)
    rounded = requantized(w)
    before, after = (exact_values(each).reshape(-1, shape[-1]) for each in (w, rounded))
    assert (abs(after - before) <= group_steps(before, 56) / 2 + abs(after) / 256).all()
    if len(shape) == 2:
        for M in SOME_M:
            x = gaussian(rng, (M, shape[1]))
            check_every_element(in_int8(x, rounded), x, rounded)


def test_weights_that_are_rounded_once():
    check_requantized("fp8-block128", (131, 208))


@slow
@pytest.mark.parametrize(("scheme", "shape"), [("mxfp8", (70, 134)), ("int8-row", (3, 13, 576))])
def test_weights_that_are_rounded_once_on_every_path(int8_path, scheme, shape):
    check_requantized(scheme, shape)


@pytest.mark.parametrize("scheme", ["fp8-block128", "int4-group32"])
@pytest.mark.parametrize("M", [4, 20])
def test_what_is_not_finite_reaches_its_own_results_alone(scheme, M):
    rng = np.random.default_rng(2)
    w, x = random_quantized(rng, (40, 200), scheme), gaussian(rng, (M, 200))
    x[0, 199], x[1, 3], x[2] = np.nan, -np.inf, 0
    x[3] = rng.standard_normal(200) * 1e30
    result = in_int8(x, w.packed())
    assert not np.isfinite(result[:2]).any() and np.isfinite(result[2:]).all()
    check_every_element(result[2:], x[2:], w)


@slow
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("scheme", ["fp8-block128", "mxfp4"])
def test_a_nan_among_the_weights_reaches_its_column(scheme, is_packed):
    rng = np.random.default_rng(3)
    w = random_quantized(rng, (40, 200), scheme)
    (w.scale if scheme == "mxfp4" else w.data)[9, -1] = np.nan
    for M in (1, 20):
        result = in_int8(gaussian(rng, (M, 200)), w.packed() if is_packed else w)
        assert (np.isnan(result) == (np.arange(40) == 9)).all()


@slow
@pytest.mark.parametrize("x_scheme", ["fp8-group128", "int8-row", "mxfp4", "int4-group128"])
def test_quantized_activations_and_a_bias(x_scheme):
    rng = np.random.default_rng(4)
    w, bias = random_quantized(rng, (70, 320), "int4-group128"), rng.standard_normal(70).astype(np.float32)
    for M in (2, 30):
        x = tz.quantize(rng.standard_normal((M, 320)).astype(np.float32), x_scheme)
        assert worst_row(in_int8(x, w.packed(), bias), x, w, bias) < 2e-2


@slow
def test_fused_projections_are_the_same_bit_for_bit():
    rng = np.random.default_rng(5)
    weights = [random_quantized(rng, (N, 192), "int4-group32").packed() for N in (200, 24, 7)]
    for M in (1, 8, 13, 40):
        x = gaussian(rng, (M, 192))
        for result, w in zip(fused_qkv(x, weights, [None] * 3, "int8"), weights, strict=True):
            assert np.array_equal(result, in_int8(x, w))


def test_results_do_not_depend_on_the_threads():
    rng = np.random.default_rng(6)
    w, x = random_quantized(rng, (700, 256)).packed(), gaussian(rng, (1300, 256))
    with keeping_num_threads():
        results = [(tz.set_num_threads(count), in_int8(x, w))[1] for count in (1, 5)]
    assert np.array_equal(*results) and worst_row(results[0], x, w) < 3e-2


@slow
@pytest.mark.parametrize(
    ("path", "patterns"),
    [
        ("avx2-vnni", [r"\{vex\}\s+vpdpbusd.*ymm"]),
        ("avx512-vnni", [r"vpdpbusd.*zmm"]),
        ("amx-int8", [r"vpdpbusd.*zmm", "tdpbssd", "tilezero"]),
        ("neon-i8mm", [r"sdot.*\.4b\[\d\]", "smmla"]),
    ],
)
def test_each_extended_path_compiles_to_its_instructions(path, patterns):
    w, x = random_quantized(np.random.default_rng(0), (1, 2), "mxfp4"), np.ones((1, 2), np.float32)
    packing = Packing(EXTENDED_PATHS[path].name, False, True)
    packed = tz.QuantizedOperand(w.data, w.scale, w.scheme, None, packing, 1, 2)
    assembly = linear_program.report(path)(tz.QuantizedOperand(x), packed, None, x, "int8").assembly
    assert all(re.search(each, assembly) for each in patterns)


@slow
def test_register_tiles_of_two_row_atoms_stay_within_their_buffers():
    rng = np.random.default_rng(7)
    w = random_quantized(rng, (9, 34), "int4-group32")
    with tz.simulate("neon-i8mm"):
        for M in (1, 7, 13, 19):
            x = gaussian(rng, (M, 34))
            check_every_element(in_int8(x, w), x, w)
