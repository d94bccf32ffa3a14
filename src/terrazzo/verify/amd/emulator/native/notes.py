"""Records the faults that a run can go past, with what their messages need from the moment they happen."""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.native.state import INSTRUCTION_BITS, QUEUES, STREAM_BITS, Wave
from terrazzo.verify.emulation.native import rows


@tz.function
def stream_of(tag: tz.Index) -> tz.Index:
    return (tag >> INSTRUCTION_BITS) & ((1 << STREAM_BITS) - 1)


@tz.function
def report(wave: Wave, fault: tz.Const[int], detail: tz.Index, tag: tz.Index) -> None:
    """Notes a fault, if it is the instruction's first of its kind. Ends the run unless that collects them."""
    note = wave.notes[wave.record[rows.PC], state.SURVIVABLE.index(fault)]
    if note[0] == 0:
        note[0], note[1], note[2], note[3] = fault, wave.number, detail, tag
        note[4] = rows.word(wave, state.CLUSTER_NUMBER, 0)
        if fault in (rows.EARLY_USE, rows.RACE):
            member, queue = divmod(stream_of(tag), QUEUES)
            other = wave.number - wave.member + member
            note[5], note[6] = wave.records[other, state.ISSUED + queue], wave.clocks[other, stream_of(tag)]
    if not wave.collects:
        rows.fail(wave, fault, detail, tag)
