import random

import pytest
from amd_assembly import checked

LDS, USE = "ds_read_b32 v1, v0;", "v_mov_b32 v2, v1;"
GLOBAL = "global_load_dword v1, v0, s[0:1];"
MFMA = "v_mfma_f32_32x32x8_bf16 v[16:31], v[4:5], v[6:7], v[16:31];"
NOPS = "s_nop 15;"  # 64 cycles.

CASES = {
    "at once": (LDS + USE, "high"),
    "within an LDS access under load": (LDS + NOPS * 2 + USE, "medium"),
    "long after": (LDS + NOPS * 4 + USE, "low"),
    "a global load takes longer": (GLOBAL + NOPS * 4 + USE, "high"),
    "MFMAs wait for each other": (LDS + MFMA * 8 + USE, "low"),
    "a wait for a slower load": (LDS + GLOBAL.replace("v1", "v3") + "s_waitcnt vmcnt(0);" + USE, "medium"),
    "the quicker path": (f"{LDS} s_cbranch_scc0 a; {NOPS * 4} a: {USE}", "high"),
    "but not one that waits": (
        f"{LDS} s_cbranch_scc0 a; {NOPS * 4} s_branch b; a: s_waitcnt 0; b: {USE}",
        "low",
    ),
    "round a loop": (f"a: {USE} {LDS} s_cbranch_scc0 a;", "high"),
    "branches that go together": (
        f"s_cbranch_scc0 a; {LDS} a: s_cbranch_scc1 b; {USE} b: s_waitcnt 0;",
        "medium",
    ),
    "an overwrite by a slower load": (LDS + GLOBAL, "medium"),
    "most wait states missing": (MFMA + "v_mov_b32 v2, v16;", "high"),
    "one wait state missing": (MFMA + "s_nop 9; v_mov_b32 v2, v16;", "medium"),
    "a packed instruction waits for the MFMA": (
        MFMA + "v_pk_add_f32 v[2:3], v[2:3], v[2:3]; v_mov_b32 v2, v16;",
        "medium",
    ),
}


def findings(body):
    return checked(body.replace(";", "\n"), "gfx942").findings


@pytest.mark.parametrize("name", CASES)
def test_rank(name):
    body, rank = CASES[name]
    assert [finding.rank for finding in findings(body)] == [rank]


def test_cycles_are_four_for_each_wait_state_in_between():
    rng = random.Random(0)
    gaps = [[rng.randrange(16) for _ in range(rng.randrange(20))] for _ in range(30)]
    found = findings("".join(GLOBAL + "".join(f"s_nop {n};" for n in gap) + USE for gap in gaps))
    assert [finding.cycles for finding in found] == [4 * (sum(gap) + len(gap)) for gap in gaps]


def test_a_site_stays_when_code_moves_and_tells_repeats_apart():
    before, after = (
        [f.site for f in findings(start + (LDS + USE) * 3)] for start in ("", "v_mov_b32 v9, 0;")
    )
    assert (before, len(set(before))) == (after, 3)
