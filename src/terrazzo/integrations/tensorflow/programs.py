"""Every program that the device can run. TensorFlow's callbacks cannot compile, so all are compiled first."""

from collections.abc import Iterator
from typing import Any

import terrazzo as tz
from terrazzo.host.binder import Constant
from terrazzo.host.provider import use_target
from terrazzo.host.tensors import signature_of
from terrazzo.integrations.tensorflow import layers, products
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.targets.cpu.host import host_target


def _uses(dtype: tz.DType) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yield each program's name in the glue, the program, and the kind of each of its arguments."""
    flat, matrix, stack = (signature_of(dtype, ndim, True) for ndim in (1, 2, 3))
    codes, scale = signature_of(products.SCHEME.storage, 2, True), signature_of(tz.float32, 2, True)
    yield "matmul_kn", products.matmul, (stack, bool, flat, int, stack, Constant(False))
    yield "matmul_nk", products.matmul, (stack, bool, flat, int, stack, Constant(True))
    yield "linear", products.linear, (matrix, codes, scale, signature_of(dtype, 1, False), matrix)
    yield "relu", layers.relu, (flat, flat)
    yield "relu_gradient", layers.relu_gradient, (flat, flat, flat)
    yield "softmax", layers.softmax, (matrix, matrix)
    yield "bias_add", layers.bias_add, (stack, flat, stack)
    yield "bias_gradient", layers.bias_gradient, (stack, flat)


def compile_programs() -> dict[tuple[str, tz.DType], Specialization]:
    compiled = {}
    with use_target(host_target()):  # even inside tz.simulate
        for dtype in (tz.float32, tz.bfloat16):
            for name, program, kinds in _uses(dtype):
                names = [parameter.name for parameter in program.parameters]
                compiled[name, dtype] = program.specialize(**dict(zip(names, kinds, strict=True)))
    return compiled
