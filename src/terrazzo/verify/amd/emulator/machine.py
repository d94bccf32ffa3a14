"""Runs a translated kernel. A `Machine` holds one cluster at a time; a launch may need several at once."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from terrazzo.runtime.devices import Launch
from terrazzo.verify.amd.emulator.breakpoints import NO_STOP, stop_record, wave_state
from terrazzo.verify.amd.emulator.dispatch import Shape, kernarg_segment
from terrazzo.verify.amd.emulator.faults import collected_faults, describe_fault
from terrazzo.verify.amd.emulator.loader import load
from terrazzo.verify.amd.emulator.native import interpreter, products, state
from terrazzo.verify.amd.emulator.translation import Translation, load_binary
from terrazzo.verify.emulation.launches import Buffer, Options, Resident, run_grid
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.outcomes import EmulationError, Run
from terrazzo.verify.emulation.stops import Breakpoint

# Instructions that a wave runs before it gives way. While races are faults, no order changes a result, and
# long turns are quicker. Otherwise the waves keep nearly in step, as on a chip: racy kernels rely on that.
_LONG_TURN, _SHORT_TURN = 4096, 4


class Dispatch:
    """The state that the machines of one launch share: kernarg, dispatch packet and memory regions."""

    def __init__(self, program: Translation, shape: Shape, kernarg: bytes, buffers: Sequence[Buffer]) -> None:
        self.program, self.shape = program, shape
        self.kernarg = kernarg_segment(program.kernel, kernarg, shape)
        self.packet = shape.packet(self.kernarg.ctypes.data)
        self.image, segments = load(program.code_object)
        own = Buffer.of("the kernarg segment", self.kernarg), Buffer.of("the dispatch packet", self.packet)
        self.buffers = [*buffers, *own, *segments]
        bounds = [(each.address, each.address + each.size, each.writable) for each in self.buffers]
        self.regions = np.array(bounds, np.int64)
        self.clusters = np.array([0, math.prod(shape.clusters)], np.int64)
        self.notes = np.zeros((len(program.listing), len(state.SURVIVABLE), state.NOTE_WORDS), np.int64)
        self.strays = np.zeros((state.ROW, state.MAX_ACCESS_BYTES), np.uint8)
        # The rows from IMAGE to CLUSTER_SIZE of every wave's registers.
        addresses = [array.ctypes.data for array in (self.image, self.kernarg, self.packet)]
        words = [address >> shift for address in addresses for shift in (0, 32)]
        words += [*shape.clusters, *shape.cluster, *shape.block, math.prod(shape.cluster)]
        self.parameters = np.array([[word & 0xFFFFFFFF] for word in words], np.uint32)


class _Stopped(Exception):
    """A wave of the machine in `args` has reached the breakpoint."""


class _Machine(Resident):
    def __init__(self, launch: Dispatch, options: Options, collects: bool, stop: np.ndarray) -> None:
        self.launch, self.options, self.collects, self.stop = launch, options, collects, stop
        program, shape = launch.program, launch.shape
        self.lanes, groups = program.kernel.descriptor.wave_size, math.prod(shape.cluster)
        self.group_waves = shape.waves(program.kernel)
        waves, streams = groups * self.group_waves, self.group_waves * state.QUEUES
        files = np.zeros((waves, program.first_constant + len(program.constants), state.ROW), np.uint32)
        files[:, program.first_constant :] = program.constants
        files[:, state.IMAGE : state.CLUSTER_SIZE + 1] = launch.parameters
        planes = 1 + state.WRITE * self.group_waves if options.races else 0
        self.arrays: dict[str, np.ndarray] = {
            "status": np.zeros(state.STATUS_WORDS, np.int64),
            "records": np.zeros((waves, state.WAVE_WORDS), np.int64),
            "files": files.reshape(waves, -1),
            "pending": np.zeros((waves, 2 * program.first_constant), np.int64),
            "clocks": np.zeros((waves, streams), np.int64),
            "barriers": np.zeros((groups, 2, state.BARRIER_WORDS + 2 * streams), np.int64),
            "lds": np.zeros((groups, shape.lds_bytes), np.uint8),
            "shadow": np.zeros((groups, planes, shape.lds_bytes), np.int64),
            "scratch": np.full((waves, self.lanes, shape.scratch_bytes), 0xFF, np.uint8),
            "places": np.zeros(state.ROW, np.int64),
            "matrices": np.zeros(products.MATRIX_WORDS, np.float64),
        }
        self.status = self.arrays["status"]
        self.nbytes = sum(array.nbytes for array in self.arrays.values())

    def run(self, fuel: int) -> None:
        launch, program, arrays = self.launch, self.launch.program, self.arrays
        try:
            interpreter.run[1](
                program.instructions,
                program.steps,
                program.uses,
                program.tables,
                launch.regions,
                launch.clusters,
                **arrays,
                notes=launch.notes,
                stop=self.stop,
                host=launch.packet,
                host_address=launch.packet.ctypes.data,
                lds_address=arrays["lds"].ctypes.data,
                scratch_address=arrays["scratch"].ctypes.data,
                strays_address=launch.strays.ctypes.data,
                lanes=self.lanes,
                vector_rows=program.kernel.descriptor.vgprs + program.kernel.descriptor.agprs,
                group_waves=self.group_waves,
                checks_races=self.options.races,
                collects=self.collects,
                turn=_LONG_TURN if self.options.races and not self.collects else _SHORT_TURN,
                max_instructions=self.options.max_instructions,
                fuel=fuel,
            )
        except AssertionError:
            if not self.status[rows.FAULT]:
                raise
            if self.status[rows.FAULT] == state.STOPPED:
                raise _Stopped(self) from None
            raise describe_fault(program, launch.shape, launch.buffers, arrays, launch.notes) from None


def run(
    program: Translation,
    shape: Shape,
    kernarg: bytes,
    buffers: Sequence[Buffer],
    options: Options,
    collects: bool = False,
    stop_at: Breakpoint | int | None = None,
) -> Run:
    """Runs the grid. If it `collects`, it goes on past the faults that it can, and lists them."""
    launch, kernel = Dispatch(program, shape, kernarg, buffers), program.kernel
    stop = np.array(NO_STOP if stop_at is None else stop_record(program, shape, stop_at), np.int64)
    machines: list[_Machine] = []

    def new_machine() -> _Machine:
        machines.append(_Machine(launch, options, collects, stop))
        return machines[-1]

    try:
        result = Run(kernel.chip, kernel.name, run_grid(new_machine, launch.clusters))
    except _Stopped as stopped:
        result = Run(kernel.chip, kernel.name, sum(machine.executed for machine in machines))
        result.stopped = wave_state(program, shape, stopped.args[0].arrays)
    except EmulationError as error:
        if collects:  # One of them may be the cause.
            error.faults = collected_faults(program, shape, launch.buffers, launch.notes)
        raise
    if collects:
        result.faults = collected_faults(program, shape, launch.buffers, launch.notes)
    return result


def unpack_launch(launch: Launch) -> tuple[Translation, Shape, bytes]:
    """The code, shape and kernarg bytes of a launch of one of Terrazzo's own kernels."""
    kernel, binary = launch.kernel, launch.kernel.binary
    program = load_binary(binary.code, binary.symbol)
    shape = Shape.of(program.kernel, launch.grid, kernel.threads, kernel.cluster, binary.dynamic_shared_bytes)
    return program, shape, struct.pack(f"<{len(launch.slots)}Q", *launch.slots)


def run_launch(launch: Launch, buffers: list[Buffer], options: Options) -> int:
    return run(*unpack_launch(launch), buffers, options).instructions
