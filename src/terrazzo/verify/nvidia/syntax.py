"""A parsed PTX module: its functions, variables, instructions and operands."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from terrazzo.verify.nvidia.chips import Target

# The bits of each type. A predicate takes a word, and 6-bit floats a byte.
BITS = {f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)}
BITS |= {"pred": 32, "b128": 128, "s4": 4, "u4": 4, "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64}
BITS |= {"e4m3": 8, "e5m2": 8, "e3m2": 8, "e2m3": 8, "e2m1": 4, "ue8m0": 8, "ue4m3": 8}
BITS |= {f"{name}x2": 2 * bits for name, bits in BITS.items() if re.match(r"u?e|b?f16|f32|[su]16", name)}

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")


class Malformed(Exception):
    """The text is not valid PTX. Whoever catches this knows the line."""


def is_float(type: str) -> bool:
    return type.startswith(("f", "bf", "tf", "e", "ue"))


def printable(text: str, limit: int = 160) -> str:
    """Shortens a piece of the file to one line that is safe on a terminal."""
    text = "".join(each if each.isprintable() else "?" for each in " ".join(text[: 20 * limit].split()))
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def malformed_at(line: int, problem: object, text: str) -> ValueError:
    return ValueError(f"line {line} of the PTX: {printable(str(problem), 300)}\n  {printable(text)}")


class Name(NamedTuple):
    """A register, variable, label or function. `!p` is negated, and `table+4` has an offset."""

    text: str
    negated: bool = False
    offset: int = 0


class Float(NamedTuple):
    bits: int
    width: int

    def as_width(self, width: int) -> int:
        """The bits of the nearest float32 or float64."""
        with np.errstate(over="ignore"):
            value = np.array(self.bits, f"u{self.width // 8}").view(f"f{self.width // 8}")
            return int(value.astype(f"f{width // 8}").view(f"u{width // 8}"))


@dataclass(frozen=True)
class Group:
    """Operands in `{}`, `()` or `[]`, or on both sides of `|`. `opener` is that first character."""

    opener: str
    items: tuple[Operand, ...]


Operand = int | Float | Name | Group


@dataclass(eq=False)
class Register:
    name: str
    type: str


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # In bytes; 0 for dynamic shared memory.
    alignment: int
    initial: tuple[Operand, ...] = ()
    is_extern: bool = False


@dataclass(eq=False)
class Label:
    index: int  # In its function's body.


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    names: dict[str, Register | Variable | Label | Function] = field(default_factory=dict)
    ranges: dict[str, tuple[str, int]] = field(default_factory=dict)  # The type and count of `%r<9>`.

    def find(self, name: str) -> Register | Variable | Label | Function | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            if scope.ranges and (numbered := _NUMBERED.fullmatch(name)):
                type, count = scope.ranges.get(numbered[1], ("", 0))
                if int(numbered[2]) < count:
                    return scope.names.setdefault(name, Register(name, type))
            scope = scope.parent
        return None


class Instruction(NamedTuple):
    line: int
    text: str
    guard: Name | None
    opcode: str
    operands: tuple[Operand, ...]
    scope: Scope


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Register | Variable]
    parameters: list[Register | Variable]
    directives: dict[str, tuple[int, ...]]  # Such as "reqntid".
    body: list[Instruction] = field(default_factory=list)  # Empty if it is only declared.


class Module(NamedTuple):
    target: Target
    scope: Scope

    def kernel(self, name: str | None) -> Function:
        functions = (each for each in self.scope.names.values() if isinstance(each, Function))
        kernels = {each.name: each for each in functions if each.is_kernel and each.body}
        if name is None and len(kernels) == 1:
            return next(iter(kernels.values()))
        if name not in kernels:
            listed = printable(", ".join(kernels), 1000) or "none"
            raise ValueError(f"kernel_name is {name!r:.200}; the PTX has these kernels: {listed}")
        return kernels[name]
