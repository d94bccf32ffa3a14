"""Chooses a matrix operand's swizzle or padding in shared memory, so that its reads are conflict-free."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from terrazzo.formats.dtypes import DType, bfloat16, int8
from terrazzo.lang.hardware.banks import WORD_BYTES, Banks
from terrazzo.lang.hardware.copies import CHUNK_BYTES
from terrazzo.lang.hardware.target import Target
from terrazzo.layout import Layout, Swizzle

_CHUNK_BITS = CHUNK_BYTES.bit_length() - 1


def _conflicts(banks: Banks, addresses: tuple[int, ...], place: Callable[[int], int]) -> int:
    return banks.conflicts(dict(enumerate(map(place, addresses))), CHUNK_BYTES, False)


def _first_read(target: Target, layout: Layout, dtype: DType) -> tuple[int, ...]:
    """Each lane's address, when a wave reads 16 bytes a lane of the atom's operand from a [rows, k] tile."""
    atom = target.matrix_atom({1: int8, 2: bfloat16}.get(dtype.itemsize, dtype))
    places = [divmod(int(atom.layouts[0][0](lane)), atom.shape[2]) for lane in range(atom.threads)]
    turns, (rows, depth) = sorted({k for _, k in places}), (int(mode.size) for mode in layout)
    run = CHUNK_BYTES // dtype.itemsize
    return tuple(int(layout(row % rows, turns.index(k) * run % depth)) * dtype.itemsize for row, k in places)


@cache
def _best_swizzle(banks: Banks, addresses: tuple[int, ...], size: int) -> Swizzle:
    """The swizzle with the fewest conflicts. It keeps chunks in their line, so writes stay conflict-free."""
    line_bits = (banks.count_for_wide_reads * WORD_BYTES).bit_length() - 1
    candidates = (
        Swizzle(bits, base, source - base)
        for bits in range(line_bits - _CHUNK_BITS + 1)
        for base in range(_CHUNK_BITS, line_bits - bits + 1)
        for source in range(base + bits, size.bit_length() - bits)
    )
    return min(
        candidates, key=lambda each: _conflicts(banks, addresses, each), default=Swizzle(0, _CHUNK_BITS, 0)
    )


def best_swizzle(target: Target, layout: Layout, dtype: DType) -> Swizzle:
    """The swizzle of byte offsets under which the matrix atom's reads have the fewest bank conflicts."""
    if target.banks is None:
        return Swizzle(0, _CHUNK_BITS, 0)
    addresses = _first_read(target, layout, dtype)
    return _best_swizzle(target.banks, addresses, int(layout.size) * dtype.itemsize)


def best_padding(target: Target, layout: Layout, dtype: DType) -> int:
    """Bytes to leave after each row of a row-major tile, for copies that cannot swizzle."""
    assert target.banks is not None
    banks, width = target.banks, int(layout[1].size) * dtype.itemsize
    addresses = _first_read(target, layout, dtype)

    def conflicts(padding: int) -> int:
        return _conflicts(banks, addresses, lambda address: address + address // width * padding)

    return min((0, CHUNK_BYTES, 2 * CHUNK_BYTES), key=conflicts)
