"""Kernels whose time can be worked out by hand from the chips' published rates."""

import numpy as np
import pytest
import tiers
from verify.amd.emulator.support import kernel

import terrazzo as tz
from terrazzo.verify.amd.timing.native import tracer
from terrazzo.verify.amd.timing.tracing import profile_code_object

MFMA = "v_mfma_f32_16x16x16_f16 v[8:11], v[2:3], v[4:5], v[8:11]\n"
LOAD = "global_load_b128 v[4:7], v2, s[8:9]\n"
# Lanes side by side, in a megabyte of each workgroup's own.
STREAM = "v_lshlrev_b32 v2, 4, v0\ns_lshl_b32 s21, s2, 20\nv_add_u32 v2, s21, v2\n"
ADVANCE = "v_add_u32 v2, 4096, v2\n"


def loop(body, count):
    end = "s_sub_co_u32 s20, s20, 1\ns_cmp_gt_i32 s20, 0\ns_cbranch_scc1 top\n"
    return f"s_mov_b32 s20, {count}\ntop:\n{body}\n{end}"


def estimate(body, grid=1, block=256, tensors=None, chip="gfx942", lds=0, **options):
    tensors = tensors or [np.empty(1 << 20, np.uint8)]
    binary = kernel(body, chip, len(tensors), lds=lds)
    return tz.verify.estimate(binary, None, grid, block, tensors, **options)


def cycles(found):
    return (found.microseconds - found.launch_microseconds) * found.gigahertz * 1000


def test_matrix_instructions_take_their_passes_in_each_round_of_the_grid():
    binary, args = kernel(loop(MFMA * 32, 400), "gfx942", lds=64 << 10), [np.empty(1)]
    for grid, units, rounds in ((304, None, 1), (305, None, 2), (304, 80, 4), (304 * 10**6, None, 10**6)):
        found = tz.verify.estimate(binary, None, grid, 256, args, compute_units=units)
        assert cycles(found) == pytest.approx(rounds * 400 * 32 * 16, rel=0.07)
        assert found.bound == ("occupancy" if grid == 305 else "matrix unit")
        assert found.stalls[0].instruction.startswith("v_mfma") and found.stalls[0].cause == "matrix unit"
    assert "an estimate for MI300X" in str(found) and "no measurements" not in str(found)


@tiers.slow
def test_a_stream_is_bound_by_dram_unless_workgroups_share_it():
    body, data = loop((LOAD + ADVANCE) * 8 + "s_wait_loadcnt 8", 32), [np.empty(1216 << 20, np.uint8)]
    own = estimate(STREAM + body, 1216, tensors=data)
    assert own.bound == "memory" and 0.6 < data[0].nbytes / (own.microseconds * 5.3e6) < 1
    shared = estimate("v_lshlrev_b32 v2, 4, v0\n" + body, 1216, tensors=data)
    assert shared.busy["DRAM"] < 0.2 and shared.microseconds < own.microseconds / 2


@tiers.slow
def test_bank_conflicts_bound_a_loop():
    reads = loop("ds_load_b32 v4, v2\n" * 8, 500)
    found = estimate("v_and_b32 v2, 63, v0\nv_lshlrev_b32 v2, 7, v2\n" + reads, 304, lds=8192)
    assert found.bound == "LDS" and cycles(found) == pytest.approx(4 * 8 * 500 * 64, rel=0.03)


def test_a_wait_for_each_load_is_the_stall():
    found = estimate(STREAM + loop(LOAD + ADVANCE + "s_wait_loadcnt 0", 200))
    (stall, *_) = found.stalls
    assert (found.bound, stall.cause, stall.instruction) == ("occupancy", "memory", "s_waitcnt vmcnt(0)")
    assert stall.share > 0.85 and 0.3 < found.microseconds / 200 < 1


def test_lengths_that_are_loaded_steer_the_estimate_and_nothing_is_written():
    count = "s_lshl_b32 s21, s2, 2\ns_load_b32 s22, s[8:9], s21\ns_wait_kmcnt 0\n"
    binary = kernel(
        count + loop(MFMA * 32, "s22") + "global_store_b32 v1, v1, s[8:9]", "gfx942", lds=64 << 10
    )
    lengths = np.ones(304 * 8, np.int32)
    lengths[: 304 * 2] = 1000
    before = lengths.copy()
    raw = np.uint64(lengths.ctypes.data).tobytes()
    found = tz.verify.estimate(binary, None, len(lengths), 256, raw, buffers=[lengths])
    assert cycles(found) == pytest.approx(2 * 1000 * 32 * 16, rel=0.15)
    np.testing.assert_array_equal(lengths, before)


def test_a_tensor_that_is_left_out_of_buffers_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr("terrazzo.diagnostics._warned", set())
    binary = kernel("s_load_b32 s22, s[8:9], 0\ns_wait_kmcnt 0\n" + loop(MFMA, "s22"), "gfx942")
    count = np.array([1000], np.int32)
    raw = np.uint64(count.ctypes.data).tobytes()
    tz.verify.estimate(binary, None, 1, 64, raw, buffers=[count])
    assert not caplog.text
    tz.verify.estimate(binary, None, 1, 64, raw)
    assert "outside the tensors given" in caplog.text


def test_polling_for_another_workgroup_ends():
    body = "top:\ns_load_b32 s20, s[8:9], 0 glc\ns_wait_kmcnt 0\ns_cmp_eq_u32 s20, 0\ns_cbranch_scc1 top"
    assert estimate(body, tensors=[np.zeros(1, np.int32)]).microseconds < 5


def test_traced_lines_are_those_of_a_gather_through_lds_and_under_a_mask():
    body = """
        global_load_b32 v2, v1, s[8:9]
        s_wait_loadcnt 0
        ds_store_b32 v1, v2
        s_wait_dscnt 0
        BARRIER
        v_xor_b32 v3, 256, v1
        ds_load_b32 v2, v3
        s_wait_dscnt 0
        v_cmp_gt_u32 vcc, 20, v0
        s_and_saveexec_b64 s[20:21], vcc
        v_mov_b32 v2, 0
        s_or_b64 exec, exec, s[20:21]
        global_load_b32 v4, v2, s[10:11]
    """
    binary, table = kernel(body, "gfx942", 2, lds=512), np.empty(1 << 14, np.uint8)
    for seed in range(5):
        offsets = np.random.default_rng(seed).integers(0, 1 << 12, 128, np.int32) * 4
        profile = profile_code_object(binary, None, 1, 128, [offsets, table])
        gathered = np.where(np.arange(128) < 20, 0, offsets[np.arange(128) ^ 64]).reshape(2, 64)
        lines = [len(set(wave // 128)) for wave in gathered]
        assert profile.accesses[:, 3, tracer.REQUESTS].tolist() == lines


def test_a_chip_without_measurements_says_so():
    product = "v_wmma_f32_16x16x32_bf16 v[32:39], v[8:15], v[16:23], v[32:39]\n"
    found = estimate(loop(product * 64 + "BARRIER", 200), block=128, chip="gfx1250")
    assert cycles(found) == pytest.approx(200 * 64 * 8, rel=0.12)
    assert not found.is_calibrated and "no measurements" in str(found) and "no measurements" in found.label


def test_bad_launches_are_refused():
    binary, args = kernel("s_trap 2", "gfx942"), [np.empty(1)]
    for grid, units, message in ((0, None, "grid"), (1, 0, "compute_units"), (1, 5000, "limit is 1024")):
        with pytest.raises(ValueError, match=message):
            tz.verify.estimate(binary, None, grid, 64, args, compute_units=units)
    with pytest.raises(tz.verify.EmulationError, match=r"cannot trace workgroup 0.*s_trap"):
        tz.verify.estimate(binary, None, 1, 64, args)
    with pytest.raises(ValueError, match="gfx942"):
        tz.verify.estimating("sm_90")


@tiers.slow
def test_an_endless_loop_is_refused():
    with pytest.raises(tz.verify.EmulationError, match="has not ended"):
        estimate("top:\n" + "v_nop\n" * 100 + "s_branch top")
