"""gfx1250's tensor DMA. The tile is cut into pieces of at most 16 bytes, and each lane copies one a round."""

from typing import NamedTuple

from terrazzo.verify.amd.emulator.native import memory, state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics.memory import Width, check_multicast, load, store_to_lds
from terrazzo.verify.amd.emulator.semantics.spaces import Located, Request, in_lds
from terrazzo.verify.amd.emulator.semantics.table import instruction
from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.native import stepping
from terrazzo.verify.emulation.steps import Lanes, where

_PIECE = 16
_MAX_TILE_BYTES = 320 << 10
_GROUP_WORDS = (4, 8, 4, 4)

# Each field's first bit in the four groups laid end to end, and its count of bits.
_FIELDS = {
    "enabled": (0, 2),
    "has_wide_indices": (30, 1),
    "gathers": (31, 1),
    "lds_address": (32, 32),
    "global_address": (64, 57),
    "workgroups": (128, 16),
    "element_size_log": (144, 2),
    "arrives_or_iterates": (146, 2),
    "pads": (148, 1),
    "pad_interval_log": (150, 3),
    "pad_words": (153, 7),
}
_INDICES_WORD = 12


class _Axis(NamedTuple):
    """Where one axis's fields start in a tensor descriptor, in bits. The innermost axis has no stride."""

    extent: int
    tile: int
    stride: int | None


_AXES = (
    _Axis(176, 240, None),
    _Axis(208, 256, 288),
    _Axis(384, 272, 336),
    _Axis(416, 496, 448),
    _Axis(560, 592, 512),
)


class _Descriptor:
    def __init__(self, op: Operands) -> None:
        words: list[Lanes | int] = []
        for index, size in enumerate(_GROUP_WORDS):
            words += [0] * size if op.is_off(index) else map(op.rows(index, size).word, range(size))
        self.words = op.steps.join(*words, 0)
        self.axes = _AXES[:3] if op.is_off(2) else _AXES

    def bits(self, first: int, count: int) -> Lanes:
        value = self.words.word(first // 32).view("u64") >> first % 32 & (1 << count) - 1
        return value if count > 32 else value.word(0)

    def __getitem__(self, name: str) -> Lanes:
        return self.bits(*_FIELDS[name])

    def gathered_row(self, number: Lanes) -> Lanes:
        is_wide = self["has_wide_indices"] != 0
        word = self.words.word(_INDICES_WORD).from_lane((where(is_wide, number, number >> 1) & 7) * state.ROW)
        return where(is_wide, word, word >> number * 16 & 0xFFFF)


@instruction("tensor_load_to_lds tensor_store_from_lds")
def _copy_tile(op: Operands) -> None:
    steps, descriptor, loads = op.steps, _Descriptor(op), "load" in op.instruction.opcode
    with steps.unless(descriptor["enabled"] == 0):
        message = "tensor DMA that iterates, or arrives at a barrier in LDS, is not emulated"
        steps.fail_if(descriptor["arrives_or_iterates"], "unsupported", message)
        if loads:
            check_multicast(op, descriptor["workgroups"])
        _copy_pieces(op, descriptor, loads)
    Located(steps.zero, ((state.TENSOR, steps.all),)).issue(op)


def _copy_pieces(op: Operands, descriptor: _Descriptor, loads: bool) -> None:
    steps, (inner, *outer) = op.steps, descriptor.axes
    size_log, gathers = descriptor["element_size_log"], descriptor["gathers"] != 0
    row_bytes = descriptor.bits(inner.tile, 16) << size_log
    valid_bytes = descriptor.bits(inner.extent, 32).minimum(0xFFFF) << size_log
    interval_log = descriptor["pad_interval_log"] + 3
    padding = (descriptor["pad_words"] + 1) * 4 * descriptor["pads"] if loads else steps.zero
    # A piece lies within one row, and between two pads.
    multiples = row_bytes | _PIECE | (padding != 0) & 1 << interval_log
    piece = multiples & -multiples

    # An axis whose tile is 0 is unused. A gather has one outer axis, and its indices in the others' fields.
    axes, total = [], row_bytes.to("f64")
    for number, axis in enumerate(outer):
        assert axis.stride is not None
        tile = descriptor.bits(axis.tile, 16) & ~gathers if number else descriptor.bits(axis.tile, 16)
        extent = where(tile == 0, 1, descriptor.bits(axis.extent, 32))
        axes.append((tile.maximum(1), extent, descriptor.bits(axis.stride, 48) << size_log))
        total *= (tile if number == 0 else tile.maximum(1)).maximum(~gathers & 1).to("f64")
    steps.fail_if(total > _MAX_TILE_BYTES, "wild address", "the tile is larger than LDS")
    end, lds_start, global_start = total.to("u32"), descriptor["lds_address"], descriptor["global_address"]
    offset = steps.join(steps.lane * piece)

    round_starts = steps.count
    row, counts = offset // row_bytes, (offset < end) & piece
    column = offset - row * row_bytes
    address = global_start + column.to("u64")
    fetched = counts.minimum(valid_bytes - valid_bytes.minimum(column))
    for number, (tile, extent, stride) in enumerate(axes):
        index, row = row % tile, row // tile
        if number == 0 and len(axes) > 2:
            index = where(gathers, descriptor.gathered_row(index), index)
        address, fetched = address + index.to("u64") * stride, fetched & (index < extent)
    in_tile = lds_start + offset + (offset >> interval_log) * padding
    if loads:
        steps.do(memory.locate_global, address, fetched, 0, 0)
        store_to_lds(op, in_tile, counts, load(op, fetched, Width(_PIECE)), state.TENSOR)
    else:
        in_lds(op, in_tile, fetched, Request(_PIECE, state.ASYNC_READ, steps.zero, counts), state.TENSOR)
        data = load(op, fetched, Width(_PIECE))
        steps.do(memory.locate_global, address, fetched, 1, 0)
        steps.do(transfers.store, data, fetched)
    offset.assign(offset + piece * steps.lanes)
    steps.do(stepping.go_to_step, offset < end, round_starts)
