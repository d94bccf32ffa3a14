"""gfx11's hazards and waits. The distances are those of LLVM's hazard recogniser."""

import pytest
import tiers
from amd_assembly import checked, rules

EXP, USE, FILLER = "v_exp_f32 v1, v0", "v_add_f32 v2, v1, v1", "v_mov_b32 v99, 0"
WAVE64 = {"wave_size": 64}
MASK = "v_cndmask_b32 v1, v2, v3, s[8:9]"


def lines(*texts):
    return "\n".join(texts)


def across_exec(before, after, last):
    first, second = "v_mov_b32 v1, 0", "v_mov_b32 v2, 0"
    exec_write = [*[FILLER] * before, "s_mov_b64 exec, -1", *[FILLER] * after]
    return lines(first, *exec_write, second, *[FILLER] * last)


# Each is flagged, and then mended by its fix: the rule, the code, its last instruction, and the options.
HAZARDS = [
    ("transcendental-in-flight", lines(EXP, *[FILLER] * 5), USE, {}),
    ("transcendental-in-flight", lines(EXP, "v_log_f32 v5, v0", "s_nop 15"), USE, {}),
    ("transcendental-in-flight", lines(EXP, "s_cbranch_scc1 .Lon", *[FILLER] * 6, ".Lon:"), USE, {}),
    ("partial-forwarding", across_exec(1, 1, 4), "v_add_f32 v3, v1, v2", WAVE64),
    ("mask-overwritten", lines(MASK, "s_mov_b64 s[8:9], 0"), "s_mov_b32 s4, s9", WAVE64),
    ("mask-overwritten", lines(MASK, "v_cmp_eq_u32 s[8:9], 0, v0"), "v_mov_b32 v4, s8", WAVE64),
    ("load-in-flight", lines(*(f"ds_load_b32 v{n}, v0" for n in range(1, 21))), USE, {}),
    ("load-in-flight", "global_load_b32 v1, v0, s[0:1]\nglobal_store_b32 v0, v0, s[0:1]", USE, {}),
    ("load-in-flight", "global_load_b32 v1, v0, s[0:1]\ns_waitcnt_vscnt null, 0", USE, {}),
    ("load-in-flight", "ds_load_u16_d16_hi v1, v0", "v_mov_b16 v1.l, 0", {}),
]
SAFE = [
    ("gfx1151", lines(EXP, USE), {}),
    ("gfx1100", lines(EXP, *[FILLER] * 6, USE), {}),
    ("gfx1100", lines(EXP, "v_log_f32 v5, v0", "v_log_f32 v6, v0", USE), {}),
    ("gfx1100", lines(EXP, "buffer_gl0_inv", USE), {}),
    ("gfx1100", lines(across_exec(1, 2, 0), "v_add_f32 v3, v1, v2"), WAVE64),
    ("gfx1100", lines(across_exec(0, 0, 5), "v_add_f32 v3, v1, v2"), WAVE64),
    ("gfx1100", lines(MASK, "v_cmp_eq_u32 s[8:9], 0, v0", "s_mov_b32 s4, s9"), WAVE64),
    ("gfx1100", lines("v_cndmask_b32 v1, v2, v3, s8", "s_mov_b32 s8, 0", "s_mov_b32 s4, s8"), {}),
    ("gfx1100", lines("global_load_b32 v1, v0, s[0:1]", "s_waitcnt_vmcnt null, 0", USE), {}),
    ("gfx1151", "v_mad_u64_u32 v[0:1], null, v1, v2, 0", {}),
]


@pytest.mark.parametrize(
    ("rule", "body", "last", "options"),
    [
        pytest.param(*each, marks=[tiers.slow] * bool(n), id=f"{each[0]}-{n}")
        for n, each in enumerate(HAZARDS)
    ],
)
def test_a_hazard_is_found_and_its_fix_mends_it(rule, body, last, options):
    (finding,) = checked(lines(body, last), "gfx1100", **options).findings
    assert finding.rule.name == rule
    assert rules(lines(body, finding.fix.split("`")[1], last), "gfx1100", **options) == []


@pytest.mark.parametrize(("chip", "body", "options"), SAFE, ids=[each[0] for each in SAFE])
def test_code_just_past_a_hazard_is_clean(chip, body, options):
    assert rules(body, chip, **options) == []


@tiers.slow
def test_a_wide_multiply_add_keeps_its_result_off_its_factors():
    assert rules("v_mad_u64_u32 v[0:1], null, v1, v2, 0", "gfx1100") == ["wide-mad-overlap"]
