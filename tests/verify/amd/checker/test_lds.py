import pytest
from amd_assembly import assemble, checked, rules

import terrazzo as tz

# v1 is the thread's own dword, v2 that of a thread in another wave, and s8 the start of its wave's part.
ADDRESSES = """
    v_and_b32 v0, 0x3ff, v0
    v_lshlrev_b32 v1, 2, v0
    v_xor_b32 v2, 0x100, v1
    v_readfirstlane_b32 s8, v1
"""
SPELLINGS = {
    "gfx950": {
        "WRITE": "ds_write_b32 v1, v3",
        "READ": "ds_read_b32 v4, v2",
        "COPY": "s_mov_b32 m0, s8\nbuffer_load_dword v1, s[4:7], 0 offen lds",
        "WAIT": "s_waitcnt lgkmcnt(0)",
        "LANDED": "s_waitcnt vmcnt({})",
        "BARRIER": "s_barrier",
    },
    "gfx1250": {
        "WRITE": "ds_store_b32 v1, v3",
        "READ": "ds_load_b32 v4, v2",
        "COPY": "global_load_async_to_lds_b32 v1, v0, s[0:1]",
        "WAIT": "s_wait_dscnt 0",
        "LANDED": "s_wait_asynccnt {}",
        "BARRIER": "s_barrier_signal -1\ns_barrier_wait -1",
    },
}
each_chip = pytest.mark.parametrize("chip", SPELLINGS)


def text(steps, chip, left=0):
    for name, spelling in SPELLINGS[chip].items():
        steps = steps.replace(name, spelling.format(left))
    return ADDRESSES + steps.replace(";", "\n")


def broken(steps, chip, left=0, **options):
    return rules(text(steps, chip, left), chip, **{"threads": 128, "lds": 4096} | options)


@each_chip
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("WRITE; WAIT; BARRIER; READ", []),
        ("WRITE; BARRIER; READ", ["lds-write-at-barrier"]),
        ("WRITE; BARRIER", ["lds-write-at-barrier"]),
        ("WRITE; WAIT; READ", ["lds-race"]),
        ("WRITE; WAIT; READ offset:512", []),
        ("READ; WAIT; WRITE", ["lds-race"]),
        ("READ; BARRIER; WRITE", ["lds-access-in-flight"]),
        ("READ; WAIT; BARRIER; WRITE", []),
        ("v_mov_b32 v2, v1; WRITE; READ", []),
        ("COPY; LANDED; BARRIER; READ", []),
        ("COPY; BARRIER; READ", ["lds-access-in-flight"]),
        ("COPY; BARRIER; LANDED; READ", ["lds-access-in-flight"]),
        ("v_mov_b32 v2, v1; COPY; READ", ["lds-access-in-flight"]),
        ("v_mov_b32 v2, v1; READ; COPY", []),
        ("READ; COPY", ["lds-race"]),
        ("COPY; BARRIER; READ offset:512", []),
        # Left in flight for a later barrier.
        ("WRITE; BARRIER; READ offset:512; WAIT; BARRIER; READ", []),
        ("WRITE; BARRIER; READ; WAIT; BARRIER", ["lds-write-at-barrier"]),
        # As in AITER PRs 751 and 1926: the next lap's copy overwrites what another wave still reads.
        ("top: COPY; LANDED; BARRIER; READ; WAIT; s_cbranch_scc0 top", ["lds-race"]),
        ("top: COPY; LANDED; BARRIER; READ; WAIT; BARRIER; s_cbranch_scc0 top", []),
        # As in AITER PR 3633: the reads are still in flight at the barrier.
        ("top: COPY; LANDED; BARRIER; READ; BARRIER; s_cbranch_scc0 top", ["lds-access-in-flight"]),
    ],
)
def test_order(chip, steps, expected):
    assert broken(steps, chip) == expected


def ring(stages):
    """A pipeline with all stages but one in flight, whose stages are counted at run time."""
    advance = "s_add_u32 s{0}, s{0}, 512; s_cmp_lt_u32 s{0}, {1}; s_cselect_b32 s{0}, s{0}, 0;"
    fill = f"v_add_nc_u32 v1, s10, v5; s_add_u32 s8, s10, s9; COPY; {advance.format(10, 512 * stages)}"
    start = "v_mov_b32 v5, v1; v_mov_b32 v6, v2; s_mov_b32 s9, s8; s_mov_b32 s10, 0; s_mov_b32 s11, 0;"
    use = f"v_add_nc_u32 v2, s11, v6; READ; WAIT; {advance.format(11, 512 * stages)}"
    loop = f"top: LANDED; BARRIER; {fill} {use} s_cmp_lt_u32 s20, s21; s_cbranch_scc1 top"
    return start + fill * (stages - 1) + loop


@each_chip
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_copies_may_stay_in_flight_across_barriers_but_not_one_too_many(chip, stages):
    steps = ring(stages).replace("_nc", "" if chip == "gfx950" else "_nc")
    assert broken(steps, chip, left=stages - 2) == []
    assert broken(steps, chip, left=stages - 1) == ["lds-access-in-flight"]


def test_a_tensor_copy_is_known_by_its_first_byte():
    copy = "s_mov_b32 s4, 1; s_mov_b32 s5, s8; tensor_load_to_lds s[4:7], s[12:19];"
    assert broken(copy + "s_wait_tensorcnt 0; BARRIER; READ", "gfx1250") == []
    assert broken(copy + "s_wait_tensorcnt 1; BARRIER; READ", "gfx1250") == ["lds-access-in-flight"]
    assert broken("v_mov_b32 v2, v1; READ;" + copy, "gfx1250") == ["lds-access-in-flight"]
    assert broken(copy.replace("s4, 1", "s4, 0") + "BARRIER; READ", "gfx1250") == []


def test_work_between_the_halves_of_a_split_barrier_is_not_ordered():
    steps = "s_barrier_signal -1; WRITE; WAIT; s_barrier_wait -1; READ"
    assert broken(steps, "gfx1250") == ["lds-race"]


def test_branches_on_the_inputs_that_go_together_raise_no_alarm():
    steps = "s_cmp_eq_u32 s20, 0; s_cbranch_scc1 a; WRITE; WAIT; a: s_cbranch_scc1 b; BARRIER; b: READ"
    assert broken(steps, "gfx950") == []


@pytest.mark.parametrize(("lanes", "expected"), [(64, ["lds-race"]), (0, [])])
def test_only_active_lanes_count(lanes, expected):
    guard = f"v_cmp_gt_u32 vcc, {lanes}, v0; s_and_saveexec_b64 s[10:11], vcc; s_cbranch_execz skip;"
    assert broken(guard + "WRITE; skip: s_or_b64 exec, exec, s[10:11]; WAIT; READ", "gfx950") == expected


def test_the_code_after_a_long_loop_is_reached():
    loop = "s_mov_b32 s10, 0; top: s_add_u32 s10, s10, 1; s_cmp_lt_u32 s10, 1000; s_cbranch_scc1 top;"
    assert broken(loop + "WRITE; WAIT; READ", "gfx950") == ["lds-race"]


def test_threads_are_not_taken_to_lie_in_a_row_when_y_matters():
    body = (
        "v_bfe_u32 v1, v0, 10, 10\nv_and_b32 v0, 0x3ff, v0\nv_lshl_add_u32 v1, v1, 4, v0\nds_read_u8 v2, v1"
    )
    assert rules(body, "gfx950", threads=256, lds=64) == []


def test_a_race_ranks_by_how_far_one_wave_must_be_ahead_and_hides_no_likelier_one():
    far = "s_nop 15;" * 5
    steps = f"READ; WAIT; {far * 7} READ offset:1024; WAIT; {far} READ offset:512; WAIT;"
    steps += "WRITE; WRITE offset:1024; WRITE offset:512"
    report = checked(text(steps, "gfx950"), "gfx950", threads=128, lds=4096)
    assert [finding.rank for finding in report.findings] == ["low", "medium", "high"]


def test_the_finding_names_the_waves_and_the_byte():
    (finding,) = checked(text("WRITE; WAIT; READ", "gfx950"), "gfx950", threads=128, lds=512).findings
    assert finding.message == "wave 1 may read LDS byte 0 before wave 0's write of it"
    assert (finding.first.opcode, finding.second.opcode) == ("ds_write_b32", "ds_read_b32")


def test_addresses_beyond_the_declared_and_the_dynamic_lds():
    def found(static, dynamic):
        binary = assemble(text("WRITE", "gfx950"), "gfx950", threads=128, lds=static)
        return [
            finding.message for finding in tz.verify.check_code_object(binary, dynamic_lds=dynamic).findings
        ]

    assert found(512, None) == found(0, None) == found(256, 256) == []
    assert found(508, None) == found(0, 508) == ["it reaches byte 511 of LDS, and the kernel has 508"]
    assert "gives a workgroup 163840" in found(512, 160 << 10)[0]


@each_chip
def test_a_race_in_a_workgroup_of_no_stated_size_is_undecided(chip):
    steps = "v_xor_b32 v2, {}, v1; WRITE; WAIT; {} READ"
    other_wave = 256 if chip == "gfx950" else 128
    (doubt,) = checked(text(steps.format(other_wave, ""), chip), chip, lds=4096).undecided
    assert "no workgroup size" in doubt.reason
    binary = assemble(text(steps.format(other_wave, ""), chip), chip, lds=4096)
    verdicts = [tz.verify.check_code_object(binary, workgroup_size=size).verdict for size in (32, 128)]
    assert verdicts == ["clean", "findings"]
    assert broken(steps.format(other_wave, "BARRIER;"), chip, threads=1024) == []
    assert broken(steps.format(4, ""), chip, threads=1024) == []


def test_accesses_that_only_a_named_barrier_could_order_are_undecided():
    steps = "WRITE; WAIT; s_barrier_signal 1; s_barrier_wait 1; {} READ"
    report = checked(text(steps.format(""), "gfx1250"), "gfx1250", threads=128, lds=512)
    assert report.verdict == "could not decide"
    assert broken(steps.format("BARRIER;"), "gfx1250") == []
