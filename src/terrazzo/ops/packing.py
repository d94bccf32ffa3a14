"""The in-memory layouts of packed weights, and the programs that convert to and from them.

On a CPU, rows go in *panels* of as many as a float32 vector has lanes. A panel is contiguous, and each
register of it, a *cell*, holds four consecutive codes of each row. So the lanes of a product run along N:
nothing is summed across lanes, and a panel is read sequentially. 4-bit codes are packed as their bytes, so a
cell holds eight. Where each row has scales of its own, those of a panel lie side by side too.

On a GPU the layout is AITER's (16, 16) shuffle. A panel has 16 rows, and is a run of row-major 16 x 16
squares along K, so the lanes of a wave read a matrix instruction's operand from adjacent addresses.

Both pad the edges with zeros. The kernels' names are part of the variant keys of released bundles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import terrazzo as tz
from terrazzo.host.devices import Device
from terrazzo.host.provider import current_target, portable_target, target_named
from terrazzo.host.scopes import on_host
from terrazzo.host.tensors import Library
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, Decoder, decoder_for, magnitude_codes, quickest_decoder

# On a CPU, K is padded to a multiple of this: the most bytes of a row that one transposition takes.
PADDING = 64
CACHE_LINE = 64
# The side of a square in the GPU layout, and how many squares a workgroup moves at a time.
SQUARE, _SQUARES = 16, 16


@dataclass(frozen=True)
class Packing:
    """The layout of one packed tensor: all that a kernel has to know to read it."""

    target: str
    has_nan: bool
    # Whether the scales and offsets are packed in panels too.
    has_banded_scales: bool = False
    # The facts that choose the decoder, and so the order within a cell. They differ among hosts of one path.
    decoding: tuple[bool, ...] = ()
    # Whether the codes have been rounded for this target's byte products, and lie as `transposed_cell`s.
    is_requantized: bool = False


# The layout of all GPUs. Packing does not look for NaN there, since the host would have to wait.
SHUFFLED = Packing("gpu", has_nan=True)


@tz.function
def launch_on_matrices(kernel: Any, workgroups: tz.Index, stacks: Sequence[tz.Tensor], *others: Any) -> None:
    """Launch a kernel that takes matrices once for each index into the stacks' shared leading axes."""
    if stacks[0].ndim == 2:
        kernel[workgroups](*stacks, *others)
    else:
        for index in range(stacks[0].shape[0]):
            launch_on_matrices(kernel, workgroups, [each[index] for each in stacks], *others)


# The CPU layout


@tz.function
def panel_rows() -> int:
    """The number of rows in a panel on this CPU."""
    return tz.target().vector_bytes // 4


@tz.function
def transposed_cell(dtype: tz.DType) -> Layout:
    """The map from (row, k) to a lane of the cells that `transpose_panel` returns."""
    depth = 4 // dtype.itemsize
    return Layout((panel_rows(), depth), (depth, 1))


@tz.function
def packed_cell(dtype: tz.DType) -> Layout:
    """The map from (row, k) to a lane of a packed cell, such that decoding gives one vector for each k."""
    return _cell_for(dtype, panel_rows(), quickest_decoder(dtype))


@tz.function
def _cell_for(dtype: tz.DType, rows: int, decoder: Decoder) -> Layout:
    depth = 4 // dtype.itemsize
    return Layout((rows, depth), (depth, 1) if dtype is tz.uint8 or decoder.parts > 1 else (1, rows))


@tz.function
def rearrange(cell: tz.Vector, source: Layout, destination: Layout) -> tz.Vector:
    """Permute a cell's lanes from one layout to another."""
    places = sorted([(destination(index), source(index)) for index in range(len(cell))])
    return tz.permute(cell, [lane for _, lane in places])


@tz.function
def transpose_panel(registers: Sequence[tz.Vector], word: tz.DType = tz.int32) -> list[tz.Vector]:
    """Turn one register from each row of a panel into as many cells, by transposing 32-bit words."""
    count, words = len(registers), [each.bitcast(word) for each in registers]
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
    panel, rows, width = tz.program_id(0), panel_rows(), tz.target().vector_bytes
    largest = tz.splat(0, width, tz.uint8)
    for start in range(0, packed.shape[1] // rows, width):
        tile = tz.private((rows, width), codes.dtype)
        for row in range(rows):
            tile[row, tz.lanes(0, width)] = 0
            if panel * rows + row < codes.shape[0]:
                tile[row, tz.lanes(0, width)] = codes[panel * rows + row, tz.lanes(start, width)]
        cells = transpose_panel([tile[row, tz.lanes(0, width)] for row in range(rows)])
        for number, cell in enumerate(cells):
            largest = tz.maximum(largest, magnitude_codes(cell))
            arranged = rearrange(cell, transposed_cell(codes.dtype), packed_cell(codes.dtype))
            packed.unchecked()[panel, tz.lanes(start * rows + number * width, width)] = arranged
    if codes.dtype.is_float and tz.max(largest) == NAN_MAGNITUDE:
        tz.atomic_max(found_nan, 0, 1)


@tz.kernel
def _unpack_band(codes: tz.Tensor, packed: tz.Tensor, cell: tz.Const[Layout]) -> None:
    panel, rows = tz.program_id(0), cell.shape[0]
    along_k = Layout((4, packed.shape[1] // (4 * rows)), (cell.stride[1], 4 * rows))
    for row in range(min(rows, codes.shape[0] - panel * rows)):
        source, destination = packed[panel].unchecked(), codes[panel * rows + row]
        for k in range(codes.shape[1]):
            destination[k] = source[cell(row, 0) + along_k(k)]


@tz.kernel
def _pack_scales(scales: tz.Tensor, packed: tz.Tensor, found_nan: tz.Tensor) -> None:
    panel, lanes = tz.program_id(0), panel_rows()
    for lane in range(lanes):
        row = scales[min(panel * lanes + lane, scales.shape[0] - 1)]
        for group in range(scales.shape[1]):
            packed[panel, group * lanes + lane] = row[group]
            if scales.dtype.bits == 8 and tz.isnan(row[group].to(tz.float32)):
                tz.atomic_max(found_nan, 0, 1)


@tz.kernel
def _unpack_scales(scales: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    panel, lanes = tz.program_id(0), packed.shape[1] // max(1, scales.shape[1])
    for lane in range(min(lanes, scales.shape[0] - panel * lanes)):
        for group in range(scales.shape[1]):
            scales[panel * lanes + lane, group] = packed[panel, group * lanes + lane]


# The GPU layout


def shuffled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape [..., panels, codes of a panel] that codes of shape [..., N, K] take when shuffled."""
    *leading, N, K = shape
    return (*leading, tz.cdiv(N, SQUARE), tz.cdiv(K, SQUARE) * SQUARE * SQUARE)


@tz.function
def _swap_outer_axes(tile: tz.Tile, outer: int, inner: int) -> tz.Tile:
    return tz.transpose(tile.reshape(outer, inner, SQUARE), (1, 0, 2))


@tz.kernel
def shuffle_band(codes: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    panel, width = tz.program_id(0), _SQUARES * SQUARE
    for start in range(0, codes.shape[1], width):
        rows = codes.view(tz.uint8)[tz.span(panel * SQUARE, SQUARE), tz.span(start, width)]
        squares = _swap_outer_axes(rows, SQUARE, _SQUARES).reshape(SQUARE * width)
        packed.view(tz.uint8)[panel, tz.span(start * SQUARE, SQUARE * width)] = squares


@tz.kernel
def unshuffle_band(codes: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    panel, width = tz.program_id(0), _SQUARES * SQUARE
    for start in range(0, codes.shape[1], width):
        squares = packed.view(tz.uint8)[panel, tz.span(start * SQUARE, SQUARE * width)]
        rows = _swap_outer_axes(squares, _SQUARES, SQUARE).reshape(SQUARE, width)
        codes.view(tz.uint8)[tz.span(panel * SQUARE, SQUARE), tz.span(start, width)] = rows


# Packing and unpacking


@tz.program
def pack_program(
    kernel: tz.Const[Any], codes: tz.Tensor, packed: tz.Tensor, found_nan: tz.Tensor | None
) -> None:
    """Run one of this module's kernels on every panel of every matrix."""
    launch_on_matrices(kernel, packed.shape[-2], (codes, packed), found_nan)


@tz.program
def unpack_program(
    codes: tz.Tensor, packed: tz.Tensor, rows: tz.Const[int], decoding: tz.Const[tuple[bool, ...]]
) -> None:
    """Unpack codes from the layout of any CPU, whose panels have `rows` rows."""
    cell = _cell_for(codes.dtype, rows, decoder_for(codes.dtype, *decoding))
    launch_on_matrices(_unpack_band, packed.shape[-2], (codes, packed), cell)


@tz.program
def _unpack_requantized(codes: tz.Tensor, packed: tz.Tensor, rows: tz.Const[int]) -> None:
    launch_on_matrices(_unpack_band, packed.shape[-2], (codes, packed), Layout((rows, 4), (4, 1)))


def layout_for(device: Device | None) -> tuple[str, tuple[bool, ...]]:
    """The `target` and `decoding` of the layout that weights on this device would be packed in now."""
    target = current_target(device)
    if target.is_gpu:
        return SHUFFLED.target, SHUFFLED.decoding
    return target.name, (target.fast_subnormals, target.converts_float16)


def is_packed_for(packing: Packing, device: Device | None) -> bool:
    """Whether the current target for `device` reads this layout."""
    return (packing.target, packing.decoding) == layout_for(device)


def check_packed_for(packing: Packing, device: Device | None) -> None:
    if not is_packed_for(packing, device):
        packed_for = "GPUs" if packing.target == SHUFFLED.target else packing.target
        packed_for += " on another machine" * (packing.target == layout_for(device)[0])
        raise ValueError(
            f"the weights are packed for {packed_for}, not for {current_target(device).name}; "
            "call .packed() on them again"
        )


def _pack_on_cpu(kernel: Any, source: tz.Operand, packed: Any, library: Library) -> bool:
    """Fill `packed`, and return whether the source holds a NaN."""
    found_nan = library.zeros((1,), tz.int32)
    with on_host("packing"):
        pack_program(kernel, source, packed, found_nan)
        return any(found_nan.tolist())


def pack(codes: tz.Operand, library: Library) -> tuple[Any, Packing]:
    """Pack [..., N, K] codes for the current target, as a tensor [..., panels, bytes] of `library`."""
    target, (*leading, N, K) = current_target(codes.device), codes.shape
    if target.is_gpu:
        shuffled = library.empty(shuffled_shape(codes.shape), codes.dtype, codes.device)
        pack_program(shuffle_band, codes, shuffled, None)
        return shuffled, SHUFFLED
    rows = target.vector_bytes // 4
    packed = library.zeros((*leading, tz.cdiv(N, rows), tz.cdiv(K, PADDING) * PADDING * rows), codes.dtype)
    has_nan = _pack_on_cpu(_pack_band, codes, packed, library)
    return packed, Packing(target.name, has_nan, decoding=layout_for(None)[1])


def pack_scales(scales: tz.Operand, library: Library, packing: Packing) -> tuple[Any, Packing]:
    """Pack [..., N, groups] scales or offsets for this CPU, as [..., panels, groups * rows of a panel]."""
    rows, (*leading, N, groups) = current_target().vector_bytes // 4, scales.shape
    packed = library.empty((*leading, tz.cdiv(N, rows), groups * rows), scales.dtype)
    has_nan = _pack_on_cpu(_pack_scales, scales, packed, library)
    return packed, replace(packing, has_nan=packing.has_nan or has_nan, has_banded_scales=True)


def unpack(packed: Any, packing: Packing, codes: Any) -> None:
    """Write packed codes into `codes` in their ordinary order, whichever target is in use."""
    if packing.target == SHUFFLED.target:
        pack_program(unshuffle_band, codes, packed, None)
        return
    rows = target_named(packing.target).vector_bytes // 4
    with portable_target():
        if packing.is_requantized:
            _unpack_requantized(codes, packed, rows)
        else:
            unpack_program(codes, packed, rows, packing.decoding)


def unpack_scales(packed: Any, scales: Any) -> None:
    """Write what `pack_scales` returned into `scales`, in their ordinary order."""
    with portable_target():
        pack_program(_unpack_scales, scales, packed, None)
