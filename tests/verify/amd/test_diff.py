import json

from amd_assembly import assemble, kernel_text, link

import terrazzo as tz

LOOP = """
top:
    global_load_dword v1, v0, s[0:1]
    {}
    v_add_u32 v2, v1, v2
    s_cbranch_scc0 top
"""


def compared(old, new, **options):
    (kernel,) = tz.verify.diff_code_objects(
        assemble(old, "gfx942"), assemble(new, "gfx942", **options)
    ).kernels
    return kernel


def test_an_added_wait_loses_its_finding_and_moves_no_branch():
    kernel = compared(LOOP.format(""), LOOP.format("s_waitcnt vmcnt(0)"))
    (edit,) = kernel.edits
    assert (edit.old, edit.new.text, edit.before.opcode) == (None, "s_waitcnt vmcnt(0)", "v_add_u32")
    assert (kernel.resources, kernel.mix, kernel.others) == (
        {"instructions": (4, 5)},
        {"s_waitcnt": (0, 1)},
        {},
    )
    assert ([finding.rule.name for finding in kernel.lost], kernel.gained) == (["load-in-flight"], [])
    assert (kernel.mends, kernel.causes) == ({0: kernel.lost}, {})
    assert "mends load-in-flight: global_load_dword then v_add_u32_e32 (high)" in kernel.describe(5)


def test_a_weakened_wait_is_one_edit_and_gains_a_finding():
    kernel = compared(LOOP.format("s_waitcnt vmcnt(0)"), LOOP.format("s_waitcnt vmcnt(1)"))
    assert "s_waitcnt vmcnt(0) -> s_waitcnt vmcnt(1)" in str(*kernel.edits)
    assert (kernel.status, kernel.mix, len(kernel.gained)) == ("changed", {}, 1)
    assert kernel.as_json()["waits_and_barriers"][0]["causes"] == [kernel.gained[0].site]


def test_each_edit_names_what_it_mended_and_an_idle_one_nothing():
    body = """
        v_and_b32 v0, 0x3ff, v0; v_lshlrev_b32 v1, 2, v0; v_xor_b32 v2, 0x100, v1
        ds_write_b32 v1, v3; s_waitcnt lgkmcnt(0); {}; ds_read_b32 v4, v2; {}; {}
        v_mov_b32 v5, v4; {}; v_mov_b32_dpp v6, v5 row_shr:1
    """.replace(";", "\n")
    added = "s_barrier", "s_waitcnt lgkmcnt(0)", "s_waitcnt vmcnt(0)", "s_nop 1"
    builds = (assemble(body.format(*each), "gfx942", threads=128, lds=512) for each in ([""] * 4, added))
    (kernel,) = tz.verify.diff_code_objects(*builds).kernels
    assert [[finding.rule.name for finding in kernel.mends.get(at, ())] for at in range(4)] == [
        ["lds-race"],
        ["load-in-flight"],
        [],
        ["valu-then-dpp"],
    ]


def test_a_finding_that_reordering_mends_is_put_down_to_no_wait():
    steps = ["s_load_dword s4, s[0:1]", "s_waitcnt lgkmcnt(0)", "ds_read_b32 v1, v0", "v_mov_b32 v2, v1"]
    kernel = compared("\n".join(steps), "\n".join([steps[2], *steps[:2], steps[3]]))
    assert (len(kernel.lost), kernel.mends) == (1, {})
    assert "Findings lost as other instructions moved or changed: 1" in kernel.describe()


def test_a_finding_that_moves_or_changes_registers_is_kept():
    kernel = compared(LOOP.format(""), "s_mov_b32 s4, 0" + LOOP.format("").replace("v1", "v7"))
    assert (kernel.gained, kernel.lost, kernel.kept) == ([], [], 1)
    assert kernel.others == {"added": 1, "changed": 2}


def test_a_branch_to_another_place_is_a_change():
    body = "s_cbranch_scc0 {}\nnear: v_mov_b32 v1, 0\nfar:"
    assert compared(body.format("near"), body.format("far")).others == {"changed": 1}


def test_a_change_of_register_bank_alone_is_seen():
    old, new = (assemble(f"s_set_vgpr_msb {mode}\nv_mov_b32 v1, v2", "gfx1250", vgprs=272) for mode in (0, 1))
    assert tz.verify.diff_code_objects(old, new).kernels[0].status == "changed"


def test_resources_arguments_and_modes():
    kernel = compared("", "", vgprs=64, lds=256, arguments="*", directives={"float_denorm_mode_32": 0})
    assert {"VGPRs": (128, 64), "LDS bytes": (0, 256)}.items() <= kernel.resources.items()
    assert kernel.resources["argument at 0"] == (None, "global_buffer[8]")
    assert "RSRC1" in kernel.resources


def test_kernels_are_paired_by_name_or_as_a_rename():
    def statuses(old, new):
        binaries = (
            link("".join(kernel_text("", "gfx950", name) for name in side), "gfx950") for side in (old, new)
        )
        return [(k.old_name, k.new_name, k.status) for k in tz.verify.diff_code_objects(*binaries).kernels]

    assert statuses(["ka", "kb"], ["kc", "ka"]) == [("ka", "ka", "unchanged"), ("kb", "kc", "changed")]
    assert statuses(["ka"], ["kb", "kc"]) == [
        ("ka", None, "removed"),
        (None, "kb", "added"),
        (None, "kc", "added"),
    ]


def test_constants_outside_the_kernels():
    old, new = (link(kernel_text("", "gfx950") + f"table: .long {value}", "gfx950") for value in (1, 2))
    assert tz.verify.diff_code_objects(old, new).elsewhere == [
        "Outside the kernels, constants or variables changed"
    ]
    assert tz.verify.diff_code_objects(old, old).elsewhere == []


def test_a_new_file_gains_all_its_findings():
    diff = tz.verify.diff_code_objects(None, assemble(LOOP.format(""), "gfx942"))
    (kernel,) = json.loads(json.dumps(diff.as_json()))["kernels"]
    assert (diff.verdict, kernel["status"], len(kernel["findings_gained"])) == ("findings", "added", 1)


def test_a_mended_finding_does_not_hide_a_new_one_of_its_kind():
    body = "global_load_dword v1, v0, s[0:1]\n{}\nv_mov_b32 v2, v1\n"
    body += "v_add_u32 v2, v2, v2\n" + body
    kernel = compared(body.format("", "s_waitcnt vmcnt(0)"), body.format("s_waitcnt vmcnt(0)", ""))
    assert (len(kernel.gained), len(kernel.lost), kernel.kept) == (1, 1, 0)


def test_a_wait_that_a_called_function_lost_is_named():
    text = kernel_text("ds_read_b32 v1, v0\ns_call_b64 s[30:31], f", "gfx950")
    text += ".text\n.type f,@function\nf: {}\nv_mov_b32 v2, v1\ns_setpc_b64 s[30:31]"
    old, new = (link(text.format(wait), "gfx950") for wait in ("s_waitcnt 0", ""))
    (kernel,) = tz.verify.diff_code_objects(old, new).kernels
    assert (kernel.causes, len(kernel.gained)) == ({0: kernel.gained}, 1)


def test_a_change_in_a_called_function_that_runs_off_its_end_is_undecided():
    text = kernel_text("s_swappc_b64 s[30:31], s[4:5]", "gfx950") + ".text\n.type f,@function\nf: {}"
    old, new = (link(text.format(body), "gfx950") for body in ("s_waitcnt 0", "s_nop 0"))
    assert tz.verify.diff_code_objects(old, new).verdict == "could not decide"
    assert tz.verify.diff_code_objects(old, old).verdict == "clean"
