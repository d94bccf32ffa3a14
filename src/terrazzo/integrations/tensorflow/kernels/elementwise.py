"""One kernel for every formula, dtype and broadcast. It is compiled for float32, and for int64.

It goes a chunk at a time. An operand that is contiguous, and of the dtype that the formulas take, is used
where it lies; any other passes through a buffer in L1. The job, which glue/elementwise.c writes, is

    formula, inputs, outputs, elements, the address of the buffers,
    the place in the job of each operand, inputs first,
    and at each such place: address, dtype, rank, then (size, stride) for each axis, the innermost first.

An input's innermost stride is 0 or 1. With dtype 0 it is a constant, and its address is a float32's bits.
Outputs are contiguous.
"""

from typing import Any

import terrazzo as tz
from terrazzo.integrations.tensorflow.kernels.formulas import FORMULAS
from terrazzo.integrations.tensorflow.kernels.memory import DTYPES, lanes_of, offset_of, view_at
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

_HEADER = 5
_CHUNK = 1024
# A vector may be stored at a chunk's last element. glue/elementwise.c has room for these three.
_BUFFER_BYTES, _MAX_OPERANDS, _MAX_WORKGROUPS = 8 * _CHUNK + 64, 14, 64


@tz.function
def _dtypes_for(dtype: tz.DType) -> list[tuple[int, tz.DType]]:
    return [each for each in DTYPES.items() if dtype.is_float or not each[1].is_float]


@tz.function
def _load(memory: tz.Tensor, operand: tz.Tensor, start: tz.Index, count: tz.Index, buffer: tz.Tensor) -> None:
    """Convert `count` elements of a broadcast operand, from `start` on, a piece of a row at a time."""
    address, code, rank, length, stride = [operand[word] for word in range(5)]
    (row, column), done, lanes = divmod(start, length), 0, lanes_of(buffer.dtype)
    while done < count:
        piece = min(length - column, count - done)
        offset = offset_of(row, operand[5:], rank - 1, 2, 1) + column * stride
        value = address.to(tz.int32).bitcast(tz.float32).to(buffer.dtype)
        for number, dtype in _dtypes_for(buffer.dtype):
            if code == number:
                source = view_at(memory, address + offset * dtype.itemsize, dtype, piece)
                value = source.unchecked()[0].to(buffer.dtype)
                for at in range(0, piece * stride, lanes):
                    buffer[tz.lanes(done + at, lanes)] = source[tz.lanes(at, lanes)].to(buffer.dtype)
        for at in range(0, piece * (1 - stride), lanes):
            buffer[tz.lanes(done + at, lanes)] = tz.splat(value, lanes)
        row, column, done = row + 1, 0, done + piece


@tz.function
def _store(
    memory: tz.Tensor, operand: tz.Tensor, start: tz.Index, count: tz.Index, buffer: tz.Tensor
) -> None:
    lanes = lanes_of(buffer.dtype)
    for number, dtype in _dtypes_for(buffer.dtype):
        if operand[1] == number:
            out = view_at(memory, operand[0] + start * dtype.itemsize, dtype, count)
            for at in range(0, count, lanes):
                values = buffer[tz.lanes(at, lanes)]
                out[tz.lanes(at, lanes)] = values != 0 if dtype is tz.bool_ else values.to(dtype)


@tz.function
def _evaluate(memory: tz.Tensor, formula: tz.Index, places: tz.Tensor, count: tz.Index, dtype: Any) -> None:
    for number, (function, arity, results, takes_integers) in enumerate(FORMULAS):
        if (dtype.is_float or takes_integers) and formula == number:
            operands = [
                view_at(memory, places[each], dtype, count).unchecked() for each in range(arity + results)
            ]
            for at in range(0, count, lanes_of(dtype)):
                some = tz.lanes(at, lanes_of(dtype))
                values = function(*[each[some] for each in operands[:arity]])
                for which, value in enumerate(values if results > 1 else (values,)):
                    operands[arity + which][some] = value.to(dtype)


@tz.kernel
def _elementwise(memory: tz.Tensor, job: tz.Tensor, dtype: tz.Const[tz.DType]) -> None:
    job = job.unchecked()
    formula, inputs, outputs, elements, buffers = [job[word] for word in range(_HEADER)]
    buffers += tz.program_id(0) * _MAX_OPERANDS * _BUFFER_BYTES
    native = [number for number, each in DTYPES.items() if each is dtype][0]  # noqa: RUF015
    places = tz.private(_MAX_OPERANDS, tz.int64).unchecked()
    places[tz.lanes(0, _MAX_OPERANDS)] = 0
    first, last = my_share(tz.cdiv(elements, _CHUNK))
    for start in range(first * _CHUNK, last * _CHUNK, _CHUNK):
        count = min(_CHUNK, elements - start)
        for each in range(inputs + outputs):
            operand, places[each] = job[job[_HEADER + each] :], buffers + each * _BUFFER_BYTES
            is_flat, stride = operand[2] == 1, operand[4]
            if is_flat and stride == 1 and operand[1] == native and count % lanes_of(dtype) == 0:
                places[each] = operand[0] + start * dtype.itemsize
            elif each < inputs and not (is_flat and stride == 0 and start > first * _CHUNK):
                _load(memory, operand, start, count, view_at(memory, places[each], dtype, 0).unchecked())
        _evaluate(memory, formula, places, count, dtype)
        for each in range(inputs, inputs + outputs):
            if places[each] == buffers + each * _BUFFER_BYTES:
                buffer = view_at(memory, places[each], dtype, 0).unchecked()
                _store(memory, job[job[_HEADER + each] :], start, count, buffer)


@tz.program
def elementwise(memory: tz.Tensor, job: tz.Tensor, dtype: tz.Const[tz.DType]) -> None:
    # Each workgroup has buffers of its own, which should stay in cache.
    most = min(2 * tz.num_workers(), _MAX_WORKGROUPS)
    _elementwise[min(workgroups_for(tz.cdiv(job[3], _CHUNK), job[3]), most)](memory, job, dtype)
