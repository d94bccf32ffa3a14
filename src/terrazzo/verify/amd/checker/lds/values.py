"""What a workgroup's registers hold, as far as that follows from thread ids and constants.

A value is an integer if it is the same everywhere, or else an array of (waves, lanes), or of (waves, 1) for a
scalar register. UNKNOWN stands for what depends on the inputs, and can be one element of an array.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.registers import SCC, numbered, numbers_in
from terrazzo.verify.amd.isa.instructions import (
    EXEC,
    NULL,
    TTMP,
    VCC,
    Constant,
    Instruction,
    Operand,
    Register,
    destination_count,
    signed,
)

__all__ = [
    "ALL_ONES",
    "COMPARISONS",
    "OPERATIONS",
    "SCALAR_CONDITIONS",
    "UNKNOWN",
    "Values",
    "Word",
    "is_evaluated",
    "signed",
    "truth_table",
    "writes_of",
]

Word = Any
ALL_ONES = 0xFFFFFFFF


def _select(condition: Word, if_true: Word, if_false: Word) -> Word:
    return if_false + (if_true - if_false) * condition


def _left(word: Word, count: Word) -> Word:
    return word << (count & 31)


def _right(word: Word, count: Word) -> Word:
    return word >> (count & 31)


def _field(word: Word, first: Word, count: Word | None = None) -> Word:
    count = first >> 16 & 63 if count is None else count & 31  # The scalar form packs the two together.
    return _right(word, first) & (1 << count) - 1


def _signed_field(word: Word, *field: Word) -> Word:
    sign = _field(ALL_ONES, *field) + 1 >> 1
    return (_field(word, *field) ^ sign) - sign


def truth_table(table: int) -> Callable[..., Word]:
    def apply(a: Word, b: Word, c: Word = 0) -> Word:
        rows = (row for row in range(8) if table >> row & 1)
        return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)

    return apply


# The integer instructions that addresses are made of, on Python integers and NumPy arrays alike.
# They are named without `s_` or `v_`, and without `_co` and `_nc`. Results are cut to 32 bits afterwards.
_GROUPS: dict[str, Callable[..., Word]] = {
    "mov_b32 mov_b64 accvgpr_read_b32 accvgpr_write_b32": lambda a: a,
    "movk_i32": lambda a: signed(a, 16),
    "not_b32 not_b64": operator.invert,
    "and_b32 and_b64": operator.and_,
    "or_b32 or_b64": operator.or_,
    "xor_b32 xor_b64": operator.xor,
    "andn2_b32 andn2_b64 and_not1_b32 and_not1_b64": lambda a, b: a & ~b,
    "orn2_b32 orn2_b64 or_not1_b32 or_not1_b64": lambda a, b: a | ~b,
    "or3_b32": lambda a, b, c: a | b | c,
    "xor3_b32": lambda a, b, c: a ^ b ^ c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "bfi_b32": lambda a, b, c: a & b | ~a & c,
    "bfe_u32": _field,
    "bfe_i32": _signed_field,
    "lshl_b32": _left,
    "lshr_b32": _right,
    "ashr_i32": lambda a, b: _right(signed(a), b),
    "lshlrev_b32": lambda a, b: _left(b, a),
    "lshrrev_b32": lambda a, b: _right(b, a),
    "ashrrev_i32": lambda a, b: _right(signed(b), a),
    "lshl_or_b32": lambda a, b, c: _left(a, b) | c,
    "lshl_add_u32": lambda a, b, c: _left(a, b) + c,
    "add_lshl_u32": lambda a, b, c: _left(a + b, c),
    "lshl1_add_u32": lambda a, b: 2 * a + b,
    "lshl2_add_u32": lambda a, b: 4 * a + b,
    "lshl3_add_u32": lambda a, b: 8 * a + b,
    "lshl4_add_u32": lambda a, b: 16 * a + b,
    "add_u32 add_i32": operator.add,
    "addk_i32": lambda a, b: a + signed(b, 16),
    "add3_u32": lambda a, b, c: a + b + c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "sub_u32 sub_i32": operator.sub,
    "subrev_u32": lambda a, b: b - a,
    "mul_i32 mul_lo_u32": operator.mul,
    "mulk_i32": lambda a, b: a * signed(b, 16),
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_hi_i32": lambda a, b: signed(a) * signed(b) >> 32,
    "mad_u32": lambda a, b, c: a * b + c,
    "mul_u32_u24 mad_u32_u24": lambda a, b, c=0: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    "mul_i32_i24 mad_i32_i24": lambda a, b, c=0: signed(a, 24) * signed(b, 24) + c,
    "min_u32": lambda a, b: _select(a < b, a, b),
    "max_u32": lambda a, b: _select(a > b, a, b),
    "min_i32": lambda a, b: _select(signed(a) < signed(b), a, b),
    "max_i32": lambda a, b: _select(signed(a) > signed(b), a, b),
}
OPERATIONS = {name: operation for names, operation in _GROUPS.items() for name in names.split()}

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS["lg"] = operator.ne

# By how a scalar instruction's name starts: it keeps SCC, or sets it if its result is not zero.
SCALAR_CONDITIONS = {
    "kept": (
        *("mov", "mul", "cselect", "load", "buffer_load", "get", "set", "clause", "prefetch"),
        *("wait", "nop", "delay", "branch", "cbranch", "barrier"),
    ),
    "nonzero": ("not", "and", "or", "xor", "bfe", "lshl_", "lshr", "ashr"),
}


UNKNOWN = -1

(_SCC,) = numbers_in(SCC)
_WAVE_ID_SHIFT = 25  # In TTMP8, from gfx12 on.
_BEYOND_ANY_LDS = 1 << 24
_Results = Sequence[tuple[int, Word]]


def _compute(operation: Callable[..., Word], *inputs: Word) -> Word:
    if all(type(value) is int for value in inputs):
        return UNKNOWN if min(inputs) < 0 else int(operation(*inputs)) & ALL_ONES
    if any(type(value) is int and value < 0 for value in inputs):
        return UNKNOWN
    result, signs = operation(*inputs) & np.int64(ALL_ONES), functools.reduce(np.bitwise_or, inputs)
    return np.where(signs < 0, UNKNOWN, result) if signs.min() < 0 else result


def _simplified(value: Word) -> Word:
    return value if type(value) is int or value.min() != value.max() else int(value.flat[0])


def _chosen(condition: Word, if_true: Word, if_false: Word) -> Word:
    if type(condition) is int and condition >= 0:
        return if_true if condition else if_false
    either = np.where(if_true == if_false, if_true, UNKNOWN)
    return _simplified(np.where(condition > 0, if_true, np.where(condition == 0, if_false, either)))


@functools.cache
def _stem(opcode: str) -> str:
    return re.sub("_(co|nc)(?=_)", "", opcode[2:])


@functools.cache
def _sets_scc(opcode: str) -> bool:
    return opcode.startswith("s_") and not _stem(opcode).startswith(SCALAR_CONDITIONS["kept"])


def writes_of(effects: Effects) -> int:
    return effects.writes | SCC if _sets_scc(effects.instruction.opcode) else effects.writes


def is_evaluated(effects: Effects) -> bool:
    """Whether `Values.results_of` evaluates the instruction. The results of all others are unknown."""
    instruction = effects.instruction
    if effects.kind & kinds.SALU:
        return True
    is_plain = effects.kind & (kinds.PLAIN | kinds.DPP) == kinds.PLAIN and instruction.encoding != "sdwa"
    return is_plain and ("_f32" not in instruction.opcode)


class Values:
    def __init__(self, wave_size: int, known: dict[int, Word]) -> None:
        self.wave_size, self.known = wave_size, known
        self.lanes = np.arange(wave_size)[None, :]

    @classmethod
    def at_entry(cls, wave_size: int, thread_ids: Word, generation: int) -> "Values":
        """The registers at the kernel's entry. `thread_ids` holds each thread's v0."""
        padded = np.pad(thread_ids, (0, -len(thread_ids) % wave_size), constant_values=UNKNOWN)
        threads = padded.reshape(-1, wave_size)
        values = cls(wave_size, {numbered(Register("v", 0)): threads})
        values.known.update(values._packed(EXEC, (threads >= 0).astype(np.int64)))
        if generation >= 12:
            values.known[TTMP + 8] = np.arange(len(threads))[:, None] << _WAVE_ID_SHIFT
        return values

    def copy(self) -> "Values":
        return Values(self.wave_size, dict(self.known))

    def keep_common(self, other: "Values") -> None:
        self.known = {
            number: value
            for number, value in self.known.items()
            if value is (theirs := other.known.get(number, UNKNOWN)) or np.all(value == theirs)
        }

    def forget(self, numbers: frozenset[int]) -> None:
        for number in self.known.keys() & numbers:
            del self.known[number]

    def of(self, operand: Operand, word: int = 0) -> Word:
        if operand.negated or operand.absolute or operand.sign_extended:
            return UNKNOWN
        if isinstance(operand, Register) and not operand.half:
            return 0 if operand[:2] == ("s", NULL) else self.known.get(numbered(operand) + word, UNKNOWN)
        if isinstance(operand, Constant) and isinstance(operand.value, int):
            extension_unknown = word and operand.literal and operand.value >> 31 == 1
            return UNKNOWN if extension_unknown else operand.value >> 32 * word & ALL_ONES
        return UNKNOWN

    def lane_mask(self, first: int) -> Word:
        """Each lane's bit of the mask that starts at that scalar register."""
        low = self.known.get(first, UNKNOWN)
        high = self.known.get(first + 1, UNKNOWN) if self.wave_size == 64 else low
        if type(low) is int and type(high) is int and low == high and low in (UNKNOWN, 0, ALL_ONES):
            return min(low, 1)
        return _compute(lambda words: words >> self.lanes % 32 & 1, np.where(self.lanes < 32, low, high))

    def branch_taken(self, opcode: str) -> Word:
        """Whether each wave takes the conditional branch: 1, 0 or UNKNOWN."""
        if opcode.endswith(("scc0", "scc1")):
            return _compute(lambda bit: bit == int(opcode[-1]), self.known.get(_SCC, UNKNOWN))
        if not opcode.endswith("z"):
            return UNKNOWN
        first = VCC if "vcc" in opcode else EXEC
        words = (self.known.get(first + word, UNKNOWN) for word in range(self.wave_size // 32))
        return _compute(lambda low, high=0: (low | high != 0) == opcode.endswith("nz"), *words)

    def results_of(self, effects: Effects) -> dict[int, Word]:
        """The new value of each register that the instruction writes."""
        instruction = effects.instruction
        results = dict.fromkeys(numbers_in(writes_of(effects)), UNKNOWN)
        for part in instruction.halves or (instruction,):
            results.update(self._scalar(part) if effects.kind & kinds.SALU else self._vector(part))
        return results

    def assign(self, results: dict[int, Word]) -> None:
        for number, value in results.items():
            if type(value) is int and value < 0:
                self.known.pop(number, None)
            else:
                self.known[number] = value

    def _packed(self, first: int, bits: Word) -> _Results:
        if type(bits) is int:
            return [(first + word, max(UNKNOWN, bits * ALL_ONES)) for word in range(self.wave_size // 32)]
        words = np.broadcast_to(bits, (len(bits), self.wave_size)).reshape(len(bits), -1, 32)
        packed = np.where(words.min(2) < 0, UNKNOWN, (words << np.arange(32)).sum(2))
        return [(first + word, _simplified(packed[:, word : word + 1])) for word in range(packed.shape[1])]

    def _scalar(self, instruction: Instruction) -> _Results:
        stem, operands = _stem(instruction.opcode), instruction.operands
        if stem.startswith(("cmp", "bitcmp")):
            return [(_SCC, self._compared(stem, operands))]
        if not destination_count(instruction) or not isinstance(target := operands[0], Register):
            return []
        words, first = range(target.width), target.first
        sources = operands if kinds.kind_of(instruction.opcode) & kinds.ACCUMULATES else operands[1:]
        results: list[tuple[int, Word]] = []
        if "_saveexec" in stem:
            results = [(first + word, self.known.get(EXEC + word, UNKNOWN)) for word in words]
            stem, first, sources = stem.replace("_saveexec", ""), EXEC, (*sources, Register("s", EXEC))
        values = [self._scalar_word(stem, [self.of(source, word) for source in sources]) for word in words]
        results += [(first + word, value) for word, value in enumerate(values)]
        if stem.startswith(SCALAR_CONDITIONS["nonzero"]):
            results.append((_SCC, _compute(lambda low, high=0: low | high != 0, *values)))
        return results

    def _scalar_word(self, stem: str, inputs: list[Word]) -> Word:
        if stem.startswith("cselect"):
            return self._selected(self.known.get(_SCC, UNKNOWN), *inputs)
        if stem.startswith("or_b") and any(type(value) is int and value == ALL_ONES for value in inputs):
            return ALL_ONES  # How compilers restore EXEC.
        return _simplified(_compute(OPERATIONS[stem], *inputs)) if stem in OPERATIONS else UNKNOWN

    def _compared(self, stem: str, operands: Sequence[Operand]) -> Word:
        family, relation, kind, *_ = *stem.split("_"), ""
        if relation not in COMPARISONS or kind not in ("i32", "u32"):
            return UNKNOWN
        left, right = self.of(operands[-2]), self.of(operands[-1])
        if kind == "u32":
            return _compute(COMPARISONS[relation], left, right)
        width = 16 if family == "cmpk" else 32
        return _compute(lambda a, b: COMPARISONS[relation](signed(a), signed(b, width)), left, right)

    def _selected(self, condition: Word, if_true: Word, if_false: Word) -> Word:
        """Evaluates a select. If one side is a huge address that masks the access off, it takes the other."""
        if type(condition) is int and condition < 0:
            for real, other in ((if_true, if_false), (if_false, if_true)):
                if type(real) is not int and type(other) is int and other >= _BEYOND_ANY_LDS:
                    return real
        return _chosen(condition, if_true, if_false)

    def _vector(self, instruction: Instruction) -> _Results:
        stem, operands, modifiers = _stem(instruction.opcode), instruction.operands, instruction.modifiers
        if stem.startswith("cmp"):
            bits = _chosen(self.lane_mask(EXEC), self._compared(stem, operands), 0)
            targets = [operand.first for operand in operands[:-2] if isinstance(operand, Register)]
            targets += [EXEC] * stem.startswith("cmpx")
            return [result for first in targets for result in self._packed(first, bits)]
        target, sources = operands[0] if operands else None, operands[destination_count(instruction) :]
        if not isinstance(target, Register) or target.half or modifiers.keys() - {"bitop3"}:
            return []
        number, inputs = numbered(target), [self.of(source) for source in sources]
        if stem == "cndmask_b32":
            mask = sources[2] if len(sources) > 2 else Register("s", VCC)
            condition = self.lane_mask(mask.first) if isinstance(mask, Register) else UNKNOWN
            value = self._selected(condition, inputs[1], inputs[0])
        elif stem in ("bitop2_b32", "bitop3_b32") and isinstance(table := modifiers.get("bitop3", 0), int):
            value = _compute(truth_table(table), *inputs)
        elif stem.startswith("mbcnt") and type(inputs[0]) is int and inputs[0] == ALL_ONES:
            below = np.clip(self.lanes - 32 * stem.startswith("mbcnt_hi"), 0, 32)
            value = _compute(OPERATIONS["add_u32"], below, inputs[1])
        elif stem == "readfirstlane_b32":
            first_lane = inputs[0] if type(inputs[0]) is int else inputs[0][:, :1]
            lowest_is_on = _compute(lambda low: low & 1, self.known.get(EXEC, UNKNOWN))
            return [(number, _simplified(_chosen(lowest_is_on, first_lane, UNKNOWN)))]
        elif stem in OPERATIONS:
            value = _compute(OPERATIONS[stem], *inputs)
        else:
            return []
        return [(number, _chosen(self.lane_mask(EXEC), value, self.known.get(number, UNKNOWN)))]
