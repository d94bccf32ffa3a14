"""DPP (data-parallel primitives), in which an instruction's first source comes from another lane."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from terrazzo.verify.amd.emulator.steps import WORDS, Lanes, Unsupported

if TYPE_CHECKING:
    from terrazzo.verify.amd.emulator.operands import Operands

NONE = -1

# The lane that each lane reads, given the modifier's value. A row is 16 lanes.
_SOURCES: dict[str, Callable[[int, Any], int]] = {
    "quad_perm": lambda lane, picks: lane & ~3 | picks[lane & 3],
    "dpp8": lambda lane, picks: lane & ~7 | picks[lane & 7],
    "row_shl": lambda lane, count: lane + count if lane % 16 + count < 16 else NONE,
    "row_shr": lambda lane, count: lane - count if lane % 16 >= count else NONE,
    "row_ror": lambda lane, count: lane & ~15 | (lane - count) & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_share": lambda lane, source: lane & ~15 | source,
    "row_newbcast": lambda lane, source: lane & ~15 | source,
    "row_xmask": lambda lane, bits: lane ^ bits,
    "row_bcast": lambda lane, last: (lane & ~last) - 1,
    "wave_shl": lambda lane, _: lane + 1 if lane < 63 else NONE,
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: (lane + 1) % 64,
    "wave_ror": lambda lane, _: (lane - 1) % 64,
}


@functools.cache
def _tables(name: str, argument: Any, rows: int, banks: int, lanes: int) -> tuple[list[int], ...]:
    """For each lane under a DPP control: its source lane, whether that is valid, and its enable bit."""
    sources = [_SOURCES[name](lane, argument) for lane in range(lanes)]
    enabled = [-(rows >> lane // 16 & banks >> lane // 4 % 4 & 1) for lane in range(lanes)]
    return [max(source, 0) for source in sources], [-(source != NONE) for source in sources], enabled


def apply_dpp(op: Operands, value: Lanes) -> Lanes:
    """Permutes `value` by the instruction's DPP control, and narrows the lanes that it writes."""
    steps, name = op.steps, next((name for name in op.instruction.modifiers if name in _SOURCES), None)
    if name is None:
        raise Unsupported("this DPP control is not emulated")
    masks = op.modifier("row_mask", 15), op.modifier("bank_mask", 15)
    sources, valid, enabled = map(steps.per_lane, _tables(name, op.modifier(name), *masks, steps.lanes))
    if not op.modifier("fi"):
        valid &= steps.active.from_lane(sources)
    reads_zero = op.modifier("bound_ctrl", None) is not None or name == "dpp8"
    op.mask = op.mask & (enabled if reads_zero else enabled & valid)
    words = [value.word(at).from_lane(sources) & valid for at in range(WORDS[value.kind])]
    return steps.join(*words, kind=value.kind)
