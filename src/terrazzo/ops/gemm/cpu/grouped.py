"""Many GEMMs in one launch: what one workgroup does of any of them, whichever schedule suits its size.

The tokens that meet the same weights are a *run*. A run of `count` tokens takes `room(count)` consecutive
*slots* of a `Staging`. One kernel calls `stage` for each token, and the next calls `multiply_share`.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu import blocked as cpu_panels
from terrazzo.ops.gemm.cpu import gemv as cpu_streams
from terrazzo.ops.gemm.cpu import gemv_int4 as cpu_limbs
from terrazzo.ops.gemm.cpu.dispatch import Schedules, allocate_few
from terrazzo.ops.gemm.cpu.pack_a import Tokens, allocate_tokens, stage_token
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.packing import band_rows


class Staging(NamedTuple):
    """A slot is used in only one of the two, so the pages of the other stay untouched."""

    few: Any
    many: Tokens


@tz.function
def room(count: Any, schedules: Schedules) -> Any:
    return count if count <= schedules.most else cpu_panels.padded_count(count, schedules.many)


@tz.function
def most_padding(schedules: Schedules) -> int:
    """The most that `room(count)` exceeds `count` by."""
    return schedules.many.token_blocks[1] - 1


@tz.function
def allocate_staging(x: Matrix, w: Matrix, slots: Any, schedules: Schedules) -> Staging:
    """In a program. Of `x`, only the depth and the format matter."""
    return Staging(allocate_few(x, w, slots, schedules), allocate_tokens(x, slots, schedules.many.format))


@tz.function
def _piece(whole: Any, first: Any, count: Any, width: int) -> Any:
    if whole is None:
        return None
    blocks, columns = whole.shape
    flat = whole.unchecked().reshape(blocks * columns)
    return flat[first * blocks * width :].reshape(blocks, count * width)


@tz.function
def _run(tokens: Tokens, first: Any, count: Any) -> Tokens:
    """A run is contiguous, so the blocks of a short one do not compete for the same sets of the cache."""
    return Tokens(
        *[_piece(each, first, count, width) for each, width in zip(tokens, (DEPTH, 1, 1), strict=True)]
    )


@tz.function
def stage(
    x: Matrix, row: Any, staging: Staging, first_slot: Any, count: Any, token: Any, schedules: Schedules
) -> None:
    """A row of `x` becomes this token of the run of `count` at `first_slot`. The last pads the run."""
    if not schedules.most or count > schedules.most:
        slots = room(count, schedules)
        for slot in range(token, slots if token + 1 == count else token + 1):
            source = row if slot == token else x.rows
            stage_token(x, source, _run(staging.many, first_slot, slots), slot, schedules.many.format)
    elif schedules.has_limbs:
        cpu_limbs.stage_terms(x, row, staging.few, first_slot + token, schedules.few)
    else:
        stage_token(x, row, _run(staging.few, first_slot, count), token, schedules.few)


@tz.function
def multiply_share(
    w: Matrix,
    staging: Staging,
    first_slot: Any,
    count: Any,
    first_row: Any,
    rows: Any,
    out: Any,
    schedules: Schedules,
) -> None:
    """A run of `count` >= 1 tokens times `rows` >= 1 rows of `w`, from a multiple of `band_rows()`.

    Each result goes once to `out.store(token, rows, values)`. The token counts from the run's first, and
    `rows` is a row of `w` or the `tz.lanes` of a band. A band may reach past the share's last row.
    """
    lanes = band_rows()
    if not schedules.most or count > schedules.most:
        tokens, plan = _run(staging.many, first_slot, room(count, schedules)), schedules.many
        share = cpu_panels.token_share_for(count, plan)
        for first in range(0, count, share):
            for top in range(first_row, first_row + rows, cpu_panels.WORKGROUP_ROWS):
                height = min(cpu_panels.WORKGROUP_ROWS, first_row + rows - top)
                cpu_panels.multiply_tile(w, tokens, out, first, min(share, count - first), top, height, plan)
    elif schedules.has_limbs:
        terms = staging.few.from_token(first_slot)
        cpu_limbs.multiply_bands(
            w, terms, out, count, first_row // lanes, tz.cdiv(rows, lanes), schedules.few
        )
    else:
        tokens, unit = _run(staging.few, first_slot, count), 1 if w.packing is None else lanes
        first, ours = first_row // unit, tz.cdiv(rows, unit)
        cpu_streams.multiply_streams(w, tokens, out, count, first, ours, schedules.few, schedules.most)
