"""Bounds, alignment and uninitialised memory."""

import numpy as np
import pytest
from verify.simulator.support import every_chip, findings, marks, only_finding, threads

import terrazzo as tz
from terrazzo.runtime.devices import HostDevice


@tz.kernel
def shifted_copy(x, out, shift: int):
    n = tz.program_id(0) * tz.target().threads + tz.thread_id()
    out[n] = x.unchecked()[n + shift]  # read


@every_chip
def test_a_read_past_a_tensor_names_its_line_and_thread(chip):
    x, out = np.arange(1024, dtype=np.float32)[:515], np.zeros(512, np.float32)
    finding = only_finding(chip, shifted_copy[2], x, out, 4)
    assert marks(finding) == ("out-of-bounds", "read")
    assert (finding.sites[0].workgroup, finding.sites[0].thread) == ((1, 0, 0), 255)
    assert finding.message == "bytes 2,060 to 2,063 are outside x, which has 2,060"
    assert not findings(chip, shifted_copy[2], x, out, 3)
    np.testing.assert_array_equal(out, x[3:])


@pytest.mark.parametrize("shift", [-1, 8, 2**40, 2**46, 2**61, -(2**61)])
def test_a_pointer_never_reaches_another_tensor(shift):
    memory = np.zeros(16, np.float32)
    assert only_finding("neon", shifted_copy[8], memory[:8], memory[8:], shift).kind == "out-of-bounds"


def test_an_empty_tensor_has_no_element():
    assert only_finding("avx2", shifted_copy[1], np.zeros(0), np.zeros(1), 0).kind == "out-of-bounds"


@tz.kernel
def clear(out, row: int, column: int):
    out.unchecked()[row, tz.lanes(column, 2)] = 0  # write


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -2)])
def test_the_gaps_of_a_strided_tensor_are_outside_it(rows):
    memory = np.ones((6, 8), np.int16)
    view = memory[rows, 1:6]
    assert marks(only_finding("avx2", clear[1], view, 1, 4)) == ("out-of-bounds", "write")
    assert memory.all()
    assert not findings("avx2", clear[1], view, 1, 3)
    assert view[1].tolist() == [1, 1, 1, 0, 0]


@tz.kernel
def through_scratch(out, allocate: tz.Const[object], written: int, read: int):
    first, neighbour = allocate(4, tz.int32), allocate(4, tz.int32)
    neighbour[tz.lanes(0, 4)] = 1
    if tz.thread_id() == 0:
        first.unchecked()[written] = 5  # write
        out[0] = first[read] + neighbour[0]  # read


@tz.function
def shared(size, dtype):
    return tz.shared(size, dtype)


@tz.function
def private(size, dtype):
    return tz.private(size, dtype)


@pytest.mark.parametrize("allocate", [shared, private], ids=["shared", "private"])
@pytest.mark.parametrize("target", ["gfx942", "amx"])
def test_shared_and_private_arrays(target, allocate):
    out, launch = np.zeros(1, np.int32), through_scratch[1]
    assert marks(only_finding(target, launch, out, allocate, 4, 0)) == ("out-of-bounds", "write")
    finding = only_finding(target, launch, out, allocate, 2, 3)
    assert marks(finding) == ("uninitialised", "read")
    assert "byte 12 of" in finding.message
    assert not findings(target, launch, out, allocate, 3, 3)
    assert out[0] == 6


@tz.kernel
def first_workgroup_writes(out):
    scratch = tz.shared(1, tz.int32)
    if tz.program_id(0) != 70:
        scratch[0] = 1
    tz.barrier()
    out[tz.program_id(0)] = scratch[0]


def test_each_workgroup_starts_with_nothing():
    finding = only_finding("sm_90", first_workgroup_writes[80], np.zeros(80, np.int32))
    assert (finding.kind, finding.sites[0].workgroup) == ("uninitialised", (70, 0, 0))


@tz.kernel
def fill(parts, count: int):
    if tz.thread_id() < count:
        parts[tz.thread_id()] = 2.0


@tz.kernel
def take(parts, out):
    out[tz.thread_id()] = parts[tz.thread_id()]  # read


@tz.program
def in_two_launches(out, count: int):
    parts = tz.workspace(256, tz.float32)
    fill[1](parts, count)
    take[1](parts, out)


def test_workspace_lasts_for_one_call():
    out = np.zeros(256, np.float32)
    with tz.simulate("gfx950", raises=False) as run:
        in_two_launches(out, 256)
        assert not run.findings and (out == 2).all()
        in_two_launches(out, 200)
    (finding,) = run.findings
    assert (marks(finding), threads(finding), finding.kernel) == (("uninitialised", "read"), [200], "take")


@tz.kernel
def copy_words(x, out):
    out[tz.thread_id()] = x[tz.thread_id()]  # read


def test_an_access_has_to_keep_the_alignment_that_the_compiler_claims(monkeypatch):
    """No kernel can make such a claim, so this one's IR is edited."""
    launch = HostDevice.launch

    def with_false_claim(device, kernel, *rest):
        next(op for op in kernel.function.body.walk() if op.name == "load").attrs["align"] = 8
        launch(device, kernel, *rest)

    monkeypatch.setattr(HostDevice, "launch", with_false_claim)
    finding = only_finding("sm_90", copy_words[1], *np.zeros((2, 256), np.int32))
    assert (marks(finding), threads(finding)) == (("misaligned", "read"), [1])


@tz.kernel
def read_from_either(x, y, out):
    source = x if tz.thread_id() % 3 else y
    out[tz.thread_id()] = source.unchecked()[tz.thread_id()]


def test_threads_may_hold_pointers_into_different_tensors():
    x, out = np.arange(256), np.zeros(256, int)
    assert not findings("gfx1250", read_from_either[1], x, -x, out)
    np.testing.assert_array_equal(out, np.where(x % 3, x, -x))
    finding = only_finding("gfx1250", read_from_either[1], x, -x[:100], out)
    assert threads(finding) == [102] and "outside y" in finding.message
