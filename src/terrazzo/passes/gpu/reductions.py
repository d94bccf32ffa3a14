"""Reductions on a GPU: within each thread, then across the lanes of a wave, then across waves.

Threads that end with the same element combine the same pairs, so they agree bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

from terrazzo.formats.dtypes import float32, int32, uint8
from terrazzo.ir.nodes import Op
from terrazzo.ir.types import pointer_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.sorting import flip_negatives
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import concat
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers, moved, synchronize
from terrazzo.passes.gpu.lanes import lane_bits, permute_lanes
from terrazzo.passes.gpu.placement import Placement
from terrazzo.passes.layout import LinearLayout, without_axis

# The lanes of a row of 16 exchange values at no cost. Those of different rows take several instructions.
_ROW_BITS = 4
# In this order, each exchange within a row is a swap in a quad, a rotation or a mirror.
_LANE_ORDER = (0, 1, 3, 2, 4, 5)
_SMALL_BYTES = 1 << 10


def shared_position(op: Op) -> LinearLayout:
    """Return the layout of the operands of a reduction, a scan or a sort. Those without one fit any."""
    layouts = (var.type.layout for var in (*op.operands, op.result))
    return LinearLayout.of(next(each for each in layouts if each is not None))


def _combine(name: str, a: Value, b: Value) -> Value:
    if name in ("min", "max") and a.dtype is float32 and current().function.fast_math:
        return _ignoring_nan(name, a, b)
    return emit(name, (a, b), a.type)


def _ignoring_nan(name: str, a: Value, b: Value) -> Value:
    return emit(f"{name}num", (a, b), a.type, quiet=True)


def _tree(step: Callable[[Any, Any], Any], parts: list[Any]) -> Any:
    """Combine neighbours in threes, since chips have instructions for the extreme or the sum of three."""
    while len(parts) > 1:
        parts = [reduce(step, parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return parts[0]


def _paired(position: LinearLayout, kept: Sequence[int]) -> LinearLayout:
    """Return the kept values, and their neighbours in registers, which packed instructions take at once."""
    return position._replace(values=tuple(dict.fromkeys([*position.values[:1], *kept])))


def _within_thread(
    name: str, read: Reader, position: LinearLayout, kept: list[int], fold: Callable[..., Any] = _tree
) -> Any:
    if name == "add" and (paired := _paired(position, kept)) != position:
        total = fold(partial(_combine, name), [read(each) for each in position.split(paired.values)])
        read, position = Registers([(paired, total)]), paired
    return fold(partial(_combine, name), [read(each) for each in position.split(kept)])


def _extreme_as_integer(name: str, read: Reader, position: LinearLayout, kept: list[int]) -> Any:
    """Find a thread's extreme on a chip whose min and max drop NaN, as an integer in which NaN wins."""
    extreme = _tree(partial(_ignoring_nan, name), [read(each) for each in position.split(kept)])
    # A sum of squares is NaN only if a term is, and takes half the instructions that comparisons would.
    paired = _paired(position, kept)
    parts = [read(each) for each in position.split(paired.values)]
    squares = Registers([(paired, reduce(lambda total, x: fma(x, x, total), parts[1:], parts[0] * parts[0]))])
    has_nan = reduce(or_, [(total := squares(each)) != total for each in paired.split(kept)])
    return where(has_nan, int32.max if name == "max" else int32.min, flip_negatives(extreme.bitcast(int32)))


def _wave_reduction(name: str, total: Value) -> Atom | None:
    atom = current().target.wave_reductions.get(name)
    return atom if atom and atom.result[0] is total.dtype else None


def _across_lanes(name: str, total: Any, bits: Sequence[int]) -> Any:
    """Reduce along these bits of the lane's index, leaving the result in every lane."""

    def pair(total: Any, bit: int, alike: int) -> Sequence[Any]:
        permuted, mask = partial(permute_lanes, total, alike=alike), 1 << bit
        if bit >= _ROW_BITS and current().target.swaps_rows:
            return permuted(lambda lane: lane & ~mask), permuted(lambda lane: lane | mask)
        return total, permuted(lambda lane: lane ^ mask)

    if len(bits) == lane_bits() and (atom := _wave_reduction(name, total)):
        return concat(*(atom(total[n : n + 1]) for n in range(len(total))))
    done = 0
    for bit in sorted(bits, key=_LANE_ORDER.index):
        total, done = _combine(name, *pair(total, bit, done)), done | 1 << bit
    return total


def unread_scratch(size: int) -> Value:
    """Allocate transient bytes that no thread still reads, with a barrier only if there is no other way.

    Small exchanges that follow each other take turns in two places, so each needs only its own barrier.
    """
    builder = current()
    ops = list(builder.function.body.walk())
    last = next((op for op in reversed(ops) if "transient" in op.attrs), None)
    start, is_unread = 0, False
    if last is not None and last in builder.block.ops and "start" in last.attrs:
        start = 0 if size <= last.attrs["start"] else -(-last.attrs["size"] // 16) * 16
        is_unread = start <= _SMALL_BYTES
    start *= is_unread
    memory = emit("alloc", (), pointer_type(uint8, "shared"), size=start + size, transient=True, start=start)
    if last is None:
        is_unread = not any(builder.block.ops[-1] in op.blocks[0].walk() for op in ops if op.name == "loop")
    if not is_unread:
        synchronize()
    return moved(memory, start)


def exchange(
    vectors: Sequence[Any], order: Sequence[int], writer: LinearLayout, reader: LinearLayout
) -> list[Registers]:
    """Move a vector of each of several tiles through shared memory, where their bits lie in `order`."""
    sizes = [-(-(each.dtype.itemsize << len(order)) // 16) * 16 for each in vectors]
    memory, placements = unread_scratch(sum(sizes)), []
    for number, each in enumerate(vectors):
        pointer = emit("bitcast", (moved(memory, sum(sizes[:number])),), pointer_type(each.dtype, "shared"))
        placements.append(Placement(pointer, order))
        placements[-1].write_all(writer, Registers([(writer, each)]))
    synchronize()
    return [Registers(each.read(reader)) for each in placements]


def _across_waves(name: str, total: Any, position: LinearLayout, reduced: list[int], lanes: list[int]) -> Any:
    """Reduce along the thread weights `reduced`. The lanes with the bits `lanes` share the second round."""
    kept = list(position.values)
    fitting = len(bits_of(max(1, current().target.vector_bytes // total.dtype.itemsize >> len(kept))))
    shared = dict(zip(lanes, reduced[fitting:], strict=False))
    own = [bit for bit in reduced if bit not in shared.values()]
    others = [bit for bit in position.threads if bit and bit not in reduced]
    threads = tuple(
        shared.get(bit, weight * (weight in others)) for bit, weight in enumerate(position.threads)
    )
    reader = LinearLayout(threads, (*kept, *own))
    (read,) = exchange([total], [*reader.values, *shared.values(), *others], position, reader)
    return _across_lanes(name, _within_thread(name, read, reader, kept), list(shared))


def expand_reduce(op: Op, fragments: Fragments, of_products: bool = False) -> list[Registers]:
    """Expand a reduction by a commutative operation. Products are summed in a chain, so that each fuses."""
    (tile,), name, axis = op.operands, op.attrs["combine"], op.attrs["axis"]
    position, reduced = LinearLayout.of(tile.type.layout), axis_bits(tile.type.shape, axis)
    kept = [bit for bit in position.values if bit not in reduced]
    keeps_nan = name in ("min", "max") and tile.type.dtype is float32 and not current().function.fast_math
    as_integer = keeps_nan and current().target.max_drops_nan
    is_chain = of_products and name == "add" and current().function.fast_math
    fold = _extreme_as_integer if as_integer else partial(_within_thread, fold=reduce if is_chain else _tree)
    total = fold(name, partial(fragments.read, tile), position, kept)

    spread = [bit for bit, weight in enumerate(position.threads) if weight in reduced]
    lanes = [bit for bit in spread if bit < lane_bits()]
    if lanes != spread and lanes[:_ROW_BITS] == list(range(_ROW_BITS)) and not _wave_reduction(name, total):
        del lanes[_ROW_BITS:]  # rows meet in shared memory too
    total = _across_lanes(name, total, lanes)
    if lanes != spread:
        threads = tuple(0 if bit in lanes else weight for bit, weight in enumerate(position.threads))
        left = [weight for weight in threads if weight in reduced]
        total = _across_waves(name, total, LinearLayout(threads, tuple(kept)), left, lanes)
    result = position._replace(values=tuple(kept)).mapped(without_axis(tile.type.shape, axis))
    return [Registers([(result, flip_negatives(total).bitcast(float32) if as_integer else total)])]
