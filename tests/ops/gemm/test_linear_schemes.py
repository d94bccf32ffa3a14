import pickle
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from gemm_support import BF16, exact_values, random_quantized, worst_row
from tiers import slow
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.host.provider import use_target
from terrazzo.ops import linear
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.packing import Packing
from terrazzo.targets.cpu.host import host_paths, host_target
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS

E8M0 = ml_dtypes.float8_e8m0fnu
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def operand(rng, shape, kind):
    if isinstance(kind, str):
        return random_quantized(rng, shape, kind)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 6, (shape[0], 1))).astype(kind)


def in_float32(x, w, bias=None):
    return linear(x, w, bias, np.float32)


def sweep(x_kind, scheme, is_packed):
    rng = np.random.default_rng(0)
    for rows, depth in ((1, 2), (3, 0), (5, 30), (13, 134), (97, 128), (131, 208), (259, 576)):
        w = random_quantized(rng, (rows, depth), scheme)
        given = w.packed() if is_packed else w
        for count in (0, 1, 2, 3, 5, 8, 9, 17, 50):
            x = operand(rng, (count, depth), x_kind)
            for _ in range(2):  # a repeated call takes another way
                assert worst_row(in_float32(x, given), x, w) < 1e-5, (count, rows, depth)


@pytest.mark.parametrize(
    ("x_kind", "scheme", "is_packed"),
    [
        ("fp8-row", "fp8-tensor", True),
        ("int8-row", "int8-row", True),
        ("int8-row", "int8-row", False),
        ("int4-group128", "int8-row", True),
        (np.float32, "int4-group128", True),
        ("fp8-tensor", "int4-group128", False),
        (np.float32, "int4-group32", True),
        (BF16, "mxfp8", True),
        ("mxfp8", "mxfp8", False),
        (BF16, "mxfp4", True),
        ("mxfp4", "mxfp4", False),
        ("nvfp4", "nvfp4", True),
    ],
)
def test_every_scheme(x_kind, scheme, is_packed):
    sweep(x_kind, scheme, is_packed)


@pytest.mark.parametrize(
    ("path", "x_kind", "scheme", "is_packed"),
    [
        ("generic", BF16, "int4-group128", True),
        ("neon", BF16, "nvfp4", True),
        ("avx512", np.float32, "nvfp4", False),
        ("avx512-bf16", "mxfp8", "mxfp8", False),
        ("amx", BF16, "mxfp4", True),
        ("amx", "int8-row", "int8-row", False),
        *[
            pytest.param(path, "int8-row", "int8-row", is_packed, marks=slow)
            for path, is_packed in (
                ("avx2-vnni", True),
                ("amx-int8", True),
                ("neon-i8mm", False),
                ("neon-dotprod", True),
            )
        ],
    ],
)
def test_other_paths(path, x_kind, scheme, is_packed):
    target = host_paths().get(path) or (PATHS | EXTENDED_PATHS)[path].on(host_target().machine)
    with use_target(replace(target, fast_subnormals=path == "neon")):  # the host's own choice is tested above
        sweep(x_kind, scheme, is_packed)


def test_byte_products_compile_to_their_instructions_on_avx512():
    w, x = random_quantized(np.random.default_rng(0), (1, 2), "mxfp4"), np.ones((1, 2), BF16)
    packed = tz.QuantizedOperand(w.data, w.scale, w.scheme, None, Packing("avx512", False, True), 1, 2)
    arguments = tz.QuantizedOperand(x), packed, None, x
    assembly = linear_program.report("avx512")(*arguments).assembly
    assert re.search("vpmaddubsw.*zmm", assembly) and re.search("vpshufb.*zmm", assembly)


@pytest.mark.parametrize(
    ("name", "scheme", "keys"),
    [
        ("gemm_a8w8_int8", "int8-row", ("XQ", "x_scale", "WQ", "w_scale")),
        ("gemm_a8w8_fp8", "fp8-row", ("XQ", "x_scale", "WQ", "w_scale")),
        ("gemm_a4w4", "mxfp4", ("A", "A_scale", "B", "B_scale")),
    ],
)
@with_vectors
def test_aiters_vectors(name, scheme, keys, vectors):
    case = vectors(name)
    x, w = (tz.QuantizedTensor(case[data], case[scale], scheme) for data, scale in (keys[:2], keys[2:]))
    result = linear(x, w, case["bias"][0] if "bias" in case else None, torch.float32)
    assert relative_row_error(result.numpy(), case["expected"].double().numpy()) < 1e-5


@pytest.mark.parametrize("count", [1, 20])
def test_int8_sums_are_exact_up_to_the_deepest_k(count):
    def unscaled(codes):
        return tz.QuantizedTensor(codes.astype(np.int8), np.ones((len(codes), 1), np.float32), "int8-row")

    rng = np.random.default_rng(0)
    x, w = rng.integers(-128, 128, (count, 131_071)), rng.integers(-128, 128, (3, 131_071))
    x[0], w[0], w[1] = -128, -128, 127
    for weights in (unscaled(w), unscaled(w).packed()):
        assert np.array_equal(in_float32(unscaled(x), weights), (x @ w.T).astype(np.float32))
    deeper = unscaled(np.zeros((count, 131_072)))
    with pytest.raises(ValueError, match=r"K is 131072.*at most 131071"):
        in_float32(deeper, deeper)


@pytest.mark.parametrize("count", [1, 16])
def test_every_fp4_code_and_extreme_scale_decodes_exactly(count):
    scale = np.array([0, 1, 127, 250, 255], np.uint8)[:, None]
    w = tz.QuantizedTensor(np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (5, 1)), scale, "mxfp4")
    expected = np.outer(E2M1_VALUES, scale.view(E8M0).astype(np.float64))
    finite = tz.QuantizedTensor(w.data[:4], scale[:4], "mxfp4")
    target = host_target()
    if target.matrix_atom(tz.bfloat16).operand_dtype is tz.bfloat16:  # which would flush subnormals
        target = replace(target, atoms=())
    with use_target(target):
        for weights in (w.packed(), finite.packed()):
            result = [in_float32(part, weights) for part in np.split(np.eye(16, dtype=BF16), 16 // count)]
            np.testing.assert_array_equal(np.vstack(result), expected[:, : weights.shape[0]])


@pytest.mark.parametrize(("dtype", "scheme"), [(BF16, "mxfp4"), (np.float32, "int4-group128")])
def test_outliers_that_meet_zero_weights_cost_their_neighbours_nothing(dtype, scheme):
    rng = np.random.default_rng(0)
    w, x = random_quantized(rng, (9, 256), scheme), rng.standard_normal((3, 256))
    x[:, 0::16], x[:, 1::16], w.data[:, ::8] = 3e12, -7e5, 0
    if w.offset is not None:
        w.offset[:] = 0
    for size in (1, 1e-30, 1e20):
        tokens = (x * size).astype(dtype)
        assert worst_row(in_float32(tokens, w.packed()), tokens, w) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "x_kind", "is_packed"), [("mxfp8", BF16, True), ("mxfp8", "mxfp8", False)]
)
@pytest.mark.parametrize("count", [2, 20])
def test_nan_reaches_just_the_rows_that_hold_it(scheme, x_kind, is_packed, count):
    rng = np.random.default_rng(0)
    w, x = random_quantized(rng, (20, 200), scheme), operand(rng, (count, 200), x_kind)
    w.data[3, 199], w.scale[11, 2] = np.nan, np.nan
    result = in_float32(x, w.packed() if is_packed else w)
    assert np.array_equal(np.isnan(result), np.broadcast_to(np.isin(range(20), (3, 11)), result.shape))


def test_tokens_that_are_not_finite_act_as_in_floats():
    rng = np.random.default_rng(0)
    x, w = operand(rng, (3, 200), BF16), random_quantized(rng, (20, 200), "mxfp4")
    x[1, 199], x[2, 7] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = exact_values(x) @ exact_values(w).T
    np.testing.assert_allclose(in_float32(x, w.packed()), expected, rtol=1e-3)


@pytest.mark.parametrize("scheme", ["int8-row", "int4-group128", "nvfp4"])
def test_packing_and_pickling_lose_nothing(scheme):
    w = random_quantized(np.random.default_rng(0), (2, 21, 134), scheme)
    for copy in (w.packed(), pickle.loads(pickle.dumps(w.packed()))):
        assert (copy.shape, copy.scheme, copy.is_packed) == (w.shape, scheme, True)
        assert np.array_equal(exact_values(copy), exact_values(w))


def test_weights_packed_for_the_other_vendors_decoder_unpack_and_are_not_misread():
    host, w = host_target(), random_quantized(np.random.default_rng(0), (48, 40), "fp8-row")
    with use_target(replace(host, fast_subnormals=not host.fast_subnormals)):
        foreign = w.packed()
    assert np.array_equal(exact_values(foreign), exact_values(w))
    assert np.array_equal(exact_values(foreign.packed()), exact_values(w))
    with pytest.raises(ValueError, match="on another machine"):
        linear(np.ones((1, 40), np.float32), foreign)


def test_other_libraries_spellings_share_memory():
    data, scale = torch.zeros((2, 16), dtype=torch.uint8), torch.full((2, 1), 127, dtype=torch.uint8)
    w = tz.QuantizedTensor(data.view(torch.float4_e2m1fn_x2), scale, "mxfp4")
    assert (w.shape, w.scale.dtype, w.data.data_ptr()) == ((2, 32), torch.float8_e8m0fnu, data.data_ptr())


@pytest.mark.parametrize(
    ("scheme", "scale", "extra", "error", "message"),
    [
        (
            "mxfp4",
            np.ones((2, 1), np.float32),
            {},
            TypeError,
            "scale is float32; it should be float8_e8m0fnu",
        ),
        ("mxfp4", np.ones((2, 2), E8M0), {}, ValueError, r"scale has shape \(2, 2\).*\(2, 1\)"),
        ("mxfp4", np.ones((2, 1), E8M0), {"offset": np.ones((2, 1))}, ValueError, "mxfp4 has none"),
        (
            "int8-row",
            np.ones((2, 1), np.float32),
            {},
            TypeError,
            "data is uint8; for int8-row it should be int8",
        ),
        (
            "int4-group128",
            np.ones((2, 1), BF16),
            {"offset": np.ones(2, BF16)},
            ValueError,
            "offset has shape",
        ),
    ],
)
def test_wrong_parts_are_named(scheme, scale, extra, error, message):
    with pytest.raises(error, match=message):
        tz.QuantizedTensor(np.zeros((2, 16), np.uint8), scale, scheme, **extra)


@pytest.mark.parametrize(
    "scheme",
    [name for name, each in SCHEMES.items() if each.block[0] is None or each.extra == "tensor_scale"],
)
def test_a_stack_of_tokens_with_a_scale_for_each_matrix_is_refused(scheme):
    x = random_quantized(np.random.default_rng(0), (2, 3, 32), scheme)
    with pytest.raises(ValueError, match="it should be a matrix"):
        linear(x, np.ones((4, 32), np.float32))
