"""The IR's data structures."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import basename
from typing import Any, Literal, NamedTuple

from terrazzo.ir.types import Type

JUMPS = frozenset({"leave", "repeat"})
TERMINATORS = JUMPS | {"return", "fail"}

_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every Var made so far, and below that of every later one."""
    return next(_serials)


class Location(NamedTuple):
    """A source line, and the line of the call through which it was reached."""

    file: str
    line: int
    text: str
    caller: Location | None = None

    @property
    def brief(self) -> str:
        """The file name and line, with no folder, so that compiled code does not depend on where it lies."""
        return f"{basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False, slots=True)
class Var:
    """An SSA value."""

    type: Type
    serial: int = field(default_factory=next_serial)


@dataclass(eq=False, slots=True)
class Block:
    params: list[Var] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def is_terminated(self) -> bool:
        """Whether control cannot reach the end of what the block holds so far."""
        return bool(self.ops) and (self.ops[-1].name in TERMINATORS or "diverges" in self.ops[-1].attrs)

    def walk(self) -> Iterator[Op]:
        """Every operation, nested ones included, in source order."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: list[Var] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    location: Location | None = None
    # Of a jump: the enclosing if, loop or scope that it leaves or repeats.
    target: Op | None = None

    @property
    def result(self) -> Var:
        return self.results[0]

    @property
    def receivers(self) -> list[Var]:
        """The variables that this operation's operands flow into: empty unless it is a jump or a loop."""
        if self.name == "loop":
            return self.blocks[0].params
        if self.target is None:
            return []
        return self.target.results if self.name == "leave" else self.target.receivers


class Fact(NamedTuple):
    """What is known of an integer, or of a pointer's address: a power of two that divides it, and bounds."""

    divisor: int = 1
    low: int = -(1 << 63)
    high: int = (1 << 63) - 1


class Remark(NamedTuple):
    """What a pass did at a source line, or why it did not. The compile report shows it."""

    kind: str  # one word, such as "conversion" or "pipelining"
    text: str
    location: Location | None


@dataclass(eq=False)
class Function:
    """A kernel, run once for each workgroup, or a program, which runs on the host and launches kernels."""

    name: str
    kind: Literal["kernel", "program"]
    body: Block = field(default_factory=Block)
    # What the passes found or decided: "conversions", "scratch_bytes", and on a GPU "shared_bytes" and
    # "tile_registers", which a thread needs for the largest tile that it loads or multiplies into.
    report: dict[str, int] = field(default_factory=dict)
    # Of a kernel: the threads in a workgroup, and the workgroups in a cluster along each axis of the grid.
    threads: int = 1
    cluster: tuple[int, int, int] = (1, 1, 1)
    fast_math: bool = False
    tensor_maps: int = 0  # how many of them its last parameters describe
    # Of a kernel: each parameter as its author would write it, and each tensor's run-time sizes and strides.
    names: dict[Var, str] = field(default_factory=dict)
    tensors: dict[Var, list[Var]] = field(default_factory=dict)
    # Of a specialised kernel: its suffix, and what its launch has checked of its parameters and accesses.
    variant: str = ""
    facts: dict[Var, Fact] = field(default_factory=dict)
    near: dict[Op, int] = field(default_factory=dict)  # each with its outermost axis
    mapped: dict[Op, list[Var]] = field(default_factory=dict)  # pipelines by TMA, and their further operands
    max_grid: tuple[int, int, int] = ((1 << 31) - 1, 65535, 65535)
    remarks: list[Remark] = field(default_factory=list)

    def remark(self, op: Op, kind: str, text: str) -> None:
        """Add a remark at an operation's source line."""
        self.remarks.append(Remark(kind, text, op.location))

    def with_kernels(self) -> list[Function]:
        """The kernels that this function launches, then itself."""
        return [*dict.fromkeys(op.attrs["kernel"] for op in self.body.walk() if op.name == "launch"), self]
