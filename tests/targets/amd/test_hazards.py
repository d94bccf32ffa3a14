import random

import ml_dtypes
import numpy as np
import pytest
from gpu_support import emulated

import terrazzo as tz
from terrazzo.targets.amd.hazards import (
    limit_tensor_copies,
    separate_across_branches,
    separate_from_transcendentals,
    separate_from_wmma,
    separate_unlike_mfmas,
)

WMMA = "v_wmma_f32_16x16x128_fp8_fp8 v[0:7], v[16:31], v[32:47], v[8:15]"
OTHER, COPY = "v_mov_b32_e32 v90, v91", "tensor_load_to_lds s[0:3], s[4:11]"


def listing(*lines):
    return "".join(f"{line}\n" if line.endswith(":") else f"\t{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("after", "nops"),
    [
        (["v_exp_f32_e32 v90, v7"], 4),
        (["v_dual_mov_b32 v90, v91 :: v_dual_mov_b32 v47, v92"], 4),
        (["v_mov_b32_e32 v8, 0"], 4),
        (["v_swap_b32 v90, v16"], 4),
        (["v_pk_mul_f32 v[90:91], v[8:9], v[16:17]"], 0),
        (["v_cmpx_eq_u32_e32 v16, v17"], 0),
        (["ds_load_b32 v16, v90"], 0),
        (["s_nop 7", OTHER, "v_nop", "v_add_f32_e64 v90, -|v3|, v91", "v_mov_b32_e32 v0, 0"], 2),
        ([OTHER] * 4 + ["v_exp_f32_e32 v90, v7"], 0),
        ([WMMA], 0),
        (["s_cbranch_scc1 .LBB0_1", *[OTHER] * 4, ".LBB0_1:", "v_exp_f32_e32 v90, v7"], 4),
        (["s_branch .LBB0_1", "v_exp_f32_e32 v90, v7", ".LBB0_1:"], 0),
    ],
)
def test_no_ops_go_where_a_wmma_is_too_near(after, nops):
    before = listing(WMMA, *after, "s_endpgm")
    fixed = separate_from_wmma(before)
    assert fixed.count("v_nop") - before.count("v_nop") == nops
    assert fixed.replace("\tv_nop\n", "") == before.replace("\tv_nop\n", "")
    assert separate_from_wmma(fixed) == fixed


@pytest.mark.parametrize(
    ("lines", "nops"),
    [
        (["v_rcp_iflag_f32_e32 v4, v5", "v_dual_mov_b32 v5, v60 :: v_dual_mov_b32 v6, v60"], 1),
        (["v_exp_f32_e32 v4, v5", "s_nop 0", "v_dual_mov_b32 v7, v60 :: v_dual_mov_b32 v6, v4"], 1),
        (["v_s_rcp_f32 s4, s5", "v_dual_mov_b32 v7, s4 :: v_dual_mov_b32 v6, v60"], 1),
        (["v_exp_f32_e32 v4, v5", "v_dual_mov_b32 v7, v5 :: v_dual_mov_b32 v6, v60"], 0),
        (["v_exp_f32_e32 v4, v5", OTHER, "v_dual_mov_b32 v5, v4 :: v_dual_mov_b32 v6, v60"], 0),
    ],
)
def test_a_dual_instruction_keeps_clear_of_a_transcendental(lines, nops):
    fixed = separate_from_transcendentals(listing(*lines, "s_endpgm"))
    assert fixed == listing(*lines[:-1], *["v_nop"] * nops, lines[-1], "s_endpgm")


def test_the_shadow_reaches_round_a_loop():
    fixed = separate_from_wmma(
        listing(".LBB0_1:", "v_exp_f32_e32 v90, v7", WMMA, OTHER, "s_cbranch_scc1 .LBB0_1")
    )
    assert fixed.startswith(listing(".LBB0_1:", *["v_nop"] * 3, "v_exp_f32_e32 v90, v7"))


def test_a_pipeline_that_waits_gets_no_more_waits():
    steady = listing(
        *[COPY] * 4, ".LBB0_1:", "s_wait_tensorcnt 0x2", COPY, COPY, "s_cbranch_scc1 .LBB0_1", COPY
    )
    assert limit_tensor_copies(steady) == steady


@pytest.mark.parametrize("seed", range(20))
def test_no_run_starts_a_copy_with_more_than_ten_pending(seed):
    rng = random.Random(seed)
    lines = [rng.choice([COPY] * 6 + [f"s_wait_tensorcnt {rng.randrange(14):#x}"]) for _ in range(40)]
    for label in range(3):
        for line in (f".LBB0_{label}:", f"s_cbranch_scc1 .LBB0_{label}"):
            lines.insert(rng.randrange(len(lines)), line)
    fixed = [line.strip() for line in limit_tensor_copies(listing(*lines)).splitlines()]
    for _ in range(20):
        at = pending = 0
        while at < len(fixed):
            opcode, _, operand = fixed[at].partition(" ")
            if opcode == "tensor_load_to_lds":
                assert pending <= 10
                pending += 1
            elif opcode == "s_wait_tensorcnt":
                pending = min(pending, int(operand, 0))
            at = fixed.index(f"{operand}:") if opcode == "s_cbranch_scc1" and rng.random() < 0.5 else at + 1


def test_only_an_unlike_mfma_waits_for_the_accumulator():
    short = "v_mfma_f32_16x16x32_bf16 a[0:3], v[4:7], v[8:11], a[0:3]"
    long = "v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[4:11], v[12:19], a[0:3]"
    elsewhere, narrow = long.replace("a[0:3]", "a[4:7]"), f"{long} cbsz:4 blgp:4"
    assert separate_unlike_mfmas(listing(short, short, elsewhere)) == listing(short, short, elsewhere)
    assert separate_unlike_mfmas(listing(short, OTHER, long)) == listing(
        short, OTHER, "s_nop 15", "s_nop 0", long
    )
    assert separate_unlike_mfmas(listing(long, narrow)) == listing(long, "s_nop 15", "s_nop 1", narrow)


def test_products_of_two_types_share_an_accumulator():
    @tz.kernel
    def both(a, b, out):
        tz.set_workgroup(64)
        rows, depth = tz.span(0, 16), tz.span(0, 128)
        wide, narrow = a.unchecked()[rows, depth], b.unchecked()[rows, depth]
        out[rows, rows] = tz.dot(narrow, narrow.T, tz.dot(wide, wide.T))

    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 128))
    out = np.zeros((16, 16), np.float32)
    with emulated("gfx950"):
        both[1](a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.float8_e4m3fn), out)
    np.testing.assert_array_equal(out, a @ a.T + b @ b.T)


MFMA = "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[8:11]"


def forked(first, second, *nops):
    """Two paths join before `second`: one of a single wait state, and one that is long enough."""
    return listing(
        first, "s_cbranch_scc1 .LBB0_1", "s_nop 15", "s_nop 15", ".LBB0_1:", *nops, second, "s_endpgm"
    )


@pytest.mark.parametrize(
    ("first", "second", "wait_states"),
    [
        (MFMA, "ds_write_b32 v20, v3", 7),
        (MFMA, "v_mov_b32_e32 v0, 0", 7),
        (MFMA, "v_mov_b32_e32 v9, 0", 3),
        (MFMA, "v_mov_b32_e32 v20, v9", 0),
        (MFMA, "v_mfma_f32_16x16x16_f16 v[12:15], v[0:1], v[6:7], 0", 7),
        (MFMA, "v_mfma_f32_16x16x16_f16 v[12:15], v[4:5], v[6:7], v[2:5]", 5),
        (MFMA, "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[0:3]", 0),
        ("v_mfma_f32_16x16x4_f32 a[0:3], v4, v5, a[0:3]", "v_accvgpr_read_b32 v0, a2", 10),
        ("v_mov_b32_e32 v4, 0", MFMA, 2),
        ("v_mov_b32_e32 v4, 0", "v_mov_b32_dpp v5, v4 row_shr:1 row_mask:0xf bank_mask:0xf", 2),
        ("v_mov_b32_e32 v4, 0", "v_mov_b32_e32 v5, v4", 0),
        ("v_readfirstlane_b32 s5, v4", "global_load_dword v0, v1, s[4:5]", 5),
        ("v_readfirstlane_b32 s5, v4", "v_readlane_b32 s0, v1, s5", 4),
        ("v_add_co_u32_e64 v0, s[4:5], v1, v2", "v_mov_b32_e32 v3, s4", 2),
        ("v_div_scale_f32 v0, vcc, v1, v2, v1", "v_div_fmas_f32 v3, v4, v5, v6", 4),
        ("global_store_dwordx4 v[0:1], v[4:7], off", "v_mov_b32_e32 v7, 0", 2),
    ],
)
def test_wait_states_are_counted_along_the_shortest_path(first, second, wait_states):
    fixed = separate_across_branches(forked(first, second), generation=3)
    assert fixed == forked(first, second, *[f"s_nop {wait_states - 2}"] * (wait_states > 1))
    assert separate_across_branches(fixed, generation=3) == fixed


def test_a_wmma_waits_for_its_factor_past_a_branch():
    second = "v_wmma_f32_16x16x128_fp8_fp8 v[48:55], v[0:15], v[32:47], 0"
    assert separate_from_wmma(forked(WMMA, second)) == forked(WMMA, second, *["v_nop"] * 5)


@tz.kernel
def recurrence(a, out, steps: int, size: tz.Const[int]):
    i, state = tz.span(0, size), tz.zeros((size, size))
    for _ in range(steps):
        out[i, i] = tz.dot(a[i, i], state.to(a.dtype))
        state = tz.dot(a[i, i].T, a[i, i], state)


@pytest.mark.parametrize(
    ("chip", "dtype", "size"),
    [
        ("gfx942", np.float32, 32),
        ("gfx950", np.float32, 32),
        ("gfx950", np.float16, 64),
        ("gfx950", ml_dtypes.bfloat16, 64),
    ],
)
def test_an_accumulator_that_is_read_at_the_top_of_a_loop(chip, dtype, size):
    a, out = np.random.default_rng(0).integers(-1, 2, (size, size)), np.zeros((size, size), np.float32)
    with emulated(chip):
        recurrence[1](a.astype(dtype), out, 3, size)
    np.testing.assert_array_equal(out, a @ (2 * a.T @ a))
