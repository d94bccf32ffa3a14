"""Tile layouts, bit by bit.

Tiles get layouts once their sizes are powers of two, so a layout is a list of *weights*: for each bit of the
thread index and of the value index, what that bit adds to the offset in the row-major tile.
"""

from collections.abc import Sequence
from math import prod

from terrazzo.lang.errors import CompileError
from terrazzo.layout import Layout, coalesce, concatenate
from terrazzo.layout.strided import leaves_of


def bits_of(size: int, stride: int = 1) -> list[int]:
    """The weights of the index bits of an axis with this size and stride."""
    return [stride << bit for bit in range(size.bit_length() - 1)]


def axis_bits(shape: Sequence[int], axis: int) -> list[int]:
    return bits_of(shape[axis], prod(shape[axis + 1 :]))


def offsets_of(weights: Sequence[int]) -> list[int]:
    """The offset for each value of the index bits with these weights, in counting order."""
    offsets = [0]
    for weight in weights:
        offsets += [offset + weight for offset in offsets]
    return offsets


def weights_of(mode: Layout) -> list[int]:
    return [bit for leaf in leaves_of(mode) for bit in bits_of(*leaf)]


def mode_of(weights: Sequence[int]) -> Layout:
    return coalesce(Layout((2,) * len(weights), tuple(weights))) if weights else Layout(1, 0)


def tile_layout(value_weights: Sequence[int], thread_weights: Sequence[int] = ()) -> Layout:
    return concatenate(mode_of(thread_weights), mode_of(value_weights))


def coalesced_layout(
    shape: Sequence[int], threads: int, lanes: int, axis: int = -1, held: Sequence[int] = ()
) -> Layout:
    """A layout for coalesced accesses: adjacent threads hold adjacent runs of up to `lanes` along `axis`.

    The bits in `held` stay within each thread.
    """
    along, thread_bits = axis_bits(shape, axis % len(shape)), len(bits_of(threads))
    order = along + [bit for bit in bits_of(prod(shape)) if bit not in along]
    run, free = order[: min(len(bits_of(lanes)), len(along))], [bit for bit in order if bit not in held]
    skipped = max(0, min(sum(bit in run for bit in free), len(free) - thread_bits))
    spread = free[skipped : skipped + thread_bits]
    values = [bit for bit in order if bit not in spread]
    return tile_layout(values, spread + [0] * (thread_bits - len(spread)))


def normalized_layout(layout: object, shape: tuple[int, ...], threads: int) -> Layout:
    """A named layout, checked, in the one form that every equivalent layout shares."""
    if not isinstance(layout, Layout) or layout.rank != 2 or not layout.is_static:
        raise CompileError(
            f"a tile's layout should be a static Layout with modes (thread, value), not {layout}"
        )
    if layout[0].size != threads:
        raise CompileError(
            f"layout {layout} is for {layout[0].size} threads; this target's workgroup has {threads}"
        )
    thread_weights, value_weights = map(weights_of, layout)
    covered = sorted([weight for weight in thread_weights if weight] + value_weights)
    if layout.size.bit_count() != 1 or covered != bits_of(prod(shape)):
        raise CompileError(f"layout {layout} should hold each element of a {shape} tile once")
    return tile_layout(value_weights, thread_weights)


def k_order(layout: Layout, shape: tuple[int, ...], axis: int) -> list[tuple[int, int]]:
    """Where the bits of the K `axis` lie in the layout: (mode, bit of the axis), in the layout's order."""
    bits = axis_bits(shape, axis)
    return [
        (mode, bits.index(weight)) for mode in (0, 1) for weight in weights_of(layout[mode]) if weight in bits
    ]
