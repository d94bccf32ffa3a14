"""The memory that the steps work on, and how it is laid out.

Every register is a *row* of 64 words, one for each lane. A scalar register holds its value in all of them,
as does a constant, so one set of steps serves scalar and vector instructions. 64-bit values take two rows.
"""

from typing import Any, NamedTuple

import terrazzo as tz

ROW = 64
CHUNK = 8  # Lanes that a step handles at once.
STEP_WORDS = 8  # A step's code, then its arguments.
# A NaN in every float format, so that a result made from an unset register or LDS byte stands out.
POISON = 0x7FBF7FBF

# A wave's rows: the scalar registers, the emulator's own, the launch's parameters, then the vector registers.
SCALAR_ROWS = 128
SCC, ACTIVE, MODE, CLUSTER_NUMBER, WAVE_NUMBER, RANK = range(SCALAR_ROWS, SCALAR_ROWS + 6)
IMAGE, KERNARG, DISPATCH_PACKET = range(136, 142, 2)  # Addresses, of two rows each.
CLUSTERS, CLUSTER, BLOCK, CLUSTER_SIZE = range(142, 152, 3)  # The first three are sizes along x, y and z.
VECTOR_ROW = 160

# Memory operations of one queue finish in order, but for SCALAR's. A wait counter covers one or two queues.
QUEUES = 8
VECTOR, LDS, SCALAR, ASYNC_LOAD, ASYNC_STORE, TENSOR, NO_QUEUE = range(7)

# A tag names one memory operation: its number in its queue, its wave and queue, and its instruction.
INSTRUCTION_BITS, STREAM_BITS = 22, 8

# How LDS is accessed. All but WRITE are remembered for each wave.
# REPEATED is a write that another, of the same value, has replaced while it might still be in flight.
READ, ATOMIC, ASYNC_READ, REPEATED, WRITE = range(5)

WORKGROUP_BARRIER, CLUSTER_BARRIER, RUNNING, ENDED = range(4)  # A wave's state: the first two wait.

# A wave's record. RELEASED has a word for each barrier, and ISSUED one for each queue.
PC, NEXT_PC, NEXT_STEP, FUEL, STATE, SIGNALLED, RELEASED = range(7)
ISSUED = RELEASED + 2
WAVE_WORDS = ISSUED + QUEUES

# A barrier's record. The cluster's counts are in that of its first workgroup. Two clocks follow.
MEMBERS, SIGNALS, BARRIER_WORDS = range(3)

# The machine's status.
LIVE_WAVES, AGE, EXECUTED, ACCESS_KINDS, LAST_REGION, FAULT, FAULT_WAVE, DETAIL, OTHER_TAG = range(9)
STATUS_WORDS = 9

# Faults. Those from CHECK_FAILED on are numbered by the translation.
DEADLOCK, ENDLESS, EARLY_USE, RACE, WILD_GLOBAL, READ_ONLY, WILD_LDS, WILD_SCRATCH = range(1, 9)
CHECK_FAILED = 9


class Wave(NamedTuple):
    """One wave's state. Its views are unchecked, since the translation bounds every row and table."""

    number: tz.Index  # In the cluster.
    member: tz.Index  # In the workgroup.
    group_waves: tz.Index
    lanes: tz.Index
    record: tz.Tensor
    file: tz.Tensor
    pending: tz.Tensor  # For each half of a register, the tag of the last load into it.
    clock: tz.Tensor  # For each wave and queue of the workgroup, the operations known to have finished.
    barriers: tz.Tensor  # The workgroup's.
    cluster_barriers: tz.Tensor
    lds: tz.Tensor
    shadow: tz.Tensor  # For each byte of LDS, the tag of its last write, and of each wave's last accesses.
    scratch: tz.Tensor
    places: tz.Tensor  # For each lane, the offset in `memory` that its access has been resolved to.
    matrices: tz.Tensor
    tables: tz.Tensor
    regions: tz.Tensor
    memory: tz.Tensor  # All of the host's memory, as bytes from `origin`.
    origin: tz.Index
    lds_place: tz.Index
    scratch_place: tz.Index
    checks_races: tz.Index
    status: tz.Tensor


@tz.function
def fail(wave: Wave, fault: tz.Index, detail: tz.Index = 0, other_tag: tz.Index = 0) -> None:
    wave.status[FAULT], wave.status[FAULT_WAVE] = fault, wave.number
    wave.status[DETAIL], wave.status[OTHER_TAG] = detail, other_tag
    raise AssertionError("the emulated kernel faulted")


@tz.function
def word(wave: Wave, row: tz.Index, lane: tz.Index) -> tz.Index:
    """Reads one lane of a register row, unsigned."""
    return wave.file[row * ROW + lane].to(tz.int64)


@tz.function
def read(wave: Wave, row: tz.Index, lane: tz.Index, dtype: tz.DType) -> tz.Vector:
    low = wave.file[tz.lanes(row * ROW + lane, CHUNK)]
    if dtype.bits == 32:
        return low.bitcast(dtype)
    high = wave.file[tz.lanes((row + 1) * ROW + lane, CHUNK)]
    return tz.permute(low, [half * CHUNK + at for at in range(CHUNK) for half in (0, 1)], high).bitcast(dtype)


@tz.function
def write(wave: Wave, row: tz.Index, lane: tz.Index, values: tz.Vector) -> None:
    """Writes a chunk of lanes to a register. Booleans become masks of all ones or all zeros."""
    if values.dtype is tz.bool_:
        values = -values.to(tz.int32)
    words, count = values.bitcast(tz.uint32), values.dtype.bits // 32
    for half in tz.unrolled(count):
        wave.file[tz.lanes((row + half) * ROW + lane, CHUNK)] = words[half::count]


@tz.function
def fill(wave: Wave, row: tz.Index, value: Any) -> None:
    for lane in range(0, wave.lanes, CHUNK):
        write(wave, row, lane, tz.splat(value.to(tz.uint32), CHUNK))


@tz.function
def any_lane(wave: Wave, row: tz.Index) -> tz.Scalar | bool:
    seen = tz.splat(0, CHUNK, tz.uint32)
    for lane in range(0, wave.lanes, CHUNK):
        seen |= read(wave, row, lane, tz.uint32)
    return tz.any(seen)
