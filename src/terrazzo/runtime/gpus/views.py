"""NumPy's views, for memory that NumPy cannot reach. Each function only computes an address and strides."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.host.dlpack import Memory, row_major_strides


def indexed(memory: Memory, index: Any) -> Memory:
    """Basic indexing: by integers, slices, None and an ellipsis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, each in enumerate(parts) if each is ...]
    unnamed = len(memory.shape) - sum(each is not None and each is not ... for each in parts)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"the index {index!r:.80} has too many parts for the shape {memory.shape}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * unnamed

    axes, offset, shape, strides = zip(memory.shape, memory.strides, strict=True), 0, [], []
    for part in parts:
        size, stride = (1, 0) if part is None else next(axes)
        if part is None or isinstance(part, slice):
            taken = range(size)[part or slice(None)]
            offset += taken.start * stride if taken else 0
            shape.append(len(taken))
            strides.append(taken.step * stride)
        elif isinstance(part, bool) or not hasattr(part, "__index__") or getattr(part, "shape", ()) != ():
            raise TypeError(
                f"an index on a GPU is {part!r:.80}; it should be an integer, a slice, None or ..."
            )
        elif -size <= operator.index(part) < size:
            offset += operator.index(part) % size * stride
        else:
            raise IndexError(f"the index {part} is out of bounds for an axis of size {size}")
    address = memory.address + offset * memory.dtype.itemsize
    return memory._replace(address=address, shape=tuple(shape), strides=tuple(strides))


def swapped(memory: Memory, first: int, second: int) -> Memory:
    shape, strides = list(memory.shape), list(memory.strides)
    for each in (shape, strides):
        each[first], each[second] = each[second], each[first]
    return memory._replace(shape=tuple(shape), strides=tuple(strides))


def reshaped(memory: Memory, wanted: Sequence[int]) -> Memory:
    """The same elements in row-major order, in a shape that may have one -1."""
    shape, count = list(map(operator.index, wanted)), prod(memory.shape)
    if -1 in shape and 0 not in shape:
        shape[shape.index(-1)] = -count // prod(shape)
    if prod(shape) != count or min(shape, default=0) < 0:
        raise ValueError(f"the shape {memory.shape} cannot become {tuple(wanted)}")
    if not count:
        return memory._replace(shape=tuple(shape), strides=row_major_strides(tuple(shape)))

    # From the last axis, each new one is cut from a run of `left` elements that are `stride` apart.
    axes = [axis for axis in zip(memory.shape, memory.strides, strict=True) if axis[0] > 1]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        while left % size:
            more, outer = axes.pop()
            if left > 1 and outer != left * stride:
                raise ValueError(
                    f"with strides {memory.strides}, no view of {memory.shape} is {tuple(shape)}"
                )
            left, stride = left * more, stride if left > 1 else outer
        strides.append(stride)
        left, stride = left // size, stride * size
    return memory._replace(shape=tuple(shape), strides=tuple(reversed(strides)))


def retyped(memory: Memory, dtype: DType) -> Memory:
    """The same bytes as another dtype."""
    old, new = memory.dtype.itemsize, dtype.itemsize
    if old == new:
        return memory._replace(dtype=dtype)
    shape, strides = memory.shape, memory.strides
    has_runs = bool(shape) and (strides[-1] == 1 or shape[-1] < 2)
    if not has_runs or any(each * old % new for each in (shape[-1], *strides[:-1])):
        raise ValueError(f"{memory.dtype} of shape {shape} and strides {strides} cannot be seen as {dtype}")
    outer = (each * old // new for each in strides[:-1])
    return memory._replace(dtype=dtype, shape=(*shape[:-1], shape[-1] * old // new), strides=(*outer, 1))
