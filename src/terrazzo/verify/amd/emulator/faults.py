"""Turns a fault record into an `EmulationError` with the cause, the instruction and the remedy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from terrazzo.verify.amd.emulator.dispatch import Shape
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.translation import Translation
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.emulation.launches import Buffer, whereabouts
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.outcomes import EmulationError

_PAGE = 4096
_UNORDERED = (rows.EARLY_USE, rows.RACE)
_WAITCNT = {
    state.VECTOR: "s_waitcnt vmcnt",
    state.LDS: "s_waitcnt lgkmcnt",
    state.SCALAR: "s_waitcnt lgkmcnt",
}
_WAITS = {
    9: _WAITCNT,
    11: _WAITCNT,
    12: {
        state.VECTOR: "s_wait_loadcnt",
        state.LDS: "s_wait_dscnt",
        state.SCALAR: "s_wait_kmcnt",
        state.ASYNC_LOAD: "s_wait_asynccnt",
        state.ASYNC_STORE: "s_wait_asynccnt",
        state.TENSOR: "s_wait_tensorcnt",
    },
}


def register_name(kernel: Kernel, row: int) -> str:
    number, vgprs = row - state.VECTOR_ROW, kernel.descriptor.vgprs
    return f"s{row}" if number < 0 else f"v{number}" if number < vgprs else f"a{number - vgprs}"


class Note(NamedTuple):
    """One fault, as the native loop records it."""

    fault: int
    wave: int  # In the cluster.
    detail: int
    tag: int
    cluster: int
    # Of the earlier access's queue, in its own wave: the operations issued, and those waited for.
    issued: int = 0
    finished: int = 0


class _Describer(NamedTuple):
    program: Translation
    shape: Shape
    buffers: Sequence[Buffer]

    def unordered(self, note: Note) -> tuple[str, str]:
        number, stream = divmod(note.tag >> state.INSTRUCTION_BITS, 1 << state.STREAM_BITS)
        (member, queue), generation = divmod(stream, state.QUEUES), CHIPS[self.program.kernel.chip].generation
        wait = _WAITS[generation][queue]
        if member == note.wave % self.shape.waves(self.program.kernel):
            what = (
                register_name(self.program.kernel, note.detail // 2)
                if note.fault == rows.EARLY_USE
                else f"LDS byte {note.detail:#x}"
            )
            count = 0 if queue == state.SCALAR else note.issued - number
            remedy = f"{wait}({count})" if generation < 12 else f"{wait} {count}"
            problem = f"{what} is used while an earlier access is in flight"
            return "missing wait", f"{problem}; it needs {remedy} first"
        message = f"wave {member} also accessed LDS byte {note.detail:#x}, and nothing orders the two; "
        if number > note.finished:
            return "LDS race", f"{message}that wave needs {wait}, and then both need a barrier"
        return "LDS race", f"{message}they need a barrier after that wave's {wait}"

    def wild_address(self, note: Note) -> str:
        count, lane = divmod(note.tag, 256)
        access = f"lane {lane} accesses {count} bytes at {note.detail % 2**64:#x}"
        if note.fault == state.WILD_LDS:
            sizes = f"{self.shape.lds_bytes} bytes, {self.shape.dynamic_lds} of them dynamic"
            return f"{access} of LDS, which has {sizes}"
        if note.fault == state.WILD_SCRATCH:
            return f"{access} of its scratch, which has {self.shape.scratch_bytes} bytes"
        is_overrun = any(-_PAGE < note.detail - each.address < 2 * each.size + _PAGE for each in self.buffers)
        remedy = "" if is_overrun else "; if a tensor is there, give it to run_code_object in buffers="
        return f"{access}, {whereabouts(note.detail, self.buffers, note.fault == rows.READ_ONLY)}{remedy}"

    def deadlock(self, records: np.ndarray) -> tuple[str, str]:
        places: dict[str, list[int]] = {}
        for wave, record in enumerate(records):
            has_ended = record[state.STATE] == state.ENDED
            place = "ended" if has_ended else f"at {self.program.listing[record[rows.PC]].address:#x}"
            places.setdefault(place, []).append(wave)
        waves = "; ".join(f"{', '.join(map(str, numbers))} {place}" for place, numbers in places.items())
        return "deadlock", f"no wave is left to signal the barrier (waves {waves})"

    def explain(self, note: Note) -> tuple[str, str]:
        if note.fault in _UNORDERED:
            return self.unordered(note)
        if note.fault < rows.CHECK_FAILED:
            return "wild address", self.wild_address(note)
        kind, message = self.program.checks[note.fault]
        return kind, message.format(note.detail)

    def error(self, pc: int, note: Note, cause: tuple[str, str] | None = None) -> EmulationError:
        kernel, at, (kind, explanation) = (
            self.program.kernel,
            self.program.listing[pc],
            cause or self.explain(note),
        )
        rank, wave = divmod(note.wave, self.shape.waves(kernel))
        where = f"workgroup {self.shape.workgroup(note.cluster, rank)}, wave {wave}"
        message = f"{kind}: {explanation}\n  in {kernel.name} on {kernel.chip}, {where}"
        message += f"\n  at {at.address:#x}: {at.text}"
        if note.fault not in _UNORDERED:
            return EmulationError(message, kind, at.address, at.text)
        earlier = self.program.listing[note.tag % (1 << state.INSTRUCTION_BITS)]
        message += f"\n  after {earlier.address:#x}: {earlier.text}"
        return EmulationError(message, kind, at.address, at.text, earlier.address, earlier.text)


def describe_fault(
    program: Translation,
    shape: Shape,
    buffers: Sequence[Buffer],
    arrays: Mapping[str, np.ndarray],
    notes: np.ndarray,
) -> EmulationError:
    """The fault that has ended a run."""
    describer, status, records = _Describer(program, shape, buffers), arrays["status"], arrays["records"]
    fault, wave, detail, tag = status[rows.FAULT : rows.OTHER_TAG + 1].tolist()
    cause = None
    if fault == rows.DEADLOCK:
        wave, cause = int(np.argmax(records[:, state.STATE] != state.ENDED)), describer.deadlock(records)
    elif fault == rows.ENDLESS:
        count = int(status[rows.AGE])
        cause = "endless loop", f"the workgroup has run {count:,} instructions, past max_instructions"
    pc, cluster = records[wave, rows.PC], int(arrays["files"][wave, state.CLUSTER_NUMBER * state.ROW])
    note = Note(fault, wave, detail, tag, cluster)
    if fault in _UNORDERED:
        note = Note(*notes[pc, state.SURVIVABLE.index(fault)].tolist())
    return describer.error(pc, note, cause)


def collected_faults(
    program: Translation, shape: Shape, buffers: Sequence[Buffer], notes: np.ndarray
) -> tuple[EmulationError, ...]:
    """The faults that a run has gone past: the first of each kind at each instruction."""
    describer = _Describer(program, shape, buffers)
    return tuple(describer.error(pc, Note(*notes[pc, at].tolist())) for pc, at in np.argwhere(notes[..., 0]))
