"""Lays a launch's arguments out in the kernarg segment, as the kernel's metadata describes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrazzo.runtime.tensors import adopt
from terrazzo.verify.amd.code_object import Argument, Kernel
from terrazzo.verify.amd.emulator.dispatch import Buffer, Shape, aligned_zeros

MAX_KERNARG_BYTES = 1 << 20
_POINTER_BYTES = 8
_CACHE_LINE = 64  # Compilers load whole groups of arguments, past the last one.


class Arguments(NamedTuple):
    data: bytes
    buffers: list[Buffer]
    owners: list[Any]  # What keeps the buffers alive.


def _buffer(tensor: Any, name: str) -> tuple[Any, int, Buffer]:
    """The tensor as it is held, its first element's address, and all the bytes between its elements."""
    if isinstance(tensor, np.ndarray):  # Of any dtype, also those that the language lacks.
        if tensor.dtype.hasobject:
            raise TypeError(f"{name} holds Python objects; it should hold numbers")
        address, shape, strides, size = tensor.ctypes.data, tensor.shape, tensor.strides, tensor.itemsize
        writable = bool(tensor.flags.writeable)
    else:
        tensor, library = adopt(tensor, name)
        if isinstance(tensor, np.ndarray):
            return _buffer(tensor, name)
        size, shape, writable = tensor.element_size(), tensor.shape, True
        address, *layout = library.read(tensor.detach().view(_same_width(tensor)), name)[1]
        strides = tuple(stride * size for stride in layout[len(shape) :])
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    span = 0 if 0 in shape else sum(map(abs, reaches)) + size
    return tensor, address, Buffer(name, address + sum(min(reach, 0) for reach in reaches), span, writable)


def _same_width(tensor: Any) -> Any:
    import torch

    return torch.uint8 if tensor.element_size() == 1 else tensor.dtype


def _declared(kernel: Kernel, count: int) -> list[Argument]:
    """Hand-written kernels list their padding as arguments, which a caller may give or leave out."""
    explicit = [each for each in kernel.arguments if not each.kind.startswith("hidden")]
    unpadded = [each for each in explicit if not each.name.lower().lstrip("_").startswith("pad")]
    return unpadded if count == len(unpadded) else explicit


def pack_arguments(kernel: Kernel, args: Sequence[Any]) -> Arguments:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}; it should be a list or a tuple")
    declared, data, buffers, owners = _declared(kernel, len(args)), bytearray(), [], []
    wrong_count = f"args has {len(args)} values, which do not make up the {len(declared)} of {kernel.name}"
    left, is_described = (
        0,
        bool(kernel.arguments),
    )  # A struct may be given as its fields; `left` bytes remain.
    for number, value in enumerate(args):
        name = f"args[{number}]"
        if is_described and not left:
            if not declared:
                raise ValueError(wrong_count)
            argument = declared.pop(0)
            _check_size(kernel, argument.offset + argument.size)
            data, left = data.ljust(argument.offset, b"\0"), argument.size
        if isinstance(value, np.generic | bytes):
            encoded = value if isinstance(value, bytes) else value.tobytes()
        elif value is None:
            encoded = bytes(left if is_described and argument.name.startswith("pad") else _POINTER_BYTES)
        elif isinstance(value, int | float):
            raise TypeError(
                f"{name} is a Python number; give its width, as in np.int32({value}) or np.float32"
            )
        else:
            owner, address, buffer = _buffer(value, name)
            encoded = address.to_bytes(_POINTER_BYTES, "little")
            buffers.append(buffer)
            owners.append(owner)
        if not isinstance(value, bytes) and not (is_described and left == argument.size):
            encoded = bytes(-len(data) % len(encoded)) + encoded
        if is_described:
            if len(encoded) > left or (argument.kind == "global_buffer" and len(encoded) != left):
                wanted = "a tensor or None" if argument.kind == "global_buffer" else f"{left} bytes"
                raise TypeError(f"{name} has {len(encoded)} bytes, but {kernel.name} takes {wanted} there")
            left -= len(encoded)
        data += encoded
    if declared or left:
        raise ValueError(wrong_count)
    return Arguments(bytes(data), buffers, owners)


def _check_size(kernel: Kernel, size: int) -> int:
    if not 0 <= size <= MAX_KERNARG_BYTES:
        raise ValueError(
            f"the arguments of {kernel.name} take {size} bytes; the limit is {MAX_KERNARG_BYTES}"
        )
    return size


def kernarg_segment(kernel: Kernel, explicit: bytes, shape: Shape) -> np.ndarray:
    ends = (
        len(explicit),
        kernel.descriptor.kernarg_bytes,
        *(each.offset + each.size for each in kernel.arguments),
    )
    size = _check_size(kernel, max(ends))
    segment, hidden = aligned_zeros(size + -size % _CACHE_LINE), shape.hidden_arguments()
    segment[: len(explicit)] = np.frombuffer(explicit, np.uint8)
    for each in kernel.arguments:
        if each.kind in hidden and each.offset >= 0 and each.size > 0:
            value = hidden[each.kind] % 256**each.size
            segment[each.offset : each.offset + each.size] = list(value.to_bytes(each.size, "little"))
    return segment
