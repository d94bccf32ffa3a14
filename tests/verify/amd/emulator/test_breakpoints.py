"""`stop_at` ends a run at an instruction, and shows a wave's registers and LDS."""

import numpy as np
import pytest
from amd_assembly import WAVE_SIZES
from verify.amd.emulator.support import kernel

import terrazzo as tz
from terrazzo.verify import Breakpoint
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import disassemble

LOOP = """
    ds_store_b32 v1, v0
    global_load_b32 v3, v1, s[8:9]
    s_mov_b32 s20, 0
    again:
    s_add_co_u32 s20, s20, 1
    s_cmp_lt_u32 s20, 5
    s_cbranch_scc1 again
    s_wait_loadcnt 0
    global_store_b32 v1, v0, s[8:9]
"""


def stopped(chip, opcode="s_cbranch_scc1", cluster=None, **where):
    binary, x = kernel(LOOP, chip, lds=512), np.arange(-128, 0, dtype=np.int32)
    at = next(each for each in disassemble(read_code_object(binary).kernel()) if each.opcode == opcode)
    stop_at = Breakpoint(**{"address": at.address, **where}) if where else at.address
    block = 2 * WAVE_SIZES[chip]
    return (
        tz.verify.run_code_object(binary, None, (4, 3), block, [x], stop_at=stop_at, cluster=cluster),
        at,
        x,
    )


def test_a_run_stops_before_the_instruction():
    run, at, x = stopped("gfx942", "global_store_dword")
    wave = run.stopped
    assert (wave.address, wave.instruction, wave.workgroup, wave.wave) == (at.address, at.text, (0, 0, 0), 0)
    assert (wave.sgprs[20], wave.scc, wave.exec, wave.in_flight) == (5, False, 2**64 - 1, ())
    np.testing.assert_array_equal(x, np.arange(-128, 0))
    np.testing.assert_array_equal(wave.vgprs[3].view(np.int32), x[:64])
    assert run.instructions == 1 + 6 + 3 * 5 + 1  # The entry counts as one.
    lines = str(wave).splitlines()
    assert lines[0] == f"workgroup (0, 0, 0), wave 0, before {at.address:#x}: {at.text}"
    assert "v3      ffffff80 ffffff81 ffffff82 ffffff83 ffffff84 ffffff85 ... ffffffbf" in lines
    assert "0x20    00000008 00000009 0000000a 0000000b 0000000c 0000000d 0000000e 0000000f" in lines
    assert not any(line.startswith("v4") for line in lines)


@pytest.mark.parametrize(("chip", "cluster"), [("gfx942", None), ("gfx1250", (2, 3))])
def test_a_breakpoint_names_a_workgroup_a_wave_and_a_visit(chip, cluster):
    wave, lanes = (
        stopped(chip, cluster=cluster, workgroup=(3, 1), wave=1, visit=3)[0].stopped,
        WAVE_SIZES[chip],
    )
    assert (wave.workgroup, wave.wave, wave.sgprs[20], wave.scc) == ((3, 1, 0), 1, 3, True)
    assert (wave.exec, wave.in_flight) == (2**lanes - 1, ("v3",))
    np.testing.assert_array_equal(wave.vgprs[0], np.arange(lanes, 2 * lanes))
    np.testing.assert_array_equal(wave.lds.view(np.uint32)[: 2 * lanes], np.arange(2 * lanes))


def test_a_run_that_never_gets_there_completes():
    run, _, x = stopped("gfx942", workgroup=0, wave=0, visit=6)
    assert run.stopped is None
    np.testing.assert_array_equal(x, np.arange(128))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"address": 2}, "0x2, where no instruction of kernel starts"),
        ({"workgroup": (0, 3)}, r"but the grid is \(4, 3, 1\)"),
        ({"wave": 2}, "a workgroup has 2 waves"),
        ({"visit": 0}, "visit is 0; it should be at least 1"),
    ],
)
def test_a_breakpoint_that_cannot_be_reached_is_refused(where, message):
    with pytest.raises(ValueError, match=message):
        stopped("gfx942", **where)
