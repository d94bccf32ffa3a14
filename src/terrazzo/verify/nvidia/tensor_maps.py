"""Tensor maps, which describe a tensor to TMA. The chip's format is opaque, so the emulator has its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrazzo.host.abi import TensorMapSlots
from terrazzo.verify.emulation.launches import whole_number

__all__ = ["tensor_map"]

MAP_BYTES, MAX_RANK, MAX_BOX = 128, 5, 256
# Where each field of `tensormap.replace` is, in 32-bit words. The first two hold 64-bit values.
ADDRESS, STRIDES, SIZES, BOX, STEPS = 0, 2, 10, 15, 20
LAST_AXIS, ELEMENT_TYPE, SWIZZLE, FILL, INTERLEAVE, ATOMICITY = range(25, 31)

# In the order of `tensormap.replace.elemtype`: each type, and its bits in global memory.
ELEMENT_BITS = {
    "uint8": 8,
    "uint16": 16,
    "uint32": 32,
    "int32": 32,
    "uint64": 64,
    "int64": 64,
    "float16": 16,
    "float32": 32,
    "float32_ftz": 32,
    "float64": 64,
    "bfloat16": 16,
    "tf32": 32,
    "tf32_ftz": 32,
    "b4x16": 4,
    "b4x16_p64": 4,
    "b6x16_p32": 6,
}
ELEMENT_TYPES = tuple(ELEMENT_BITS)
SWIZZLES = (0, 32, 64, 128)


class TensorMap(bytes):
    """The bytes of a tensor map, with the tensor that they describe."""

    tensor: np.ndarray


def encode(
    address: int,
    element_type: str,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
    fills_nan: bool = False,
) -> bytes:
    """Does the work of `cuTensorMapEncodeTiled`, and refuses what it refuses.

    Axes are innermost first. `strides` are in bytes, and leave out the innermost axis.
    """
    is_padded = "_p" in element_type
    alignment, row_bits = 32 if is_padded else 16, box[0] * (8 if is_padded else ELEMENT_BITS[element_type])
    rules = {
        f"1 to {MAX_RANK} axes, each with a size in the box": 1 <= len(box) == len(sizes) <= MAX_RANK,
        f"an address that is a multiple of {alignment}": address % alignment == 0,
        "sizes from 1 to 2**31": all(1 <= size <= 1 << 31 for size in sizes),
        f"strides that are multiples of {alignment} bytes, from 0 to 2**40": all(
            0 <= stride < 1 << 40 and stride % alignment == 0 for stride in strides
        ),
        f"a box with sizes from 1 to {MAX_BOX}": all(1 <= size <= MAX_BOX for size in box),
        "a box whose rows are a multiple of 16 bytes": row_bits % 128 == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": swizzle in SWIZZLES,
        "a box whose rows are no longer than its swizzle": not swizzle or row_bits <= 8 * swizzle,
        "a float type to fill with NaN": not fills_nan or "float" in element_type,
        "rows of a multiple of 128 padded values, and 128 in the box": not is_padded
        or (sizes[0] % 128 == 0 and box[0] == 128),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(
                f"a tensor map needs {rule}; this one is of {element_type} at {address:#x}, with swizzle "
                f"{swizzle} and, innermost first, sizes {tuple(sizes)}, strides {tuple(strides)} "
                f"and box {tuple(box)}"
            )
    words, rank = np.zeros(MAP_BYTES // 4, np.uint32), len(sizes)
    words.view(np.uint64)[:rank] = address, *strides
    words[SIZES:][:rank], words[BOX:][:rank], words[STEPS:][:rank] = sizes, box, 1
    words[LAST_AXIS], words[ELEMENT_TYPE] = rank - 1, ELEMENT_TYPES.index(element_type)
    words[SWIZZLE], words[FILL] = SWIZZLES.index(swizzle), fills_nan
    return words.tobytes()


def encode_slots(slots: TensorMapSlots) -> bytes:
    """The map that a launch of one of Terrazzo's own kernels asks the driver for."""
    box = (slots.columns, slots.rows, 1, 1, 1)[: slots.rank]
    return encode(slots.address, f"uint{8 * slots.itemsize}", slots.sizes, slots.strides, box, slots.swizzle)


def tensor_map(
    tensor: Any, box: Sequence[int], *, swizzle: int = 0, fill_nan: bool = False, padded_fp4: bool = False
) -> TensorMap:
    """Makes a tiled `CUtensorMap` of a NumPy array, to pass to `run_ptx`.

    `box` is the shape that one copy moves, in the array's order of axes, and `swizzle` is 0, 32, 64 or 128
    bytes. Elements outside the array load as zero, or with `fill_nan` as NaN. With `padded_fp4`, each byte
    holds two values, the last size of `box` counts values, and every 16 take 16 bytes of shared memory.
    """
    if not isinstance(tensor, np.ndarray) or tensor.dtype.hasobject or tensor.itemsize not in (1, 2, 4, 8):
        raise TypeError(f"tensor is {tensor!r:.80}; it should be a NumPy array of numbers of 1 to 8 bytes")
    if not isinstance(box, tuple | list) or not box:
        raise TypeError(f"box is {box!r:.80}; it should be a tuple with a size for each axis")
    if tensor.strides[-1:] != (tensor.itemsize,):
        raise ValueError(f"tensor has the strides {tensor.strides}; its last axis should be contiguous")
    sizes, name = list(tensor.shape[::-1]), tensor.dtype.name
    if padded_fp4:
        sizes[0], name = sizes[0] * 2 * tensor.itemsize, "b4x16_p64"
    element_type = name if name in ELEMENT_BITS else f"uint{8 * tensor.itemsize}"
    box, swizzle = [whole_number(size, "box") for size in reversed(box)], whole_number(swizzle, "swizzle")
    made = TensorMap(
        encode(tensor.ctypes.data, element_type, sizes, tensor.strides[-2::-1], box, swizzle, bool(fill_nan))
    )
    made.tensor = tensor
    return made
