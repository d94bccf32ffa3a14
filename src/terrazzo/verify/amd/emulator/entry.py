"""The registers with which a wave starts ("Initial Kernel Execution State" in LLVM's AMDGPUUsage)."""

from terrazzo.verify.amd.emulator.launch_parameters import launch_parameter
from terrazzo.verify.amd.emulator.native import control, memory, state
from terrazzo.verify.amd.emulator.semantics.control import set_mode
from terrazzo.verify.amd.emulator.steps import Lanes, ballot
from terrazzo.verify.amd.emulator.translator import Translator
from terrazzo.verify.amd.isa.instructions import EXEC, TTMP

_POINTERS = {"dispatch_ptr": "dispatch_packet", "kernarg_segment_ptr": "kernarg"}
_WORKGROUP_INFO = 1 << 10  # In rsrc2.


def _coordinates(number: Lanes, sizes: list[Lanes]) -> list[Lanes]:
    return [number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])]


def _fields(width: int, *values: Lanes) -> Lanes:
    return sum((value << width * at for at, value in enumerate(values[1:], 1)), values[0])


def _user_registers(translator: Translator) -> list[Lanes]:
    steps, descriptor = translator.steps, translator.kernel.descriptor
    registers = []
    for name, width in descriptor.user_sgprs:
        if name in _POINTERS:
            registers += [launch_parameter(steps, _POINTERS[name]).word(at) for at in range(width)]
        else:
            registers += [
                steps.constant(descriptor.scratch_bytes if name == "private_segment_size" else 0)
            ] * width
    if preloaded := descriptor.preloaded_kernargs[: state.SCALAR_ROWS - len(registers)]:
        counts = steps.constant(4 * len(preloaded))
        steps.do(memory.locate_global, launch_parameter(steps, "kernarg") + 4 * preloaded.start, counts, 0, 0)
        loaded = steps.make(memory.load, counts, len(preloaded), rows=len(preloaded))
        registers += [loaded.word(at) for at in range(len(preloaded))]
    return registers


def start_wave(translator: Translator) -> None:
    steps, kernel, descriptor = translator.steps, translator.kernel, translator.kernel.descriptor
    clusters, cluster, block = (
        [launch_parameter(steps, f"{name}_{axis}") for axis in "xyz"]
        for name in ("clusters", "cluster", "block")
    )
    threads = block[0] * block[1] * block[2]
    waves, number = (threads + (steps.lanes - 1)) // steps.lanes, Lanes(steps, state.WAVE_NUMBER, "u32")
    rank, wave = number // waves, number % waves
    thread = wave * steps.lanes + steps.lane
    cluster_id = _coordinates(Lanes(steps, state.CLUSTER_NUMBER, "u32"), clusters)
    in_cluster = _coordinates(rank, cluster)

    registers = dict(enumerate(_user_registers(translator)))
    system = [
        cluster_id[axis] * cluster[axis] + in_cluster[axis]
        for axis in range(3)
        if descriptor.workgroup_ids[axis]
    ]
    if descriptor.rsrc2 & _WORKGROUP_INFO:
        system.append((wave == 0) & 1 << 31 | waves)
    registers |= enumerate(system, descriptor.user_sgpr_count)
    if translator.chip.generation > 9:
        registers |= {TTMP + 7: _fields(16, *cluster_id[1:]), TTMP + 8: wave << 25, TTMP + 9: cluster_id[0]}
    if translator.chip.has_clusters:
        last = [size - 1 for size in (*cluster, launch_parameter(steps, "cluster_size"))]
        registers[TTMP + 6] = _fields(4, *in_cluster, *last)
    lanes = ballot(thread < threads)
    registers |= {EXEC: lanes.word(0), EXEC + 1: lanes.word(1), state.SCC: steps.zero, state.RANK: rank}
    registers[state.VECTOR_ROW] = _fields(10, *_coordinates(thread, block)[: descriptor.workitem_dimensions])
    for row, value in registers.items():
        translator.write(row, value)
    set_mode(translator, steps.constant(translator.initial_mode), 0, 32)

    first = translator.index_at.get(kernel.address + descriptor.skipped_bytes)
    if first is None:
        steps.fail_if(steps.all, "wild jump", "no instruction starts where the kernel is entered")
    else:
        steps.do(control.jump, steps.all, steps.constant(first))
