"""A reduction: within each thread, then across the lanes of a wave, then across waves."""

from functools import partial
from typing import Any

from terrazzo.ir.nodes import Op
from terrazzo.lang.core.builder import current
from terrazzo.lang.ops.grid import lane_id, wave_shuffle
from terrazzo.lang.ops.reductions import combine
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.passes.gpu.exchange import Placement, scratch, synchronize
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers
from terrazzo.passes.gpu.positions import Position, without_axis


def _fold(name: str, read: Reader, position: Position, kept: list[int]) -> Any:
    parts = [read(each) for each in position.split(kept)]
    while len(parts) > 1:
        parts = [combine(name, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def expand_reduce(op: Op, fragments: Fragments) -> Registers:
    """Threads that end with the same element combine its parts in one order, so they agree in every bit."""
    (tile,), name, axis = op.operands, op.attrs["combine"], op.attrs["axis"]
    position, reduced = Position.of(tile.type.layout), axis_bits(tile.type.shape, axis)
    kept = [bit for bit in position.values if bit not in reduced]
    total = _fold(name, partial(fragments.read, tile), position, kept)

    lane_bits = len(bits_of(current().target.wave_size))
    for bit, weight in enumerate(position.threads[:lane_bits]):
        if weight in reduced:
            total = combine(name, total, wave_shuffle(total, lane_id() ^ (1 << bit)))

    between_waves = [weight for weight in position.threads[lane_bits:] if weight in reduced]
    if between_waves:
        remaining = [bit for bit in position.threads if bit and bit not in reduced]
        order = kept + between_waves + remaining
        partials = Position(tuple(bit if bit in order else 0 for bit in position.threads), tuple(kept))
        everyones = Position(
            tuple(bit if bit in remaining else 0 for bit in position.threads), (*kept, *between_waves)
        )
        placement = Placement(scratch(1 << len(order), tile.type.dtype), order)
        synchronize()
        placement.write(partials, Registers([(partials, total)]))
        synchronize()
        total = _fold(name, Registers(placement.read(everyones)), everyones, kept)
    result = position._replace(values=tuple(kept)).mapped(without_axis(tile.type.shape, axis))
    return Registers([(result, total)])
