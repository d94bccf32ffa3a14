import re

import pytest
from amd_assembly import checked, rules

LOAD = "global_load_dword v{}, v0, s[0:1]"
LOAD12 = "global_load_b32 v{}, v0, s[0:1]"
EXPERT = "s_setreg_imm32_b32 hwreg(26, 0, 2), 2\n"
WMMA = "v_wmma_f32_16x16x32_bf16 v[8:15], v[16:23], v[24:31], v[8:15]"


def loads(template, *registers):
    return "\n".join(map(template.format, registers))


# The chip, the rule, what is in flight, what breaks it, and the weakest wait that is enough.
BROKEN = [
    ("gfx942", "load-in-flight", loads(LOAD, 1, 2, 3), "v_mov_b32 v9, v1", "s_waitcnt vmcnt(2)"),
    ("gfx942", "load-in-flight", LOAD.format(1), "v_mov_b32 v1, 0", "s_waitcnt vmcnt(0)"),
    ("gfx950", "load-in-flight", loads(LOAD, *range(1, 41)), "v_mov_b32 v99, v5", "s_waitcnt vmcnt(35)"),
    (
        "gfx942",
        "load-in-flight",
        f"{LOAD.format(1)}\nglobal_store_dword v0, v2, s[0:1]",
        "v_mov_b32 v9, v1",
        "s_waitcnt vmcnt(1)",
    ),
    (
        "gfx942",
        "load-in-flight",
        "s_load_dword s8, s[0:1]\ns_load_dword s9, s[0:1]",
        "s_mov_b32 s4, s8",
        "s_waitcnt lgkmcnt(0)",
    ),
    (
        "gfx942",
        "load-in-flight",
        "ds_read_b32 v1, v0\ns_load_dword s9, s[0:1]\nds_read_b32 v2, v0",
        "v_mov_b32 v9, v1",
        "s_waitcnt lgkmcnt(1)",
    ),
    (
        "gfx950",
        "load-in-flight",
        "ds_read_b64 a[2:3], v0",
        "v_accvgpr_read_b32 v9, a3",
        "s_waitcnt lgkmcnt(0)",
    ),
    (
        "gfx950",
        "load-in-flight",
        "global_atomic_add v1, v0, v2, s[0:1] sc0",
        "v_mov_b32 v9, v1",
        "s_waitcnt vmcnt(0)",
    ),
    ("gfx950", "load-in-flight", "s_load_dwordx2 vcc, s[0:1]", "s_cbranch_vccz 0", "s_waitcnt lgkmcnt(0)"),
    (
        "gfx950",
        "load-in-flight",
        loads("ds_read_b32 v{}, v0", *range(1, 21)),
        "v_mov_b32 v99, v1",
        "s_waitcnt lgkmcnt(14)",
    ),
    (
        "gfx1201",
        "load-in-flight",
        f"{LOAD12.format(1)}\nglobal_store_b32 v0, v2, s[0:1]",
        "v_mov_b32 v9, v1",
        "s_wait_loadcnt 0",
    ),
    ("gfx1201", "load-in-flight", LOAD12.format(1), LOAD12.format(1), "s_wait_loadcnt 0"),
    ("gfx1201", "load-in-flight", "s_load_b32 s8, s[0:1]", "v_mov_b32 v9, s8", "s_wait_kmcnt 0"),
    ("gfx1201", "load-in-flight", "s_barrier_signal_isfirst -1", "s_cselect_b32 s4, 1, 0", "s_wait_kmcnt 0"),
    (
        "gfx1250",
        "load-in-flight",
        loads("ds_load_b32 v{}, v0", 1, 2),
        "v_dual_mov_b32 v8, 0 :: v_dual_mov_b32 v9, v1",
        "s_wait_dscnt 1",
    ),
    (
        "gfx1250",
        "load-in-flight",
        "s_set_vgpr_msb 64\nds_load_b32 v1, v0\ns_set_vgpr_msb 1",
        "v_mov_b32 v9, v1",
        "s_wait_dscnt 0",
    ),
    ("gfx1250", "replay-source", loads(LOAD12, 1, 2), "s_mov_b32 s0, 0", "s_wait_xcnt 0"),
    (
        "gfx1250",
        "replay-source",
        f"global_store_b32 v3, v4, s[0:1]\n{LOAD12.format(1)}",
        "v_mov_b32 v4, 0",
        "s_wait_xcnt 1",
    ),
    (
        "gfx1250",
        "tensor-queue-full",
        "tensor_load_to_lds s[4:7], s[8:15]\n" * 11,
        "tensor_load_to_lds s[4:7], s[8:15]",
        "s_wait_tensorcnt 10",
    ),
    # The four sites that AITER PR 5402 mends are of these two kinds.
    (
        "gfx1250",
        "expert-alu-in-flight",
        EXPERT + "v_mov_b32 v1, 0\nv_mov_b32 v2, 0",
        "global_load_async_to_lds_b32 v1, v0, s[0:1]",
        "s_wait_alu depctr_va_vdst(1)",
    ),
    (
        "gfx1250",
        "expert-source-unread",
        EXPERT + "ds_store_b32 v0, v1\nds_store_b32 v0, v2",
        "v_mov_b32 v1, 0",
        "s_wait_alu depctr_vm_vsrc(1)",
    ),
    (
        "gfx1250",
        "expert-alu-in-flight",
        EXPERT + f"{WMMA}\nv_mov_b32 v1, 0",
        "ds_load_b32 v16, v0",
        "s_wait_alu depctr_va_vdst(0)",
    ),
    (
        "gfx1250",
        "expert-alu-in-flight",
        EXPERT + f"v_mov_b32 v1, 0\n{WMMA}\n{WMMA}",
        "ds_store_b32 v0, v1",
        "s_wait_alu depctr_va_vdst(2)",
    ),
    (
        "gfx1201",
        "expert-alu-in-flight",
        EXPERT + "v_exp_f32 v1, v2\nv_mov_b32 v3, 0",
        "ds_store_b32 v0, v1",
        "s_wait_alu depctr_va_vdst(0)",
    ),
    (
        "gfx1201",
        "sgpr-write-in-flight",
        "v_mov_b32 v1, s9\ns_mov_b32 s8, 1",
        "s_mov_b32 s2, s8",
        "s_wait_alu depctr_sa_sdst(0)",
    ),
    (
        "gfx1201",
        "sgpr-write-in-flight",
        "v_mov_b32 v1, s8\nv_readfirstlane_b32 s8, v0",
        "v_mov_b32 v1, s8",
        "s_wait_alu depctr_va_sdst(0)",
    ),
    (
        "gfx1201",
        "sgpr-write-in-flight",
        "v_mov_b32 v1, vcc_lo\nv_cmp_eq_u32 vcc_lo, 0, v0",
        "v_cndmask_b32 v1, 0, v0, vcc_lo",
        "s_wait_alu depctr_va_vcc(0)",
    ),
]


@pytest.mark.parametrize(("chip", "rule", "first", "second", "wait"), BROKEN, ids=range(len(BROKEN)))
def test_the_fix_is_the_weakest_wait_that_is_enough(chip, rule, first, second, wait):
    options = {"agprs": 8} if chip == "gfx950" else {"vgprs": 272} if chip == "gfx1250" else {}
    (finding,) = checked(f"{first}\n{second}", chip, **options).findings
    assert (finding.rule.name, finding.fix) == (rule, f"insert `{wait}` before the second")
    assert finding.first.address < finding.second.address
    assert second.startswith(finding.second.opcode)
    assert rules(f"{first}\n{wait}\n{second}", chip, **options) == []
    weaker = re.sub(r"\d+(?=\)?$)", lambda count: str(int(count[0]) + 1), wait)
    assert rules(f"{first}\n{weaker}\n{second}", chip, **options) == [rule]


HARMLESS = {
    "a later load of the same queue": (
        "gfx942",
        loads(LOAD, 1, 1) + "\nds_read_b32 v2, v0\nds_read_b32 v2, v0",
    ),
    "a store's sources": ("gfx942", "global_store_dword v0, v1, s[0:1]\nv_mov_b32 v1, 0\ns_mov_b32 s0, 0"),
    "an atomic that returns nothing": (
        "gfx942",
        "buffer_atomic_add v1, v0, s[4:7], 0 offen\nv_mov_b32 v2, v1",
    ),
    "a copy's address": ("gfx950", "buffer_load_dword v1, s[4:7], 0 offen lds\nv_mov_b32 v1, 0"),
    "the other half": (
        "gfx1201",
        "global_load_d16_b16 v1, v0, s[0:1]\nglobal_load_d16_hi_b16 v1, v0, s[0:1]",
    ),
    "a full counter": ("gfx1201", loads(LOAD12, *range(1, 65)) + "\nv_mov_b32 v99, v1"),
    "a pair that the VALU never read": ("gfx1201", "v_mov_b32 v1, s7\ns_mov_b32 s8, 1\ns_mov_b32 s2, s8"),
    "a scalar read of another pair in between": (
        "gfx1201",
        "v_mov_b32 v1, s8\nv_readfirstlane_b32 s8, v0\ns_cmp_lg_u32 s14, 3\nv_mov_b32 v1, s8",
    ),
    "a combined wait": (
        "gfx1201",
        f"{LOAD12.format(1)}\nds_load_b32 v2, v0\ns_wait_loadcnt_dscnt 0\nv_add_f32 v1, v1, v2",
    ),
    "another bank": ("gfx1250", "ds_load_b32 v1, v0\ns_set_vgpr_msb 1\nv_mov_b32 v9, v1"),
    "normal scheduling": ("gfx1250", "v_mov_b32 v1, 0\nds_store_b32 v0, v1\nv_mov_b32 v1, 1"),
    "expert mode turned off": (
        "gfx1250",
        EXPERT + EXPERT.replace("), 2", "), 0") + "v_mov_b32 v1, 0\nds_store_b32 v0, v1",
    ),
    "a finished access's sources": (
        "gfx1250",
        EXPERT + f"{LOAD12.format(1)}\ns_wait_loadcnt 0\nv_mov_b32 v0, 0",
    ),
    "a result from before a finished WMMA": (
        "gfx1250",
        EXPERT + f"v_mov_b32 v1, 0\n{WMMA}\n{WMMA}\ns_wait_alu depctr_va_vdst(1)\nds_store_b32 v0, v1",
    ),
    "a result from long before": (
        "gfx1250",
        EXPERT + WMMA + "\nv_mov_b32 v1, 0" * 24 + "\nds_store_b32 v0, v8",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    chip, body = HARMLESS[name]
    assert rules(body, chip, vgprs=272 if chip == "gfx1250" else 128) == []


def test_a_flat_load_needs_both_counters():
    use = "flat_load_dword v1, v[2:3]\ns_waitcnt {}\nv_mov_b32 v9, v1"
    counts = [
        len(rules(use.format(wait), "gfx942")) for wait in ("vmcnt(0)", "lgkmcnt(0)", "vmcnt(0) lgkmcnt(0)")
    ]
    assert counts == [1, 1, 0]


def test_the_path_with_fewest_later_loads_decides():
    body = (
        f"{LOAD.format(1)}\ns_cbranch_scc0 join\n{LOAD.format(2)}\njoin: s_waitcnt vmcnt(1)\nv_mov_b32 v9, v1"
    )
    (finding,) = checked(body, "gfx942").findings
    assert "vmcnt(0)" in finding.fix


def test_a_load_is_followed_round_a_loop():
    (finding,) = checked(f"top: v_mov_b32 v9, v1\n{LOAD.format(1)}\ns_cbranch_scc0 top", "gfx950").findings
    assert (finding.first.opcode, finding.second.opcode) == ("global_load_dword", "v_mov_b32")
    assert finding.message == "v1 may still be loading"


def test_one_missing_wait_is_one_finding():
    body = "global_load_dwordx4 v[4:7], v0, s[0:1]\n" + loads("v_mov_b32 v9, v{}", 4, 5, 6, 7)
    assert rules(body, "gfx942") == ["load-in-flight"]
