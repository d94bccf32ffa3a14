"""Estimates the cycles of one pass of a kernel's main loop from its code alone, where no launch is given.

Each SIMD has one wave. Accesses are coalesced, hit the L2 cache, and have no bank conflicts.
"""

import re
from collections.abc import Sequence

import numpy as np

from terrazzo.targets.gpu.target import Occupancy
from terrazzo.verify.amd.emulator.native.state import ROW
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.costs import Unit, cost_of
from terrazzo.verify.amd.isa.instructions import Instruction
from terrazzo.verify.amd.timing.devices import device_of
from terrazzo.verify.amd.timing.listing import straight_listing
from terrazzo.verify.amd.timing.model import time_profile
from terrazzo.verify.amd.timing.native import pipeline, tracer
from terrazzo.verify.amd.timing.tracing import Profile, lds_cycles

_PASSES, _ENOUGH_INSTRUCTIONS = 8, 4000


def _main_loop(kernel: Kernel, instructions: Sequence[Instruction]) -> list[Instruction]:
    """The innermost loop with most matrix instructions, and then the shortest; or else the longest."""
    index_at = {each.address: index for index, each in enumerate(instructions)}
    spans = [
        (index_at[each.branch_target], index + 1)
        for index, each in enumerate(instructions)
        if each.branch_target in index_at and each.branch_target <= each.address
    ]
    matrices = np.cumsum([0, *(cost_of(each, kernel.chip).unit is Unit.MATRIX for each in instructions)])
    spans = [(start, end) for start, end in spans if matrices[end] > matrices[start]] or spans
    innermost, latest = [], -1
    for start, end in spans:  # They are in the order of their ends, so inner ones come first.
        innermost += [(start, end)] * (start > latest)
        latest = max(latest, start)

    def weight(span: tuple[int, int]) -> tuple[int, int]:
        products, length = int(matrices[span[1]] - matrices[span[0]]), span[1] - span[0]
        return products, -length if products else length

    start, end = max(innermost, key=weight, default=(0, 0))
    return [each for each in instructions[start:end] if each.opcode != "s_endpgm"]


def _lane_bytes(instruction: Instruction) -> int:
    width = re.search(r"dwordx(\d)|_b(64|96|128)", instruction.opcode)
    return 4 if not width else 4 * int(width[1]) if width[1] else int(width[2]) // 8


def _cycles(kernel: Kernel, body: list[Instruction], passes: int) -> float:
    ending = Instruction(0, (0,), "s_endpgm", "s_endpgm", "", (), {})
    listing, lanes = straight_listing(kernel, [*body * passes, ending]), kernel.descriptor.wave_size
    units, sizes = listing.code[:, pipeline.UNIT], np.array([*map(_lane_bytes, listing.instructions)])
    accessed = sizes[units >= Unit.MEMORY] * lanes
    accesses = np.zeros((pipeline.SIMDS, len(accessed) + 1, tracer.FIRST_LINE), np.int32)
    accesses[:, :-1, tracer.BYTES] = accessed
    accesses[:, :-1, tracer.REQUESTS] = accesses[:, :-1, tracer.MISSES] = accessed >> tracer.READ_BITS
    # Lanes side by side, and both addresses of an instruction that has two.
    samples = np.zeros((len(body), 2, ROW + 1), np.int32)
    for sample, each, unit, size in zip(samples, body, units, sizes, strict=False):
        if unit == Unit.LDS:
            sample[: 1 + bool(re.match(r"ds_(read|write|load_|store_)2", each.opcode))] = [
                *range(0, ROW * size, size),
                size,
            ]
    banked = lds_cycles(straight_listing(kernel, body), kernel, samples)
    one = np.ones(1)
    profile = Profile(
        device=device_of(kernel.chip),
        listing=listing,
        occupancy=Occupancy(1, 1, ""),
        workgroups=1,
        samples=np.zeros(1, np.int64),
        lengths=one,
        paths=np.zeros((pipeline.SIMDS, 1), np.int32),
        accesses=accesses,
        lds_cycles=np.append(np.tile(banked, passes), 0),
        sizes=one,
        unshared=one,
        unshared_across_dies=one,
        uses=one,
    )
    return time_profile(profile).typical.cycles


def loop_cycles(kernel: Kernel, instructions: Sequence[Instruction]) -> int | None:
    """The estimated cycles of a pass of the main loop, if the kernel has a loop."""
    if not (body := _main_loop(kernel, instructions)):
        return None
    passes = min(_PASSES, -(-_ENOUGH_INSTRUCTIONS // len(body)))
    return round((_cycles(kernel, body, 2 * passes) - _cycles(kernel, body, passes)) / passes)
