"""Loads a code object as the runtime does: lays out its segments, and applies its relocations."""

import struct

import numpy as np

from terrazzo.verify.amd.isa.code_object import CodeObject
from terrazzo.verify.emulation.launches import POINTER_BYTES, Buffer, aligned_zeros

_MAX_IMAGE_BYTES = 1 << 30
_NONE, _ABS64, _RELATIVE64 = 0, 3, 13  # The kinds of relocation that a linker leaves to the loader.
# Each undefined symbol gets an address where nothing is, so that a kernel which uses it faults, by its name.
_UNDEFINED, _UNDEFINED_SPACING = 1 << 62, 1 << 32


def load(code_object: CodeObject) -> tuple[np.ndarray, list[Buffer]]:
    """The loaded image, whose data the code reaches by PC-relative addresses, and the buffers in it."""
    size = max(segment.address + segment.size for segment in code_object.segments)
    if size > _MAX_IMAGE_BYTES:
        raise ValueError(f"the code object spans {size} bytes when loaded; the limit is {_MAX_IMAGE_BYTES}")
    image, buffers = aligned_zeros(size, 4096), []
    for segment in code_object.segments:
        loaded = image[segment.address :][: segment.size]
        loaded[: len(segment.data)] = np.frombuffer(segment.data, np.uint8)
        name = f"the code object's segment at {segment.address:#x}"
        buffers.append(Buffer.of(name, loaded, segment.writable))
    undefined = _relocate(code_object, image)
    return image, buffers + [Buffer(f"the undefined symbol {name!r}", at, 0, False) for name, at in undefined]


def _relocate(code_object: CodeObject, image: np.ndarray) -> list[tuple[str, int]]:
    """Fills in the image's pointers. Returns the undefined symbols, with the addresses that they got."""
    base, data = image.ctypes.data, [each for each in code_object.segments if not each.executable]
    undefined: dict[str, int] = {}
    for each in code_object.relocations:
        if each.kind == _NONE:
            continue
        in_data = any(0 <= each.address - part.address <= part.size - POINTER_BYTES for part in data)
        if each.kind not in (_ABS64, _RELATIVE64) or not in_data:
            raise ValueError(
                f"the code object has a relocation of type {each.kind} at {each.address:#x}; only "
                "R_AMDGPU_ABS64 and R_AMDGPU_RELATIVE64, in data, are applied: build it with -fPIC"
            )
        if each.kind == _RELATIVE64:
            target = base
        elif each.target is not None:
            target = base + each.target
        elif each.is_weak or not each.symbol:
            target = 0
        else:
            target = undefined.setdefault(each.symbol, _UNDEFINED + len(undefined) * _UNDEFINED_SPACING)
        struct.pack_into("<Q", image.data, each.address, (target + each.addend) % 2**64)
    return list(undefined.items())
