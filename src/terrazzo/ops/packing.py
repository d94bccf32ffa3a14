"""The in-memory form of packed weights on a CPU. `shuffling` has that on a GPU.

Rows go in *bands* of as many as a float32 vector has lanes. A band is contiguous, and each register of it,
a *cell*, holds four consecutive codes of each row. So the lanes of a product run along the output: nothing
is summed across lanes, and each band is one long stream. Packing also finds out whether any code is NaN.
4-bit codes are packed as their bytes, so a cell holds eight. Where each row has scales of its own, those of a
band lie side by side too.
"""

import mmap
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

import terrazzo as tz
from terrazzo.host.alignment import aligned_empty
from terrazzo.host.places import Place
from terrazzo.host.scopes import on_host
from terrazzo.host.tensors import Library, Signature, numpy_dtype
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, Decoder, decoder_for, magnitude_codes, quickest_decoder
from terrazzo.ops.shuffling import shuffle_band, shuffled_shape, unshuffle_band
from terrazzo.ops.stacks import launch_on_matrices
from terrazzo.runtime.devices import current_target, use_target
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.cpu.paths import PATHS

# K is padded with zeros to a multiple of this, the bytes in a row that one transposition takes at most.
PADDING = 64
CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Packing:
    """What code that reads packed weights has to know of them."""

    target: str
    has_nan: bool
    has_banded_scales: bool = False
    # The facts that choose the decoder, and so the order within a cell. They differ among hosts of one path.
    decoding: tuple[bool, ...] = ()


# The same for all GPUs. It does not look for NaN, since the answer would have to be waited for.
SHUFFLED = Packing("gpu", has_nan=True)


@tz.function
def band_rows() -> int:
    return tz.target().vector_bytes // 4


@tz.function
def transposed_cell(dtype: tz.DType) -> Layout:
    """(row, k) to a lane of the cells that `transpose_band` gives."""
    depth = 4 // dtype.itemsize
    return Layout((band_rows(), depth), (depth, 1))


@tz.function
def packed_cell(dtype: tz.DType) -> Layout:
    """(row, k) to a lane, such that the quickest decoder gives one vector for each k."""
    return _cell_for(dtype, band_rows(), quickest_decoder(dtype))


@tz.function
def _cell_for(dtype: tz.DType, rows: int, decoder: Decoder) -> Layout:
    depth = 4 // dtype.itemsize
    return Layout((rows, depth), (depth, 1) if dtype is tz.uint8 or decoder.parts > 1 else (1, rows))


@tz.function
def rearrange(cell: Any, source: Layout, destination: Layout) -> Any:
    places = sorted([(destination(index), source(index)) for index in range(len(cell))])
    return tz.permute(cell, [lane for _, lane in places])


@tz.function
def transpose_band(registers: Any) -> Any:
    """A register of each row of a band into as many cells: a transposition of 32-bit words."""
    count, words = len(registers), [each.bitcast(tz.int32) for each in registers]
    for distance in [1 << bit for bit in range(count.bit_length() - 1)]:
        low = [lane if lane & distance == 0 else count + lane - distance for lane in range(count)]
        words = [
            tz.permute(
                words[row & ~distance], [lane + (row & distance) for lane in low], words[row | distance]
            )
            for row in range(count)
        ]
    return [each.bitcast(registers[0].dtype) for each in words]


@tz.kernel
def _pack_band(codes: tz.Tensor, packed: tz.Tensor, found_nan: tz.Tensor) -> None:
    band, rows, width = tz.program_id(0), band_rows(), tz.target().vector_bytes
    largest = tz.splat(0, width, tz.uint8)
    for start in range(0, packed.shape[1] // rows, width):
        tile = tz.private((rows, width), codes.dtype)
        for row in range(rows):
            tile[row, tz.lanes(0, width)] = 0
            if band * rows + row < codes.shape[0]:
                tile[row, tz.lanes(0, width)] = codes[band * rows + row, tz.lanes(start, width)]
        for number, cell in enumerate(transpose_band([tile[row, tz.lanes(0, width)] for row in range(rows)])):
            largest = tz.maximum(largest, magnitude_codes(cell))
            arranged = rearrange(cell, transposed_cell(codes.dtype), packed_cell(codes.dtype))
            packed.unchecked()[band, tz.lanes(start * rows + number * width, width)] = arranged
    if codes.dtype.is_float and tz.max(largest) == NAN_MAGNITUDE:
        tz.atomic_max(found_nan, 0, 1)


@tz.kernel
def _unpack_band(codes: tz.Tensor, packed: tz.Tensor, cell: tz.Const[Layout]) -> None:
    band, rows = tz.program_id(0), cell.shape[0]
    along_k = Layout((4, packed.shape[1] // (4 * rows)), (cell.stride[1], 4 * rows))
    for row in range(min(rows, codes.shape[0] - band * rows)):
        source, destination = packed[band].unchecked(), codes[band * rows + row]
        for k in range(codes.shape[1]):
            destination[k] = source[cell(row, 0) + along_k(k)]


@tz.program
def _unpack_bands(codes: tz.Tensor, packed: tz.Tensor, rows: tz.Const[int], decoding: tz.Const[Any]) -> None:
    cell = _cell_for(codes.dtype, rows, decoder_for(codes.dtype, *decoding))
    launch_on_matrices(_unpack_band, packed.shape[-2], (codes, packed), cell)


@tz.kernel
def _pack_scales(scales: tz.Tensor, packed: tz.Tensor, found_nan: tz.Tensor) -> None:
    band, lanes = tz.program_id(0), band_rows()
    for lane in range(lanes):
        row = scales[min(band * lanes + lane, scales.shape[0] - 1)]
        for group in range(scales.shape[1]):
            packed[band, group * lanes + lane] = row[group]
            if scales.dtype.bits == 8 and tz.isnan(row[group].to(tz.float32)):
                tz.atomic_max(found_nan, 0, 1)


@tz.kernel
def _unpack_scales(scales: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    band, lanes = tz.program_id(0), packed.shape[1] // max(1, scales.shape[1])
    for lane in range(min(lanes, scales.shape[0] - band * lanes)):
        for group in range(scales.shape[1]):
            scales[band * lanes + lane, group] = packed[band, group * lanes + lane]


@tz.program
def _for_each_band(
    kernel: tz.Const[Any], codes: tz.Tensor, packed: tz.Tensor, found_nan: tz.Tensor | None
) -> None:
    launch_on_matrices(kernel, packed.shape[-2], (codes, packed), found_nan)


def _aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    """Huge pages back only the whole ones in the range, so no more memory is touched than is asked for."""
    if size < _HUGE_PAGE:
        return aligned_empty((size,))
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with suppress(AttributeError, OSError):  # not Linux, or no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return memory[start : start + size]


def _decoding(target: tz.Target) -> tuple[bool, ...]:
    return () if target.wave_size > 1 else (target.fast_subnormals, target.converts_float16)


def is_packed_for(packing: Packing, place: Place | None) -> bool:
    """Whether weights in this place would take the same form now."""
    return (packing.target, packing.decoding) == (packing_target(place), _decoding(current_target(place)))


def packing_target(place: Place | None) -> str:
    """Whose form weights in this place take now."""
    target = current_target(place)
    return SHUFFLED.target if target.wave_size > 1 else target.name


def pack(codes: Any, library: Library, signature: Signature, shape: tuple[int, ...]) -> tuple[Any, Packing]:
    """[..., N, K] codes as [..., bands, bytes]."""
    if packing_target(signature.place) == SHUFFLED.target:
        shuffled = library.empty(shuffled_shape(shape), signature.dtype, signature.place)
        _for_each_band(shuffle_band, codes, shuffled, None)
        return shuffled, SHUFFLED
    *leading, rows, depth = shape
    target, found_nan = current_target(), np.zeros(1, np.int32)
    lanes = target.vector_bytes // 4
    packed_shape = (*leading, tz.cdiv(rows, lanes), tz.cdiv(depth, PADDING) * PADDING * lanes)
    packed = _aligned_bytes(prod(packed_shape)).view(numpy_dtype(signature.dtype)).reshape(packed_shape)
    with on_host("packing"):
        _for_each_band(_pack_band, codes, packed, found_nan)
    return packed, Packing(target.name, bool(found_nan[0]), decoding=_decoding(target))


def pack_scales(scales: Any, library: Library, packing: Packing) -> tuple[Any, Packing]:
    """[..., N, groups] scales or offsets as [..., bands, groups * rows of a band]."""
    signature, slots = library.read(scales, "scale")
    *leading, rows, groups = slots[1 : 1 + signature.ndim]
    lanes, found_nan = current_target().vector_bytes // 4, np.zeros(1, np.int32)
    packed = library.empty((*leading, tz.cdiv(rows, lanes), groups * lanes), signature.dtype)
    with on_host("packing"):
        _for_each_band(_pack_scales, scales, packed, found_nan)
    return packed, replace(packing, has_nan=packing.has_nan or bool(found_nan[0]), has_banded_scales=True)


def unpack_scales(packed: Any, scales: Any) -> None:
    with use_target(host_paths()["generic"]):
        _for_each_band(_unpack_scales, scales, packed, None)


def unpack(packed: Any, packing: Packing, codes: Any) -> None:
    """Works whichever target is in use."""
    if packing.target == SHUFFLED.target:
        _for_each_band(unshuffle_band, codes, packed, None)
        return
    with use_target(host_paths()["generic"]):
        _unpack_bands(codes, packed, PATHS[packing.target].vector_bytes // 4, packing.decoding)


def check_target(packing: Packing, place: Place | None) -> None:
    if not is_packed_for(packing, place):
        packed_for = "GPUs" if packing.target == SHUFFLED.target else packing.target
        packed_for += " on another machine" * (packing.target == packing_target(place))
        raise ValueError(
            f"the weights are packed for {packed_for}, not for {current_target(place).name}; "
            "call .packed() on them again"
        )
