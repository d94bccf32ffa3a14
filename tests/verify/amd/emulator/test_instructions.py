"""What compilers seldom emit, or what the host has no counterpart of: lanes, modifiers, modes and formats."""

import ml_dtypes
import numpy as np
import pytest
from amd_assembly import WAVE_SIZES
from verify.amd.emulator.support import compute, fault

from terrazzo.verify.amd.emulator.semantics import SEMANTICS
from terrazzo.verify.amd.emulator.semantics.table import alu

LANE = np.arange(64)
KEPT = 7  # What a result holds if it is not written.


def each_gives(chip, cases, sources, **options):
    """Runs the lines together; D is each line's own result."""
    body = "\n".join(line.replace("D,", f"v{80 + at},", 1) for at, line in enumerate(cases))
    got = compute(body, chip, sources, len(cases), **options)
    for row, (line, expected) in zip(got, cases.items(), strict=True):
        expected = np.broadcast_to(expected, 64)[: len(row)]
        np.testing.assert_array_equal(
            row.view(np.float32) if expected.dtype.kind == "f" else row, expected, line
        )


def in_rows(*pattern):
    return np.add.outer(np.arange(0, 64, len(pattern)), pattern).ravel() + 100


def test_moves_between_lanes_on_gfx9():
    rows = (LANE + 100).reshape(4, 16)
    cases = {
        "v_mov_b32_dpp D, v10 quad_perm:[2,0,3,3]": in_rows(2, 0, 3, 3),
        "v_mov_b32_dpp D, v10 row_shr:3": np.pad(
            rows[:, :13], ((0, 0), (3, 0)), constant_values=KEPT
        ).ravel(),
        "v_mov_b32_dpp D, v10 row_shl:3 bound_ctrl:1": np.pad(rows[:, 3:], ((0, 0), (0, 3))).ravel(),
        "v_mov_b32_dpp D, v10 row_ror:5": np.roll(rows, 5, 1).ravel(),
        "v_mov_b32_dpp D, v10 row_mirror row_mask:0x5": np.where(LANE & 16, KEPT, rows[:, ::-1].ravel()),
        "v_mov_b32_dpp D, v10 row_half_mirror bank_mask:0x1": np.where(
            LANE & 12, KEPT, in_rows(*range(7, -1, -1))
        ),
        "v_mov_b32_dpp D, v10 row_bcast:15 row_mask:0xa": np.repeat([KEPT, 115, KEPT, 147], 16),
        "v_mov_b32_dpp D, v10 row_bcast:31 row_mask:0xc": np.repeat([KEPT, 131], 32),
        "v_mov_b32_dpp D, v10 row_newbcast:3": np.repeat(rows[:, 3], 16),
        "v_mov_b32_dpp D, v10 wave_ror:1": np.roll(LANE + 100, 1),
        "v_sub_u32_dpp D, v10, v10 wave_shl:1": [1] * 63 + [KEPT],
        "ds_swizzle_b32 D, v10 offset:swizzle(SWAP,4)": in_rows(4, 5, 6, 7, 0, 1, 2, 3),
        "ds_swizzle_b32 D, v10 offset:swizzle(BROADCAST,8,2)": in_rows(*[2] * 8),
        "ds_swizzle_b32 D, v10 offset:swizzle(QUAD_PERM,1,1,0,3)": in_rows(1, 1, 0, 3),
        "ds_bpermute_b32 D, v1, v10 offset:20": np.roll(LANE + 100, -5),
        "ds_permute_b32 D, v1, v10 offset:20": np.roll(LANE + 100, 5),
        "v_writelane_b32 D, 3, 41": np.where(LANE == 41, 3, KEPT),
        "v_mbcnt_lo_u32_b32 v3, -1, 0\nv_mbcnt_hi_u32_b32 D, -1, v3": LANE,
        "v_mov_b32 v3, v10\nv_permlane16_swap_b32 D, v3": np.where(LANE & 16, LANE + 84, KEPT),
        "v_mov_b32 v3, v10\nv_permlane32_swap_b32 D, v3": np.where(LANE & 32, LANE + 68, KEPT),
        "v_mov_b32 v3, v10\nv_permlane16_swap_b32 v3, v3\nv_mov_b32 D, v3": (LANE ^ 16) + 100,
    }
    each_gives("gfx950", cases, [LANE + 100])


def test_moves_between_lanes_on_gfx12():
    cases = {
        "v_mov_b32_dpp D, v10 dpp8:[7,0,1,2,3,4,4,4]": in_rows(7, 0, 1, 2, 3, 4, 4, 4),
        "v_mov_b32_dpp D, v10 row_share:9": in_rows(*[9] * 16),
        "v_add3_u32_e64_dpp D, v10, v0, 1 row_xmask:6": (LANE ^ 6) + LANE + 101,
        "s_mov_b32 s20, 0x11111111\nv_permlane16_b32 D, v10, s20, 0": in_rows(*[1] * 8, *[0] * 8),
        "v_permlanex16_var_b32 D, v10, v0": (LANE ^ 16) + 100,
    }
    each_gives("gfx1201", cases, [LANE[:32] + 100])


def test_inactive_lanes_neither_give_nor_take():
    even, off = LANE % 2 == 0, "s_mov_b32 exec_lo, 0x55555554\n"
    active = even & (LANE > 0)
    cases = {
        f"{off}v_mov_b32 D, 1": np.where(active, 1, KEPT),
        "v_mov_b32_dpp D, v10 row_xmask:1": KEPT,
        "v_mov_b32_dpp D, v10 row_xmask:1 bound_ctrl:1": np.where(active, 0, KEPT),
        "v_mov_b32_dpp D, v10 row_xmask:1 fi:1": np.where(active, LANE + 101, KEPT),
        "ds_bpermute_b32 D, v1, v10 offset:4": np.where(active, 0, KEPT),
        "v_readfirstlane_b32 s20, v10\nv_mov_b32 D, s20": np.where(active, 102, KEPT),
        "v_cmp_lt_u32 s20, v0, 8\nv_mov_b32 D, s20": np.where(active, 0x54, KEPT),
        "v_cmpx_gt_u32 v0, 20\nv_mov_b32 D, 1": np.where(active & (LANE > 20), 1, KEPT),
    }
    each_gives("gfx1250", cases, [LANE[:32] + 100])


def test_both_halves_of_a_dual_read_before_either_writes():
    got = compute(
        "v_mov_b32 v80, v10\nv_dual_mov_b32 v80, v81 :: v_dual_mov_b32 v81, v80", "gfx1201", [LANE[:32]], 2
    )
    assert got.tolist() == [[KEPT] * 32, LANE[:32].tolist()]


def test_registers_above_256():
    body = """
        s_set_vgpr_msb 0x40
        v_mov_b32 v10, 5
        s_set_vgpr_msb 0x01
        v_add_nc_u32 v80, v10, v10
        s_set_vgpr_msb 0
    """
    np.testing.assert_array_equal(compute(body, "gfx1250", [LANE[:32]], vgprs=300)[0], LANE[:32] + 5)


def test_registers_picked_at_run_time():
    sources = [LANE + 100 * at for at in range(3)]
    cases = {"s_set_gpr_idx_on 2, gpr_idx(SRC0)\nv_add_u32 D, v10, v10\ns_set_gpr_idx_off": 2 * LANE + 200}
    cases["s_set_gpr_idx_on 1, gpr_idx(DST)\nv_mov_b32 v80, v11\ns_set_gpr_idx_off"] = LANE + 100
    cases["s_setvskip 1, 0\nv_mov_b32 D, 0\ns_setvskip 0, 0"] = KEPT
    cases["v_accvgpr_write_b32 a3, v11\nv_accvgpr_mov_b32 a0, a3\nv_accvgpr_read_b32 D, a0"] = LANE + 100
    each_gives("gfx942", cases, sources, agprs=8)
    cases = {"s_mov_b32 m0, 1\nv_movrels_b32 D, v11": LANE + 200, "v_movreld_b32 v80, v10": LANE}
    each_gives("gfx1201", cases, [row[:32] for row in sources])


def test_modifiers():
    x, word = np.linspace(-2, 2, 64, dtype=np.float32), np.full(64, 0x80FE7F01, np.uint32)
    halves = np.array([1.5, -3], np.float16).view(np.uint32).repeat(64)
    cases = {
        "v_add_f32_e64 D, -|v10|, 1.0 mul:2": (1 - abs(x)) * 2,
        "v_mul_f32_e64 D, v10, 0.5 clamp": (x / 2).clip(0, 1),
        "v_add_u32_e64 D, v11, v11 clamp": 0xFFFFFFFF,
        "v_sub_i32 D, v11, v12 clamp": 0x80FE7F01 - int(halves[0]) & 0xFFFFFFFF,
        "v_add_i32 D, v11, v11 clamp": 0x80000000,
        "v_mov_b32_sdwa D, sext(v11) dst_sel:DWORD src0_sel:BYTE_2": 0xFFFFFFFE,
        "v_mov_b32_sdwa D, v11 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1": 0x7F0007,
        "v_mov_b32_sdwa D, v11 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:BYTE_3": 0xFFFF8000,
        "v_pk_add_f16 D, v12, v12 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[0,1]": 0xBE00,
        "v_pk_add_i16 D, v11, v11 clamp": 0x80007FFF,
        "v_fma_f16 D, v12, v12, v12 op_sel:[1,1,0,1]": 0x49400007,
        "v_fma_mix_f32 D, v12, -v12, v10 op_sel:[1,0,0] op_sel_hi:[1,1,0]": x + np.float32(4.5),
        "v_dot2_f32_f16 D, v12, v12, v10": x + np.float32(11.25),
        "v_dot4_i32_i8 D, v11, v11, 2": 128**2 + 4 + 127**2 + 1 + 2,
        "v_dot8_u32_u4 D, v11, v11, 0": 64 + 225 + 196 + 49 + 225 + 1,
        "s_mov_b32 s20, 0x0d0c0906\nv_perm_b32 D, v11, v12, s20": 0xFF00FFFE,
        "v_bitop3_b32 D, v11, v12, -1 bitop3:0x28": int(word[0] ^ halves[0]),
        "v_cvt_pkrtz_f16_f32 D, 0.15915494, v13": 0x7BFF3117,
    }
    each_gives("gfx950", cases, [x, word, halves, np.full(64, 1e9, np.float32)])


def test_transcendentals_are_within_two_last_places():
    x = np.geomspace(0.01, 50, 64, dtype=np.float32)
    wide, turns = x.astype(np.float64), 2 * np.pi * x.astype(np.float64)
    functions = {
        "exp": np.exp2(wide),
        "log": np.log2(wide),
        "rcp": 1 / wide,
        "rsq": wide**-0.5,
        "sqrt": wide**0.5,
    }
    functions |= {"sin": np.sin(turns), "cos": np.cos(turns)}
    body = "\n".join(f"v_{name}_f32 v{80 + at}, v10" for at, name in enumerate(functions))
    got = compute(body, "gfx942", [x], len(functions)).view(np.float32)
    np.testing.assert_allclose(got, list(functions.values()), rtol=2.4e-7, atol=1e-12)


def test_the_mode_decides_whether_subnormals_are_flushed():
    tiny = np.full(64, 2.0**-130, np.float32)
    cases = {
        "v_add_f32 D, v10, v10": 0,
        "v_mov_b32 D, v10": tiny,
        "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 3\nv_add_f32 D, v10, v10": 2 * tiny,
        "v_sqrt_f32 D, v10": 0,
    }
    each_gives("gfx942", cases, [tiny], directives={"float_denorm_mode_32": 0})


@pytest.mark.parametrize(
    ("chip", "name", "dtype"),
    [
        ("gfx942", "fp8", ml_dtypes.float8_e4m3fnuz),
        ("gfx942", "bf8", ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "bf8", ml_dtypes.float8_e5m2),
        ("gfx1250", "fp8", ml_dtypes.float8_e4m3fn),
    ],
)
def test_every_fp8_code_and_every_tie(chip, name, dtype):
    lanes, values = WAVE_SIZES[chip], np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    ordered = np.sort(values[np.isfinite(values)])
    ties = np.concatenate([ordered[1:] / 2 + ordered[:-1] / 2, ordered[-1:] * [1.03, 1.07, 1.2, 100]]).astype(
        np.float32
    )
    x = np.resize(
        np.concatenate([values, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)]),
        (1024 // lanes, lanes),
    )
    lines = [
        f"v_cvt_pk_{name}_f32 v3, v{10 + at}, 0\nv_cvt_f32_{name} v{80 + at}, v3" for at in range(len(x))
    ]
    body, saturate = "\n".join(lines), "s_setreg_imm32_b32 hwreg(1, 23, 1), 1\n"
    np.testing.assert_array_equal(
        compute(body, chip, x, len(x)).view(np.float32), x.astype(dtype).astype(np.float32)
    )
    limited = np.where(np.isinf(x), x, x.clip(-ordered[-1], ordered[-1])).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(compute(saturate + body, chip, x, len(x)).view(np.float32), limited)


def test_scaled_fp4_and_bf16_conversions():
    x = np.linspace(-30, 33, 64, dtype=np.float32)
    body = """
        v_cvt_scalef32_pk_fp4_f32 v3, v10, -v10, 4.0 op_sel:[0,0,0,1]
        v_cvt_scalef32_pk_f32_fp4 v[80:81], v3, 4.0 op_sel:[0,1,0]
        v_cvt_pk_bf16_f32 v82, v11, v10
    """
    got = compute(body, "gfx950", [x, x / 7], 3)
    expected = (x / 4).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * 4
    np.testing.assert_array_equal(got[:2].view(np.float32), [expected, -expected])
    np.testing.assert_array_equal(
        got[2].view(ml_dtypes.bfloat16), np.stack([x / 7, x], 1).ravel().astype(ml_dtypes.bfloat16)
    )


@pytest.mark.parametrize(
    ("name", "dtype", "low_bytes", "high_bytes"),
    [
        ("fp8", ml_dtypes.float8_e4m3fn, "002211330022", "002211331133"),
        ("fp4", ml_dtypes.float4_e2m1fn, "00220011", "11332233"),
    ],
)
def test_scale_sel_picks_a_byte_from_one_half_of_the_wave(name, dtype, low_bytes, high_bytes):
    rng, lane, count = np.random.default_rng(0), np.arange(32), len(low_bytes)
    values, scales = rng.integers(-4, 5, (32, 8)).astype(dtype), rng.integers(100, 150, (32, 4), np.uint8)
    codes = values.view(np.uint8)
    codes = codes if name == "fp8" else codes[:, ::2] | codes[:, 1::2] << 4
    source = "v[12:13]" if name == "fp8" else "v12"
    body = "\n".join(
        f"v_cvt_scale_pk8_bf16_{name} v[{80 + 4 * at}:{83 + 4 * at}], {source}, v10 scale_sel:{at}"
        for at in range(count)
    )
    got = compute(body, "gfx1250", [*scales.view(np.uint32).T, lane, *codes.view(np.uint32).T], 4 * count)
    got = got.T.copy().view(ml_dtypes.bfloat16).reshape(32, count, 8).astype(np.float64)
    for at, (low, high) in enumerate(zip(low_bytes, high_bytes, strict=True)):
        picked = scales[lane % 16 + at % 2 * 16, np.where(lane < 16, int(low), int(high))]
        np.testing.assert_array_equal(got[:, at], values.astype(np.float64) * 2 ** (picked[:, None] - 127.0))


@pytest.mark.parametrize(("selector", "message"), [(12, "is reserved"), (1, "an inactive lane")])
def test_scales_of_unknown_meaning_are_refused(selector, message):
    body = f"s_mov_b32 exec_lo, 0xffff\nv_cvt_scale_pk8_bf16_fp8 v[4:7], v[0:1], v1 scale_sel:{selector}"
    assert message in str(fault(body, "gfx1250"))


def test_one_line_adds_an_instruction():
    try:
        alu("v_cubema_f32", "T T T -> T", lambda x, y, z: 2.0 * abs(x).maximum(abs(y)).maximum(abs(z)))
        x = LANE.astype(np.float32)
        each_gives("gfx942", {"v_cubema_f32 D, v10, 4.0, 1.0 div:2": np.maximum(x, 4)}, [x])
    finally:
        del SEMANTICS["v_cubema_f32"]
