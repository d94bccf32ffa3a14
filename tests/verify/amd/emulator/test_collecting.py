"""`on_fault="collect"` goes on past what a chip survives, and lists it."""

import struct

import numpy as np
import pytest
from verify.amd.emulator.support import fault, kernel, run

import terrazzo as tz

COLLECT = {"on_fault": "collect"}

# Each wave stores to LDS, and later reads the other's words, with no barrier. In step, that works.
EXCHANGE = """
    ds_store_b32 v1, v0
    s_wait_dscnt 0
    v_xor_b32 v2, 256, v1
    .rept 8
    s_nop 0
    .endr
    ds_load_b32 v3, v2
    s_wait_dscnt 0
    global_store_b32 v1, v3, s[8:9]
"""


def test_a_missing_wait_is_listed_once_as_it_would_be_raised():
    body = "global_load_b32 v3, v1, s[8:9]\nglobal_load_b32 v4, v1, s[8:9]\nglobal_store_b32 v1, v3, s[10:11]"
    x, out = np.arange(-64, 64, dtype=np.int32), np.zeros(128, np.int32)
    result = run(body, "gfx942", x, out, waves=2, grid=3, launch=COLLECT)
    np.testing.assert_array_equal(out, x)
    (listed,), raised = result.faults, fault(body, "gfx942", x, out, waves=2, grid=3)
    assert (str(listed), vars(listed)) == (str(raised), vars(raised))
    assert "vmcnt(1)" in str(listed)
    assert result == ("gfx942", "kernel", result.instructions)


@pytest.mark.parametrize(("launch", "kinds"), [(COLLECT, ["LDS race"]), ({"races": False}, [])])
def test_waves_keep_in_step_when_races_are_let_through(launch, kinds):
    out = np.zeros(128, np.uint32)
    result = run(EXCHANGE, "gfx942", out, waves=2, lds=512, launch=launch)
    np.testing.assert_array_equal(out, np.arange(128) ^ 64)
    assert [each.kind for each in result.faults] == kinds


@pytest.mark.parametrize(
    ("before", "between", "is_old"),
    [
        ("", "s_nop 1", True),
        ("", "s_nop 15", False),
        ("", "s_wait_dscnt 1", False),
        ("v_mov_b32 v5, v3", "", False),
    ],
)
def test_a_read_before_a_load_can_land_gets_the_previous_load_if_that_is_unused(before, between, is_old):
    body = f"""
        ds_store_b32 v1, v0
        global_load_b32 v3, v1, s[8:9]
        s_wait_loadcnt 0
        {before}
        ds_load_b32 v3, v1
        {between}
        v_mov_b32 v4, v3
        s_wait_dscnt 0
        global_store_b32 v1, v4, s[8:9]
        global_store_b32 v1, v3, s[8:9] offset:256
    """
    memory, lanes = np.full((2, 64), -5, np.int32), np.arange(64)
    (listed,) = run(body, "gfx942", memory, lds=256, launch=COLLECT).faults
    assert listed.kind == "missing wait"
    np.testing.assert_array_equal(memory, [[-5] * 64 if is_old else lanes, lanes])


def test_a_stray_read_gives_zeros_for_the_bytes_that_do_not_exist():
    body = """
        global_load_b64 v[4:5], v1, s[8:9] offset:-4
        ds_store_b32 v1, v0
        ds_load_b32 v6, v1 offset:128
        s_wait_loadcnt 0
        s_wait_dscnt 0
        v_mul_u32_u24 v1, 3, v1
        global_store_dwordx3 v1, v[4:6], s[10:11]
    """
    memory, out = np.arange(1, 100, dtype=np.uint32), np.ones((64, 3), np.uint32)
    x = memory[10:50]
    result = run(body, "gfx950", x, out, lds=256, launch=COLLECT)
    expected = [np.pad(x, (1, 23)), np.pad(x, (0, 24)), np.pad(np.arange(32, 64), (0, 32))]
    np.testing.assert_array_equal(out.T, expected)
    assert [each.kind for each in result.faults] == ["wild address"] * 2
    assert "offset -4 in args[0]" in str(result.faults[0]) and "of LDS" in str(result.faults[1])


@pytest.mark.parametrize(
    "line", ["global_store_b32 v1, v0, s[8:9]", "global_atomic_add v1, v0, s[8:9]", "ds_store_b32 v1, v0"]
)
def test_a_stray_write_still_ends_the_run(line):
    memory = np.zeros(64, np.uint32)
    error = fault(f"ds_load_b32 v3, v1\n{line}", "gfx942", memory[:8], lds=32, launch=COLLECT)
    assert error.kind == "wild address"
    assert [each.instruction for each in error.faults] == ["ds_read_b32 v3, v1"]
    assert not memory[8:].any()


def test_raw_kernargs_and_tables_of_pointers_reach_the_listed_buffers():
    body = "s_load_b64 s[10:11], s[8:9], 8\ns_wait_kmcnt 0\nglobal_store_b32 v1, v0, s[10:11]"
    binary, out = kernel(body, "gfx942"), np.zeros(64, np.uint32)
    table = np.array([0, out.ctypes.data], np.uint64)
    raw = struct.pack("<Q", table.ctypes.data)
    for args, buffers in [([table], [out]), (raw, (table, None, out)), (raw, {"table": table, "out": out})]:
        out[:] = 0
        assert tz.verify.run_code_object(binary, None, 1, 64, args, 0, buffers).faults == ()
        np.testing.assert_array_equal(out, np.arange(64))
    with pytest.raises(tz.verify.EmulationError, match=r"offset 252 in buffers\['out'\], of 252 bytes"):
        tz.verify.run_code_object(binary, None, 1, 64, [table], buffers={"out": out[:-1]})
    with pytest.raises(tz.verify.EmulationError, match="give it to run_code_object in buffers="):
        tz.verify.run_code_object(binary, None, 1, 64, struct.pack("<Q", 1 << 60))
    with pytest.raises(TypeError, match="buffers is a ndarray; it should be a list"):
        tz.verify.run_code_object(binary, None, 1, 64, [table], buffers=out)
    with pytest.raises(ValueError, match="on_fault is 'ignore'; it should be"):
        tz.verify.run_code_object(binary, None, 1, 64, [table], on_fault="ignore")
