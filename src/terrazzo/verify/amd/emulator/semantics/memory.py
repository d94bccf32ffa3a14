"""Loads, stores, and copies between global memory and LDS."""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics import spaces
from terrazzo.verify.amd.emulator.semantics.spaces import SPACES, Located, Request, data_and_address
from terrazzo.verify.amd.emulator.semantics.table import instruction
from terrazzo.verify.amd.isa.instructions import M0
from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.steps import Lanes, ballot


class Width(NamedTuple):
    size: int
    signed: bool = False
    half: int | None = None  # Of the register, for the d16 forms.

    @property
    def words(self) -> int:
        return -(-self.size // 4)


def load(op: Operands, counts: Lanes, width: Width) -> Lanes:
    value = op.steps.make(transfers.load, counts, width.words, rows=width.words)
    return value.field(0, 8 * width.size, signed=True).bits if width.signed else value


def _lanes(op: Operands, family: str) -> Lanes:
    return op.steps.all if family in ("s", "s_buffer") else op.mask


def _load(family: str, width: Width, op: Operands) -> None:
    if op.modifier("lds"):
        _load_to_lds(family, width, op)
        return
    request = Request(width.size, state.READ, op.steps.zero, _lanes(op, family))
    located = SPACES[family](op, range(1, op.count), request)
    value, half = load(op, located.counts, width), width.half
    if half is None:
        op.put(0, value, width.words, loads=True)
    elif op.chip.generation == 9:  # With ECC, which these chips always have, the other half is cleared.
        op.put(0, (value & 0xFFFF) << 16 * half, loads=True)
    else:
        op.put_field(0, value, 16 * half, 16, loads=True)
    located.issue(op, op.halves(0, half if op.chip.generation >= 12 else None))


def _store(family: str, width: Width, op: Operands) -> None:
    source, address = data_and_address(op, family, returns=False)
    half = width.half or (op.register(source).half == "h" if width.size < 4 else None)
    data = op.rows(source, width.words, half) >> 16 if half else op.rows(source, width.words, half)
    located = SPACES[family](op, address, Request(width.size, state.WRITE, data, _lanes(op, family)))
    op.steps.do(transfers.store, data, located.counts)
    located.issue(op)


def _pair_offsets(op: Operands, size: int) -> list[int]:
    unit = size * 64 if "64_b" in op.instruction.opcode else size
    return [op.modifier(name) * unit for name in ("offset0", "offset1")]


def _load_two(width: Width, op: Operands) -> None:
    words = []
    for offset in _pair_offsets(op, width.size):
        located = spaces.lds_space(op, [1], Request(width.size, state.READ, op.steps.zero, op.mask), offset)
        value = load(op, located.counts, width)
        words += [value.word(at) for at in range(width.words)]
    op.put(0, op.steps.join(*words), len(words), loads=True)
    located.issue(op, op.halves(0))


def _store_two(width: Width, op: Operands) -> None:
    # Where the offsets are equal, only the first value is stored.
    for source, offset in reversed(list(enumerate(_pair_offsets(op, width.size), 1))):
        data = op.rows(source, width.words)
        located = spaces.lds_space(op, [0], Request(width.size, state.WRITE, data, op.mask), offset)
        op.steps.do(transfers.store, data, located.counts)
    located.issue(op)


def _by_lane_number(op: Operands, request: Request) -> Located:
    address = (op.translator.scalar(M0) & 0xFFFF) + op.steps.lane * 4 + op.offset
    spaces.in_lds(op, address, op.mask & 4, request)
    return Located(op.mask & 4, ((state.LDS, op.steps.all),))


@instruction("ds_{read,load}_addtid_b32")
def _load_by_lane_number(op: Operands) -> None:
    located = _by_lane_number(op, Request(4, state.READ, op.steps.zero, op.mask))
    op.put(0, load(op, located.counts, Width(4)), loads=True)
    located.issue(op, op.halves(0))


@instruction("ds_{write,store}_addtid_b32")
def _store_by_lane_number(op: Operands) -> None:
    located = _by_lane_number(op, Request(4, state.WRITE, op.rows(0, 1), op.mask))
    op.steps.do(transfers.store, op.rows(0, 1), located.counts)
    located.issue(op)


def store_to_lds(op: Operands, address: Lanes, counts: Lanes, data: Lanes, queue: int) -> None:
    spaces.in_lds(op, address, counts, Request(0, state.WRITE, data, counts), queue)
    op.steps.do(transfers.store, data, counts)


def _load_to_lds(family: str, width: Width, op: Operands) -> None:
    """A direct load to LDS. Lanes land side by side from M0; those out of a buffer's range write zeros."""
    located = SPACES[family](op, range(op.count), Request(width.size, state.READ, op.steps.zero, op.mask))
    start = op.translator.scalar(M0).field(0, op.chip.m0_lds_bits) + op.offset
    address = start + op.steps.lane * (4 if width.size <= 4 else 16)
    store_to_lds(op, address, op.mask & 4 * width.words, load(op, located.counts, width), state.VECTOR)
    located.issue(op)


def check_multicast(op: Operands, workgroups: Lanes) -> None:
    """Checks a multicast mask. Each workgroup in it makes its own request, and the chip merges them."""
    steps, size = op.steps, op.steps.cluster_size
    lacks_itself = (workgroups != 0) & (workgroups >> steps.rank & 1 == 0)
    message = "the multicast mask {:#x} should hold this workgroup, and only others of its cluster"
    steps.fail_if((size > 1) & (lacks_itself | (workgroups >> size != 0)), "multicast", message, workgroups)


def _copy_to_lds(width: Width, op: Operands) -> None:
    if op.instruction.opcode.startswith("cluster"):
        check_multicast(op, op.translator.scalar(M0) & 0xFFFF)
    address = op.read(0, "u32") + op.offset
    request = Request(width.size, state.READ, op.steps.zero, op.mask & spaces.is_not_masked(address))
    counts = spaces.global_space(op, range(1, op.count), request).counts
    store_to_lds(op, address, counts, load(op, counts, width), state.ASYNC_LOAD)
    Located(counts, ((state.ASYNC_LOAD, op.steps.all),)).issue(op)


def _copy_from_lds(width: Width, op: Operands) -> None:
    address, counts = op.read(1, "u32") + op.offset, op.mask & width.size
    request = Request(width.size, state.ASYNC_READ, op.steps.zero, op.mask)
    spaces.in_lds(op, address, counts, request, state.ASYNC_STORE)
    data = load(op, counts, width)
    spaces.global_space(op, [0, 2], request._replace(access=state.WRITE))
    op.steps.do(transfers.store, data, counts)
    Located(counts, ((state.ASYNC_STORE, op.steps.all),)).issue(op)


def _cluster_load(width: Width, op: Operands) -> None:
    check_multicast(op, op.translator.scalar(M0) & 0xFFFF)
    _load("global", width, op)


# gfx9's name for a width, then gfx12's and that of LDS instructions.
_WORDS = {"dword,b32": 4, "dwordx2,b64": 8, "dwordx3,b96": 12, "dwordx4,b128": 16}
_NARROW_LOADS = {
    "ubyte,u8": Width(1),
    "sbyte,i8": Width(1, True),
    "ushort,u16": Width(2),
    "sshort,i16": Width(2, True),
}
_LOADS = {names: Width(size) for names, size in _WORDS.items()} | _NARROW_LOADS
_STORES = {names: Width(size) for names, size in (_WORDS | {"byte,b8": 1, "short,b16": 2}).items()}
_STORES |= {
    "byte_d16_hi,d16_hi_b8,b8_d16_hi": Width(1, half=1),
    "short_d16_hi,d16_hi_b16,b16_d16_hi": Width(2, half=1),
}
for _half, _d16 in enumerate(("d16", "d16_hi")):
    _LOADS[f"ubyte_{_d16},{_d16}_u8,u8_{_d16}"] = Width(1, False, _half)
    _LOADS[f"sbyte_{_d16},{_d16}_i8,i8_{_d16}"] = Width(1, True, _half)
    _LOADS[f"short_{_d16},{_d16}_b16,u16_{_d16}"] = Width(2, False, _half)

for _family in SPACES:
    _loads, _stores = ("{read,load}", "{write,store}") if _family == "ds" else ("load", "store")
    for _names, _width in (_LOADS | {"dwordx8,b256": Width(32), "dwordx16,b512": Width(64)}).items():
        instruction(f"{_family}_{_loads}_{{{_names}}}")(partial(_load, _family, _width))
    for _names, _width in _STORES.items():
        instruction(f"{_family}_{_stores}_{{{_names}}}")(partial(_store, _family, _width))
for _names, _width in _LOADS.items():
    for _family in ("global", "scratch"):
        instruction(f"{_family}_load_lds_{{{_names}}}")(partial(_load_to_lds, _family, _width))
for _width, _type in ((Width(4), "b32"), (Width(8), "b64")):
    instruction("ds_{read2{,st64},load_2addr{,_stride64}}_" + _type)(partial(_load_two, _width))
    instruction("ds_{write2{,st64},store_2addr{,_stride64}}_" + _type)(partial(_store_two, _width))
for _size in (1, 4, 8, 16):
    instruction(f"{{global,cluster}}_load_async_to_lds_b{8 * _size}")(partial(_copy_to_lds, Width(_size)))
    instruction(f"global_store_async_from_lds_b{8 * _size}")(partial(_copy_from_lds, Width(_size)))
    instruction(f"cluster_load_b{8 * _size}")(partial(_cluster_load, Width(_size)))


class _Transposition(NamedTuple):
    size: int
    bits: int
    source: Callable[[int, int], int]  # The lane that loaded this lane's nth element.


@functools.cache
def _transposed_sources(how: _Transposition, lanes: int) -> tuple[list[list[int]], list[int]]:
    """For a transposing load: where each lane finds each element's word, and the element's first bit."""
    elements = 8 * how.size // how.bits
    first_bits = [lane % elements * how.bits for lane in range(lanes)]
    words = [
        [bit // 32 * state.ROW + how.source(lane, element) for lane, bit in enumerate(first_bits)]
        for element in range(elements)
    ]
    return words, first_bits


def _load_transposed(how: _Transposition, op: Operands) -> None:
    steps, width = op.steps, Width(how.size)
    op.mask = ballot(op.mask) != 0  # All lanes take part, or none.
    space = SPACES[op.instruction.opcode.partition("_")[0]]
    located = space(op, range(1, op.count), Request(how.size, state.READ, steps.zero, op.mask))
    loaded, words = load(op, located.counts, width), [steps.zero] * width.words
    sources, first_bits = _transposed_sources(how, steps.lanes)
    shifts = steps.per_lane(first_bits)
    for element, source in enumerate(sources):
        word, first = divmod(element * how.bits, 32)
        words[word] |= (loaded.from_lane(steps.per_lane(source)) >> shifts).field(0, how.bits) << first
    op.put(0, steps.join(*words), width.words, loads=True)
    located.issue(op, op.halves(0))


_TRANSPOSITIONS = {
    "ds_read_b64_tr_b16": _Transposition(8, 16, lambda lane, n: lane & ~15 | 4 * n | lane >> 2 & 3),
    "ds_read_b64_tr_b8": _Transposition(8, 8, lambda lane, n: lane & ~15 | 2 * n | lane >> 3 & 1),
    "ds_read_b64_tr_b4": _Transposition(8, 4, lambda lane, n: lane & ~15 | n),
    "ds_load_tr16_b128 global_load_tr{,16}_b128": _Transposition(16, 16, lambda lane, n: lane & ~7 | n),
    "global_load_tr{,8}_b64": _Transposition(8, 8, lambda lane, n: lane & ~7 | n),
    "ds_load_tr8_b64": _Transposition(8, 8, lambda lane, n: lane & 16 | (n & 4) * 2 | lane >> 1 & 4 | n & 3),
    "ds_load_tr4_b64": _Transposition(8, 4, lambda lane, n: (n & 8) * 2 | lane >> 1 & 8 | n & 7),
}
for _names, _how in _TRANSPOSITIONS.items():
    instruction(_names)(partial(_load_transposed, _how))
