"""Copy atoms: their waits, and what they ask of their operands."""

import numpy as np
import pytest
from verify.simulator.support import aligned, findings, marks, only_finding, threads

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

STAGE = 4096
ATOMS = [(name, atom) for name, chip in CHIPS.items() for atom in chip.copy_atoms]
every_atom = pytest.mark.parametrize(("chip", "atom"), ATOMS, ids=str)
asynchronous = pytest.mark.parametrize(
    ("chip", "atom"), [(chip, atom) for chip, atom in ATOMS if atom.is_asynchronous], ids=str
)


def some_bytes(stages=1, past=0):
    return aligned(np.random.default_rng(0).integers(0, 256, stages * STAGE, np.uint8), past)


@tz.function
def start_copy(name, stage, source, bound):
    """Each wave fills its own part of the stage."""
    atom, me, share = tz.target().atom(name), tz.thread_id(), tz.target().wave_size * 16
    first = tz.wave_id() * share
    if atom.kind == "registers":
        stage[tz.lanes(16 * me, 16)] = atom(source, 16 * me, bound)  # copy
    elif atom.kind == "thread":
        atom(stage[16 * me :], source, 16 * me, bound)  # copy
    elif atom.kind == "wave":
        atom(stage[first:], source, 16 * me, bound)  # copy
    else:
        atom(stage[first:], source[first:], 64, (bound - first) // 64, 64, share // 64, 64, 0, 0)  # copy


@tz.kernel
def one_stage(x, out, name: tz.Const[str], bound: int, flip: int, commits: bool, waits: bool, meets: bool):
    stage, me = tz.shared(STAGE, tz.uint8), tz.thread_id()
    start_copy(name, stage, x, bound)
    if commits:
        tz.commit_copies()
    if waits:
        tz.await_copies()
    if meets:
        tz.barrier()
    out[tz.lanes(16 * (me ^ flip), 16)] = stage[tz.lanes(16 * (me ^ flip), 16)]  # read


@every_atom
def test_a_copy_gives_zeros_past_its_bound(chip, atom):
    x, out = some_bytes()[:1280], np.ones(STAGE, np.uint8)
    assert not findings(chip, one_stage[1], x, out, atom.name, 1280, 255, True, True, True)
    np.testing.assert_array_equal(out, np.pad(x, (0, STAGE - 1280)))
    finding = only_finding(chip, one_stage[1], x, out, atom.name, 1344, 255, True, True, True)
    assert marks(finding) == ("out-of-bounds", "copy")


@every_atom
def test_a_copy_needs_multiples_of_16(chip, atom):
    arguments = some_bytes(past=8), np.zeros(STAGE, np.uint8), atom.name, STAGE, 0, True, True, True
    assert marks(only_finding(chip, one_stage[1], *arguments)) == ("misaligned", "copy")


@asynchronous
def test_the_destination_needs_a_commit_a_wait_and_then_a_barrier(chip, atom):
    def found(flip, *steps):
        arguments = some_bytes(), np.zeros(STAGE, np.uint8), atom.name, STAGE, flip, *steps
        return [marks(each) for each in findings(chip, one_stage[1], *arguments)]

    in_flight, race = [("copy-in-flight", "read", "copy")], [("race", "read", "copy")]
    assert found(0, True, False, True) == found(0, False, True, True) == in_flight
    assert found(0, True, True, False) == []
    assert found(1, True, True, False) == (race if atom.kind == "thread" else [])
    assert found(128, True, True, False) == race


@tz.kernel
def two_stages(x, out, name: tz.Const[str], pending: tz.Const[int], protects: bool):
    stages, me = tz.shared((2, STAGE), tz.uint8), tz.thread_id()
    start_copy(name, stages[0], x, STAGE)
    tz.commit_copies()
    for step in range(len(x) // STAGE):
        if step + 1 < len(x) // STAGE:
            start_copy(name, stages[(step + 1) % 2], x[(step + 1) * STAGE :], STAGE)
        tz.commit_copies()
        tz.await_copies(pending)
        tz.barrier(memory="shared")
        theirs = 16 * (255 - me)
        out[tz.lanes(step * STAGE + theirs, 16)] = stages[step % 2, tz.lanes(theirs, 16)]  # read
        if protects:
            tz.barrier(memory="shared")


@asynchronous
def test_a_pipeline(chip, atom):
    x, out = some_bytes(4), np.zeros(4 * STAGE, np.uint8)
    assert not findings(chip, two_stages[1], x, out, atom.name, 1, True)
    np.testing.assert_array_equal(out, x)
    assert marks(only_finding(chip, two_stages[1], x, out, atom.name, 1, False)) == ("race", "copy", "read")
    found = findings(chip, two_stages[1], x, out, atom.name, 2, True)
    assert marks(found[0]) == ("copy-in-flight", "read", "copy")


@tz.kernel
def disturb(x, name: tz.Const[str], what: int, waits: bool):
    stage, mine = tz.shared(STAGE, tz.uint8), tz.lanes(16 * tz.thread_id(), 16)
    start_copy(name, stage, x, STAGE)
    tz.commit_copies()
    if waits:
        tz.await_copies()
    tz.barrier()
    if what == 0:
        stage[mine] = 0  # destination
    elif what == 1:
        x[mine] = 0  # source
    else:
        start_copy(name, stage, x, STAGE)


@asynchronous
def test_nothing_may_change_what_a_copy_in_flight_uses(chip, atom):
    for what, mark in enumerate(("destination", "source", "copy")):
        finding = only_finding(chip, disturb[1], some_bytes(), atom.name, what, False)
        assert marks(finding) == ("copy-in-flight", mark, "copy")
        assert not findings(chip, disturb[1], some_bytes(), atom.name, what, True)


@every_atom
def test_only_a_threads_copy_takes_a_bound_of_its_own(chip, atom):
    @tz.kernel
    def uneven(x, name: tz.Const[str]):
        start_copy(name, tz.shared(STAGE, tz.uint8), x, STAGE - (tz.thread_id() == 70) * 64)

    found = findings(chip, uneven[1], some_bytes(), atom.name)
    expected = [] if atom.kind == "thread" else [(("divergent-wave", "copy", "copy"), [69, 70])]
    assert [(marks(each), threads(each)) for each in found] == expected


@tz.kernel
def share_tile(x, out, mask: int, step: int):
    tz.set_workgroup(32, (2,))
    atom, stage = tz.target().atom("tensor_load_to_lds"), tz.shared(512, tz.uint8)
    atom(stage, x[tz.program_id(0) * step :], 64, 8, 64, 8, 64, 0, mask)  # copy
    tz.commit_copies()
    tz.await_copies()
    mine = tz.lanes(16 * tz.thread_id(), 16)
    out[tz.program_id(0), mine] = stage[mine]


def test_a_multicast_needs_the_same_request_from_just_the_workgroups_in_its_mask():
    x, out = some_bytes(), np.zeros((4, 512), np.uint8)
    assert not findings("gfx1250", share_tile[4], x, out, 0b11, 0)
    assert (out == x[:512]).all()
    for mask, step in ((0b01, 0), (0b111, 0), (0b11, 512)):
        assert marks(only_finding("gfx1250", share_tile[4], x, out, mask, step)) == ("multicast", "copy")
