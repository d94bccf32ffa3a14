"""Every program that the device can run. TensorFlow's callbacks cannot compile, so all are compiled first."""

from collections.abc import Iterator
from typing import Any

import terrazzo as tz
from terrazzo.host.binder import Constant
from terrazzo.host.provider import use_target
from terrazzo.host.tensors import signature_of
from terrazzo.integrations.tensorflow.kernels import elementwise, movement, products, reductions, uniform
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.targets.cpu.host import host_target


def _dense(dtype: tz.DType) -> list[Any]:
    """Return the kinds of a vector, a matrix and a stack of matrices."""
    return [signature_of(dtype, ndim, True) for ndim in (1, 2, 3)]


def _uses() -> Iterator[tuple[str, tz.DType, Any, tuple[Any, ...]]]:
    """Yield the name and the dtype by which the glue knows each program, the program, and its kinds."""
    memory, words = _dense(tz.uint8)[0], _dense(tz.int64)[0]
    floats, float_matrix, float_stack = _dense(tz.float32)
    codes = signature_of(products.SCHEME.storage, 2, True)
    for dtype in (tz.float32, tz.bfloat16):
        (flat, matrix, stack), bias = _dense(dtype), signature_of(dtype, 1, False)
        yield "matmul_kn", dtype, products.matmul, (stack, bool, flat, int, stack, Constant(False))
        yield "matmul_nk", dtype, products.matmul, (stack, bool, flat, int, stack, Constant(True))
        yield "linear", dtype, products.linear, (matrix, codes, float_matrix, bias, matrix)
        yield "softmax", dtype, reductions.softmax, (matrix, matrix, bool)
    for dtype in (tz.float32, tz.int64):
        yield "elementwise", dtype, elementwise.elementwise, (memory, words, Constant(dtype))
    yield "copy", tz.uint8, movement.copy, (memory, words)
    yield "move_rows", tz.uint8, movement.move_rows, (memory, words)
    yield "reduce", tz.float32, reductions.reduce, (float_stack, float_matrix, int, int)
    yield "find_extreme", tz.float32, reductions.find_extreme, (float_stack, words, int, int)
    yield "uniform", tz.float32, uniform.uniform, (floats, int, int, int, int)


def compile_programs() -> dict[tuple[str, tz.DType], Specialization]:
    compiled = {}
    with use_target(host_target()):  # even inside tz.simulate
        for name, dtype, program, kinds in _uses():
            names = [parameter.name for parameter in program.parameters]
            compiled[name, dtype] = program.specialize(**dict(zip(names, kinds, strict=True)))
    return compiled
