"""Sorts on a GPU: a bitonic network over registers, lanes and waves."""

from __future__ import annotations

from typing import Any

from terrazzo.ir.nodes import Op
from terrazzo.lang.core.builder import current
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.sorting import exchange_lanes, kept_of, unrolled_steps
from terrazzo.lang.ops.tile_layouts import axis_bits
from terrazzo.lang.ops.vectors import concat, permute
from terrazzo.passes.gpu.fragments import Fragments, Registers, shuffle
from terrazzo.passes.gpu.lanes import permute_lanes
from terrazzo.passes.gpu.reductions import shared_position

# What a workgroup sends through shared memory at once.
_ROUND_BYTES = 16 << 10


def _from_partner(values: Any, mask: int) -> Any:
    """Trace the vector of the thread whose index differs in the bits `mask`."""
    target = current().target
    if mask < target.wave_size:
        return permute_lanes(values, lambda lane: lane ^ mask)
    count = _ROUND_BYTES // target.threads // values.dtype.itemsize
    return concat(*(shuffle(values[n : n + count], thread_id() ^ mask) for n in range(0, len(values), count)))


def expand_sort(op: Op, fragments: Fragments) -> list[Registers]:
    """The input's order does not matter, so the bits that are compared most are taken to be registers."""
    given, along = shared_position(op), axis_bits(op.operands[0].type.shape, op.attrs["axis"])
    keys, position = tuple(fragments.read(tile, given) for tile in op.operands), given.nearest_first(along)
    for bits in unrolled_steps(along, keys):
        in_values, in_threads = (
            [1 << weights.index(bit) for bit in bits if bit in weights]
            for weights in (position.values, position.threads)
        )
        if in_threads:
            partners = [lane ^ sum(in_values) for lane in range(len(keys[0]))]
            others = tuple(_from_partner(permute(each, partners), sum(in_threads)) for each in keys)
            keys = kept_of(keys, others, thread_id() & in_threads[-1] != 0)
        else:
            keys = exchange_lanes(keys, in_values)
    return [Registers([(position, each)]) for each in keys]
