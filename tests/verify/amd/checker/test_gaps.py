import pytest
from amd_assembly import checked, rules

from terrazzo.verify.amd.checker.wait_states import GAPS

FP8 = "v_mfma_f32_16x16x32_fp8_fp8 v[8:11], v[2:3], v[4:5], v[8:11]"
LARGE = "v_mfma_f32_32x32x8_bf16 v[16:31], v[2:3], v[4:5], v[32:47]"
SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4 v[8:11], v[16:23], v[24:31], v[8:11], v1, v2"
FP4 = "v_mfma_f32_16x16x128_f8f6f4 v[8:11], v[16:19], v[24:27], v[8:11] cbsz:4 blgp:4"
WMMA = "v_wmma_f32_16x16x128_fp8_fp8 v[8:15], v[16:31], v[32:47], v[48:55]"
WMMA_FP4 = "v_wmma_f32_16x16x128_f8f6f4 v[8:15], v[16:23], v[24:31], 0"
WMMA_FP4 += " matrix_a_fmt:MATRIX_FMT_FP4 matrix_b_fmt:MATRIX_FMT_FP4"
CMPX = "v_cmpx_eq_u32 vcc, 0, v0"
DPP = "v_mov_b32_dpp v2, v1 row_shr:1"

# The distances are those of the CDNA3 manual's tables 11 and 37, and of LLVM's hazard tests for later chips.
PAIRS = [
    ("gfx942", "setreg-then-access", "s_setreg_b32 hwreg(1, 0, 4), s4", "s_getreg_b32 s5, hwreg(1, 0, 4)", 2),
    ("gfx942", "vskip-then-vector", "s_setreg_b32 hwreg(1, 28, 1), s4", "v_mov_b32 v1, 0", 2),
    ("gfx942", "m0-then-use", "s_mov_b32 m0, 0", "global_load_lds_dword v0, s[0:1]", 1),
    ("gfx942", "valu-sgpr-then-memory", "v_readfirstlane_b32 s0, v0", "global_load_dword v1, v0, s[0:1]", 5),
    ("gfx942", "valu-sgpr-then-valu", "v_readfirstlane_b32 s4, v0", "v_add_u32 v1, s4, v0", 2),
    ("gfx942", "valu-sgpr-then-lane-select", "v_readfirstlane_b32 s4, v0", "v_readlane_b32 s5, v0, s4", 4),
    ("gfx942", "valu-mask-then-zero-flag", "v_cmp_eq_u32 vcc, 0, v0", "v_mov_b32 v1, src_vccz", 5),
    (
        "gfx942",
        "valu-vcc-then-div-fmas",
        "v_div_scale_f32 v1, vcc, v2, v2, v3",
        "v_div_fmas_f32 v4, v5, v6, v7",
        4,
    ),
    ("gfx942", "valu-exec-then-lane", CMPX, "v_readfirstlane_b32 s4, v0", 4),
    ("gfx942", "valu-then-lane-read", "v_mov_b32 v1, 0", "v_readlane_b32 s4, v1, 3", 1),
    ("gfx942", "valu-then-dpp", "v_mov_b32 v1, 0", DPP, 2),
    ("gfx942", "valu-exec-then-dpp", CMPX, DPP, 5),
    ("gfx942", "transcendental-then-valu", "v_exp_f32 v1, v0", "v_fmac_f32 v1, v2, v3", 1),
    (
        "gfx942",
        "partial-write-then-valu",
        "v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]",
        "v_mov_b32 v4, v1",
        1,
    ),
    ("gfx942", "partial-write-then-valu", "v_mov_b32_sdwa v1, v2 dst_sel:WORD_1", "v_mov_b32 v4, v1", 1),
    ("gfx942", "wide-store-then-overwrite", "global_store_dwordx4 v0, v[4:7], s[0:1]", "v_mov_b32 v6, 0", 2),
    (
        "gfx950",
        "wide-store-then-overwrite",
        "buffer_store_dwordx4 v[4:7], v0, s[4:7], s8 offen",
        "v_mov_b32 v6, 0",
        1,
    ),
    ("gfx942", "dot-then-use", "v_dot4_i32_i8 v1, v2, v3, v1", "ds_write_b32 v0, v1", 3),
    ("gfx942", "valu-then-mfma", "v_mov_b32 v3, 0", FP8, 2),
    ("gfx942", "valu-exec-then-mfma", CMPX, FP8, 4),
    ("gfx942", "mfma-then-use", FP8, "v_mov_b32 v1, v9", 7),
    ("gfx950", "mfma-then-use", FP8, "ds_write_b32 v0, v9", 8),
    ("gfx942", "mfma-then-use", LARGE, "v_mov_b32 v31, 0", 11),
    ("gfx942", "mfma-then-use", "v_mfma_f32_32x32x2_f32 v[16:31], v2, v4, 0", "v_mov_b32 v1, v16", 18),
    (
        "gfx942",
        "mfma-then-use",
        "v_mfma_f64_16x16x4_f64 v[8:15], v[2:3], v[4:5], 0",
        "ds_write_b32 v0, v9",
        18,
    ),
    ("gfx950", "mfma-then-use", SCALED, "v_mov_b32 v1, v9", 12),
    ("gfx950", "mfma-then-use", FP4, "v_mov_b32 v1, v9", 8),
    ("gfx942", "mfma-then-factor", FP8, "v_mfma_f32_16x16x32_fp8_fp8 v[12:15], v[8:9], v[4:5], 0", 7),
    (
        "gfx942",
        "mfma-then-accumulator",
        FP8,
        "v_mfma_f32_16x16x32_fp8_fp8 v[16:19], v[2:3], v[4:5], v[10:13]",
        5,
    ),
    ("gfx950", "mfma-then-accumulator", SCALED, FP8, 10),
    ("gfx942", "mfma-accumulator-overwritten", LARGE, "v_mov_b32 v40, 0", 7),
    ("gfx950", "valu-then-permlane", "v_mov_b32 v1, 0", "v_permlane32_swap_b32 v1, v2", 2),
    ("gfx950", "valu-exec-then-permlane", CMPX, "v_permlane16_swap_b32 v1, v2", 4),
    # As in AITER PR 4155.
    ("gfx1250", "valu-then-setreg-mode", "v_mov_b32 v1, 0", "s_setreg_imm32_b32 hwreg(1, 24, 1), 1", 2),
    ("gfx1250", "setreg-mode-then-banks", "s_setreg_imm32_b32 hwreg(1, 24, 1), 1", "s_set_vgpr_msb 1", 1),
]
VALU_PAIRS = [
    ("gfx1250", "wmma-then-valu", WMMA, "v_mov_b32 v1, v15", 4),
    ("gfx1250", "wmma-then-valu", WMMA, "v_exp_f32 v1, v8", 4),
    ("gfx1250", "wmma-then-valu", WMMA_FP4, "v_mov_b32 v1, v8", 1),
    (
        "gfx1250",
        "wmma-then-valu",
        "v_wmma_i32_16x16x64_iu8 v[8:15], v[16:23], v[24:31], 0",
        "v_mov_b32 v1, v8",
        8,
    ),
    ("gfx1250", "wmma-operand-overwritten", WMMA, "v_dual_mov_b32 v1, 0 :: v_dual_mov_b32 v16, 0", 4),
    ("gfx1250", "wmma-operand-overwritten", WMMA, "v_mov_b32 v50, 0", 4),
    ("gfx1250", "wmma-then-factor", WMMA, "v_wmma_f32_16x16x32_bf16 v[56:63], v[8:15], v[16:23], 0", 5),
    (
        "gfx1201",
        "wmma-then-factor",
        "v_wmma_f32_16x16x16_bf16 v[8:15], v[0:3], v[4:7], 0",
        "v_wmma_f32_16x16x16_bf16 v[16:23], v[8:11], v[4:7], 0",
        1,
    ),
    ("gfx1250", "transcendental-then-valu", "v_rcp_f32 v1, v0", "v_mul_f32 v2, v1, v1", 1),
    ("gfx1250", "transcendental-source-overwritten", "v_rcp_f32 v1, v2", "v_mov_b32 v2, 0", 1),
]


def spaced(first, second, filler, count):
    return "\n".join([first, *[filler] * count, second])


def test_every_rule_has_a_case():
    assert {gap.rule.name for gaps in GAPS.values() for gap in gaps} == {
        pair[1] for pair in PAIRS + VALU_PAIRS
    }


@pytest.mark.parametrize(
    ("chip", "rule", "first", "second", "distance"), PAIRS, ids=[pair[1] for pair in PAIRS]
)
def test_wait_states(chip, rule, first, second, distance):
    (finding,) = checked(spaced(first, second, "s_mov_b32 s20, 0", distance - 1), chip).findings
    assert (finding.rule.name, finding.fix) == (rule, "insert `s_nop 0` before the second")
    assert (finding.first.opcode, finding.second.opcode) == tuple(
        text.split()[0].removesuffix("_sdwa").removesuffix("_dpp") for text in (first, second)
    )
    nops = "\n".join(f"s_nop {min(left, 8) - 1}" for left in range(distance, 0, -8))
    assert rules(spaced(first, second, nops, 1), chip) == []


@pytest.mark.parametrize(
    ("chip", "rule", "first", "second", "distance"), VALU_PAIRS, ids=[p[1] for p in VALU_PAIRS]
)
def test_only_valu_instructions_fill_a_coexecution_window(chip, rule, first, second, distance):
    (finding,) = checked(spaced(f"{first}\ns_nop 15", second, "v_nop", distance - 1), chip).findings
    assert (finding.rule.name, finding.fix) == (rule, "insert 1 x `v_nop` before the second")
    assert rules(spaced(first, second, "v_mov_b32 v99, 0", distance), chip) == []


def test_v_nop_does_not_part_a_permlane_from_a_write_of_exec():
    pair = "v_cmpx_eq_u32 0, v0", "v_permlanex16_b32 v1, v2, s4, s5"
    assert rules(spaced(*pair, "v_nop", 3), "gfx1201") == ["valu-exec-then-permlane"]
    assert rules(spaced(*pair, "v_mov_b32 v0, v0", 1), "gfx1201") == []


@pytest.mark.parametrize(
    ("chip", "body"),
    [
        ("gfx942", f"{FP8}\n{FP8}"),
        ("gfx942", "v_dot4_i32_i8 v1, v2, v3, v1\nv_dot4_i32_i8 v1, v4, v5, v1"),
        ("gfx942", "v_cmp_eq_u32 vcc, 0, v0\nv_cndmask_b32 v1, v2, v3, vcc"),
        ("gfx942", "v_mov_b32 v1, 0\nv_mul_f32_dpp v2, v3, v1 row_shr:1"),
        ("gfx942", "s_mov_b32 m0, 0\nbuffer_load_dword v0, s[4:7], 0 offen lds"),
        ("gfx942", "v_exp_f32 v1, v0\nv_rcp_f32 v2, v1"),
        ("gfx942", "global_store_dwordx2 v0, v[4:5], s[0:1]\nv_mov_b32 v4, 0"),
        ("gfx1250", f"{WMMA}\n{WMMA.replace('48:55', '8:15')}"),
    ],
)
def test_forwarded_results_need_no_gap(chip, body):
    assert rules(body, chip) == []


def test_mfmas_in_between_count_for_their_passes():
    other = FP8.replace("8:11", "12:15")
    assert rules(spaced(FP8, "v_mov_b32 v1, v9", other, 1), "gfx942") == ["mfma-then-use"]
    assert rules(spaced(FP8, "v_mov_b32 v1, v9", other, 2), "gfx942") == []


def test_an_mfma_waits_for_the_one_before_it():
    assert rules(f"v_mov_b32 v3, 0\n{LARGE.replace('2:3', '6:7')}\n{FP8}", "gfx942") == []


def test_a_wmma_in_between_outlasts_the_window_of_the_one_before():
    other = "v_wmma_f32_16x16x64_fp8_fp8 v[56:63], v[64:71], v[72:79], 0"
    assert rules(f"{WMMA}\n{other}\nv_mov_b32 v1, v15\nv_mov_b32 v16, 0", "gfx1250") == []
    assert rules(f"{other}\n{WMMA}\nv_mov_b32 v1, v15", "gfx1250") == ["wmma-then-valu"]


def test_a_scalar_overwrite_ends_the_hazard_of_that_register_alone():
    read = "v_readlane_b32 s4, v0, 6\ns_mul_i32 s{}, s4, s6\n"
    uses = "v_mul_lo_u32 v1, v0, s4\nbuffer_load_dword v2, v0, s[4:7], 0 offen"
    assert rules(read.format(4) + uses, "gfx950") == []
    assert rules(read.format(5) + uses, "gfx950") == ["valu-sgpr-then-valu", "valu-sgpr-then-memory"]


def test_a_result_that_a_later_mfma_replaced_is_no_hazard():
    shifted = FP8.replace("8:11", "10:13")
    assert rules(spaced(FP8, shifted, shifted.rpartition(",")[0] + ", 0", 1), "gfx942") == []


def test_the_shortest_path_decides():
    (finding,) = checked(f"{FP8}\ns_cbranch_scc0 use\ns_nop 7\nuse: v_mov_b32 v1, v9", "gfx942").findings
    assert finding.message == "v9 needs 7 wait states between these, and has 1"
    assert finding.fix == "insert `s_nop 5` before the second"
    assert rules(f"top: {DPP}\nv_mov_b32 v1, 0\ns_cbranch_scc0 top", "gfx942") == ["valu-then-dpp"]
