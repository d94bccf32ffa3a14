"""What operators share in reading their arguments."""

from math import prod
from typing import Any, NamedTuple

from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import DType, bfloat16, float16, float32
from terrazzo.host.tensors import Library, Reading, Signature, signature_of
from terrazzo.ops.packing import Packing

FLOATS = (float32, bfloat16, float16)


class Form(NamedTuple):
    """All that compiled code depends on in an operand."""

    data: Signature
    scale: Signature | None = None
    scheme: Scheme | None = None
    packing: Packing | None = None
    extra: Signature | None = None


class Operand(NamedTuple):
    """A tensor or a QuantizedTensor, read for one call."""

    form: Form
    shape: tuple[int, ...]
    slots: tuple[int, ...]
    # The tensor whose kind results take, and the library that allocates them.
    origin: Any
    library: Library
    # What the slots point to, which has to outlive the call, and whether it was copied for it.
    memory: list[tuple[Any, Reading]]
    is_copy: bool

    @property
    def tensors(self) -> list[Any]:
        return [tensor for tensor, _ in self.memory]


def check_float(dtype: DType, name: str, hint: str = "") -> DType:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; it should be float32, bfloat16 or float16{hint}")
    return dtype


def shape_in(reading: Reading) -> tuple[int, ...]:
    signature, slots = reading
    return slots[1 : 1 + signature.ndim]


def matrices_shape(reading: Reading, name: str) -> tuple[int, ...]:
    """The shape of a matrix, or of a stack of them."""
    if reading[0].ndim < 2:
        raise ValueError(f"{name} has shape {shape_in(reading)}; it should have at least two axes")
    return shape_in(reading)


def as_matrix(tensor: Any, library: Library, reading: Reading, name: str) -> tuple[Any, Reading]:
    """The tensor with its leading axes merged. It is copied only if no one stride steps through them."""
    signature, slots = reading
    ndim = signature.ndim
    if ndim == 0:
        raise ValueError(f"{name} has shape (); it should have at least one axis")
    rows, row_stride = 1, 0
    for axis in range(ndim - 1, 0, -1):
        size, stride = slots[axis], slots[ndim + axis]
        if rows == 1:
            row_stride = stride
        elif size != 1 and stride != rows * row_stride:
            tensor = library.reshape(tensor, (prod(slots[1:ndim]), slots[ndim]), name)
            return tensor, library.read(tensor, name)
        rows *= size
    matrix = signature_of(signature.dtype, 2, signature.has_unit_stride, signature.place)
    return tensor, (matrix, (slots[0], rows, slots[ndim], row_stride, slots[-1]))
