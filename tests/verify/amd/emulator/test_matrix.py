"""Matrix instructions against AMD's emulator, and against NumPy on seeded operands."""

import re

import ml_dtypes
import numpy as np
import pytest
import tiers
from amd_assembly import WAVE_SIZES
from isa_vectors import each_case
from verify.amd.emulator.support import compute

import terrazzo as tz

E4M3, E5M2, E2M3, E3M2, E2M1 = (
    getattr(ml_dtypes, f"float{name}") for name in ("8_e4m3fn", "8_e5m2", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn")
)


def multiply(chip, opcode, modifiers, operands, results):
    """`operands` are A, B, C and any scales, each as [lane, register]."""
    names, first = [], 10
    for operand in (np.zeros((1, results)), *operands):
        start, count = (first if names else 80), operand.shape[1]
        first += -(-count // 2) * 2 if names else 0
        names.append(f"v[{start}:{start + count - 1}]" if count > 1 else f"v{start}")
    rows = [row for operand in operands for row in np.pad(operand, ((0, 0), (0, operand.shape[1] % 2))).T]
    return compute(f"{opcode} {', '.join(names)} {modifiers}", chip, rows, results).T


@each_case
def test_register_vectors(name, source):
    chip, opcode, element = re.fullmatch(r"(gfx\d+)_(.*?)(?:(?<=f4)_(fp.))?", name).groups()
    modifiers = ""
    if chip == "gfx950" and element:
        modifiers = "op_sel_hi:[0,0,0]" + " cbsz:4 blgp:4" * (element == "fp4")
    elif element == "fp4":
        modifiers = "matrix_a_fmt:MATRIX_FMT_FP4 matrix_b_fmt:MATRIX_FMT_FP4"
    cases = source(name)
    for case, expected in enumerate(cases["d"]):
        operands = [cases[key][case] for key in ("a", "b", "c", "scale_a", "scale_b") if key in cases]
        operands = [operand.reshape(len(expected), -1) for operand in operands]
        np.testing.assert_array_equal(
            multiply(chip, opcode, modifiers, operands, expected.shape[1]), expected
        )


def in_lanes(matrix, lanes, run):
    """[size, depth] as registers. Lane groups take turns along the depth, `run` elements each."""
    size, _depth = matrix.shape
    elements = matrix.reshape(size, -1, lanes // size, run).transpose(2, 0, 1, 3).reshape(lanes, -1)
    if matrix.dtype.itemsize > 1:
        return np.ascontiguousarray(elements).view(np.uint32)
    bits = (ml_dtypes.iinfo if "int" in matrix.dtype.name else ml_dtypes.finfo)(matrix.dtype).bits
    unpacked = np.unpackbits(elements.view(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(unpacked.reshape(lanes, -1), axis=-1, bitorder="little").view(np.uint32)


def small_numbers(rng, shape, dtype):
    return rng.integers(0 if np.dtype(dtype).name[0] == "u" else -3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("chip", "opcode", "modifiers", "dtypes", "runs"),
    [
        ("gfx942", "v_mfma_f32_16x16x4_f32", "", ("f4", "f4", "f4"), (1, 1)),
        ("gfx942", "v_mfma_f64_16x16x4_f64", "", ("f8", "f8", "f8"), (1, 1)),
        ("gfx942", "v_mfma_f32_32x32x4_xf32", "", ("f4", "f4", "f4"), (2, 2)),
        ("gfx942", "v_mfma_f32_16x16x32_bf8_fp8", "", ("float8_e5m2fnuz", "float8_e4m3fnuz", "f4"), (8, 8)),
        ("gfx950", "v_mfma_f32_32x32x16_fp8_bf8", "", (E4M3, E5M2, "f4"), (8, 8)),
        ("gfx950", "v_mfma_i32_32x32x32_i8", "", ("i1", "i1", "i4"), (16, 16)),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4", "cbsz:2 blgp:1", (E2M3, E5M2, "f4"), (32, 16)),
        ("gfx950", "v_mfma_f32_32x32x64_f8f6f4", "cbsz:4 blgp:3", (E2M1, E3M2, "f4"), (32, 32)),
        ("gfx1201", "v_wmma_i32_16x16x16_iu8", "neg_lo:[0,1,0]", ("u1", "i1", "i4"), (8, 8)),
        ("gfx1201", "v_wmma_i32_16x16x32_iu4", "neg_lo:[1,0,0]", ("int4", "uint4", "i4"), (16, 16)),
        ("gfx1201", "v_wmma_f16_16x16x16_f16", "", ("f2", "f2", "f2"), (8, 8)),
        ("gfx1250", "v_wmma_f32_16x16x4_f32", "", ("f4", "f4", "f4"), (2, 2)),
        ("gfx1250", "v_wmma_bf16_16x16x32_bf16", "", ("bfloat16",) * 3, (8, 8)),
        ("gfx1250", "v_wmma_i32_16x16x64_iu8", "neg_lo:[1,1,0]", ("i1", "i1", "i4"), (16, 16)),
        (
            "gfx1250",
            "v_wmma_f32_16x16x128_f8f6f4",
            "matrix_b_fmt:MATRIX_FMT_FP6",
            (E4M3, E2M3, "f4"),
            (16, 32),
        ),
    ],
)
def test_other_shapes_and_formats(chip, opcode, modifiers, dtypes, runs):
    rng, lanes = np.random.default_rng(0), WAVE_SIZES[chip]
    size, depth = map(int, re.search(r"(\d+)x(\d+)_", opcode).groups())
    a, b = (small_numbers(rng, (size, depth), dtype) for dtype in dtypes[:2])
    c, result_run = (
        small_numbers(rng, (size, size), dtypes[2]),
        1 if "f64" in opcode else 4 if lanes == 64 else 8,
    )
    d = (a.astype(np.float64) @ b.astype(np.float64).T + c.astype(np.float64)).astype(c.dtype)
    operands = (
        in_lanes(a, lanes, runs[0]),
        in_lanes(b, lanes, runs[1]),
        in_lanes(c.T.copy(), lanes, result_run),
    )
    expected = in_lanes(d.T.copy(), lanes, result_run)
    np.testing.assert_array_equal(multiply(chip, opcode, modifiers, operands, expected.shape[1]), expected)


def scaled_product(a, b, a_scales, b_scales):
    a, b = (
        values.astype(np.float64) * scales.astype(np.float64).repeat(128 // scales.shape[1], 1)
        for values, scales in ((a, a_scales), (b, b_scales))
    )
    return (a @ b.T).astype(np.float32).T.copy()


def test_gfx950_picks_a_byte_of_each_scale():
    rng = np.random.default_rng(1)
    a, b = small_numbers(rng, (2, 16, 128), E4M3)
    scales = rng.integers(125, 130, (2, 64, 4), np.uint8)
    operands = in_lanes(a, 64, 16), in_lanes(b, 64, 16), np.zeros((64, 4), np.uint32), *scales.view(np.uint32)
    got = multiply(
        "gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "op_sel:[1,0,0] op_sel_hi:[1,1,0]", operands, 4
    )
    picked = (
        scales[slot, :, byte].reshape(4, 16).T.view(ml_dtypes.float8_e8m0fnu)
        for slot, byte in ((0, 3), (1, 2))
    )
    np.testing.assert_array_equal(got, in_lanes(scaled_product(a, b, *picked), 64, 4))


def test_gfx1250_takes_e4m3_scales_for_16_elements_from_either_half():
    rng = np.random.default_rng(2)
    a, b = small_numbers(rng, (2, 16, 128), E2M1)
    scales = (rng.integers(1, 8, (2, 32, 8)) / 4).astype(E4M3)
    operands = in_lanes(a, 32, 32), in_lanes(b, 32, 32), np.zeros((32, 8), np.uint32), *scales.view(np.uint32)
    modifiers = "matrix_a_fmt:MATRIX_FMT_FP4 matrix_b_fmt:MATRIX_FMT_FP4 matrix_b_scale:MATRIX_SCALE_ROW1"
    modifiers += " matrix_a_scale_fmt:MATRIX_SCALE_FMT_E4M3 matrix_b_scale_fmt:MATRIX_SCALE_FMT_E4M3"
    got = multiply("gfx1250", "v_wmma_scale16_f32_16x16x128_f8f6f4", modifiers, operands, 8)
    np.testing.assert_array_equal(got, in_lanes(scaled_product(a, b, scales[0, :16], scales[1, 16:]), 32, 8))


@pytest.mark.parametrize("block", [32, 16, None])
def test_gfx1250_multiplies_32_rows_of_fp4(block):
    rng = np.random.default_rng(3)
    a, b = (small_numbers(rng, (rows, 128), E2M1) for rows in (32, 16))
    c, scales = small_numbers(rng, (16, 32), "f4"), np.full((2, 32, 1), 127, np.uint8)
    operands = [np.hstack([in_lanes(a[:16], 32, 32), in_lanes(a[16:], 32, 32)]), in_lanes(b, 32, 32)]
    operands.append(in_lanes(c, 32, 8))
    if block:
        scales = rng.integers(125, 130, (2, 32, 128 // block), np.uint8)
        operands += list(scales.view(np.uint32))
    kind = {32: "_scale", 16: "_scale16", None: ""}[block]
    modifiers = "matrix_b_scale:MATRIX_SCALE_ROW1" if block else ""
    got = multiply("gfx1250", f"v_wmma{kind}_f32_32x16x128_f4", modifiers, operands, 16)
    a_scales, b_scales = scales.view(ml_dtypes.float8_e8m0fnu)
    np.testing.assert_array_equal(got, in_lanes(scaled_product(a, b, a_scales, b_scales[16:]) + c, 32, 8))


@pytest.mark.parametrize(
    ("chip", "opcode", "modifiers", "first_bit", "dtypes"),
    [
        ("gfx950", "v_smfmac_f32_16x16x128_fp8_fp8", "", 0, (E4M3, E4M3, "f4")),
        ("gfx950", "v_smfmac_f32_32x32x32_bf16", "abid:1", 16, ("bfloat16", "bfloat16", "f4")),
        ("gfx942", "v_smfmac_f32_16x16x32_f16", "abid:3", 24, ("f2", "f2", "f4")),
        ("gfx942", "v_smfmac_i32_32x32x32_i8", "cbsz:1 abid:1", 0, ("i1", "i1", "i4")),
    ],
)
def test_sparse_mfma(chip, opcode, modifiers, first_bit, dtypes):
    rng, (size, depth) = np.random.default_rng(4), map(int, re.search(r"(\d+)x(\d+)_", opcode).groups())
    shapes = (size, depth // 2), (size, depth), (size, size)
    kept, b, c = (small_numbers(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    positions = np.sort(rng.random((size, depth // 4, 4)).argsort()[..., :2]).reshape(size, -1)
    if dtypes[1] == "f2":  # A k that no index names takes no part.
        positions[:, :2], b[:, 3] = (0, 2), np.inf
    columns = positions + np.arange(depth // 2) // 2 * 4
    d = np.einsum("mk,nmk->nm", kept.astype(np.float64), b.astype(np.float64)[:, columns]) + c
    run = depth // 2 * size // 64
    by_lane = positions.reshape(size, -1, run).swapaxes(0, 1).reshape(64, run)
    indices = (by_lane << 2 * np.arange(run) + first_bit).sum(1).astype(np.uint32)
    a, b, c = in_lanes(kept, 64, run), in_lanes(b, 64, 16 // b.itemsize), in_lanes(c, 64, 4)
    rows, results = [*c.T, *b.T, *a.T, indices], c.shape[1]
    b_at, a_at, indices_at = 10 + np.cumsum([results, b.shape[1], a.shape[1]])
    lines = [f"v_mov_b32 v{80 + at}, v{10 + at}" for at in range(results)]
    sources = f"v[{a_at}:{indices_at - 1}], v[{b_at}:{a_at - 1}], v{indices_at}"
    lines.append(f"{opcode} v[80:{79 + results}], {sources} {modifiers}")
    got = compute("\n".join(lines), chip, rows, results).T
    np.testing.assert_array_equal(got, in_lanes(d.astype(dtypes[2]), 64, 4))


@pytest.mark.parametrize(("modifier", "expected"), [("", 2**31 + 16 * 255 * 255 - 1), ("clamp", 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(modifier, expected):
    ones, most = np.full((32, 2), 0xFFFFFFFF, np.uint32), np.full((32, 8), 2**31 - 1, np.uint32)
    assert (multiply("gfx1201", "v_wmma_i32_16x16x16_iu8", modifier, (ones, ones, most), 8) == expected).all()


def test_nan_reaches_its_row_alone():
    a, b = np.ones((2, 16, 32), ml_dtypes.float8_e4m3fnuz)
    a[5, 17] = np.nan
    operands = in_lanes(a, 64, 8), in_lanes(b, 64, 8), np.zeros((64, 4), np.uint32)
    got = multiply("gfx942", "v_mfma_f32_16x16x32_fp8_fp8", "", operands, 4).view(np.float32)
    expected = np.where(np.arange(16) == 5, np.nan, 32).astype(np.float32) * np.ones((16, 1), np.float32)
    np.testing.assert_array_equal(got, in_lanes(expected, 64, 4).view(np.float32))


def repeated(matrix):
    """RDNA 3's A or B, as AMD's matrix calculator gives it: lanes i and i + 16 each hold all of row i."""
    return np.tile(in_lanes(matrix, 16, 16), (2, 1))


@pytest.mark.parametrize(
    ("opcode", "modifiers", "dtypes"),
    [
        ("v_wmma_f32_16x16x16_bf16", "", ("bfloat16", "bfloat16", "f4")),
        pytest.param("v_wmma_i32_16x16x16_iu8", "neg_lo:[0,1,0]", ("u1", "i1", "i4"), marks=tiers.slow),
        pytest.param("v_wmma_i32_16x16x16_iu4", "neg_lo:[1,0,0]", ("int4", "uint4", "i4"), marks=tiers.slow),
        pytest.param("v_wmma_f16_16x16x16_f16", "", ("f2", "f2", "f2"), marks=tiers.slow),
        pytest.param("v_wmma_bf16_16x16x16_bf16", "op_sel:[0,0,1]", ("bfloat16",) * 3, marks=tiers.slow),
    ],
)
def test_rdna3_layouts(opcode, modifiers, dtypes):
    rng, shift = np.random.default_rng(5), 16 * ("op_sel" in modifiers)
    a, b, c = (small_numbers(rng, (16, 16), dtype) for dtype in dtypes)
    d = (a.astype(np.float64) @ b.astype(np.float64).T + c.astype(np.float64)).astype(c.dtype)
    lane, register = np.ogrid[:32, :8]
    c, d = (
        each.view(f"u{each.itemsize}")[2 * register + lane // 16, lane % 16].astype("u4") for each in (c, d)
    )
    got = multiply("gfx1100", opcode, modifiers, (repeated(a), repeated(b), c << shift), 8)
    np.testing.assert_array_equal(got, d << shift | (7 if shift else 0))  # The other half is kept.


@tiers.slow
def test_rdna3_needs_the_same_operands_in_both_halves_of_the_wave():
    a, b, c = np.zeros((3, 32, 8), np.uint32)
    b[21, 7] = 1
    with pytest.raises(tz.verify.EmulationError, match="lanes 16 to 31 should hold the same B"):
        multiply("gfx1100", "v_wmma_f32_16x16x16_f16", "", (a, b, c), 8)
