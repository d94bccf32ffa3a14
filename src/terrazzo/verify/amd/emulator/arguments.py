"""Lays a launch's arguments out in the kernarg segment, as the kernel's metadata describes it."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host.tensors import adopt
from terrazzo.verify.amd.emulator.dispatch import Buffer, Shape, aligned_zeros
from terrazzo.verify.amd.isa.code_object import Argument, Kernel

MAX_KERNARG_BYTES = 1 << 20
_POINTER_BYTES = 8
_CACHE_LINE = 64  # Compilers load whole groups of arguments, past the last one.


class Arguments(NamedTuple):
    data: bytes
    buffers: list[Buffer]
    owners: list[Any]  # What keeps the buffers alive.


def _buffer(tensor: Any, name: str) -> tuple[Any, int, Buffer]:
    """Returns the tensor to keep alive, its address, and the buffer that spans all its elements."""
    tensor, library = adopt(tensor, name)
    if isinstance(tensor, np.ndarray):  # Of any dtype, also those that the language lacks.
        if tensor.dtype.hasobject:
            raise TypeError(f"{name} holds Python objects; it should hold numbers")
        address, size, strides = tensor.ctypes.data, tensor.itemsize, tensor.strides
    else:
        torch: Any = sys.modules.get("torch")
        is_narrow = torch is not None and torch.is_tensor(tensor) and tensor.itemsize == 1
        signature, (address, *layout) = library.read(tensor.view(torch.uint8) if is_narrow else tensor, name)
        if signature.device is not None:
            raise ValueError(f"{name} is on a GPU; the emulator takes tensors on the CPU")
        size = signature.dtype.itemsize
        strides = tuple(stride * size for stride in layout[signature.ndim :])
    reaches = [(count - 1) * stride for count, stride in zip(tensor.shape, strides, strict=True)]
    lowest = address + sum(min(reach, 0) for reach in reaches)
    span = 0 if 0 in tensor.shape else sum(map(abs, reaches)) + size
    return tensor, address, Buffer(name, lowest, span, library.is_writable(tensor))


def _declared(kernel: Kernel, count: int) -> list[Argument]:
    """The kernel's explicit arguments. A caller may leave out the padding that hand-written kernels list."""
    explicit = [each for each in kernel.arguments if not each.kind.startswith("hidden")]
    unpadded = [each for each in explicit if not _is_padding(each)]
    return unpadded if count == len(unpadded) else explicit


def _is_padding(argument: Argument) -> bool:
    return argument.name.lower().lstrip("_").startswith("pad")


def pack_arguments(kernel: Kernel, args: Sequence[Any]) -> Arguments:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}; it should be a list or a tuple")
    encoded, buffers, owners = [], [], []
    for number, value in enumerate(args):
        name = f"args[{number}]"
        if isinstance(value, np.generic | bytes):
            encoded.append(bytes(value) if isinstance(value, bytes) else value.tobytes())
        elif isinstance(value, int | float):
            raise TypeError(f"{name} is the Python number {value}; give it a width, as in np.int32({value})")
        elif value is None:
            encoded.append(b"")
        else:
            owner, address, buffer = _buffer(value, name)
            encoded.append(address.to_bytes(_POINTER_BYTES, "little"))
            buffers.append(buffer)
            owners.append(owner)
    return Arguments(
        _as_declared(kernel, encoded) if kernel.arguments else _in_turn(encoded), buffers, owners
    )


def _in_turn(values: list[bytes], data: bytes = b"") -> bytes:
    """Appends `values` to `data` as the fields of a C struct. An empty value is a null pointer."""
    for value in values:
        value = value or bytes(_POINTER_BYTES)
        data += bytes(-len(data) % min(len(value) & -len(value), _POINTER_BYTES)) + value
    return data


def _as_declared(kernel: Kernel, values: list[bytes]) -> bytes:
    """Packs `values` at the metadata's offsets. Several values may fill one argument, such as a struct."""
    declared, data, number = _declared(kernel, len(values)), b"", 0
    wrong_count = f"args has {len(values)} values, but {kernel.name} takes {len(declared)} arguments"
    for argument in declared:
        end, first = _check_size(kernel, argument.offset + argument.size), number
        data = data.ljust(argument.offset, b"\0")
        while len(data) < end:
            if number == len(values):
                raise ValueError(wrong_count)
            value = values[number] or bytes(argument.size if _is_padding(argument) else _POINTER_BYTES)
            is_whole = number == first and len(value) == argument.size
            data, number = data + value if is_whole else _in_turn([value], data), number + 1
            is_pointer = argument.kind == "global_buffer"
            if len(data) > end or (not is_whole and (is_pointer or len(values) <= len(declared))):
                wanted = "a tensor or None" if is_pointer else f"{argument.size} bytes"
                raise TypeError(
                    f"args[{number - 1}] has {len(value)} bytes, but {kernel.name} takes {wanted}"
                )
    if number < len(values):
        raise ValueError(wrong_count)
    return data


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
