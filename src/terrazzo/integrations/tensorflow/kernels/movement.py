"""Two kernels that move elements of any dtype: along strides, and by indices. glue/ writes their jobs."""

from typing import Any

import terrazzo as tz
from terrazzo.integrations.tensorflow.kernels import formulas
from terrazzo.integrations.tensorflow.kernels.memory import lanes_of, offset_of, view_at
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

# A unit of a strided copy is some rows of this many elements; far fewer if it transposes.
_BLOCK_ROWS, _LONG_ROW, _SHORT_ROW = 16, 2048, 64
# A scatter's workgroups share the columns, so that repeated indices take their turns in order.
_SCATTERED_COLUMNS = 256


@tz.function
def _lesser(held: tz.Vector, update: tz.Vector) -> Any:
    """Unlike `Minimum`, TensorFlow's scatter passes over an update that is NaN."""
    return tz.where(update < held, update, held)


@tz.function
def _greater(held: tz.Vector, update: tz.Vector) -> Any:
    return tz.where(update > held, update, held)


# What a scatter does with the float32 that is there. Two further modes copy, in any dtype.
COMBINERS = {
    "Add": formulas.add,
    "Sub": formulas.subtract,
    "Mul": formulas.multiply,
    "Div": formulas.divide,
    "Min": _lesser,
    "Max": _greater,
}
GATHER, OVERWRITE = -2, -1


@tz.function
def _copy_row(
    memory: tz.Tensor,
    width: tz.Index,
    count: tz.Index,
    to: tz.Index,
    source: tz.Index,
    steps: tuple[tz.Index, tz.Index],
) -> None:
    """Copy `count` elements of `width` bytes. `steps` are the two strides, in elements."""
    for dtype in (tz.int32, tz.int16, tz.int64, tz.uint8):
        if width == dtype.itemsize:
            out, x = [view_at(memory, each, dtype, count).unchecked() for each in (to, source)]
            lanes = lanes_of(dtype)
            whole = count - count % lanes if steps[0] == 1 and 0 <= steps[1] <= 1 else 0
            for at in range(0, whole, lanes):
                out[tz.lanes(at, lanes)] = x[tz.lanes(at, lanes)] if steps[1] == 1 else tz.splat(x[0], lanes)
            for at in range(whole, count):
                out[at * steps[0]] = x[at * steps[1]]


@tz.function
def _blocks(job: tz.Tensor) -> tuple[tz.Index, tz.Index, tz.Index, tz.Index]:
    """The length of a unit's rows; the units along the innermost axis, along the next, and in all."""
    length = _LONG_ROW if 0 <= job[7] <= 1 else _SHORT_ROW
    across, down = tz.cdiv(job[5], length), tz.cdiv(job[8], _BLOCK_ROWS)
    return length, across, down, job[4] // (job[5] * job[8]) * across * down


@tz.kernel
def _copy(memory: tz.Tensor, job: tz.Tensor) -> None:
    job = job.unchecked()
    to, source, width, rank, _, columns, to_step, step, rows, to_pitch, pitch = [job[n] for n in range(11)]
    length, across, down, units = _blocks(job)
    first, last = my_share(units)
    for unit in range(first, last):
        outer, left, top = (
            unit // (across * down),
            unit % across * length,
            unit // across % down * _BLOCK_ROWS,
        )
        to_offset, offset = [offset_of(outer, job[11:], rank - 2, 3, column) for column in (1, 2)]
        for row in range(top, min(top + _BLOCK_ROWS, rows)):
            to_row = to + (to_offset + row * to_pitch + left * to_step) * width
            source_row = source + (offset + row * pitch + left * step) * width
            _copy_row(memory, width, min(length, columns - left), to_row, source_row, (to_step, step))


@tz.program
def copy(memory: tz.Tensor, job: tz.Tensor) -> None:
    """The job is two addresses, the bytes of an element, the rank (2 or more), and the number of elements.

    Then come each axis's size and two strides, the innermost first. The destination precedes the source.
    """
    _copy[workgroups_for(_blocks(job)[3], job[4])](memory, job)


@tz.kernel
def _gather(memory: tz.Tensor, job: tz.Tensor) -> None:
    job = job.unchecked()
    _, table, dense, width, batches, outer, limit, count, columns = [job[n] for n in range(9)]
    first, last = my_share(batches * outer * count)
    for unit in range(first, last):
        member, place = divmod(unit, count)
        row = member * limit + job[9 + member // outer * count + place]
        _copy_row(
            memory, width, columns, dense + unit * columns * width, table + row * columns * width, (1, 1)
        )


@tz.kernel
def _scatter(memory: tz.Tensor, job: tz.Tensor) -> None:
    job = job.unchecked()
    mode, table, dense, width, _, _, _, count, columns = [job[n] for n in range(9)]
    first, last = my_share(tz.cdiv(columns, _SCATTERED_COLUMNS))
    left, lanes = first * _SCATTERED_COLUMNS, lanes_of(tz.float32)
    length = min(last * _SCATTERED_COLUMNS, columns) - left
    for place in range(count):
        if job[9 + place] < 0:
            continue
        to, source = (
            table + (job[9 + place] * columns + left) * width,
            dense + (place * columns + left) * width,
        )
        if mode == OVERWRITE:
            _copy_row(memory, width, length, to, source, (1, 1))
        out, x = [view_at(memory, each, tz.float32, length) for each in (to, source)]
        for number, combine in enumerate(COMBINERS.values()):
            for at in range(0, length if mode == number else 0, lanes):
                out[tz.lanes(at, lanes)] = combine(out[tz.lanes(at, lanes)], x[tz.lanes(at, lanes)])


@tz.program
def move_rows(memory: tz.Tensor, job: tz.Tensor) -> None:
    """Move rows between a [batches, outer, limit, columns] table and a [batches, outer, count, columns] one.

    The job is the mode, the two addresses, the bytes of an element, those five sizes, and [batches, count]
    indices. A scatter has one batch and one outer index, and skips negative indices.
    """
    rows, columns = job[4] * job[5] * job[7], job[8]
    if job[0] == GATHER:
        _gather[workgroups_for(rows, rows * columns)](memory, job)
    else:
        _scatter[workgroups_for(tz.cdiv(columns, _SCATTERED_COLUMNS), rows * columns)](memory, job)
