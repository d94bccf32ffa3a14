"""Turns a fault record into an `EmulationError` with the cause, the line and the remedy."""

from collections.abc import Mapping, Sequence

import numpy as np

from terrazzo.verify.emulation.launches import Buffer, whereabouts
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.outcomes import EmulationError
from terrazzo.verify.nvidia.dispatch import Shape
from terrazzo.verify.nvidia.native import state
from terrazzo.verify.nvidia.syntax import Instruction, printable
from terrazzo.verify.nvidia.translation import Translation

# What retires each asynchronous queue: all but its latest groups, or all of it.
WAITS = {state.COPY: "cp.async.wait_group", state.MATRIX: "wgmma.wait_group"}
WAITS |= {state.BULK_READ: "cp.async.bulk.wait_group.read", state.BULK_WRITE: "cp.async.bulk.wait_group"}
TENSOR_WAITS = {state.TENSOR_LOAD: "tcgen05.wait::ld", state.TENSOR_STORE: "tcgen05.wait::st"}
TENSOR_WAITS |= {state.MATRIX: "tcgen05.commit, and a wait for its mbarrier"}


class _Fault:
    def __init__(
        self, program: Translation, shape: Shape, buffers: Sequence[Buffer], arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.program, self.shape, self.buffers, self.arrays = program, shape, buffers, arrays
        self.status, self.records = arrays["status"].tolist(), arrays["records"].tolist()
        self.fault, self.warp, self.detail, self.tag = self.status[rows.FAULT : rows.OTHER_TAG + 1]
        self.earlier: Instruction | None = None
        if self.fault == rows.DEADLOCK:
            self.warp = next(at for at, record in enumerate(self.records) if record[state.LIVE])

    def name_of(self, warp: int, cluster: int) -> str:
        rank, member = divmod(warp, self.shape.cta_warps)
        first = np.multiply(np.unravel_index(cluster, self.shape.clusters, order="F"), self.shape.cluster)
        cta = first + np.unravel_index(rank, self.shape.cluster, order="F")
        return f"CTA {tuple(cta.tolist())}, warp {member}"

    def byte(self) -> tuple[str, str]:
        """The space of the byte that is raced for, and its name."""
        shared = self.arrays["shared"]
        if 0 <= (offset := self.detail - shared.ctypes.data) < shared.size:
            offset %= shared.shape[1]
            if self.program.has_tensor_memory and (at := offset - shared.shape[1] + state.TENSOR_BYTES) >= 0:
                column, lane = divmod(at // 4, state.TENSOR_LANES)
                return "tensor memory", f"lane {lane}, column {column} of tensor memory"
            return "shared", f"shared byte {offset - state.FIRST_SHARED:#x}"
        holder = min(self.buffers, key=lambda each: not 0 <= self.detail - each.address < each.size)
        return "global", f"byte {self.detail - holder.address} of {holder.name}"

    def wait_for(self, warp: int, queue: int, time: int) -> str:
        if self.program.has_tensor_memory and queue in TENSOR_WAITS:
            return TENSOR_WAITS[queue]
        later = self.records[warp][state.ISSUED + queue] - time
        return f"{WAITS[queue]} {later}" if later >= 0 else f"a commit and {WAITS[queue]} 0"

    def mbarrier(self, slot: int, phase: int) -> str:
        barrier = self.arrays["mbarriers"][slot].tolist()
        rank, offset = divmod(barrier[state.ADDRESS], 1 << state.RANK_SHIFT)
        place = f"shared byte {offset - state.FIRST_SHARED:#x}{f' of rank {rank}' * (rank > 0)}"
        return f"phase {phase - barrier[state.FIRST_PHASE]} of the mbarrier at {place}"

    def unfenced(self) -> tuple[str, str]:
        cell = self.arrays["cells"][self.tag]
        self.earlier = self.program.listing[cell[state.CELL_PC]]
        verb = "wrote" if cell[state.KIND] & state.WRITES else "read"
        problem = f"the async proxy uses {self.byte()[1]}, which an ordinary access {verb}"
        return "missing proxy fence", f"{problem}; they need a fence.proxy between them"

    def race(self) -> tuple[str, str]:
        cell, (space, byte) = self.arrays["cells"][self.tag].tolist(), self.byte()
        self.earlier = self.program.listing[cell[state.CELL_PC]]
        other, queue = divmod(cell[state.STREAM] - state.FIRST_STREAM, state.QUEUES)
        verb, cluster = "wrote" if cell[state.KIND] & state.WRITES else "read", cell[state.CELL_CLUSTER]
        if self.status[state.ACCESS_KIND] >> 8 & state.NONCOHERENT:
            return "global race", f"this launch wrote {byte}, so a noncoherent load may not see its value"
        if other >= len(self.records):
            if cluster != self.status[state.RUNNING_CLUSTER]:
                return "global race", f"a copy of another cluster {verb} {byte}, and nothing orders the two"
            slot = cell[state.STREAM] - state.FIRST_STREAM - len(self.records) * state.QUEUES
            wait = f"it needs a wait for {self.mbarrier(slot, cell[state.TIME] - 1)}"
            return "missing wait", f"{byte} is used while a copy may be in flight; {wait}"
        problem = f"{self.name_of(other, cluster)} {verb} {byte}, and nothing orders the two"
        if cluster != self.status[state.RUNNING_CLUSTER]:
            return "global race", f"{problem}; they need a release and an acquire of .gpu scope"
        if queue != state.THREAD and cell[state.TIME] > self.arrays["clocks"][other, cell[state.STREAM]]:
            wait = self.wait_for(other, queue, cell[state.TIME])
            if other == self.warp:
                return "missing wait", f"{byte} is used while an earlier access is in flight; it needs {wait}"
            return f"{space} race", f"{problem}; that warp needs {wait}, and then both need a barrier"
        if other == self.warp:
            lane = self.status[state.ACCESS_KIND] & 0xFF
            return f"{space} race", f"lane {lane} uses {byte}, which another {verb}; they need bar.warp.sync"
        return f"{space} race", f"{problem}; they need a barrier"

    def early_use(self) -> tuple[str, str]:
        time, (pc, queue) = self.tag >> 32, divmod(self.tag & 0xFFFFFFFF, state.QUEUES)
        self.earlier, register = self.program.listing[pc], self.program.register_names[self.detail]
        wait = self.wait_for(self.warp, queue, time)
        return "missing wait", f"{register} is used while an earlier instruction holds it; it needs {wait}"

    def wild_address(self) -> tuple[str, str]:
        count, lane = divmod(self.tag, 256)
        access = f"lane {lane} accesses {count} bytes at {self.detail % 2**64:#x}"
        if self.fault == state.MISALIGNED:
            return "misaligned address", f"{access}, which is no multiple of {count}"
        if self.fault == state.WILD_LOCAL:
            return "wild address", f"{access} of its local memory, which has {self.program.local_bytes} bytes"
        if self.fault == state.WILD_SHARED:
            window = self.warp // self.shape.cta_warps << state.RANK_SHIFT
            end = window + self.program.dynamic_shared_offset + self.shape.dynamic_shared
            extent = f"from {window + state.FIRST_SHARED:#x} to {end:#x}"
            return "wild address", f"{access} of shared memory, which runs {extent} with dynamic_shared"
        return (
            "wild address",
            f"{access}, {whereabouts(self.detail, self.buffers, self.fault == rows.READ_ONLY)}",
        )

    def deadlock(self) -> tuple[str, str]:
        places: dict[str, list[int]] = {}
        for warp, record in enumerate(self.records):
            pcs = self.arrays["files"][warp, state.PCS * state.LANES :][: state.LANES].tolist()
            waiting = {pc for lane, pc in enumerate(pcs) if record[state.LIVE] >> lane & 1}
            waiting = {record[rows.PC]} if record[state.BARRIER] else waiting
            lines = " and ".join(str(self.program.listing[pc].line) for pc in sorted(waiting))
            if waiting and record[state.AWAITED]:
                barrier = self.arrays["mbarriers"][record[state.AWAITED] - 1].tolist()
                lines += (
                    f" for {self.mbarrier(record[state.AWAITED] - 1, barrier[state.PHASE])}, which lacks "
                )
                lines += f"{barrier[state.PENDING]} arrivals and {barrier[state.BYTES_DUE]} bytes"
            places.setdefault(f"at line {lines}" if waiting else "exited", []).append(warp)
        warps = "; ".join(f"{', '.join(map(str, numbers))} {place}" for place, numbers in places.items())
        return "deadlock", f"every thread that is left waits for another (warps {warps})"

    def explain(self) -> tuple[str, str]:
        if self.tag and (self.fault >= rows.CHECK_FAILED or self.fault == state.EXITED_CTA):
            self.earlier = self.program.listing[self.tag]
        if self.fault == state.EXITED_CTA:
            problem = f"the CTA of rank {self.detail} may exit before another's access to its shared memory"
            return "cluster race", f"{problem}; it needs to wait, as at barrier.cluster"
        if self.fault == state.SPLIT_WARPGROUP:
            return "divergence", f"warps {self.detail & ~3} and {self.detail} did not run the same wgmmas"
        if self.fault == state.LEAKED_TENSOR_MEMORY:
            return "tensor memory", "the CTA exits with columns allocated; it needs tcgen05.dealloc"
        if self.fault >= rows.CHECK_FAILED:
            kind, message = self.program.checks[self.fault]
            return kind, message.format(self.detail)
        if self.fault == rows.ENDLESS:
            count = self.status[rows.AGE]
            return "endless loop", f"the cluster has run {count:,} instructions, past max_instructions"
        if self.fault == state.BARRIER_MISMATCH:
            return "barrier", f"this warp expects {self.detail} threads, and those before it {self.tag}"
        if self.fault == state.OUT_OF_CELLS:
            return "unsupported", f"over {self.detail:,} accesses have to be remembered; pass races=False"
        explainers = {rows.RACE: self.race, rows.EARLY_USE: self.early_use, rows.DEADLOCK: self.deadlock}
        explainers[state.UNFENCED] = self.unfenced
        return explainers.get(self.fault, self.wild_address)()


def describe_fault(
    program: Translation, shape: Shape, buffers: Sequence[Buffer], arrays: Mapping[str, np.ndarray]
) -> EmulationError:
    fault = _Fault(program, shape, buffers, arrays)
    kind, explanation = fault.explain()
    at, earlier = program.listing[fault.records[fault.warp][rows.PC]], fault.earlier
    warp = fault.name_of(fault.warp, fault.status[state.RUNNING_CLUSTER])
    message = f"{kind}: {explanation}\n  in {program.kernel.name} on {program.target.name}, {warp}"
    message += f"\n  at line {at.line}: {printable(at.text)}"
    if earlier is None:
        return EmulationError(message, kind, at.line, printable(at.text))
    message += f"\n  after line {earlier.line}: {printable(earlier.text)}"
    return EmulationError(message, kind, at.line, printable(at.text), earlier.line, printable(earlier.text))
