"""How each family of memory instructions forms its addresses, and which queues count it.

A space takes the operands that make up the address, and locates each lane's bytes for a load or a store.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from terrazzo.verify.amd.emulator.native import memory, state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.isa.chips import APERTURE_BITS, PRIVATE_APERTURE, SHARED_APERTURE
from terrazzo.verify.emulation.steps import Lanes, where

_CACHE_POLICIES = ("sc0", "sc1", "nt", "glc", "slc", "dlc", "th", "scope", "nv")
# LLVM widens a scalar load to its alignment, which cannot cross into another page.
_SCALAR_SLACK = 15


class Request(NamedTuple):
    size: int  # Bytes for each lane.
    access: int  # READ, WRITE or ATOMIC.
    data: Lanes  # What a WRITE stores.
    mask: Lanes
    slack: int = 0  # See `locate_global`.


class Located(NamedTuple):
    counts: Lanes
    queues: tuple[tuple[int, Lanes], ...]  # With the lanes for whose sake each counts the operation.

    def issue(self, op: Operands, halves: range = range(0)) -> None:
        """Counts the memory operation in its queues. `halves` are the half registers that it loads."""
        for name in _CACHE_POLICIES:
            op.modifier(name)
        for queue, lanes in self.queues:
            if queue != state.VECTOR or halves or op.chip.generation == 9:  # RDNA counts stores apart.
                loading = lanes if queue == state.SCALAR else lanes & op.mask
                op.translator.issue(queue, lanes, loading, halves)


Space = Callable[[Operands, Sequence[int], Request], Located]


def _check_atomic(op: Operands, address: Lanes, counts: Lanes, request: Request) -> None:
    if request.access == state.ATOMIC:
        misaligned = (counts != 0) & (address.word(0) & request.size - 1 != 0)
        op.steps.fail_if(misaligned, "wild address", f"the address is not a multiple of {request.size}")


def _in_global(op: Operands, address: Lanes, counts: Lanes, request: Request, slack: int = 0) -> None:
    _check_atomic(op, address, counts, request)
    op.steps.do(memory.locate_global, address, counts, int(request.access != state.READ), slack)


def in_lds(op: Operands, address: Lanes, counts: Lanes, request: Request, queue: int = state.LDS) -> None:
    _check_atomic(op, address, counts, request)
    op.steps.do(memory.locate_lds, address, counts, request.access, queue, request.data)


def is_not_masked(address: Lanes) -> Lanes:
    """Whether an LDS address is a real one. Triton masks lanes with 0x7fffffff, which the chip drops."""
    return address - 0x7FFF0000 > 0x30000


def _scaled(op: Operands, offset: Lanes, request: Request) -> Lanes:
    return offset * request.size if op.modifier("scale_offset") else offset


def _flat_address(op: Operands, operands: Sequence[int], request: Request) -> Lanes:
    vector, *scalar = operands
    if not scalar or op.is_off(scalar[0]):
        return op.read(vector, "u64") + op.offset
    offset = op.read(vector, "i32" if op.chip.has_signed_offsets else "u32").to("u64")
    return op.read(scalar[0], "u64") + _scaled(op, offset, request) + op.offset


def global_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    counts = request.mask & request.size
    _in_global(op, _flat_address(op, operands, request), counts, request, request.slack)
    return Located(counts, ((state.VECTOR, op.steps.all),))


def flat_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    address, counts = _flat_address(op, operands, request), request.mask & request.size
    is_shared = address.word(1) == SHARED_APERTURE
    is_private = address.word(1) ^ PRIVATE_APERTURE < 1 << APERTURE_BITS
    _in_global(op, address, counts & ~(is_shared | is_private), request)
    in_lds(op, address, counts & is_shared, request)
    op.steps.do(memory.locate_scratch, address, counts & is_private)
    return Located(counts, ((state.LDS, request.mask & is_shared), (state.VECTOR, request.mask & ~is_shared)))


def scratch_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    vector, scalar = (op.steps.zero if op.is_off(index) else op.read(index, "u32") for index in operands)
    counts = request.mask & request.size
    op.steps.do(memory.locate_scratch, _scaled(op, vector, request) + scalar + op.offset, counts)
    return Located(counts, ((state.VECTOR, op.steps.all),))


def lds_space(op: Operands, operands: Sequence[int], request: Request, offset: int | None = None) -> Located:
    address = op.read(operands[0], "u32") + (op.offset if offset is None else offset)
    counts = request.mask & is_not_masked(address) & request.size
    in_lds(op, address, counts, request)
    return Located(counts, ((state.LDS, op.steps.all),))


class _Buffer(NamedTuple):
    base: Lanes
    records: Lanes
    stride: Lanes


def _buffer(op: Operands, index: int, is_vector: bool) -> _Buffer:
    words, steps = op.rows(index, 4), op.steps
    if op.chip.has_wide_buffers:
        records = (words.word(2).view("u64") & (1 << 38) - 1) << 7 | words.field(57, 7).to("u64")
        found = _Buffer(words.view("u64") & (1 << 57) - 1, records, words.field(108, 14))
        unusual = words.field(122, 6) != 0
    else:
        found = _Buffer(words.view("u64") & (1 << 48) - 1, words.word(2).to("u64"), words.field(48, 14))
        unusual = words.field(119, 1) != 0
        if is_vector:
            data_format = words.field(111, 4) if op.chip.generation == 9 else words.field(108, 6)
            message = "the buffer descriptor's format is 0, so the chip takes it to be unbound"
            steps.fail_if((data_format == 0) & (words.word(2) != 0) & steps.active, "wild address", message)
    if is_vector:
        message = "swizzled, scaled and lane-indexed buffers are not emulated (the descriptor ends in {:#x})"
        steps.fail_if(unusual & steps.active, "unsupported", message, words.word(3))
    return found


def _bytes_in_range(offset: Lanes, limit: Lanes, size: int, op: Operands, request: Request) -> Lanes:
    """The bytes of a buffer access that pass the range check, which applies to each dword."""
    room = (limit - offset).view("i64").clamp(0, size).word(0)
    if size <= 4 or request.access == state.ATOMIC:
        return (room == size) & size
    if op.chip.has_wide_buffers:  # Measured on gfx1250 (Triton PR 12512): a cut vector loses one word more.
        room = where(room == size, size, room.maximum(4) - 4)
    return room & ~3


def buffer_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    """Locates a buffer access. On every chip the scalar offset is range-checked, despite LLVM's manual."""
    vector, descriptor, scalar = operands
    steps, buffer = op.steps, _buffer(op, descriptor, is_vector=True)
    has_index, has_offset = op.modifier("idxen"), op.modifier("offen")
    within = op.rows(vector).word(has_index) if has_offset else steps.zero
    offset = (within.to("u64" if op.chip.has_wide_buffers else "u32") + op.offset).to("u64")
    offset += op.read(scalar, "u32").to("u64")
    index = op.rows(vector).to("u64") if has_index else steps.constant(0, "u64")
    if has_index:
        offset += index * buffer.stride.to("u64")
    counts = _bytes_in_range(offset, buffer.records, request.size, op, request)
    by_index = (index < buffer.records) & request.size
    if op.chip.generation == 9:
        counts = where(buffer.stride != 0, by_index, counts) if has_index else counts
    elif not op.chip.has_wide_buffers:  # The descriptor picks the check.
        in_record = within + (op.offset + request.size) <= buffer.stride
        checks = (by_index & in_record, by_index, (buffer.records != 0) & request.size)
        for selector, checked in enumerate(checks):
            counts = where(op.rows(descriptor).field(124, 2) == selector, checked, counts)
    counts &= request.mask
    _in_global(op, buffer.base + offset, counts, request)
    return Located(counts, ((state.VECTOR, steps.all),))


def _scalar_offset(op: Operands, index: int, request: Request) -> Lanes:
    operand = op.operand(index)
    if isinstance(operand[0], int):
        return op.steps.constant(operand[0], "u64")
    return _scaled(op, op.read(index, "u32").to("u64"), request) + op.offset


def scalar_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    address = op.read(operands[0], "u64") + _scalar_offset(op, operands[1], request)
    counts, slack = request.mask & request.size, _SCALAR_SLACK * (request.access == state.READ)
    _in_global(op, address & -min(request.size, 4), counts, request, slack)
    return Located(counts, ((state.SCALAR, op.steps.all),))


def scalar_buffer_space(op: Operands, operands: Sequence[int], request: Request) -> Located:
    buffer, offset = _buffer(op, operands[0], is_vector=False), _scalar_offset(op, operands[1], request)
    room = (buffer.records * buffer.stride.maximum(1).to("u64") - offset).view("i64").clamp(0, request.size)
    counts = room.word(0) & -min(request.size, 4) & request.mask
    _in_global(op, buffer.base + offset & -min(request.size, 4), counts, request)
    return Located(counts, ((state.SCALAR, op.steps.all),))


SPACES: dict[str, Space] = {
    "global": global_space,
    "flat": flat_space,
    "scratch": scratch_space,
    "buffer": buffer_space,
    "ds": lds_space,
    "s": scalar_space,
    "s_buffer": scalar_buffer_space,
}


def data_and_address(op: Operands, family: str, returns: bool) -> tuple[int, list[int]]:
    """The indices of a store's or an atomic's first data operand, and of its address operands."""
    if family in ("buffer", "s", "s_buffer"):
        return 0, list(range(1, op.count))
    return returns + 1, [int(returns), *([] if family == "ds" else range(returns + 2, op.count))]
