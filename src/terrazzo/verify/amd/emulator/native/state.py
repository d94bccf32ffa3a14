"""The memory that the steps work on, and how it is laid out.

Every register is a *row* of 64 words, one for each lane. A scalar register holds its value in all of them,
as does a constant, so one set of steps serves scalar and vector instructions. 64-bit values take two rows.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import EARLY_USE, FUEL, OTHER_TAG, RACE, READ_ONLY, WILD_GLOBAL

ROW = 64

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

# The rest of a wave's record. RELEASED has a word for each barrier, and ISSUED one for each queue.
STATE, SIGNALLED, RELEASED = range(FUEL + 1, FUEL + 4)
ISSUED = RELEASED + 2
WAVE_WORDS = ISSUED + QUEUES

# A barrier's record. The cluster's counts are in that of its first workgroup. Two clocks follow.
MEMBERS, SIGNALS, BARRIER_WORDS = range(3)

# The rest of the machine's status, and of the faults.
ACCESS_KINDS, STATUS_WORDS = OTHER_TAG + 1, OTHER_TAG + 2
WILD_LDS, WILD_SCRATCH, STOPPED = range(READ_ONLY + 1, READ_ONLY + 4)

# The faults that a run can go past. Each instruction has a note for the first of each that it meets.
SURVIVABLE = (EARLY_USE, RACE, WILD_GLOBAL, WILD_LDS)
NOTE_WORDS = 7  # As `faults.Note` has them.
MAX_ACCESS_BYTES = 4 * SCALAR_ROWS  # Of one lane.

# A breakpoint: its instruction; a cluster, a rank in it and a wave in that, or -1 for any; the visits left.
STOP_PC, STOP_CLUSTER, STOP_RANK, STOP_MEMBER, STOP_VISITS = range(5)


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
    collects: tz.Index  # Whether the wave goes on past SURVIVABLE faults.
    notes: tz.Tensor
    stop: tz.Tensor
    records: tz.Tensor  # Of every wave in the cluster, as are `clocks`.
    clocks: tz.Tensor
    strays_place: tz.Index  # Of room for each lane's read outside every buffer.
    status: tz.Tensor
    row: int = ROW
