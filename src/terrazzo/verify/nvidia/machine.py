"""Runs a translated kernel. A machine holds one cluster at a time; a launch may need several at once."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from terrazzo.host.abi import TensorMapSlots
from terrazzo.runtime.devices import Launch
from terrazzo.verify.emulation.launches import (
    MAX_RESIDENT,
    Buffer,
    Options,
    Resident,
    aligned,
    aligned_zeros,
    run_grid,
)
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.nvidia import tensor_maps
from terrazzo.verify.nvidia.dispatch import Shape, load_image, parameter_sizes
from terrazzo.verify.nvidia.faults import describe_fault
from terrazzo.verify.nvidia.native import interpreter, matrix, panels, state
from terrazzo.verify.nvidia.native.state import GRANULE, LANES
from terrazzo.verify.nvidia.translation import Translation, load_kernel

MAX_CELLS = 1 << 27
_CELLS_PER_GRANULE, _MAX_PUBLISHERS = 128, 4096


def _regions(buffers: Sequence[Buffer], races: bool) -> tuple[np.ndarray, int]:
    """The table of regions, and the number of granules tracked. Buffers that overlap share theirs."""
    regions = np.array([(each.address, each.address + each.size, each.writable, 0, 0) for each in buffers])
    spans: list[tuple[int, int, list[int]]] = []
    for number in np.argsort(regions[:, 0]).tolist():
        first, end, members = buffers[number].address // GRANULE, regions[number, 1] // GRANULE + 1, [number]
        if spans and first < spans[-1][1]:
            first, earlier_end, earlier = spans.pop()
            end, members = max(end, earlier_end), earlier + members
        spans.append((first, end, members))
    granules = 0
    for first, end, members in spans:
        if races and any(buffers[number].writable for number in members):
            regions[members, state.FIRST_GRANULE :] = granules - first, 1
            granules += end - first
    return regions, int(granules)


class _Launch:
    """The state that the machines of one launch share."""

    def __init__(
        self,
        program: Translation,
        shape: Shape,
        values: Sequence[bytes],
        buffers: Sequence[Buffer],
        races: bool,
    ) -> None:
        self.program, self.shape = program, shape
        self.image, variables = load_image(program, values)
        self.buffers, self.ctas = [*buffers, *variables], math.prod(shape.cluster)
        self.shared_end = program.dynamic_shared_offset + shape.dynamic_shared
        self.shared_bytes = (
            self.shared_end + -self.shared_end % 1024 + state.TENSOR_BYTES * program.has_tensor_memory
        )
        self.streams = state.FIRST_STREAM + self.ctas * (shape.cta_warps * state.QUEUES + state.SPARE_STREAMS)
        self.streams *= state.VIEWS
        regions, granules = _regions(self.buffers, races)
        clusters, shared_granules = math.prod(shape.clusters), self.ctas * self.shared_bytes // GRANULE
        self.shared_granules = itertools.count(granules, shared_granules)  # Where each machine's start.
        granules += shared_granules * min(clusters + 1, MAX_RESIDENT)
        # These are large, but only the pages that are used ever exist.
        cells = min(max(granules * _CELLS_PER_GRANULE, 1 << 20), MAX_CELLS) if races else 2
        publishers = min(2 << clusters.bit_length(), _MAX_PUBLISHERS)
        self.arrays = program.arrays | {
            "memory": self.image,
            "regions": regions,
            "clusters": np.array([0, clusters], np.int64),
            "heads": np.zeros(granules, np.int32),
            "noted_lanes": np.empty(granules * GRANULE, np.uint8),
            "cells": aligned_zeros(cells * state.CELL_WORDS * 4).view(np.int32).reshape(cells, -1),
            "pool": np.zeros(state.POOL_WORDS, np.int64),
            "published": np.zeros((publishers, self.streams), np.int32),
        }
        address = self.image.ctypes.data
        words = address & 0xFFFFFFFF, address >> 32, *shape.clusters, *shape.cluster, *shape.block
        self.parameters = np.array([*words, shape.dynamic_shared], np.uint32)[:, None]


class _Machine(Resident):
    def __init__(self, launch: _Launch, options: Options) -> None:
        self.launch, program, ctas, streams = launch, launch.program, launch.ctas, launch.streams
        warps, local_bytes = ctas * launch.shape.cta_warps, program.local_bytes + -program.local_bytes % 16
        # What is left empty here, the native loop sets before it reads. Rows start on cache lines.
        files = aligned(np.empty, 4 * warps * program.rows * LANES).view(np.uint32).reshape(warps, -1, LANES)
        files[:, : state.FIRST_TEMPORARY], slots = 0, ctas * state.SPARE_STREAMS
        files[:, state.IMAGE : state.DYNAMIC_SHARED_BYTES + 1] = launch.parameters
        own: dict[str, np.ndarray] = {
            "status": np.zeros(state.STATUS_WORDS, np.int64),
            "records": np.zeros((warps, state.WARP_WORDS), np.int64),
            "files": files.reshape(warps, -1),
            "pending": np.zeros((warps, program.rows if program.has_late_rows else 2), np.int64),
            "clocks": np.zeros((warps, streams), np.int32),
            "released": np.zeros(streams, np.int32),
            "barriers": np.zeros((ctas, state.BARRIERS, state.BARRIER_WORDS), np.int64),
            "barrier_clocks": np.zeros((ctas, state.BARRIERS, streams), np.int32),
            "cluster_clocks": np.zeros((2, streams), np.int32),
            "ctas": np.zeros((ctas, state.CTA_WORDS), np.int64),
            "visits": np.zeros((ctas, warps), np.int64),
            "mbarriers": np.zeros((slots, state.MBARRIER_WORDS), np.int64),
            "mbarrier_clocks": np.empty((slots, 2, streams), np.int32),
            "waits": np.zeros((slots, warps, state.WAIT_WORDS), np.int64),
            "shared": aligned(np.empty, ctas * launch.shared_bytes, 1024).reshape(ctas, -1),
            "local": np.full((warps * LANES, local_bytes or 16), 0xFF, np.uint8),
            "saved": np.empty(state.MAX_OUTPUTS * LANES, np.uint32),
            "places": np.zeros(LANES, np.int64),
            "granules": np.zeros(LANES, np.int64),
            "chunks": np.zeros(LANES * state.BLOCK_CHUNKS, np.int32),
            "transitions": np.zeros((LANES * state.BLOCK_CHUNKS, state.TRANSITION_WORDS), np.int64),
            "recent": np.zeros(1 << state.TRANSITION_BITS, np.int64),
            "matrices": aligned(np.empty, 8 * matrix.MATRIX_WORDS).view(np.float64),
            "panels": aligned(np.empty, 4 * panels.WORDS).view(np.int32),
        }
        self.status, self.nbytes = own["status"], sum(array.nbytes for array in own.values())
        self.arrays, origin = launch.arrays | own, launch.image.ctypes.data
        self.facts = state.Facts(
            lanes=LANES,
            threads=math.prod(launch.shape.block),
            cta_warps=launch.shape.cta_warps,
            origin=origin,
            shared_place=own["shared"].ctypes.data - origin,
            shared_end=launch.shared_end,
            shared_granule=next(launch.shared_granules),
            local_place=own["local"].ctypes.data - origin,
            checks_races=options.races,
            max_instructions=options.max_instructions,
        )

    def run(self, fuel: int) -> None:
        launch = self.launch
        try:
            interpreter.run[1](state.Machine(**self.arrays), self.facts, fuel)  # type: ignore[arg-type]
        except AssertionError:
            if not self.status[rows.FAULT]:
                raise
            raise describe_fault(launch.program, launch.shape, launch.buffers, self.arrays) from None


def run(
    program: Translation, shape: Shape, values: Sequence[bytes], buffers: Sequence[Buffer], options: Options
) -> int:
    """Runs the grid, and gives the number of instructions that its warps executed."""
    launch = _Launch(program, shape, values, buffers, options.races)
    executed = run_grid(lambda: _Machine(launch, options), launch.arrays["clusters"])
    return executed - math.prod(shape.grid) * shape.cta_warps  # Each warp's jump to the kernel's entry.


def run_launch(launch: Launch, buffers: list[Buffer], options: Options) -> int:
    kernel, binary = launch.kernel, launch.kernel.binary
    program = load_kernel(binary.assembly, binary.symbol)
    shape = Shape.of(program, launch.grid, kernel.threads, kernel.cluster, binary.dynamic_shared_bytes)
    slots, maps = TensorMapSlots.split(launch.slots[:-1], kernel.tensor_maps)
    values = [slot.to_bytes(8, "little") for slot in slots]
    values += [tensor_maps.encode_slots(TensorMapSlots.of(each)) for each in maps]
    values += [launch.slots[-1].to_bytes(8, "little")]  # The error record's address.
    values = [value[:size] for value, size in zip(values, parameter_sizes(program.kernel), strict=True)]
    return run(program, shape, values, buffers, options)
