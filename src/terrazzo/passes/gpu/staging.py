"""Expands the operations on a pipelined tile's buffer in shared memory: its copy or write, and its reads."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from terrazzo.formats.dtypes import int32, uint32, uint64
from terrazzo.ir.nodes import Op
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import cast
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.ops.maths import minimum
from terrazzo.lang.ops.pipeline import PADDINGS, Stage
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, mode_of
from terrazzo.lang.ops.views import byte_view
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers
from terrazzo.passes.gpu.global_access import GlobalAccess
from terrazzo.passes.gpu.placement import Arrangement, Placement, Traffic, xor_of
from terrazzo.passes.layout import LinearLayout
from terrazzo.passes.pipelining.copies import Source, start_copy
from terrazzo.passes.rewriting import AccessOperands

_CACHE_LINE_BYTES = 128


def readers_of(ops: list[Op]) -> defaultdict[int, list[Op]]:
    """Group the `stage_read` operations by their buffer."""
    readers = defaultdict(list)
    for op in ops:
        if op.name == "stage_read":
            readers[op.attrs["buffer"]].append(op)
    return readers


def transposing(
    coalesced: LinearLayout, along: list[int], reader: LinearLayout, itemsize: int
) -> LinearLayout:
    """Adapt a load's layout to a reader whose vectors lie across the bits `along` which memory is contiguous.

    Each thread then loads a small block, which it transposes in registers, so that it writes vectors too.
    """
    run = [bit for bit in coalesced.values if bit in along][: len(bits_of(CHUNK_BYTES // itemsize))]
    across = [bit for bit in reader.values if bit not in along][: len(bits_of(CHUNK_BYTES // itemsize))]
    if not run or not across or across[0] != reader.values[0] or not all(coalesced.threads):
        return coalesced
    block = across[: len(coalesced.values) - len(run)]
    line = along[: len(bits_of(_CACHE_LINE_BYTES // itemsize))]
    order = dict.fromkeys([*line, *across, *coalesced.threads, *coalesced.values])
    rest, count = [bit for bit in order if bit not in run + block], len(coalesced.threads)
    return LinearLayout(tuple(rest[:count]), (*run, *block, *rest[count:]))


class Stages:
    """The buffers of one kernel. Each is arranged for its readers when it is first written."""

    def __init__(self, ops: list[Op], fragments: Fragments, known: KnownValues) -> None:
        self.fragments, self.known, self.readers = fragments, known, readers_of(ops)
        self.arrangements: dict[int, Arrangement] = {}

    def _traffic(self, op: Op, *writers: LinearLayout) -> Traffic:
        layouts = dict.fromkeys(each.result.type.layout for each in self.readers[op.attrs["buffer"]])
        return Traffic(op.operands[0].type.dtype, writers, [LinearLayout.of(each) for each in layouts])

    def write(self, op: Op) -> None:
        pointer, tile = op.operands
        held = LinearLayout.of(tile.type.layout)
        arrangement = op.attrs.get("arrangement") or self._traffic(op, held).arranged(bits_of(tile.type.size))
        self.arrangements[op.attrs["buffer"]] = arrangement
        Placement(Value(pointer), arrangement).write(held, partial(self.fragments.read, tile))

    def gather(self, op: Op, load: Op) -> None:
        """Write a tile that no thread loads: each chunk is copied from where `load` would find it."""
        held, type = LinearLayout.of(load.result.type.layout), load.result.type
        access = GlobalAccess(load, held, self.fragments, self.known, CHUNK_BYTES // type.dtype.itemsize)
        assert access.type.size * type.dtype.itemsize == CHUNK_BYTES
        arrangement = op.attrs.get("arrangement") or self._traffic(op, held).around(
            access.run_bits, bits_of(type.size)
        )
        self.arrangements[op.attrs["buffer"]], locate = arrangement, access.locator()
        for run, place in Placement(Value(op.operands[0]), arrangement).runs(held):
            source, is_inside = locate(run)
            op.attrs["atom"](byte_view(place), byte_view(source), 0, where(is_inside, CHUNK_BYTES, 0))

    def reader(self, op: Op) -> Reader:
        placement = Placement(Value(op.operands[0]), self.arrangements[op.attrs["buffer"]])
        return lambda position: Registers(placement.read(position))(position)

    def _arrange_copy(self, op: Op) -> tuple[Arrangement, Stage]:
        """Pad a copied tile. Unlike a swizzle, that leaves each reader one address to move between stages."""
        shape, along, itemsize = op.attrs["shape"], op.attrs["along"], op.operands[0].type.dtype.itemsize
        columns, rows = axis_bits(shape, along), axis_bits(shape, 1 - along)
        traffic, height, width = self._traffic(op), shape[1 - along], shape[along] * itemsize
        in_source, within = Arrangement.in_order(columns + rows), bits_of(itemsize)
        if given := op.attrs.get("arrangement"):  # a swizzle is its own inverse
            bits = sorted(given.places, key=given.places.get)
            unswizzled = Arrangement({1 << n: in_source.places[bit] for n, bit in enumerate(bits)})
            chunks = [unswizzled.offset(each) * itemsize for each in given.weights(bits)]
            return given, Stage(height, width, source_of=partial(xor_of, [*within, *chunks]))
        if op.attrs["atom"].kind == "tile":

            def padded(padding: int) -> Arrangement:
                places = bits_of(shape[along]) + bits_of(height, (width + padding) // itemsize)
                return Arrangement(dict(zip(columns + rows, places, strict=True)))

            padding = min(PADDINGS, key=lambda each: traffic.lost_cycles(padded(each)))
            return padded(padding), Stage(height, width, padding)
        line = columns[: len(bits_of(_CACHE_LINE_BYTES // itemsize))]
        block = current().target.wave_size * CHUNK_BYTES // itemsize
        arrangement = traffic.padded(line, columns + rows, block, op.attrs["size"] // itemsize)
        sources, places = (
            mode_of([*within, *(each * itemsize for each in to.weights(list(arrangement.places)))])
            for to in (in_source, arrangement)
        )
        return arrangement, Stage(height, width, source_of=sources, place_of=places)

    def copy(self, op: Op) -> None:
        """Copy a tile of a near view, which is aligned and does not straddle the view's start."""
        self.arrangements[op.attrs["buffer"]], stage = self._arrange_copy(op)
        (buffer, *axes, _), atom, along = AccessOperands.of(op), op.attrs["atom"], op.attrs["along"]
        starts, extents, strides = ([self.known.value(each[n]) for n in (1 - along, along)] for each in axes)
        # Unsigned, a tile before the view's start counts as one past its end.
        pairs = zip(starts, extents, strict=True)
        top, left = (cast(minimum(cast(a, uint64), cast(b, uint64)), int32) for a, b in pairs)
        rows, columns, stride = (cast(each, int32) for each in (*extents, strides[0]))
        itemsize = buffer.type.dtype.itemsize
        start = byte_view(Value(op.operands[0]), cast((top * stride + left) * itemsize, uint32))
        source = Source(start, cast(stride * itemsize, uint32), rows - top, (columns - left) * itemsize)
        if atom.kind != "tile":  # rows do not overlap, so the bound masks those past the end
            source = source._replace(rows=None, bound=source.rows * (stride * itemsize))
        start_copy(atom, stage, byte_view(Value(buffer)), source)
