"""Turns a fault record into an `EmulationError` with the cause, the instruction and the remedy."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from terrazzo.verify.amd.emulator.dispatch import Shape
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.translation import Translation
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.instructions import Instruction
from terrazzo.verify.emulation.launches import Buffer, whereabouts
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.outcomes import EmulationError

_WAITS = {
    9: {state.VECTOR: "s_waitcnt vmcnt", state.LDS: "s_waitcnt lgkmcnt", state.SCALAR: "s_waitcnt lgkmcnt"},
    12: {
        state.VECTOR: "s_wait_loadcnt",
        state.LDS: "s_wait_dscnt",
        state.SCALAR: "s_wait_kmcnt",
        state.ASYNC_LOAD: "s_wait_asynccnt",
        state.ASYNC_STORE: "s_wait_asynccnt",
        state.TENSOR: "s_wait_tensorcnt",
    },
}


class _Fault:
    def __init__(self, program: Translation, shape: Shape, arrays: Mapping[str, np.ndarray]) -> None:
        self.program, self.shape, self.arrays = program, shape, arrays
        status, self.records = arrays["status"].tolist(), arrays["records"].tolist()
        self.fault, self.wave, self.detail, self.tag = status[rows.FAULT : rows.OTHER_TAG + 1]
        self.group_waves = len(self.records) // math.prod(shape.cluster)
        self.earlier: Instruction | None = None
        if self.fault == rows.DEADLOCK:
            self.wave = next(at for at, each in enumerate(self.records) if each[state.STATE] != state.ENDED)

    def instruction_of(self, wave: int) -> Instruction:
        return self.program.listing[int(self.records[wave][rows.PC])]

    def workgroup(self) -> tuple[int, ...]:
        number = int(self.arrays["files"][self.wave, state.CLUSTER_NUMBER * state.ROW])
        cluster = np.unravel_index(number, self.shape.clusters, order="F")
        within = np.unravel_index(self.wave // self.group_waves, self.shape.cluster, order="F")
        return tuple((np.multiply(cluster, self.shape.cluster) + within).tolist())

    def register(self) -> str:
        row, vgprs = self.detail // 2 - state.VECTOR_ROW, self.program.kernel.descriptor.vgprs
        return f"s{self.detail // 2}" if row < 0 else f"v{row}" if row < vgprs else f"a{row - vgprs}"

    def unordered(self) -> tuple[str, str]:
        stream, index = divmod(self.tag, 1 << state.INSTRUCTION_BITS)
        number, stream = divmod(stream, 1 << state.STREAM_BITS)
        (member, queue), self.earlier = divmod(stream, state.QUEUES), self.program.listing[index]
        other = self.wave - self.wave % self.group_waves + member
        generation = CHIPS[self.program.kernel.chip].generation
        wait, later = _WAITS[generation][queue], self.records[other][state.ISSUED + queue] - number
        if other == self.wave:
            what = self.register() if self.fault == rows.EARLY_USE else f"LDS byte {self.detail:#x}"
            count = 0 if queue == state.SCALAR else later
            remedy = f"{wait}({count})" if generation == 9 else f"{wait} {count}"
            problem = f"{what} is used while an earlier access is in flight"
            return "missing wait", f"{problem}; it needs {remedy} first"
        message = f"wave {member} also accessed LDS byte {self.detail:#x}, and nothing orders the two; "
        if number > self.arrays["clocks"][other, stream]:
            return "LDS race", f"{message}that wave needs {wait}, and then both need a barrier"
        return "LDS race", f"{message}they need a barrier after that wave's {wait}"

    def wild_address(self, buffers: Sequence[Buffer]) -> str:
        count, lane = divmod(self.tag, 256)
        access = f"lane {lane} accesses {count} bytes at {self.detail % 2**64:#x}"
        if self.fault == state.WILD_LDS:
            sizes = f"{self.shape.lds_bytes} bytes, {self.shape.dynamic_lds} of them dynamic"
            return f"{access} of LDS, which has {sizes}"
        if self.fault == state.WILD_SCRATCH:
            return f"{access} of its scratch, which has {self.shape.scratch_bytes} bytes"
        return f"{access}, {whereabouts(self.detail, buffers, self.fault == rows.READ_ONLY)}"

    def deadlock(self) -> tuple[str, str]:
        places: dict[str, list[int]] = {}
        for wave, record in enumerate(self.records):
            has_ended = record[state.STATE] == state.ENDED
            place = "ended" if has_ended else f"at {self.instruction_of(wave).address:#x}"
            places.setdefault(place, []).append(wave)
        waves = "; ".join(f"{', '.join(map(str, numbers))} {place}" for place, numbers in places.items())
        return "deadlock", f"no wave is left to signal the barrier (waves {waves})"

    def explain(self, buffers: Sequence[Buffer]) -> tuple[str, str]:
        if self.fault in (rows.EARLY_USE, rows.RACE):
            return self.unordered()
        if self.fault == rows.DEADLOCK:
            return self.deadlock()
        if self.fault == rows.ENDLESS:
            count = int(self.arrays["status"][rows.AGE])
            return "endless loop", f"the workgroup has run {count:,} instructions, past max_instructions"
        if self.fault < rows.CHECK_FAILED:
            return "wild address", self.wild_address(buffers)
        kind, message = self.program.checks[self.fault]
        return kind, message.format(self.detail)


def describe_fault(
    program: Translation, shape: Shape, buffers: Sequence[Buffer], arrays: Mapping[str, np.ndarray]
) -> EmulationError:
    fault = _Fault(program, shape, arrays)
    kind, explanation = fault.explain(buffers)
    at, earlier, kernel = fault.instruction_of(fault.wave), fault.earlier, program.kernel
    wave = f"workgroup {fault.workgroup()}, wave {fault.wave % fault.group_waves}"
    message = f"{kind}: {explanation}\n  in {kernel.name} on {kernel.chip}, {wave}"
    message += f"\n  at {at.address:#x}: {at.text}"
    if earlier is None:
        return EmulationError(message, kind, at.address, at.text)
    message += f"\n  after {earlier.address:#x}: {earlier.text}"
    return EmulationError(message, kind, at.address, at.text, earlier.address, earlier.text)
