"""Control flow, declarations, and what cannot be decided."""

import pytest
from amd_assembly import CHIPS, assemble, checked, rules

import terrazzo as tz

MISSING_WAIT = "global_load_dword v1, v0, s[0:1]\nv_mov_b32 v2, v1\n"


@pytest.mark.parametrize("chip", CHIPS)
def test_an_undecodable_word_is_never_clean(chip):
    report = checked(".long 0xffffffff", chip)
    assert (report.verdict, report.clean, report.findings) == ("could not decide", False, ())
    assert report.undecided[0].instruction.words == (0xFFFFFFFF,)
    assert checked("s_branch over\n.long 0xffffffff\nover:", chip).clean


@pytest.mark.parametrize(
    ("chip", "body", "reason"),
    [
        ("gfx942", "s_setpc_b64 s[4:5]", "is computed"),
        ("gfx942", "s_swappc_b64 s[30:31], s[4:5]", "call is computed"),
        ("gfx942", "s_branch 1\ns_mov_b32 s0, 0x12345678", "leaves the kernel's instructions"),
        ("gfx942", "s_cbranch_scc0 100", "leaves the kernel's instructions"),
        (
            "gfx942",
            "ds_read_b32 v9, v0\ns_set_gpr_idx_on s4, gpr_idx(SRC0)\nv_mov_b32 v1, v4",
            "chosen at run time",
        ),
        ("gfx1201", "ds_load_b32 v9, v0\nv_movrels_b32 v1, v4", "chosen at run time"),
        ("gfx1250", "s_cbranch_scc0 join\ns_set_vgpr_msb 1\njoin: v_mov_b32 v0, v1", "register bank"),
    ],
)
def test_what_cannot_be_followed_is_undecided(chip, body, reason):
    report = checked(body, chip)
    assert report.verdict == "could not decide"
    assert reason in report.undecided[0].reason


def test_findings_come_before_doubts():
    report = checked(MISSING_WAIT + ".long 0xffffffff", "gfx942")
    assert (report.verdict, len(report.findings), len(report.undecided)) == ("findings", 1, 1)


@pytest.mark.parametrize(
    ("chip", "jump"),
    [
        (
            "gfx942",
            "s_getpc_b64 s[4:5]\nat: s_add_u32 s4, s4, far - at\ns_addc_u32 s5, s5, 0\ns_setpc_b64 s[4:5]",
        ),
        ("gfx1250", "s_add_pc_i64 4"),
    ],
)
def test_long_jumps_are_followed(chip, jump):
    load = "ds_read_b32 v1, v0" if chip == "gfx942" else "ds_load_b32 v1, v0"
    assert rules(f"{load}\n{jump}\ns_endpgm\nfar: v_mov_b32 v2, v1", chip) == ["load-in-flight"]


@pytest.mark.parametrize(
    ("chip", "fits", "beyond", "options"),
    [
        ("gfx942", "v_mov_b32 v31, 0", "v_mov_b32 v32, 0", {"vgprs": 32}),
        ("gfx950", "v_accvgpr_write_b32 a7, 0", "ds_read_b64 a[8:9], v0", {"vgprs": 32, "agprs": 8}),
        ("gfx950", "v_accvgpr_write_b32 a0, v33", "v_accvgpr_write_b32 a1, v33", {"vgprs": 32, "agprs": 8}),
        ("gfx942", "s_mov_b32 s15, 0", "s_mov_b32 s16, 0", {"directives": {"next_free_sgpr": 8}}),
        ("gfx1201", "v_mov_b32 v31, 0", "ds_load_b64 v[31:32], v0", {"vgprs": 32}),
        ("gfx1250", "v_mov_b32 v0, 0", "s_set_vgpr_msb 64\nv_mov_b32 v0, 0", {"vgprs": 256}),
    ],
)
def test_registers_beyond_the_descriptor(chip, fits, beyond, options):
    assert rules(fits, chip, **options) == []
    assert rules(beyond, chip, **options) == ["registers-beyond-descriptor"]


def test_scratch_must_be_declared():
    store = "scratch_store_dword off, v0, s4"
    assert rules(store, "gfx942") == ["scratch-beyond-descriptor"]
    assert rules(store, "gfx942", directives={"private_segment_fixed_size": 4}) == []


def test_gfx1250_needs_its_prologue_first():
    prefetch = "global_prefetch_b8 v0, s[0:1] scope:SCOPE_SE"
    for body in (f"{prefetch}\nv_nop", "global_wb\nv_nop", f"s_mov_b32 s4, 0\nv_nop\n{prefetch}"):
        assert rules(body, "gfx1250", prologue=False) == []
    for body in (
        "",
        prefetch,
        f"v_mov_b32 v1, 0\n{prefetch}\nv_nop",
        f"v_nop\ns_clause 1\n{prefetch}\n{prefetch}",
    ):
        assert rules(body, "gfx1250", prologue=False) == ["entry-prologue"]


def test_arguments():
    binary = assemble(MISSING_WAIT, "gfx942")
    assert tz.verify.check_code_object(binary, "kernel", ignore=["load-in-flight"]).clean
    refusals = {
        "kernel_name": ("other", "kernels are: kernel"),
        "dynamic_lds": (-1, "count of bytes"),
        "workgroup_size": (2048, "1 to 1024"),
        "suppress": (["waits"], "a finding's site"),
        "baseline": ({}, "no report of the checker"),
        "ignore": (["waits"], "rules are: "),
    }
    for name, (value, reason) in refusals.items():
        with pytest.raises(ValueError, match=f"{name} .*{reason}"):
            tz.verify.check_code_object(binary, **{name: value})


@pytest.mark.parametrize("stop", ["s_trap 2", "s_endpgm"])
def test_a_kernel_that_preloads_arguments_is_checked_past_its_header(stop):
    body = f"{stop}\n" + "s_nop 0\n" * 63 + MISSING_WAIT
    preloading = {"user_sgpr_kernarg_preload_length": 2, "user_sgpr_count": 4}
    assert rules(body, "gfx942", directives=preloading, arguments="*") == ["load-in-flight"]
    assert rules(body, "gfx942") == []
