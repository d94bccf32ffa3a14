"""Reads and writes an instruction's operands and applies their modifiers, so semantics see plain numbers.

A *type* is a kind of `Lanes`, or a narrow one that is widened to 32 bits, or "mask": a bit for each lane.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

from terrazzo.verify.amd.emulator.native import interpreter, ordering, state
from terrazzo.verify.amd.isa import chips
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.instructions import (
    EXEC,
    M0,
    NULL,
    VCC,
    Constant,
    Instruction,
    Operand,
    Register,
    destination_count,
    signed,
)
from terrazzo.verify.emulation.native import crosslane
from terrazzo.verify.emulation.steps import WORDS, Lanes, Steps, Unsupported, ballot, is_nan, spread, where


class Undeclared(Unsupported):
    """A register beyond those that the descriptor gives the wave."""


class WaveSteps(Steps):
    """Steps, with the rows that every AMD wave has."""

    def __init__(self, lanes: int, vector_rows: int) -> None:
        super().__init__(interpreter.STEPS, lanes, state.ROW, state.VECTOR_ROW + vector_rows)
        self.active, self.scc = Lanes(self, state.ACTIVE), Lanes(self, state.SCC)
        self.mode, self.rank = Lanes(self, state.MODE), Lanes(self, state.RANK)
        self.image, self.cluster_size = Lanes(self, state.IMAGE, "u64"), Lanes(self, state.CLUSTER_SIZE)


class Translator:
    """The state that one kernel's instructions share while they are translated into steps."""

    def __init__(
        self, kernel: Kernel, index_at: Mapping[int, int], changes_mode: bool, spare_rows: int = 0
    ) -> None:
        descriptor = kernel.descriptor
        self.kernel, self.chip, self.index_at = kernel, chips.CHIPS[kernel.chip], index_at
        self.steps = WaveSteps(descriptor.wave_size, descriptor.vgprs + descriptor.agprs + spare_rows)
        self.files = {
            "s": (0, state.SCALAR_ROWS),
            # There is one vector file: hand-written kernels reach the accumulators by their v names too.
            "v": (state.VECTOR_ROW, descriptor.vgprs + descriptor.agprs),
            "a": (state.VECTOR_ROW + descriptor.vgprs, descriptor.agprs),
        }
        self.initial_mode = (descriptor.rsrc1 >> 12 & 0xFF) | (descriptor.rsrc1 >> 26 & 1) << 23
        # Most kernels keep subnormals, never saturate, and so need no steps that look at the mode.
        self.heeds_mode = self.initial_mode != 0xF0 or changes_mode
        self.indexed_slots = 0  # Between s_set_gpr_idx_on and _off: a bit for each source, then the result.
        self.uses: list[int] = []
        self.loaded: set[int] = set()  # The half registers that any load writes.
        self._writes: list[tuple[int, Lanes, Lanes | None]] = []

    def row_of(self, register: Register) -> int:
        first, size = self.files[register.file]
        if register.first + register.width > size:
            name = f"{register.file}{register.first + register.width - 1}"
            raise Undeclared(f"{name} is beyond the {size} registers that the kernel's descriptor declares")
        return first + register.first

    def use(self, halves: range, queue: int = state.NO_QUEUE) -> None:
        """Records that no load may be in flight to these half registers, except those of `queue`."""
        self.uses += range(halves.start * state.QUEUES + queue, halves.stop * state.QUEUES, state.QUEUES)

    def scalar(self, number: int, kind: str = "u32", words: int = 1) -> Lanes:
        """A scalar register that the instruction reads without naming it."""
        self.use(range(2 * number, 2 * (number + words)))
        return Lanes(self.steps, number, kind)

    def write(self, row: int, value: Lanes, mask: Lanes | None = None) -> None:
        """Defers a register write to the instruction's end, so that its reads all see the old values."""
        if row != NULL:
            self._writes.append((row, value, mask))

    def issue(self, queue: int, counted: Lanes, loading: Lanes, halves: range = range(0)) -> None:
        capacity = {state.LDS: self.chip.lds_counter, state.SCALAR: 1 << 30}.get(queue, 63)
        self.use(halves, state.NO_QUEUE if queue == state.SCALAR else queue)
        self.loaded.update(halves)
        self.steps.do(ordering.issue, queue, capacity, counted, loading, halves.start, len(halves))

    def commit(self) -> None:
        steps, rows = self.steps, [row for row, _, _ in self._writes]
        writes = [
            (row, steps.join(value.word(0)) if value.row in rows[:at] else value.word(0), mask)
            for at, (row, value, mask) in enumerate(self._writes)
        ]
        for row, value, mask in writes:
            if mask is None:
                steps.apply("copy", "u32", value, out=row)
            else:
                steps.apply("select", "u32", mask, value, Lanes(steps, row), out=row)
        if EXEC in rows or EXEC + 1 in rows:
            steps.active.assign(spread(Lanes(steps, EXEC)))
        self.forget()

    def forget(self) -> None:
        self._writes.clear()
        self.steps.next_temporary = self.steps.first_temporary


_INVERSE_TWO_PI = 0x3FC45F306DC9C882  # The chip's, which is one place below the nearest.
_APERTURES = {
    "src_shared_base": chips.SHARED_APERTURE << 32,
    "src_shared_limit": chips.SHARED_APERTURE << 32 | 0xFFFFFFFF,
    "src_private_base": chips.PRIVATE_APERTURE << 32,
    "src_private_limit": chips.PRIVATE_APERTURE << 32 | 0xFFFFFFFF,
    "src_flat_scratch_base_lo": chips.PRIVATE_APERTURE << 32,
    "src_flat_scratch_base_hi": chips.PRIVATE_APERTURE,
}
_IS_ZERO = {"src_vccz": VCC, "src_execz": EXEC}


def _constant_bits(constant: Constant, type: str, instruction: Instruction) -> int:
    value = constant.value
    if isinstance(value, float):
        if type.endswith("64") and 0.159 < value < 0.16:
            return _INVERSE_TWO_PI
        format = "<e" if type == "f16" else "<d" if "64" in type else "<f"
        bits = int.from_bytes(struct.pack(format, value), "little")
        return bits >> 16 if type == "bf16" else bits
    if constant.literal and value == instruction.words[-1]:  # 32 bits, which a 64-bit operand extends.
        return {"f64": value << 32, "i64": signed(value)}.get(type, value)
    return value


def is_zero(translator: Translator, lane_mask: int) -> Lanes:
    """Whether the lane mask, VCC or EXEC, is zero."""
    lanes = translator.steps.lanes
    return translator.scalar(lane_mask, f"u{lanes}", lanes // 32) == 0


def _named_value(translator: Translator, name: str, kind: str) -> Lanes:
    steps = translator.steps
    if name in _APERTURES:
        return steps.constant(_APERTURES[name], kind)
    if name == "src_scc":
        return (steps.scc & 1).to(kind)
    if name in _IS_ZERO:
        return (is_zero(translator, _IS_ZERO[name]) & 1).to(kind)
    raise Unsupported(f"the operand {name} is not emulated")


BITS = {f"{family}{bits}": bits for family in "uif" for bits in (16, 32, 64)} | {"bf16": 16}

# SDWA's fields: the first bit, and how many.
FIELDS = {f"BYTE_{at}": (8 * at, 8) for at in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}
_OUTPUT_FACTORS = (("mul", 1), ("div", -1))


class Operands:
    """One instruction's operands and modifiers, as its semantics read and write them."""

    def __init__(self, translator: Translator, instruction: Instruction) -> None:
        self.translator, self.instruction = translator, instruction
        self.steps, self.chip = translator.steps, translator.chip
        self.count, self.first_source = len(instruction.operands), destination_count(instruction)
        self.mask = self.steps.active  # The lanes that a vector result is written to.
        self.indexed_slots = translator.indexed_slots if instruction.opcode.startswith("v_") else 0
        self.unread = set(instruction.modifiers)  # A modifier that nothing reads must not be ignored.

    def modifier(self, name: str, default: Any = 0) -> Any:
        self.unread.discard(name)
        return self.instruction.modifiers.get(name, default)

    @property
    def offset(self) -> int:
        return int(self.modifier("offset"))

    def selector(self, name: str, slot: int, default: int = 0) -> int:
        """One entry of a modifier such as op_sel:[0,1,0]."""
        entries = self.modifier(name, ())
        return int(entries[slot]) if -len(entries) <= slot < len(entries) else default

    def mode(self, flag: int) -> Lanes:
        """A mask: whether the MODE register has this bit."""
        return self.steps.mode.field(flag.bit_length() - 1, 1, signed=True).view("u32")

    def operand(self, index: int) -> Operand:
        if index >= self.count:
            raise Unsupported("this form of the instruction is not emulated")
        return self.instruction.operands[index]

    def register(self, index: int, words: int | None = None) -> Register:
        register = self.operand(index)
        if not isinstance(register, Register) or not (words in (None, register.width) or self.is_off(index)):
            raise Unsupported("this form of the instruction is not emulated")
        return register

    def is_off(self, index: int) -> bool:
        """Whether the operand is absent, `off` or `null`."""
        return index >= self.count or self.instruction.operands[index][:2] in (("off", False), ("s", NULL))

    def halves(self, index: int, half: int | None = None) -> range:
        register = self.register(index)
        first = 2 * self.translator.row_of(register)
        if half is not None:
            return range(first + half, first + half + 1)
        return range(first, first + 2 * register.width)

    # Reading

    def rows(self, index: int, words: int | None = None, half: int | None = None) -> Lanes:
        """A register operand's first row, with no modifier applied."""
        register = self.register(index, words)
        if self.is_off(index):
            return self.steps.join(*[0] * (words or 2))
        halves = self.halves(index, half)
        self.translator.use(halves)
        rows = Lanes(self.steps, halves.start // 2)
        slot = 3 if index < self.first_source else index - self.first_source
        if self.indexed_slots >> slot & 1 and register.file == "v":
            indices = self.relative(register, self.translator.scalar(M0) & 0xFF)
            return self.steps.join(*(rows.word(at).from_lane(indices) for at in range(register.width)))
        return rows

    def relative(self, register: Register, distance: Lanes) -> Lanes:
        """Indices for a gather or a scatter that reach the register `distance` after this one."""
        room = self.translator.files[register.file][1] - register.first - register.width
        message = "the register index {} is too large"
        self.steps.fail_if(distance > room, "undeclared register", message, distance)
        return distance * state.ROW + self.steps.lane

    def bits(self, index: int, type: str, half: int | None = None) -> Lanes:
        """An operand's raw words, before any modifier. `type` decides how a constant is encoded."""
        operand, kind = self.operand(index), "u64" if BITS[type] == 64 else "u32"
        if isinstance(operand, Register):
            return self.rows(index, 2 if kind == "u64" else 1, half).view(kind)
        if isinstance(operand, Constant):
            type = "f32" if type == "bf16" and self.chip.has_high_bf16_constants else type
            return self.steps.constant(_constant_bits(operand, type, self.instruction), kind)
        return _named_value(self.translator, operand.text, kind)

    def read(self, index: int, type: str) -> Lanes:
        if type == "mask":
            if index == self.count:  # Dual issue leaves it unnamed.
                return spread(self.translator.scalar(VCC))
            return spread(self.bits(index, f"u{self.steps.lanes}"))
        operand, slot, width = self.operand(index), index - self.first_source, BITS[type]
        half = self._half(index, slot if slot >= 0 else -1) if width == 16 else None
        value = self.bits(index, type, None if self.instruction.encoding == "sdwa" else half)
        if slot == 0 and self.instruction.encoding.endswith("dpp"):
            value = _apply_dpp(self, value)
        if slot >= 0 and (field := self.modifier(f"src{slot}_sel", "DWORD")) != "DWORD":
            first, count = FIELDS[field]
            value = value.field(first, count, operand.sign_extended).bits
        if half:
            value = value >> 16
        return self.number(self.with_sign(value, width, operand.absolute, operand.negated), type)

    def _half(self, index: int, slot: int) -> int:
        operand = self.operand(index)
        return self.selector("op_sel", slot) | (isinstance(operand, Register) and operand.half == "h")

    def with_sign(self, value: Lanes, width: int, absolute: bool, negated: bool) -> Lanes:
        value = value & ~(1 << width - 1) if absolute else value
        return value ^ 1 << width - 1 if negated else value

    def number(self, value: Lanes, type: str) -> Lanes:
        """Decodes the low bits of `value` as `type`."""
        if type == "f16":
            return value.call("from_f16")
        if type == "bf16":
            return (value << 16).view("f32")
        if BITS[type] == 16:
            return value.field(0, 16, signed=type == "i16")
        if type == "f32" and self.translator.heeds_mode:
            return self.steps.apply("flush", "f32", value, self.mode(chips.KEEPS_INPUT_SUBNORMALS))
        return value.view(type)

    # Writing

    def encode(self, value: Lanes, type: str) -> Lanes:
        """Encodes a result as `type`, after omod and clamp. A narrow integer keeps its upper bits."""
        if "f" not in type:
            return value.bits
        for name, power in _OUTPUT_FACTORS:
            if name in self.instruction.modifiers:
                value = value * float(self.modifier(name) ** power)
        if self.modifier("clamp"):
            value = where(is_nan(value), 0.0, value.clamp(0.0, 1.0))
        if type == "f16" and self.translator.heeds_mode:
            saturates = self.mode(chips.SATURATES_NARROW_FLOATS) & (abs(value) < math.inf)
            value = where(saturates, value.clamp(-65504.0, 65504.0), value)
        if BITS[type] == 16:
            return value.call(f"to_{type}")
        value = value.to(type).bits
        if type == "f32" and self.translator.heeds_mode:
            return self.steps.apply("flush", "f32", value, self.mode(chips.KEEPS_OUTPUT_SUBNORMALS)).bits
        return value

    def write(self, index: int, type: str, value: Lanes, keeps_other_half: bool = False) -> None:
        if type == "mask":
            self.put(index, ballot(value & self.mask), self.steps.lanes // 32)
            return
        value, field = self.encode(value, type), self.modifier("dst_sel", "DWORD")
        unused = self.modifier("dst_unused", "UNUSED_PAD")
        if field != "DWORD":
            first, count = FIELDS[field]
            if unused == "UNUSED_PRESERVE":
                self.put_field(index, value, first, count)
            else:
                self.put(index, value.field(0, count, signed=unused == "UNUSED_SEXT") << first)
        elif BITS[type] > 16:
            self.put(index, value, BITS[type] // 32)
        elif self.register(index).file != "s" and (keeps_other_half or self.chip.generation > 9):
            self.put_field(index, value, 16 * self._half(index, -1), 16)
        else:
            self.put(index, value & 0xFFFF)

    def put_field(self, index: int, value: Lanes, first: int, count: int, loads: bool = False) -> None:
        """Writes some bits of a vector register, and keeps the others."""
        if not loads:
            self.translator.use(self.halves(index, first // 16))
        mask = self.mask & ((1 << count) - 1) << first
        self._put_rows(self.register(index, 1), value.word(0) << first if first else value, mask)

    def put(self, index: int, value: Lanes, words: int = 1, loads: bool = False) -> None:
        """Writes whole words. The registers that an instruction `loads` are checked when it is issued."""
        register = self.register(index, words)
        if not self.is_off(index):
            if not loads:
                self.translator.use(self.halves(index))
            self._put_rows(register, value, None if register.file == "s" else self.mask)

    def _put_rows(self, register: Register, value: Lanes, mask: Lanes | None) -> None:
        row = self.translator.row_of(register)
        for at in range(register.width):
            if self.indexed_slots & 8 and register.file == "v":
                assert mask is not None
                indices = self.relative(register, self.translator.scalar(M0) & 0xFF)
                merged = where(mask, value.word(at), Lanes(self.steps, row + at).from_lane(indices))
                self.steps.do(crosslane.scatter, row + at, indices, merged, self.mask)
            else:
                self.translator.write(row + at, value.word(at), mask)


NONE = -1

# The lane that each lane reads, given the modifier's value. A row is 16 lanes.
_SOURCES: dict[str, Callable[[int, Any], int]] = {
    "quad_perm": lambda lane, picks: lane & ~3 | picks[lane & 3],
    "dpp8": lambda lane, picks: lane & ~7 | picks[lane & 7],
    "row_shl": lambda lane, count: lane + count if lane % 16 + count < 16 else NONE,
    "row_shr": lambda lane, count: lane - count if lane % 16 >= count else NONE,
    "row_ror": lambda lane, count: lane & ~15 | (lane - count) & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_share": lambda lane, source: lane & ~15 | source,
    "row_newbcast": lambda lane, source: lane & ~15 | source,
    "row_xmask": lambda lane, bits: lane ^ bits,
    "row_bcast": lambda lane, last: (lane & ~last) - 1,
    "wave_shl": lambda lane, _: lane + 1 if lane < 63 else NONE,
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: (lane + 1) % 64,
    "wave_ror": lambda lane, _: (lane - 1) % 64,
}


@functools.cache
def _tables(name: str, argument: Any, rows: int, banks: int, lanes: int) -> tuple[list[int], ...]:
    """For each lane under a DPP control: its source lane, whether that is valid, and its enable bit."""
    sources = [_SOURCES[name](lane, argument) for lane in range(lanes)]
    enabled = [-(rows >> lane // 16 & banks >> lane // 4 % 4 & 1) for lane in range(lanes)]
    return [max(source, 0) for source in sources], [-(source != NONE) for source in sources], enabled


def _apply_dpp(op: Operands, value: Lanes) -> Lanes:
    """Permutes `value` by the instruction's DPP control, and narrows the lanes that it writes."""
    steps, name = op.steps, next((name for name in op.instruction.modifiers if name in _SOURCES), None)
    if name is None:
        raise Unsupported("this DPP control is not emulated")
    masks = op.modifier("row_mask", 15), op.modifier("bank_mask", 15)
    sources, valid, enabled = map(steps.per_lane, _tables(name, op.modifier(name), *masks, steps.lanes))
    if not op.modifier("fi"):
        valid &= steps.active.from_lane(sources)
    reads_zero = op.modifier("bound_ctrl", None) is not None or name == "dpp8"
    op.mask = op.mask & (enabled if reads_zero else enabled & valid)
    words = [value.word(at).from_lane(sources) & valid for at in range(WORDS[value.kind])]
    return steps.join(*words, kind=value.kind)
