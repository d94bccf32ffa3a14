"""Nothing stops silently: each fault names its kind, its address and its instruction."""

import numpy as np
import pytest
from amd_assembly import CHIPS, assemble
from verify.amd.emulator.support import fault, kernel, run

import terrazzo as tz
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import disassemble

FAULTS = [
    ("gfx942", "v_cubeid_f32 v3, v0, v0, v0", "unknown instruction", "not emulated"),
    ("gfx950", ".long 0xffffffff", "unknown instruction", "no instruction has this encoding"),
    ("gfx942", "v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0 blgp:1", "unsupported", "blgp"),
    ("gfx942", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "unsupported", "rounding to nearest"),
    ("gfx1250", "s_barrier_signal 2", "unsupported", "named barriers"),
    ("gfx1201", "v_mov_b32 v200, 0", "undeclared register", "v200 is beyond the 128"),
    ("gfx942", "s_trap 2", "trap", "trap"),
    ("gfx950", "s_branch 1000", "wild jump", "no instruction starts"),
    ("gfx1250", "s_set_pc_i64 s[8:9]", "wild jump", "no instruction starts"),
    (
        "gfx942",
        "global_load_b32 v3, v1, s[8:9] offset:4",
        "wild address",
        "lane 63 .* offset 256 in args.0., of 256",
    ),
    (
        "gfx1250",
        "global_store_b32 v1, v0, s[8:9] offset:-4",
        "wild address",
        "lane 0 .* offset -4 in args.0.",
    ),
    ("gfx950", "global_load_b64 v[4:5], v1, s[8:9]", "wild address", "lane 63 accesses 8 bytes"),
    ("gfx942", "global_load_b32 v3, v[0:1], off", "wild address", "far from every buffer"),
    ("gfx1201", "global_store_b32 v1, v0, s[0:1]", "wild address", "the kernarg segment, which is read-only"),
    ("gfx1201", "s_load_b32 s20, s[8:9], 0x100", "wild address", "offset 256"),
    ("gfx950", "ds_load_b32 v3, v1 offset:4", "wild address", "lane 15 .* of LDS, which has 64 bytes"),
    ("gfx1250", "scratch_store_b32 off, v0, off", "wild address", "scratch, which has 0 bytes"),
    ("gfx942", "global_atomic_add v1, v0, s[8:9] offset:2", "wild address", "multiple of 4"),
    ("gfx1250", "s_barrier_wait -1", "deadlock", "no wave is left to signal"),
    ("gfx1250", "s_barrier_wait -3", "deadlock", "no wave is left to signal"),
]


@pytest.mark.parametrize(("chip", "line", "kind", "explanation"), FAULTS, ids=[each[1] for each in FAULTS])
def test_a_fault_says_where_it_is(chip, line, kind, explanation):
    binary, memory = kernel(line, chip, lds=64), np.zeros(64, np.uint32)
    culprit = disassemble(read_code_object(binary).kernel())[-2]
    with pytest.raises(tz.verify.EmulationError, match=f"^{kind}: .*{explanation}") as raised:
        run(line, chip, memory, lds=64)
    error = raised.value
    assert (error.kind, error.address, error.instruction) == (kind, culprit.address, culprit.text)
    assert f"kernel on {chip}, workgroup (0, 0, 0), wave 0\n  at {culprit.address:#x}: {culprit.text}" in str(
        error
    )


def test_the_workgroup_and_the_wave_are_named():
    body = "s_lshl_b32 s20, s3, 8\nv_add_u32 v1, s20, v1\nglobal_store_b32 v1, v0, s[8:9]"
    error = fault(body, "gfx942", np.zeros(192, np.uint32), waves=2, grid=(2, 3))
    assert "workgroup (0, 2, 0), wave 1" in str(error)


def test_what_is_not_reached_is_no_fault():
    assert run("s_branch 2\nv_cubeid_f32 v3, v0, v0, v0", "gfx942").instructions > 0


def test_a_read_only_array_is_not_written():
    memory = np.zeros(64, np.uint32)
    memory.flags.writeable = False
    assert "args[0], which is read-only" in str(fault("global_store_b32 v1, v0, s[8:9]", "gfx942", memory))
    assert not memory.any()


def test_running_off_the_end():
    error = fault("s_branch last\ns_endpgm\nlast:\n.long 0x7e0202ff", "gfx942")  # s_endpgm becomes a literal.
    assert error.kind == "wild jump" and "past the end" in str(error)


@pytest.mark.parametrize("chip", CHIPS)
def test_an_endless_loop_is_stopped(chip):
    error = fault(
        "again:\nBARRIER\ns_branch again", chip, waves=2, grid=1000, launch={"max_instructions": 100_000}
    )
    assert error.kind == "endless loop" and error.instruction.startswith(("s_barrier", "s_branch"))


def test_an_endless_loop_is_stopped_by_default():
    assert fault("again:\ns_branch again", "gfx942", grid=100).instruction.startswith("s_branch")


def test_a_deadlock_lists_the_waves():
    body = """
        v_readfirstlane_b32 s20, v0
        s_cmp_eq_u32 s20, 0
        s_cbranch_scc1 1
        s_barrier_signal -1
        s_barrier_wait -1
    """
    error = fault(body, "gfx1201", waves=3)
    assert error.kind == "deadlock" and f"waves 0, 1, 2 at {error.address:#x}" in str(error)


def test_unset_registers_and_lds_hold_nan():
    out = np.zeros((2, 64), np.float32)
    body = """
        ds_load_b32 v3, v1
        s_wait_dscnt 0
        global_store_b32 v1, v3, s[8:9]
        global_store_b32 v1, v9, s[8:9] offset:256
    """
    run(f"{body}\nv_mov_b32 v9, 0\nds_store_b32 v1, v9", "gfx942", out, grid=2, lds=256)
    assert np.isnan(out).all()


@pytest.mark.parametrize("chip", CHIPS)
def test_random_code_never_harms_the_process(chip):
    """The memory on both sides of the buffer stays as it was."""
    rng, memory, kinds = np.random.default_rng(0), np.zeros((3, 1024), np.uint32), set()
    start = "s_load_b64 s[8:9], s[0:1], 0\ns_wait_kmcnt 0" if "12" in chip else ""
    blank = assemble(f"{start}\n" + ".long 0x12345678\n" * 8, chip, arguments="*", lds=1024, vgprs=256)
    for _ in range(60):
        binary = blank.replace((0x12345678).to_bytes(4, "little") * 8, rng.bytes(32))
        try:
            tz.verify.run_code_object(binary, "kernel", 1, 96, [memory[1]], max_instructions=1000)
        except tz.verify.EmulationError as error:
            kinds.add(error.kind)
    assert len(kinds) > 1 and not memory[::2].any()
