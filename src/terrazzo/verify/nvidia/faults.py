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

WAITS = {state.COPY: "cp.async.wait_group"}  # What retires each asynchronous queue.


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
            return "shared", f"shared byte {offset % shared.shape[1] - state.FIRST_SHARED:#x}"
        holder = min(self.buffers, key=lambda each: not 0 <= self.detail - each.address < each.size)
        return "global", f"byte {self.detail - holder.address} of {holder.name}"

    def wait_for(self, warp: int, queue: int, time: int) -> str:
        later = self.records[warp][state.ISSUED + queue] - time
        return f"{WAITS[queue]} {later}" if later >= 0 else f"a commit and {WAITS[queue]} 0"

    def race(self) -> tuple[str, str]:
        cell, (space, byte) = self.arrays["cells"][self.tag].tolist(), self.byte()
        self.earlier = self.program.listing[cell[state.CELL_PC]]
        other, queue = divmod(cell[state.STREAM] - state.FIRST_STREAM, state.QUEUES)
        verb, cluster = "wrote" if cell[state.KIND] & state.WRITES else "read", cell[state.CELL_CLUSTER]
        if other >= len(self.records):
            return "missing wait", f"{byte} is used while an earlier access is in flight"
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
            places.setdefault(f"at line {lines}" if waiting else "exited", []).append(warp)
        warps = "; ".join(f"{', '.join(map(str, numbers))} {place}" for place, numbers in places.items())
        return "deadlock", f"every thread that is left waits for another (warps {warps})"

    def explain(self) -> tuple[str, str]:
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
