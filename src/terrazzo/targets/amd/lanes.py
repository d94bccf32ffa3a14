"""Selects AMD's cheapest instruction for a constant permutation of a wave's lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

# The lane that each lane reads, or None where any value will do.
Sources = tuple[int | None, ...]

# DPP controls: the first code, the range of the argument that is added to it, and the lane that is read.
_Control = tuple[int, range, Callable[[int, int], int]]
_DPP: tuple[_Control, ...] = (
    (0x000, range(256), lambda picks, lane: lane & ~3 | picks >> 2 * (lane & 3) & 3),  # quad_perm
    (0x120, range(1, 16), lambda n, lane: lane & ~15 | lane - n & 15),  # row_ror
    (0x140, range(2), lambda is_half, lane: lane ^ 15 >> is_half),  # row_mirror, row_half_mirror
    (0x150, range(16), lambda n, lane: lane & ~15 | n),  # row_newbcast, or row_share
)
_CDNA_DPP: tuple[_Control, ...] = (
    (0x134, range(1), lambda _, lane: lane + 1 & 63),  # wave_rol
    (0x13C, range(1), lambda _, lane: lane - 1 & 63),  # wave_ror
    (0x142, range(1), lambda _, lane: (lane & ~15) - 1),  # row_bcast:15
    (0x143, range(1), lambda _, lane: (lane & ~31) - 1),  # row_bcast:31
)
_RDNA_DPP: tuple[_Control, ...] = ((0x160, range(16), lambda mask, lane: lane ^ mask),)  # row_xmask


def _candidates(
    sources: Sources, is_cdna: bool, swaps_rows: bool
) -> Iterator[tuple[Callable[[int], int], tuple[str, ...]]]:
    """Yield the lane that each instruction reads, and its LLVM text, the cheapest first."""
    call = "call i32 @llvm.amdgcn."
    for first, arguments, read in _DPP + (_CDNA_DPP if is_cdna else _RDNA_DPP):
        for n in arguments:
            text = f"{call}update.dpp.i32(i32 poison, i32 %0, i32 {first + n}, i32 15, i32 15, i1 true)"
            yield partial(read, n), (text,)
    wanted = {lane: source for lane, source in enumerate(sources) if source is not None}
    only = max(wanted.values(), default=0)
    yield lambda lane: only, (f"{call}readlane.i32(i32 %0, i32 {only})",)
    for size, side in product((16, 32) if swaps_rows else (), (0, 1)):
        swap = f"call {{i32, i32}} @llvm.amdgcn.permlane{size}.swap(i32 %0, i32 %0, i1 false, i1 false)"
        half = partial(lambda size, side, lane: lane & ~size | size * side, size, side)
        yield half, (swap, f"extractvalue {{i32, i32}} %0, {side}")
    picks = sum(pick << 4 * lane for lane, pick in {n & 15: to & 15 for n, to in wanted.items()}.items())
    for name, across in (("permlane16", 0), ("permlanex16", 16)) if not is_cdna else ():
        selectors = f"i32 {picks & 0xFFFFFFFF}, i32 {picks >> 32}"
        picked = partial(lambda across, lane: lane & ~15 ^ across | picks >> 4 * (lane & 15) & 15, across)
        yield picked, (f"{call}{name}.i32(i32 poison, i32 %0, {selectors}, i1 true, i1 false)",)
    # ds_swizzle keeps some bits of the lane's index, and flips others.
    changes = {lane ^ source for lane, source in wanted.items()}
    kept = sum(bit for bit in (1, 2, 4, 8, 16) if len({change & bit for change in changes}) == 1)
    flipped = next(((lane & kept ^ source) & 31 for lane, source in wanted.items()), 0)
    swizzle = f"{call}ds.swizzle(i32 %0, i32 {flipped << 10 | kept})"
    yield lambda lane: lane & (32 | kept) ^ flipped, (swizzle,)


@cache
def select_permutation(sources: Sources, alike: int, is_cdna: bool, swaps_rows: bool) -> tuple[str, ...]:
    """Return LLVM instructions that permute a word, each with %0 for the value so far, or none.

    Lanes that differ only in the bits `alike` hold the same word.
    """
    for read, instructions in _candidates(sources, is_cdna, swaps_rows):
        if all(to is None or read(lane) | alike == to | alike for lane, to in enumerate(sources)):
            return instructions
    return ()
