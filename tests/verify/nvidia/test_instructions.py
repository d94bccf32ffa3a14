"""Single instructions, against exact arithmetic and ml_dtypes. test_llvm_programs.py has the common ones."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from verify.nvidia.support import compute, fault, run

RNG = np.random.default_rng(0)
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
REGISTERS = {"f16": "%h", "bf16": "%h", "f32": "%r", "f64": "%d"}
MODES = ("rn", "rz", "rm", "rp")
LANE = np.arange(32)


def numbers(dtype, spread=6, seed=0, count=64):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(count) * 4.0 ** rng.integers(-spread, spread, count)).astype(dtype)


def words(seed, count=64):
    return np.random.default_rng(seed).integers(0, 1 << 32, count, np.uint32)


def rounded(exact, type, mode):
    info = ml_dtypes.finfo(TYPES[type])
    place = Fraction(2) ** (max(math.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    result = whole(exact / place) * place
    if abs(result) <= float(info.max):
        return float(result)
    is_infinite = mode in ("rn", "rp" if exact > 0 else "rm")
    return math.copysign(math.inf if is_infinite else float(info.max), exact)


EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
EXACT |= {"rcp": lambda a: 1 / a, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize("type", TYPES)
def test_arithmetic_rounds_once_in_each_mode(type):
    is_half, register = "16" in type, REGISTERS[type]
    for name in ("add", "sub", "mul", "fma") if is_half else EXACT:
        count = {"rcp": 1, "fma": 3}.get(name, 2)
        operands = [numbers(TYPES[type], 4 if type == "f16" else 20, seed) for seed in range(count)]
        exact = [EXACT[name](*(Fraction(float(x)) for x in point)) for point in zip(*operands, strict=True)]
        for mode in ("rn",) if is_half else MODES:
            text = f"{name}.{mode}.{type} {', '.join(f'{register}{at}' for at in range(count + 1))};"
            assert compute(text, TYPES[type], *operands).tolist() == [
                rounded(x, type, mode) for x in exact
            ], text


def test_conversions_round_in_each_mode():
    integers = RNG.integers(-(2**63), 2**63, 64) >> RNG.integers(0, 50, 64)
    sources = {"f64": numbers(np.float64, 75), "s64": integers, "u64": integers.view(np.uint64)}
    for source, values in sources.items():
        for type in ("f16", "bf16", "f32") if source == "f64" else ("bf16", "f32", "f64"):
            for mode in MODES:
                got = compute(f"cvt.{mode}.{type}.{source} {REGISTERS[type]}0, %d1;", TYPES[type], values)
                expected = [rounded(Fraction(x), type, mode) for x in values.tolist()]
                assert got.tolist() == expected, (source, type, mode)


@pytest.mark.parametrize(
    ("type", "dtype"),
    [
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e3m2", ml_dtypes.float6_e3m2fn),
        ("e2m3", ml_dtypes.float6_e2m3fn),
        ("e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_pairs_of_narrow_floats(type, dtype):
    high, low, largest = (
        numbers(np.float32, 6, 1, 512),
        numbers(np.float32, 2, 2, 512),
        float(ml_dtypes.finfo(dtype).max),
    )
    high[:2], low[:8] = (np.inf, -np.inf), np.arange(8) / 2 + 0.25
    pair, bits = ("%b0", 4) if type == "e2m1" else ("%h0", 8)
    narrow = f"cvt.rn.satfinite.{type}x2.f32 {pair}, %r1, %r2;"
    expected = [x.clip(-largest, largest).astype(dtype) for x in (low, high)]
    codes = [x.view(np.uint8).astype(int) for x in expected]
    np.testing.assert_array_equal(compute(narrow, f"u{bits // 4}", high, low), codes[0] | codes[1] << bits)
    back = compute(f"{narrow} cvt.rn.f16x2.{type}x2 %r0, {pair};", np.uint32, high, low).view(np.float16)
    np.testing.assert_array_equal(back, np.stack(expected, 1).astype(np.float16).ravel())


@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("add.f32 %r0, %r1, %r2;", 0x7F800000, 0xFF800000, 0x7FFFFFFF),
        ("add.rm.f32 %r0, %r1, %r2;", 0x3F800000, 0xBF800000, 0x80000000),
        ("mul.ftz.f32 %r0, %r1, %r2;", 0x80800000, 0x3F000000, 0x80000000),
        ("add.sat.f32 %r0, %r1, %r2;", 0x7FC00000, 0, 0),
        ("max.f32 %r0, %r1, %r2;", 0x80000000, 0, 0),
        ("max.NaN.f32 %r0, %r1, %r2;", 0x7FC00000, 0, 0x7FFFFFFF),
        ("min.xorsign.abs.f32 %r0, %r1, %r2;", 0xC0000000, 0x3F800000, 0xBF800000),
        ("fma.rn.relu.f16x2 %r0, %r1, %r2, %r2;", 0xC0003C00, 0x3C003C00, 0x00004000),
        ("cvt.rna.tf32.f32 %r0, %r1;", 0x3F801000, 0, 0x3F802000),
        ("cvt.rn.tf32.f32 %r0, %r1;", 0x3F801000, 0, 0x3F800000),
        ("cvt.rp.satfinite.ue8m0x2.f32 %r0, %r1, %r2;", 0x3F800001, 0x3F800000, 0x807F),
        ("cvt.rn.satfinite.f16x2.f32 %r0, %r1, %r2;", 0x7F800000, 0xBF800000, 0x7BFFBC00),
        ("cvt.rzi.s8.f32 %r0, %r1;", 0xC3480000, 0, 0xFFFFFF80),
        ("cvt.sat.u8.s32 %r0, %r1;", 0xFFFFFFFF, 0, 0),
        ("cvt.pack.sat.s8.s32.b32 %r0, %r1, %r2, 0x1234;", 300, 0xFFFFFFFE, 0x12347FFE),
        ("add.sat.s32 %r0, %r1, %r2;", 0x7FFFFFFF, 1, 0x7FFFFFFF),
        ("add.cc.u32 %r3, %r1, %r2; addc.cc.u32 %r3, %r1, 0; addc.u32 %r0, 5, 0;", 0xFFFFFFFF, 1, 6),
        ("sub.cc.u32 %r3, %r1, %r2; subc.u32 %r0, 5, 0;", 0, 1, 4),
        ("shl.b32 %r0, %r1, %r2;", 1, 32, 0),
        ("shr.s32 %r0, %r1, %r2;", 0x80000000, 64, 0xFFFFFFFF),
        ("bfe.s32 %r0, %r1, 28, 8;", 0x90000000, 0, 0xFFFFFFF9),
        ("bfi.b32 %r0, %r1, %r2, 28, 8;", 0xAB, 0x12345678, 0xB2345678),
        ("bfind.s32 %r0, %r1;", 0xFFFFFF00, 0, 7),
        ("bmsk.clamp.b32 %r0, %r1, %r2;", 4, 8, 0xFF0),
        ("szext.wrap.s32 %r0, %r1, %r2;", 0x8, 4, 0xFFFFFFF8),
        ("prmt.b32 %r0, %r1, %r2, 0x8B41;", 0x80112233, 0x44556677, 0x00FF7722),
        ("lop3.b32 %r0, %r1, %r2, 0xAA, 0x1A;", 0xF0, 0xCC, 0x1A),
        ("dp4a.s32.u32 %r0, %r1, %r2, 1;", 0x000002FF, 0x000003FF, 0xFFFFFF08),
        ("dp2a.hi.u32.s32 %r0, %r1, %r2, 0;", 0x00020001, 0x03FF0000, 5),
        ("mul24.hi.u32 %r0, %r1, %r2;", 0xFF800000, 0x4, 0x200),
        ("set.ltu.f32.f32 %r0, %r1, %r2;", 0x7FC00000, 0, 0x3F800000),
        ("setp.lt.and.s32 %p1|%p2, %r1, %r2, 1; selp.b32 %r0, 1, 2, %p2;", 3, 2, 1),
    ],
)
def test_corners(text, a, b, expected):
    got = compute(text, np.uint32, np.full(32, a, np.uint32), np.full(32, b, np.uint32))
    assert hex(got[0]) == hex(expected)


def test_approximations_are_within_their_bounds():
    x = numbers(np.float32, 2)
    functions = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    for name, function in (functions | {"rcp": np.reciprocal, "rsqrt": lambda x: x**-0.5}).items():
        given = abs(x) if name in ("lg2", "rsqrt") else x
        got = compute(f"{name}.approx.f32 %r0, %r1;", np.float32, given)
        np.testing.assert_allclose(got, function(given.astype(np.float64)), rtol=2.4e-7, err_msg=name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.up.b32 %r0, %r1, 3, 0x1800, -1;", lambda x: x[np.where(LANE % 8 < 3, LANE, LANE - 3)]),
        (
            "shfl.sync.down.b32 %r0, %r1, 5, 0x101F, -1;",
            lambda x: x[np.where(LANE % 16 > 10, LANE, LANE + 5)],
        ),
        ("shfl.sync.idx.b32 %r0, %r1, 9, 0x181F, -1;", lambda x: x[LANE // 8 * 8 + 1]),
        ("setp.lt.s32 %p1, %r1, 0; vote.sync.ballot.b32 %r0, !%p1, -1;", lambda x: (x < 2**31) @ (1 << LANE)),
        ("redux.sync.max.u32 %r0, %r1, -1;", lambda x: x.max()),
        (
            "and.b32 %r2, %t, 16; shl.b32 %r2, 0xFFFF, %r2; redux.sync.add.u32 %r0, %r1, %r2;",
            lambda x: x.reshape(2, 16).sum(1, np.uint32).repeat(16),
        ),
        (
            "and.b32 %r2, %r1, 3; match.any.sync.b32 %r0, %r2, -1;",
            lambda x: (x % 4 == x[:, None] % 4) @ (1 << LANE),
        ),
        (
            "setp.ge.u32 %p1, %t, 4; mov.b32 %r0, 0; @%p1 elect.sync %r0|%p2, 0xFFFFFFF0;",
            lambda x: 4 * (LANE >= 4),
        ),
    ],
)
def test_exchanges_within_a_warp(text, expected):
    x = words(0, 32)
    np.testing.assert_array_equal(compute(text, np.uint32, x), expected(x))


@pytest.mark.parametrize("space", ["global", "shared"])
def test_each_lane_of_an_atomic_sees_those_before_it(space):
    x, cell = words(1, 32), np.zeros(1, np.uint32)
    out, place = np.zeros_like(x), "%x0" if space == "global" else "tile"
    body = f"""st.{space}.b32 [{place}], 0; bar.sync 0;
        mad.wide.u32 %at, %t, 4, %x1; ld.global.b32 %r1, [%at];
        atom.{space}.add.u32 %r0, [{place}], %r1;
        mad.wide.u32 %at, %t, 4, %x2; st.global.b32 [%at], %r0;"""
    run(body, cell, x, out)
    np.testing.assert_array_equal(out, np.cumsum(x, dtype=np.uint32) - x)


def test_a_vector_reduction():
    total = np.zeros(8, np.float16)
    vector = "{0x3C004000, 0x3800BC00}"
    run(f"red.global.add.noftz.v2.f16x2 [%x0], {vector};", total)
    np.testing.assert_array_equal(total, [64, 32, -32, 16, 0, 0, 0, 0])


def test_an_index_picks_each_lanes_branch():
    text = """rem.u32 %r2, %r1, 3; targets: .branchtargets zero, one, two; brx.idx %r2, targets;
        two: mov.b32 %r0, 30; bra done; zero: mov.b32 %r0, 10; bra done; one: mov.b32 %r0, 20; done:"""
    x = words(2)
    np.testing.assert_array_equal(compute(text, np.uint32, x), x % 3 * 10 + 10)


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", "unknown instruction", "not emulated"),
        ("prmt.b32.f4e %r0, %r1, %r2, %r3;", "unsupported", "modifier .f4e"),
        ("add.s8 %r0, %r1, %r2;", "unsupported", "only for the types"),
        ("cvt.f16.f32 %h0, %r1;", "unsupported", "only with .rn or"),
        ("mov.u32 %r0, %clock;", "unsupported", "%clock"),
        ("exit 1;", "unsupported", "operands"),
        ("trap;", "trap", "lane 0"),
    ],
)
def test_what_is_not_emulated_is_refused_when_it_is_reached(text, kind, message):
    error = fault(text)
    assert (error.kind, error.address, error.instruction) == (kind, 10, text[:-1]) and message in str(error)
    assert run(f"setp.eq.u32 %p0, %t, 99; @%p0 {text}").instructions == 5
