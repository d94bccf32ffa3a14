"""A tile of any shape as pieces whose sizes are powers of two, and the ways to cut such pieces anew.

Whole index bits are fixed by `slice` and added by `joined`, which cost nothing where those bits lie in a
thread's registers. Any other rearrangement is a gather.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from terrazzo.formats.dtypes import int32
from terrazzo.ir.types import tile_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import coerce, is_power_of_two
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.slices import resized, sole_element, take
from terrazzo.lang.ops.tiles import full

Shape = tuple[int, ...]
# The indices that a piece covers along each axis.
Region = tuple[range, ...]
Pieces = dict[Region, Value]
# Gives the coordinates in the source for row-major offsets in the result: a NumPy array, or a tile.
Locate = Callable[[Any], list[Any]]

# To be sliced, a tile is converted so that each thread holds up to this many times what it keeps.
_MAX_DISCARDED = 8


def cuts(size: int) -> list[range]:
    """Cut an axis into powers of two, the largest first."""
    bits = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [range(size & -2 * bit, size & -bit) for bit in bits]


def regions(shape: Sequence[int]) -> list[Region]:
    return list(product(*map(cuts, shape)))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def unraveled(offset: Any, shape: Sequence[int]) -> list[Any]:
    return [offset // prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _raveled(coordinates: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(each * prod(shape[axis + 1 :]) for axis, each in enumerate(coordinates))


def _counting(size: int, axis: int, rank: int) -> Any:
    return span(0, size).to(int32).reshape(*resized((1,) * rank, axis, size))


def joined(first: Value, second: Value, axis: int) -> Any:
    """Concatenate two tiles of one shape, by a select whose condition is the new index bit."""
    size = first.shape[axis]
    both = tile_type(first.dtype, resized(first.shape, axis, 2, size))
    first, second = (
        emit("broadcast", (each.reshape(*resized(each.shape, axis, 1, size)),), both, joins=True)
        for each in (first, second)
    )
    return where(_counting(2, axis, len(both.shape)), second, first).reshape(
        *both.shape[:axis], 2 * size, *both.shape[axis + 2 :]
    )


def _taken(tile: Value, indices: Value, axis: int) -> Any:
    size, shape = tile.shape[axis], resized(tile.shape, axis, indices.shape[axis])
    if size == 1:
        return coerce(tile, tile_type(tile.dtype, shape))
    if shape[axis] == 1 and current().target.is_gpu:  # a reduction moves far less than the whole tile
        chosen = sole_element(tile, axis, _counting(size, axis, len(shape)) == indices)
        return chosen.reshape(*shape) if chosen.shape else full(shape, chosen)
    return take(tile, indices, axis)


def sliced(tile: Value, axis: int, picked: range) -> Any:
    """Slice a tile at indices that run through all values of some bits, and agree in the others."""
    if len(picked) == tile.shape[axis]:
        return tile
    type, target = tile_type(tile.dtype, resized(tile.shape, axis, len(picked))), current().target
    is_thin = len(picked) == 1 or type.size < target.threads
    if target.is_gpu and is_thin and tile.shape[axis] > _MAX_DISCARDED * len(picked):
        return _taken(tile, _counting(len(picked), axis, len(tile.shape)) * picked.step + picked.start, axis)
    return emit("slice", (tile,), type, axis=axis, start=picked.start, step=picked.step)


class Source(NamedTuple):
    """A piece in which the axes that are being rearranged are merged into one, and its region along them."""

    region: Region
    tile: Value

    def holds(self, coordinates: Sequence[Any]) -> Any:
        pairs = zip(coordinates, self.region, strict=True)
        return reduce(and_, [(each >= cut.start) & (each < cut.stop) for each, cut in pairs], True)

    def place(self, coordinates: Sequence[Any]) -> Any:
        """Return where an element lies along the merged axis, or anywhere on it if it is another piece's."""
        pairs = zip(coordinates, self.region, strict=True)
        return _raveled([(each - cut.start) % len(cut) for each, cut in pairs], shape_of(self.region))


def gathered(sources: Sequence[Source], coordinates: Sequence[Value], axis: int) -> Any:
    """Gather along the merged axis, from whichever piece holds each element."""
    result, *others = (_taken(each.tile, each.place(coordinates), axis) for each in sources)
    for source, taken in zip(sources[1:], others, strict=True):
        result = where(source.holds(coordinates), taken, result)
    return result


def _as_slices(owners: Any, indices: Any, most: int) -> list[tuple[int, range]] | None:
    """Halve a list of (piece, index) until each part is a slice of a piece, or fail past `most` parts."""
    start, count = int(indices[0]), len(indices)
    step = int(indices[1]) - start if count > 1 else 1
    if is_power_of_two(step) and not start & step * (count - 1):
        picked = range(start, start + step * count, step)
        if (owners == owners[0]).all() and (indices == np.arange(start, picked.stop, step)).all():
            return [(int(owners[0]), picked)]
    half = count // 2
    low = _as_slices(owners[:half], indices[:half], most - 1) if most > 1 else None
    high = low and _as_slices(owners[half:], indices[half:], most - len(low))
    return low + high if low and high else None


def _assembled(sources: Sequence[Source], axis: int, size: int, locate: Locate) -> Any:
    """Make a tile with `size` elements along the merged axis: of slices if few will do, or by a gather."""
    coordinates = locate(np.arange(size))
    sources = [each for each in sources if np.any(each.holds(coordinates))]
    owners, indices = np.zeros((2, size), np.int64)
    for number, source in enumerate(sources):
        inside = source.holds(coordinates)
        owners = np.where(inside, number, owners)
        indices = np.where(inside, source.place(coordinates), indices)
    slices = _as_slices(owners, indices, most=2 * len(sources) + min(size // 16, 32))
    if slices is None:
        return gathered(sources, locate(_counting(size, axis, len(sources[0].tile.shape))), axis)
    parts: list[Value] = []
    for number, picked in slices:
        part = sliced(sources[number].tile, axis, picked)
        while parts and parts[-1].shape == part.shape:
            part = joined(parts.pop(), part, axis)
        parts.append(part)
    return parts[0]


def grouped(pieces: Pieces, first: int, last: int) -> dict[tuple[Region, Region], list[Source]]:
    """Merge axes `first` up to `last` in each piece, and group the pieces by their other axes' regions."""
    groups: dict[tuple[Region, Region], list[Source]] = {}
    for region, tile in pieces.items():
        merged = tile.reshape(*tile.shape[:first], prod(tile.shape[first:last]), *tile.shape[last:])
        groups.setdefault((region[:first], region[last:]), []).append(Source(region[first:last], merged))
    return groups


def rearranged(pieces: Pieces, first: int, last: int, shape: Sequence[int], locate: Locate) -> Pieces:
    """Replace axes `first` up to `last` by axes of this shape, whose elements `locate` finds among them."""

    def piece(sources: list[Source], region: Region) -> Any:
        def locate_within(offset: Any) -> list[Any]:
            pairs = zip(unraveled(offset, shape_of(region)), region, strict=True)
            return locate(_raveled([each + cut.start for each, cut in pairs], shape) if region else offset)

        return _assembled(sources, first, prod(shape_of(region)), locate_within)

    return {
        before + region + after: piece(sources, region).reshape(*shape_of(before + region + after))
        for (before, after), sources in grouped(pieces, first, last).items()
        for region in regions(shape)
    }


def _matching(a: Shape, b: Shape) -> int:
    """Count the leading axes in which two shapes agree."""
    return sum(a[:count] == b[:count] for count in range(1, min(len(a), len(b)) + 1))


def reshaped(pieces: Pieces, old: Shape, new: Shape) -> Pieces:
    if old == new:
        return pieces
    first = _matching(old, new)
    kept = _matching(old[first:][::-1], new[first:][::-1])
    last, shape = len(old) - kept, new[first : len(new) - kept]
    return rearranged(pieces, first, last, shape, lambda offset: unraveled(offset, old[first:last]))
