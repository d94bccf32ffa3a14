"""Races and missing waits are found whatever order the waves ran in, and correct code raises nothing."""

import random

import numpy as np
import pytest
from amd_assembly import CHIPS, WAVE_SIZES
from verify.amd.emulator.support import fault, run

every_chip = pytest.mark.parametrize("chip", CHIPS)
WAIT = "s_wait_dscnt 0"


def memory():
    return np.arange(1024, dtype=np.uint32)


def exchange(chip, between):
    """Each wave writes its own words, then reads the other's."""
    return f"""
        ds_store_b32 v1, v0
        {between}
        v_xor_b32 v2, {4 * WAVE_SIZES[chip]}, v1
        ds_load_b32 v3, v2
        {WAIT}
        global_store_b32 v1, v3, s[8:9]
    """


def only_in_wave(number, chip, body, label="skip"):
    return f"""
        v_readfirstlane_b32 s20, v0
        s_cmp_lg_u32 s20, {number * WAVE_SIZES[chip]}
        s_cbranch_scc1 {label}
        {body}
        {label}:
    """


@every_chip
def test_a_wait_and_a_barrier_order_two_waves(chip):
    out, lanes = memory(), WAVE_SIZES[chip]
    run(exchange(chip, f"{WAIT}\nBARRIER"), chip, out, waves=2, grid=3, lds=512)
    np.testing.assert_array_equal(out[: 2 * lanes], np.arange(2 * lanes) ^ lanes)


@every_chip
@pytest.mark.parametrize("between", ["", WAIT, "BARRIER", f"BARRIER\n{WAIT}"])
def test_either_alone_leaves_a_race(chip, between):
    error = fault(exchange(chip, between), chip, memory(), waves=2, lds=512)
    assert error.kind == "LDS race" and error.address != error.earlier_address
    pair = {text.split("_")[1] for text in (error.instruction, error.earlier_instruction)}
    assert pair in ({"read", "write"}, {"load", "store"})
    assert f"{error.address:#x}: {error.instruction}" in str(error)


def test_races_can_be_ignored():
    assert run(
        exchange("gfx942", ""), "gfx942", memory(), waves=2, lds=512, launch={"races": False}
    ).instructions


@pytest.mark.parametrize("writer", [0, 1])
def test_a_race_is_found_whichever_wave_runs_first(writer):
    write = only_in_wave(writer, "gfx942", f"ds_store_b32 v2, v0\n{WAIT}", "written")
    read = only_in_wave(1 - writer, "gfx942", f"ds_load_b32 v3, v2\n{WAIT}", "read")
    body = f"v_and_b32 v2, 0xff, v1\n{write}{read}"
    assert fault(body, "gfx942", memory(), waves=2, lds=256).kind == "LDS race"


def test_races_are_between_bytes():
    # Lane l of wave w writes byte w of word l.
    body = "v_lshrrev_b32 v3, 6, v0\nv_and_or_b32 v2, v1, s20, v3\nds_write_{} v2, v0"
    run(f"s_mov_b32 s20, 0xff\n{body.format('b8')}", "gfx942", memory(), waves=4, lds=260)
    assert (
        fault(f"s_mov_b32 s20, 0xff\n{body.format('b16')}", "gfx942", memory(), waves=4, lds=260).kind
        == "LDS race"
    )


def test_waves_may_store_the_same_value():
    run("v_and_b32 v2, 0xff, v1\nds_store_b32 v2, v2", "gfx950", memory(), waves=2, lds=256)
    assert (
        fault("v_and_b32 v2, 0xff, v1\nds_store_b32 v2, v1", "gfx950", memory(), waves=2, lds=256).kind
        == "LDS race"
    )


@pytest.mark.parametrize("wave", [0, 1])
@pytest.mark.parametrize("access", ["ds_store_b32 v2, v2", "ds_load_b32 v4, v2"])
def test_storing_the_same_value_hides_no_other_race(wave, access):
    clear = f"v_and_b32 v2, 0xff, v1\nv_mov_b32 v3, 0\nds_store_b32 v2, v3\n{WAIT}\n"
    then = only_in_wave(wave, "gfx950", access)
    assert fault(clear + then, "gfx950", memory(), waves=2, lds=256).kind == "LDS race"
    run(f"{clear}BARRIER\n{then}", "gfx950", memory(), waves=2, grid=2, lds=256)


def test_atomics_race_only_with_plain_accesses():
    add = "v_mov_b32 v2, 0\nds_add_u32 v2, v0\n"
    run(f"{add}{WAIT}\nBARRIER\nds_load_b32 v3, v2", "gfx1250", memory(), waves=2, lds=4)
    assert fault(f"{add}{WAIT}\nds_load_b32 v3, v2", "gfx1250", memory(), waves=2, lds=4).kind == "LDS race"


def test_a_split_barrier_orders_only_what_is_before_the_signal_and_after_the_wait():
    def body(order):
        parts = {"w": f"ds_store_b32 v1, v0\n{WAIT}", "r": "v_xor_b32 v2, 128, v1\nds_load_b32 v3, v2"}
        parts |= {"(": "s_barrier_signal -1", ")": "s_barrier_wait -1"}
        return "\n".join(parts[letter] for letter in order)

    run(body("w()r"), "gfx1250", memory(), waves=2, lds=256)
    for order in ("(w)r", "w(r)"):
        assert fault(body(order), "gfx1250", memory(), waves=2, lds=256).kind == "LDS race"


def test_a_wave_that_has_ended_is_not_waited_for():
    write = only_in_wave(1, "gfx942", "ds_store_b32 v2, v0\ns_endpgm")
    out = memory()
    body = (
        f"v_and_b32 v2, 0xff, v1\n{write}BARRIER\nds_load_b32 v3, v2\n{WAIT}\nglobal_store_b32 v1, v3, s[8:9]"
    )
    run(body, "gfx942", out, waves=2, lds=256)
    np.testing.assert_array_equal(out[:64], np.arange(64, 128))


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_race_just_when_a_model_says_so(seed):
    """Three waves access four cells between barriers. The model compares every pair of accesses."""
    choices, lines, accesses = random.Random(seed), ["v_mov_b32 v2, 0"], []
    for phase in range(4):
        for wave in range(3):
            body = []
            for _ in range(choices.randrange(3)):
                cell, writes = choices.randrange(4), choices.random() < 0.2
                value = f"v_mov_b32 v4, {len(accesses)}\nds_store_b32 v2, v4"
                body.append(f"{value if writes else 'ds_load_b32 v3, v2'} offset:{4 * cell}")
                accesses.append({"wave": wave, "cell": cell, "writes": writes, "issued": phase, "done": 99})
            if choices.random() < 0.85:
                body.append(WAIT)
                for access in accesses:
                    access["done"] = min(access["done"], phase) if access["wave"] == wave else access["done"]
            lines.append(only_in_wave(wave, "gfx950", "\n".join(body), f"skip{phase}{wave}"))
        lines.append("BARRIER")
    races = any(
        a["wave"] != b["wave"]
        and a["cell"] == b["cell"]
        and a["writes"]
        and a["done"] >= b["issued"]
        and b["done"] >= a["issued"]
        for a in accesses
        for b in accesses
    )
    if races:
        assert fault("\n".join(lines), "gfx950", memory(), waves=3, lds=16).kind == "LDS race"
    else:
        assert run("\n".join(lines), "gfx950", memory(), waves=3, grid=2, lds=16).instructions


@every_chip
@pytest.mark.parametrize(
    ("load", "wait"),
    [("global_load_b32 v{}, v1, s[8:9]", "s_wait_loadcnt"), ("ds_load_b32 v{}, v1", "s_wait_dscnt")],
)
def test_loads_return_in_order(chip, load, wait):
    def body(use):
        return f"{load.format(3)}\n{load.format(4)}\n{load.format(5)}\n{wait} 2\n{use}"

    run(body("v_mov_b32 v6, v3"), chip, memory(), lds=256)
    for use in ("v_mov_b32 v6, v4", "v_mov_b32 v4, 0", "global_store_b32 v1, v4, s[8:9]"):
        error = fault(body(use), chip, memory(), lds=256)
        assert error.kind == "missing wait" and " v4, v1" in error.earlier_instruction
        assert "v4 is used" in str(error) and ("cnt(1)" in str(error) or f"{wait} 1" in str(error))


@every_chip
def test_scalar_loads_return_in_any_order(chip):
    body = "s_load_b32 s20, s[8:9], 0\ns_load_b32 s21, s[8:9], 4\ns_wait_kmcnt {}\ns_mov_b32 s22, s20"
    run(body.format(0), chip, memory())
    assert "s20 is used" in str(fault(body.format(1), chip, memory()))


def test_stores_count_with_loads_only_on_gfx9():
    body = (
        "global_load_b32 v3, v1, s[8:9]\nglobal_store_b32 v1, v0, s[8:9]\ns_wait_loadcnt 1\nv_mov_b32 v4, v3"
    )
    run(body, "gfx942", memory())
    assert fault(body, "gfx1250", memory()).kind == "missing wait"


def test_a_full_counter_stalls_the_wave():
    def body(later):
        return "ds_load_b32 v3, v1\n" + "ds_load_b32 v4, v1\n" * later + "v_mov_b32 v5, v3"

    run(body(15), "gfx942", memory(), lds=256)
    assert fault(body(14), "gfx942", memory(), lds=256).kind == "missing wait"


def test_a_load_in_flight_is_followed_round_a_loop():
    body = """
        s_mov_b32 s20, 2
        again:
        v_mov_b32 v4, v3
        global_load_b32 v3, v1, s[8:9]
        s_sub_u32 s20, s20, 1
        s_cmp_lg_u32 s20, 0
        s_cbranch_scc1 again
    """
    error = fault(body, "gfx950", memory())
    assert error.kind == "missing wait" and error.address < error.earlier_address


TILE_OF_128_BYTES = """
    s_mov_b32 s20, 1
    s_mov_b32 s21, 0
    s_mov_b32 s22, s8
    s_or_b32 s23, s9, 0x80000000
    s_mov_b64 s[24:25], 0
    s_mov_b64 s[28:29], 0
    s_mov_b64 s[30:31], 0
    s_mov_b32 s25, 0x800000
    s_mov_b32 s26, 0
    s_mov_b32 s27, 0x800000
    tensor_load_to_lds s[20:23], s[24:31]
"""
COPIES = [
    ("gfx942", "s_mov_b32 m0, 0\nglobal_load_lds_dword v1, s[8:9]", "s_wait_loadcnt 0"),
    ("gfx1250", "global_load_async_to_lds_b32 v1, v1, s[8:9]", "s_wait_asynccnt 0"),
    ("gfx1250", TILE_OF_128_BYTES, "s_wait_tensorcnt 0"),
]


@pytest.mark.parametrize(("chip", "copy", "wait"), COPIES, ids=["lds", "async", "tensor"])
def test_copied_data_needs_its_wait_and_then_a_barrier(chip, copy, wait):
    lanes = WAVE_SIZES[chip]
    use = f"v_and_b32 v2, {4 * lanes - 1}, v1\nds_load_b32 v3, v2\n{WAIT}\nglobal_store_b32 v1, v3, s[10:11]"
    out = np.zeros(2 * lanes, np.uint32)
    run(only_in_wave(0, chip, f"{copy}\n{wait}") + f"BARRIER\n{use}", chip, memory(), out, waves=2, lds=256)
    np.testing.assert_array_equal(out, np.arange(2 * lanes) % lanes)

    error = fault(f"{copy}\n{WAIT}\n{use}", chip, memory(), out, lds=256)
    assert (
        error.kind == "missing wait" and "lds" in error.earlier_instruction and "LDS byte 0x0" in str(error)
    )
    late = only_in_wave(0, chip, copy) + f"BARRIER\n{wait}\n{use}"
    assert fault(late, chip, memory(), out, waves=2, lds=256).kind == "LDS race"


def test_lds_is_not_overwritten_while_it_is_being_copied_out():
    body = "global_store_async_from_lds_b32 v1, v1, s[8:9]\n{}\nds_store_b32 v1, v0"
    run(body.format("s_wait_asynccnt 0"), "gfx1250", memory(), lds=128)
    assert fault(body.format(WAIT), "gfx1250", memory(), lds=128).kind == "missing wait"
