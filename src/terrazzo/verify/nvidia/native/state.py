"""The memory that the steps work on, and how it is laid out. A machine holds one whole cluster."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import FUEL, OTHER_TAG, READ_ONLY

LANES = 32
ALL_LANES = (1 << LANES) - 1
MAX_OUTPUTS = 512  # Rows that one instruction may write.

# A warp's rows: the emulator's own, the launch's parameters, temporaries, then constants and registers.
# ACTIVE masks the lanes that execute the instruction, and PCS holds where the others are.
ACTIVE, PCS, MEETINGS, CLUSTER_NUMBER, RANK, WARP_IN_CTA = range(1, 7)
IMAGE = 8  # The address of the kernel's parameters and the module's variables, in two rows.
CLUSTERS, CLUSTER, BLOCK, DYNAMIC_SHARED_BYTES = range(10, 20, 3)  # The first three are along x, y and z.
FIRST_TEMPORARY = 20

# An instruction's columns. GUARD is its predicate's row, negative if it is negated, or 0.
FIRST_STEP, FIRST_USE, FIRST_OUTPUT, GUARD = range(4)

# State spaces. Parameters and constants are in global memory.
GLOBAL, SHARED, CLUSTER_SHARED, LOCAL, GENERIC, TENSOR = range(6)
SHARED_WINDOW, LOCAL_WINDOW = 0x10000000, 0x20000000  # The high words of generic addresses.
# As on a chip, a shared address has its CTA's rank above its offset, and the first KiB is the system's.
RANK_SHIFT, FIRST_SHARED = 24, 1024
TENSOR_LANES, TENSOR_UNITS, TENSOR_BYTES = 128, 16, 256 << 10  # A unit of tensor memory is 32 columns.

# A *stream* is a series of accesses that finish in order: one of a warp's queues, or one of the spare ones.
# THREAD holds a warp's ordinary accesses, and COPY its groups of cp.async. MATRIX holds the products of
# wgmma or tcgen05, which also run in order. LANDING is no queue: it stands for the stream of an mbarrier.
QUEUES = 8
THREAD, COPY, BULK_READ, BULK_WRITE, MATRIX, TENSOR_LOAD, TENSOR_STORE, NO_QUEUE = range(QUEUES)
LANDING = NO_QUEUE
# A clock starts with two marks that travel as times do: the widest scope of a fence, and of an acquire.
FENCED, ACQUIRED, FIRST_STREAM = 0, 1, 8
SPARE_STREAMS = 128  # For each CTA. They follow all the warps' streams.
# A clock has three views of every stream. The last two hold what a fence has shown to the async proxy.
VIEWS = 3
SHARED_VIEW, GLOBAL_VIEW = 1, 2
NARROW_SCOPE, WIDE_SCOPE = 1, 2  # A CTA or a cluster; the GPU or the system.

# The bits of an access's kind. A STRONG one is atomic or volatile, and NARROW if its scope is.
# An ASYNC one goes through the async proxy.
READS, WRITES, STRONG, NARROW, ASYNC = 0, 1, 2, 4, 8
NONCOHERENT = 16  # A load that may miss any write of its launch.

# A cell records an access to some bytes of a granule. A granule's *history* is a header and then its cells,
# the latest first, in a block of 2 ** SIZE_CLASS cells. History 0 is empty.
GRANULE = 16
STREAM, TIME, KIND, BYTES, LANE, CELL_PC, CELL_CLUSTER = range(7)
CELL_WORDS = 8
# In place of a LANE: no one lane made the access, or `noted_lanes` says which did, byte by byte.
SEVERAL_LANES, NOTED = LANES, LANES + 1
CELL_COUNT, SIZE_CLASS, OWNERS, NEXT_FREE = range(4)  # A header.
# LAST_OVERWRITE is the latest history of one cell that covers its granule. Each size class has a free list.
USED_CELLS, LAST_OVERWRITE, FREE_BLOCKS, POOL_WORDS = 0, 1, 2, 34
# A *transition* takes some granules of one step from an OLD history to a NEW one. It serves any access with
# its KEY whose lane is noted for just ANSWER, of the bytes ASKED about. NOTES says whether to note that lane.
KEY, OLD, NEW, USES, ASKED, ANSWER, NOTES = range(7)
TRANSITION_WORDS, TRANSITION_BITS = 8, 8
BLOCK_CHUNKS = 8  # The granules in a *block*, which is a lane's share of a matrix in shared or tensor memory.
FIRST_GRANULE, IS_TRACKED = 3, 4  # A region's further columns. The first is added to an address's granule.
UNTRACKED = -1

# The rest of a warp's record. First come sets of lanes: those that have not exited; those at PC; those
# of them whose guard holds; those that wait for the next turn; and those that sit out that one too.
LIVE, GROUP, MASK, WAITING, RESTING = range(FUEL + 1, FUEL + 6)
RETRIES, POLLS, BARRIER, RESUMES, VOTES, VOTERS, ISSUED = range(RESTING + 1, RESTING + 8)
# AWAITED is one more than the slot of the mbarrier that the last wait failed on.
LANDING_STREAM, AWAITED, FAILED_WAITS, SEEN_CHANGES = range(ISSUED + QUEUES, ISSUED + QUEUES + 4)
CLUSTER_ARRIVALS, CLUSTER_WAITS, GAINED_REGISTERS = range(SEEN_CHANGES + 1, SEEN_CHANGES + 4)
WGMMA_HASH, WARP_WORDS = GAINED_REGISTERS + 1, GAINED_REGISTERS + 2

# A CTA's record. ALLOCATED has a bit for each unit of tensor memory, and FREE_REGISTERS four pools.
EXITED_WARPS, ALLOCATED, FREE_REGISTERS, CTA_WORDS = 0, 1, 2, 6
RELINQUISHED = 1 << TENSOR_UNITS

# An mbarrier's record, and that of a warp's last wait for it. PHASE goes on counting after another init.
ADDRESS, PHASE, FIRST_PHASE, EXPECTED, PENDING, BYTES_DUE = range(6)
INIT_STREAM, INIT_TIME, INIT_PC, MBARRIER_WORDS = range(6, 10)
WAIT_PHASE, WAIT_TIME, WAIT_PC, WAIT_WORDS = range(4)

# A named barrier's record, in threads. It EXPECTS 0 if it waits for the whole CTA.
BARRIERS = 16
ARRIVED, EXPECTS, YES_VOTES, ALL_VOTES, BARRIER_WORDS = range(5)

# The rest of the machine's status, and of the faults.
RUNNING_CLUSTER, ACCESS_KIND, MBARRIER_CHANGES = range(OTHER_TAG + 1, OTHER_TAG + 4)
LOCATED_BLOCKS, STATUS_WORDS = MBARRIER_CHANGES + 1, MBARRIER_CHANGES + 2
WILD_SHARED, WILD_LOCAL, MISALIGNED, BARRIER_MISMATCH, OUT_OF_CELLS = range(READ_ONLY + 1, READ_ONLY + 6)
UNFENCED, EXITED_CTA, LEAKED_TENSOR_MEMORY, SPLIT_WARPGROUP = range(OUT_OF_CELLS + 1, OUT_OF_CELLS + 5)


class Machine(NamedTuple):
    """Every array that the native loop takes."""

    # The translated kernel's.
    instructions: tz.Tensor
    steps: tz.Tensor
    uses: tz.Tensor  # Rows that must have no result in flight, each times QUEUES, plus a queue that may.
    outputs: tz.Tensor  # Rows that are written in all lanes, and then restored in the inactive ones.
    tables: tz.Tensor
    initial: tz.Tensor  # The constants and the unset registers.
    # The launch's.
    memory: tz.Tensor  # All of the host's memory, as bytes from `origin`.
    regions: tz.Tensor
    clusters: tz.Tensor  # The next to start, and their number.
    heads: tz.Tensor  # For each granule of global or shared memory, its history.
    noted_lanes: tz.Tensor  # For each byte of those granules.
    cells: tz.Tensor
    pool: tz.Tensor
    published: tz.Tensor  # For each cluster, the clock that it has released to the others.
    # The machine's own.
    status: tz.Tensor
    records: tz.Tensor
    files: tz.Tensor
    pending: tz.Tensor  # For each warp and row: the time, queue and instruction of a result in flight.
    clocks: tz.Tensor  # For each warp and stream, the time up to which its accesses are known to be over.
    released: tz.Tensor  # The clock that fences and atomics carry within the cluster.
    barriers: tz.Tensor
    barrier_clocks: tz.Tensor
    cluster_clocks: tz.Tensor  # For the cluster barrier's even and odd phases.
    ctas: tz.Tensor
    visits: (
        tz.Tensor
    )  # For each CTA and each other's warp: the time and instruction of its last access there.
    mbarriers: tz.Tensor
    mbarrier_clocks: tz.Tensor
    waits: tz.Tensor  # For each mbarrier and warp.
    shared: tz.Tensor  # For each CTA, its shared memory, and then any tensor memory.
    local: tz.Tensor
    saved: tz.Tensor
    places: tz.Tensor  # For each lane, the offset in `memory` that its access has been resolved to.
    granules: tz.Tensor  # Likewise, its index in `heads`.
    chunks: tz.Tensor  # The granules of the located blocks, counted from the start of `shared`.
    transitions: tz.Tensor  # Those of the running step.
    recent: tz.Tensor  # By the hash of a key, the transition that last had it.
    matrices: tz.Tensor
    panels: tz.Tensor


class Facts(NamedTuple):
    """Every number that the native loop takes."""

    lanes: int  # Not a constant, or each step's loop would be unrolled, and slow to compile.
    threads: int
    cta_warps: int
    origin: int
    shared_place: int
    shared_end: int  # The offset past a CTA's last byte.
    shared_granule: int
    local_place: int
    checks_races: bool
    max_instructions: int


class Warp(NamedTuple):
    """One warp's view of the machine. It is unchecked, since the translation bounds every row and table."""

    machine: Machine
    facts: Facts
    number: tz.Index  # In the cluster.
    rank: tz.Index  # Of its CTA.
    record: tz.Tensor
    file: tz.Tensor
    clock: tz.Tensor
    # For the steps that both emulators have.
    lanes: tz.Index
    places: tz.Tensor
    tables: tz.Tensor
    regions: tz.Tensor
    memory: tz.Tensor
    status: tz.Tensor
    row: int = LANES
