"""Traces sample workgroups of a launch: their lengths, what the longest does, and what neighbours share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host.provider import target_named, use_target
from terrazzo.lang.hardware.banks import WORD_BYTES, Banks
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.target import GpuTarget, Occupancy
from terrazzo.verify.amd.emulator import machine
from terrazzo.verify.amd.emulator.dispatch import Shape, pack_arguments
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.translation import Translation, load_kernel
from terrazzo.verify.amd.isa.code_object import Kernel, Source
from terrazzo.verify.amd.timing.devices import Device, device_of
from terrazzo.verify.amd.timing.listing import Listing, listing_of
from terrazzo.verify.amd.timing.native import pipeline, tracer
from terrazzo.verify.amd.timing.slicing import plan_traces
from terrazzo.verify.emulation.launches import Buffer
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS, EmulationError

_FEW_SAMPLES, _MANY_SAMPLES = 8, 128  # The few decide whether workgroups differ in length.
_SAME_LENGTH = 0.95
_NEIGHBOURS, _FIRST_ACCESSES = 64, 64
_GOLDEN = (5**0.5 - 1) / 2

_plans_of = functools.lru_cache(maxsize=32)(plan_traces)


@dataclass(frozen=True, eq=False)
class Profile:
    """All that the model needs to know of one launch. None of it depends on the fitted constants."""

    device: Device
    listing: Listing
    occupancy: Occupancy
    workgroups: int
    samples: np.ndarray  # Of the workgroups' numbers, in order.
    lengths: np.ndarray  # The instructions that each executes, as a share of the longest's.
    # Of the longest: for each wave, where its branches went and its accesses; LDS cycles by instruction.
    paths: np.ndarray
    accesses: np.ndarray
    lds_cycles: np.ndarray
    # For each buffer: its bytes; the share of a workgroup's lines that no neighbour fetches first, on its die
    # and on any; and how the samples use it.
    sizes: np.ndarray
    unshared: np.ndarray
    unshared_across_dies: np.ndarray
    uses: np.ndarray

    @property
    def strays(self) -> bool:
        """Whether a sample reached the last "buffer", which stands for all memory outside the others."""
        return bool(self.uses[-1])


class _Trace(NamedTuple):
    records: np.ndarray
    paths: np.ndarray
    accesses: np.ndarray
    lds_samples: np.ndarray


class _Tracer:
    def __init__(self, program: Translation, shape: Shape, kernarg: bytes, buffers: Sequence[Buffer]) -> None:
        self.program, self.shape, self.plans = program, shape, _plans_of(program)
        self.launch = machine.Dispatch(program, shape, kernarg, buffers)
        self.lanes = program.kernel.descriptor.wave_size
        self.waves = shape.waves(program.kernel)
        bounds = [(each.address, each.address + each.size, 0) for each in self.launch.buffers]
        self.regions = np.array([*bounds, (0, 1 << 62, 0)], np.int64)
        constants, first = program.constants, program.first_constant
        self.files = np.zeros((self.waves, first + len(constants), state.ROW), np.uint32)
        self.files[:, first:] = constants
        self.files[:, state.IMAGE : state.CLUSTER_SIZE + 1] = self.launch.parameters
        self.lines = np.zeros((1 << tracer.REMEMBERED_BITS, tracer.LINE_WORDS), np.int64)
        self.lds_samples = np.zeros((len(program.listing), 2, state.ROW + 1), np.int32)

    def trace(
        self,
        group: int,
        plan: np.ndarray,
        waves: int,
        branches: int = 0,
        accesses: int = 0,
        most: int = 1 << 62,
    ) -> _Trace:
        """Runs a workgroup's first `waves` waves, and keeps so many branches and accesses of each."""
        program, shape, files = self.program, self.shape, self.files[:waves]
        cluster, rank = divmod(int(group), math.prod(shape.cluster))
        files[:, : state.SCALAR_ROWS], files[:, state.CLUSTER_NUMBER] = 0, cluster
        files[:, state.WAVE_NUMBER] = rank * self.waves + np.arange(waves)[:, None]
        private = np.zeros(
            tracer.ZERO_BYTES + shape.lds_bytes + waves * self.lanes * shape.scratch_bytes, np.uint8
        )
        status = np.zeros(tracer.STATUS_WORDS, np.int64)
        found = _Trace(
            np.zeros((waves, tracer.WAVE_WORDS), np.int64),
            np.zeros((waves, branches), np.int32),
            np.zeros((waves, accesses, tracer.ACCESS_WORDS), np.int32),
            self.lds_samples,
        )
        try:
            with use_target(None):
                tracer.run[1](
                    plan,
                    program.steps,
                    program.tables,
                    self.regions,
                    status,
                    files=files.reshape(waves, -1),
                    places=np.zeros(state.ROW, np.int64),
                    access=np.zeros(tracer.ACCESS_WORDS, np.int64),
                    lines=self.lines,
                    **found._asdict(),
                    private=private,
                    private_address=private.ctypes.data,
                    lds_bytes=shape.lds_bytes,
                    scratch_bytes=shape.scratch_bytes,
                    lanes=self.lanes,
                    first_constant=program.first_constant,
                    most_accesses=most,
                    max_instructions=MAX_INSTRUCTIONS,
                )
        except AssertionError:
            raise self._fault(group, status, found.records) from None
        return found

    def _fault(self, group: int, status: np.ndarray, records: np.ndarray) -> EmulationError:
        instruction = self.program.listing[records[status[rows.FAULT_WAVE], rows.PC]]
        endless = "endless loop", f"it has not ended after {MAX_INSTRUCTIONS:,} instructions"
        kind, message = self.program.checks.get(int(status[rows.FAULT]), endless)
        where = f"workgroup {group} of {self.program.kernel.name} at {instruction.address:#x}"
        text = f"cannot trace {where} ({instruction.text}): {message.format(int(status[rows.DETAIL]))}"
        return EmulationError(text, kind, instruction.address, instruction.text)

    def lengths(self, groups: np.ndarray) -> np.ndarray:
        traces = (self.trace(group, self.plans.path, self.waves) for group in groups)
        return np.array([each.records[:, tracer.EXECUTED].sum() for each in traces], float)

    def in_full(self, group: int) -> _Trace:
        found = self.trace(group, self.plans.path, self.waves)
        while True:  # The path alone gives the sizes, but for a turn more or less of a polling loop.
            branches, accesses = found.records[:, [tracer.BRANCHES, tracer.ACCESSES]].max(axis=0)
            if branches < found.paths.shape[1] and accesses < found.accesses.shape[1]:
                return found
            self.lines[:] = self.lds_samples[:] = 0
            found = self.trace(group, self.plans.addresses, self.waves, branches + 8, accesses + 8)

    def unshared(self, groups: range) -> np.ndarray:
        """For each buffer, the share of these workgroups' first lines that are distinct."""
        waves, keys = self.waves if self.plans.waves_talk else 1, []
        for group in groups:
            found = self.trace(
                group, self.plans.addresses, waves, 0, _FIRST_ACCESSES, _FIRST_ACCESSES
            ).accesses
            found = found[found[..., tracer.BYTES] > 0].astype(np.int64)
            keys.append(np.unique(found[:, tracer.BUFFER] << 32 | found[:, tracer.FIRST_LINE] & 0xFFFFFFFF))
        every = np.concatenate(keys)
        distinct, total = (
            np.bincount(each >> 32, minlength=len(self.regions)) for each in (np.unique(every), every)
        )
        return np.where(total > 0, distinct / np.maximum(total, 1), 1.0)


def _spread(count: int, samples: int) -> np.ndarray:
    """Workgroups from all over the grid, with both ends. They are uneven, so as not to follow a period."""
    if count <= samples:
        return np.arange(count)
    at = np.arange(samples)
    return np.unique([0, count - 1, *((at + at * _GOLDEN % 1) * count / samples).astype(np.int64)])


@functools.lru_cache(maxsize=1 << 14)
def _bank_cycles(banks: Banks, lanes: int, sample: bytes, is_write: bool) -> int:
    *addresses, size = np.frombuffer(sample, np.int32).tolist()
    active = {lane: address for lane, address in enumerate(addresses[:lanes]) if address >= 0}
    words = -(-size // WORD_BYTES)
    phases = -(-lanes // len(banks.first_phase(size, is_write)))
    # A write is also limited by the bus that brings its address and data, 32 words a cycle.
    return max(phases + banks.conflicts(active, size, is_write), is_write * (words + 1) * lanes // 32)


def lds_cycles(listing: Listing, kernel: Kernel, samples: np.ndarray) -> np.ndarray:
    """The cycles for which each instruction keeps LDS, by the addresses of its first run."""
    banks, lanes = target_named(kernel.chip).banks, kernel.descriptor.wave_size
    assert banks
    cycles = np.zeros(len(samples), np.int32)
    for pc, part in zip(*np.nonzero(samples[..., state.ROW]), strict=True):
        is_write = bool(listing.writes_lds[pc])
        cycles[pc] += _bank_cycles(banks, lanes, samples[pc, part].tobytes(), is_write)
    # Those with no addresses, such as permutes, still cross it.
    is_lds = listing.code[:, pipeline.QUEUE] == pipeline.SHARED
    return np.where(is_lds, np.maximum(cycles, lanes // 32), cycles)


def profile_launch(
    program: Translation, shape: Shape, kernarg: bytes, buffers: Sequence[Buffer], device: Device
) -> Profile:
    target, descriptor = target_named(device.chip), program.kernel.descriptor
    assert isinstance(target, GpuTarget)
    resources = Resources(descriptor.vgprs + descriptor.agprs, scalar_registers=descriptor.sgprs)
    occupancy = target.occupancy(math.prod(shape.block), resources, shape.lds_bytes)
    if not occupancy.workgroups_per_unit:
        name = program.kernel.name
        raise ValueError(
            f"block is {shape.block}, but a compute unit lacks the {occupancy.limited_by} for {name}"
        )
    if not (count := math.prod(shape.grid)):
        raise ValueError(f"grid is {shape.grid}; it should have a workgroup")
    tracing, listing = _Tracer(program, shape, kernarg, buffers), listing_of(program)

    samples = _spread(count, _FEW_SAMPLES)
    lengths = tracing.lengths(samples)
    if lengths.min() < _SAME_LENGTH * lengths.max():
        samples = _spread(count, _MANY_SAMPLES)
        lengths = tracing.lengths(samples)
    longest = int(samples[np.argmax(lengths >= _SAME_LENGTH * lengths.max())])
    trace = tracing.in_full(longest)
    banked = lds_cycles(listing, program.kernel, trace.lds_samples)

    slots = occupancy.workgroups_per_unit * device.compute_units
    first = longest // slots * slots
    beside = range(first + (longest - first) % device.dies, min(first + slots, count), device.dies)
    unshared = tracing.unshared(beside[:_NEIGHBOURS])
    across = tracing.unshared(range(first, min(first + slots, count))[:_NEIGHBOURS])
    sizes = np.array([*(each.size for each in tracing.launch.buffers), math.inf])
    accesses = np.ascontiguousarray(trace.accesses[..., : tracer.FIRST_LINE])
    return Profile(
        device,
        listing,
        occupancy,
        count,
        samples,
        lengths / lengths[samples == longest],
        trace.paths,
        accesses,
        banked,
        sizes,
        unshared,
        np.minimum(unshared, across),
        tracing.regions[:, tracer.USES],
    )


def profile_code_object(
    path: Source,
    kernel_name: str | None,
    grid: Any,
    block: Any,
    args: Any,
    dynamic_lds: int = 0,
    buffers: Any = (),
    cluster: Any = None,
    chip: str | None = None,
    compute_units: int | None = None,
) -> Profile:
    """`profile_launch`, from the arguments of `tz.verify.estimate`."""
    program = load_kernel(path, kernel_name, chip)
    shape = Shape.of(program.kernel, grid, block, cluster, dynamic_lds)
    packed, device = (
        pack_arguments(program.kernel, args, buffers),
        device_of(program.kernel.chip, compute_units),
    )
    return profile_launch(program, shape, packed.data, packed.buffers, device)
