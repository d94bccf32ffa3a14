"""Builds a kernel's steps, or micro-ops. `Lanes` is a value in each lane, whose operators append steps."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from terrazzo.verify.emulation.native import crosslane, stepping
from terrazzo.verify.emulation.native.lanewise import Lanewise
from terrazzo.verify.emulation.native.rows import CHECK_FAILED, STEP_WORDS

TEMPORARY_ROWS = 1024
WORDS = {"u32": 1, "i32": 1, "f32": 1, "u64": 2, "i64": 2, "f64": 2}

_PADDING = [(0,) * (STEP_WORDS - 1 - count) for count in range(STEP_WORDS)]


def _operations(steps: Sequence[stepping.Step]) -> dict[tuple[str, str], tuple[int, tuple[str, ...], str]]:
    """By name and kind: a lanewise step's code, its operands' kinds, and the result's."""
    operations = {}
    for code, step in enumerate(steps):
        if isinstance(step, Lanewise):
            operations[step.name, step.kind] = code, step.operands, step.result
            if step.kind[0] == "u" and (signed := f"i{step.kind[1:]}"):
                result = "u32" if step.name == "equal" else signed
                operations.setdefault((step.name, signed), (code, step.operands, result))
    return operations


class Unsupported(Exception):
    """The instruction cannot be emulated. That is an error only if a wave reaches it."""


class Steps:
    """The steps, constants and tables of one kernel."""

    def __init__(self, known: Sequence[stepping.Step], lanes: int, row: int, first_temporary: int) -> None:
        """`known` are the steps of the native loop, and `row` is the number of words in a row."""
        self.lanes, self.row = lanes, row
        self._codes, self._operations = {step: code for code, step in enumerate(known)}, _operations(known)
        self.words: list[int] = []
        self.first_temporary = self.next_temporary = first_temporary
        self.first_constant = self.first_temporary + TEMPORARY_ROWS
        self.constants: list[int | Sequence[int]] = []
        self.tables: list[np.ndarray] = []
        self.checks: dict[tuple[str, str], int] = {}
        self._known: dict[Hashable, int] = {}
        self._table_words = 0
        self.zero, self.all = self.constant(0), self.constant(-1)
        self.lane = self.per_lane(range(lanes))

    @property
    def count(self) -> int:
        return len(self.words) // STEP_WORDS

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps, the tables and the constant rows, as the native loop takes them."""
        constants = np.zeros((len(self.constants) + 1, self.row), np.uint32)  # Unpacking reads one row ahead.
        for row, value in zip(constants, self.constants, strict=False):
            row[:] = value
        tables = np.concatenate([*self.tables, np.zeros(1, np.uint32)])
        return np.array(self.words, np.int32).reshape(-1, STEP_WORDS), tables, constants

    def do(self, step: Callable[..., None], *arguments: Lanes | int) -> None:
        """Appends a step. A `Lanes` argument is passed as its first row."""
        self.words.append(self._codes[step])
        self.words += [each if isinstance(each, int) else each.row for each in arguments]
        self.words += _PADDING[len(arguments)]

    def make(self, step: Callable[..., None], *arguments: Lanes | int, rows: int = 1) -> Lanes:
        """Appends a step whose first argument is its result."""
        result = self.temporary(rows)
        self.do(step, result, *arguments)
        return result

    def apply(self, name: str, kind: str, *operands: Lanes | float, out: int | None = None) -> Lanes:
        code, kinds, result = self._operations[name, kind]
        rows = [0, 0, 0]
        for at, operand in enumerate(operands):
            if not isinstance(operand, Lanes):
                operand = self.constant(operand, kinds[at])
            assert WORDS[operand.kind] == WORDS[kinds[at]], f"{name} takes {kinds}, not {operand.kind}"
            rows[at] = operand.row
        value = self.temporary(WORDS[result], result) if out is None else Lanes(self, out, result)
        self.words += (code, value.row, *rows, 0, 0, 0)
        return value

    def temporary(self, rows: int, kind: str = "u32") -> Lanes:
        """Allocates register rows that last until the end of the instruction."""
        self.next_temporary += rows
        assert self.next_temporary <= self.first_constant
        return Lanes(self, self.next_temporary - rows, kind)

    def constant(self, number: float, kind: str = "u32") -> Lanes:
        if kind[0] == "f":
            number = int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", number), "little")
        assert isinstance(number, int)
        low = number & 0xFFFFFFFF
        words = (low,) if WORDS[kind] == 1 else (low, number >> 32 & 0xFFFFFFFF)
        return Lanes(self, self._constant_rows(words), kind)

    def per_lane(self, numbers: Sequence[int]) -> Lanes:
        row = [number & 0xFFFFFFFF for number in numbers] + [0] * (self.row - len(numbers))
        return Lanes(self, self._constant_rows((tuple(row),)), "u32")

    def in_rows(self, numbers: Sequence[int]) -> Lanes:
        """32-bit constants in consecutive rows."""
        return Lanes(self, self._constant_rows(tuple(number & 0xFFFFFFFF for number in numbers)))

    def _constant_rows(self, rows: tuple[int | Sequence[int], ...]) -> int:
        if rows not in self._known:
            self._known[rows] = self.first_constant + len(self.constants)
            self.constants += rows
        return self._known[rows]

    def table(self, build: Callable[..., np.ndarray], *arguments: Hashable) -> int:
        """The offset of the constant table `build(*arguments)`, of 32-bit entries, which is built once."""
        if (build, arguments) not in self._known:
            self._known[build, arguments] = self._table_words
            self.tables.append(build(*arguments).view(np.uint32).ravel())
            self._table_words += self.tables[-1].size
        return self._known[build, arguments]

    def join(self, *values: Lanes | int, kind: str = "u32") -> Lanes:
        """A copy of 32-bit values in consecutive rows."""
        result = self.temporary(len(values), kind)
        for at, value in enumerate(values):
            self.apply("copy", "u32", value, out=result.row + at)
        return result

    def fail_if(self, mask: Lanes, kind: str, message: str, detail: Lanes | None = None) -> None:
        """Faults if any lane of `mask` is set. The message may show that lane's `detail` with {}."""
        self.do(stepping.fail_if, mask, self.fault(kind, message), mask if detail is None else detail)

    def fault(self, kind: str, message: str) -> int:
        """The number of the fault that has this kind and message. New ones are consecutive."""
        return self.checks.setdefault((kind, message), CHECK_FAILED + len(self.checks))

    @contextmanager
    def unless(self, mask: Lanes) -> Iterator[None]:
        """Skips the steps inside the block if any lane of `mask` is set."""
        self.do(stepping.go_to_step, mask, 0)
        target_at = len(self.words) - STEP_WORDS + 2
        yield
        self.words[target_at] = self.count


def _operator(name: str, reflected: bool = False) -> Callable[[Lanes, Lanes | float], Lanes]:
    if reflected:
        return lambda self, other: self.steps.apply(name, self.kind, other, self)
    return lambda self, other: self.steps.apply(name, self.kind, self, other)


class Lanes:
    """A value in each lane. Comparisons give masks, and shift counts wrap at the width, as on the chip."""

    __slots__ = ("kind", "row", "steps")

    def __init__(self, steps: Steps, row: int, kind: str = "u32") -> None:
        self.steps, self.row, self.kind = steps, row, kind

    __add__, __radd__ = _operator("add"), _operator("add")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__ = __truediv__
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", reflected=True)
    __rshift__ = _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    minimum, maximum = _operator("minimum"), _operator("maximum")  # NaN if either is.

    def __eq__(self, other: Any) -> Lanes:  # type: ignore[override]
        return self.steps.apply("equal", self.kind, self, other)

    def __ne__(self, other: Any) -> Lanes:  # type: ignore[override]
        return ~self.__eq__(other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self.steps.apply("less_or_equal", self.kind, self, other) if self.is_float else ~(self > other)

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self.steps.apply("less_or_equal", self.kind, other, self) if self.is_float else ~(self < other)

    def __mod__(self, other: Lanes | int) -> Lanes:
        return self - self / other * other

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return (self.bits ^ 1 << self.width - 1).view(self.kind) if self.is_float else 0 - self

    def __abs__(self) -> Lanes:
        return (self.bits & ~(1 << self.width - 1)).view(self.kind) if self.is_float else self.maximum(-self)

    def __bool__(self) -> bool:
        raise TypeError("lanes have no truth value while translating; use where()")

    @property
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    @property
    def width(self) -> int:
        return 32 * WORDS[self.kind]

    @property
    def bits(self) -> Lanes:
        return self.view(f"u{self.width}")

    def view(self, kind: str) -> Lanes:
        return Lanes(self.steps, self.row, kind)

    def word(self, number: int) -> Lanes:
        return Lanes(self.steps, self.row + number)

    def call(self, name: str, *others: Lanes | float) -> Lanes:
        """Applies the step of `native.lanewise` that has this name."""
        return self.steps.apply(name, self.kind, self, *others)

    def to(self, kind: str) -> Lanes:
        """Converts to `kind`. Integers wrap; floats round to nearest, or truncate and saturate to 32 bits."""
        if kind == self.kind:
            return self
        if self.is_float or kind[0] == "f":
            wide = self if self.kind == "f64" else self.call("to_f64").view("f64")
            return wide if kind == "f64" else wide.call(f"to_{kind}")
        if WORDS[kind] <= WORDS[self.kind]:
            return self.view(kind)
        return self.steps.join(self, self >> 31 if self.kind == "i32" else 0, kind=kind)

    def field(self, first: int, count: int, signed: bool = False) -> Lanes:
        """Extracts `count` bits of one word, extended to 32."""
        word, first = self.word(first // 32), first % 32
        if signed:
            return (word << 32 - first - count if first + count < 32 else word).view("i32") >> 32 - count
        shifted = word >> first if first else word
        return shifted & (1 << count) - 1 if first + count < 32 else shifted

    def clamp(self, low: Lanes | float, high: Lanes | float) -> Lanes:
        return self.maximum(low).minimum(high)

    def saturate(self, bits: int, signed: bool) -> Lanes:
        """Clamps to the range of an integer of so many bits."""
        low = -(1 << bits - 1) if signed else 0
        return self.clamp(low, low + (1 << bits) - 1)

    def assign(self, value: Lanes | int) -> None:
        """Overwrites a 32-bit value at once, in every lane."""
        self.steps.apply("copy", "u32", value, out=self.row)

    def from_lane(self, lane: Lanes) -> Lanes:
        """Reads this value from another lane. The caller keeps `lane` in bounds."""
        return self.steps.make(crosslane.gather, self, lane)


def where(mask: Lanes, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
    steps = mask.steps
    kind = then.kind if isinstance(then, Lanes) else otherwise.kind if isinstance(otherwise, Lanes) else "u32"
    a, b = (each if isinstance(each, Lanes) else steps.constant(each, kind) for each in (then, otherwise))
    result = steps.temporary(WORDS[kind], kind)
    for at in range(WORDS[kind]):
        steps.apply("select", "u32", mask, a.word(at), b.word(at), out=result.row + at)
    return result


def fma(a: Lanes, b: Lanes | float, c: Lanes | float) -> Lanes:
    return a.call("fma", b, c)


def is_nan(x: Lanes) -> Lanes:
    return x != x


def ballot(mask: Lanes) -> Lanes:
    return mask.steps.make(crosslane.ballot, mask, rows=2).view("u64")


def spread(bits: Lanes) -> Lanes:
    return bits.steps.make(crosslane.spread, bits)


def look_up(table: int, index: Lanes) -> Lanes:
    """Reads a constant table in each lane. The caller keeps `index` in bounds."""
    return index.steps.make(crosslane.look_up, table, index)
