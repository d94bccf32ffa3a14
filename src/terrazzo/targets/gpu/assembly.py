"""Static analysis of GPU assembly text: its basic blocks, its loops, and the main loop's instruction mix."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import NamedTuple

CLASSES = ("matrix", "vector", "scalar", "shared", "global", "waits", "nops")
_LABEL = re.compile(r"([\w.$]+):\s*(.*)")
_INSTRUCTION = re.compile(r"(?:@\S+\s+)?([A-Za-z][\w.:]*)(.*)")


@dataclass(frozen=True, eq=False)
class Dialect:
    """How to read one assembly language. Each pattern but `ignored` matches the start of an instruction."""

    name: str
    ignored: str  # comments and addresses
    branch: str  # its group is the label
    no_return: str  # control does not reach the next instruction
    classes: tuple[tuple[str, str], ...]  # the first that matches an opcode; the rest is "vector"
    shape: Callable[[str], tuple[int, int, int]]  # of one wave's share of a matrix instruction
    label: str = ""  # shown in reports, where a backend has more than one dialect

    @cache  # noqa: B019  (dialects are constants)
    def class_of(self, opcode: str) -> str:
        return next((name for name, pattern in self.classes if re.match(pattern, opcode)), "vector")


def matrix_shape(pattern: str, opcode: str) -> tuple[int, int, int]:
    """Read M, N and K out of an opcode with a pattern of three groups. No match gives zeros."""
    found = re.search(pattern, opcode)
    m, n, k = map(int, found.groups()) if found else (0, 0, 0)
    return m, n, k


class Instruction(NamedTuple):
    line: int  # from 0
    opcode: str
    operands: str


@dataclass(eq=False)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    predecessors: list[Block] = field(default_factory=list)


def read_blocks(assembly: str, dialect: Dialect) -> list[Block]:
    """Split the assembly of one kernel into linked basic blocks. The first block is the entry."""
    blocks, labels = [Block()], {}
    edges: list[tuple[Block, Block | str]] = []
    branch_pattern, end_pattern = re.compile(dialect.branch), re.compile(dialect.no_return)

    def start_block(*, is_reached: bool) -> None:
        blocks.append(Block())
        if is_reached:
            edges.append((blocks[-2], blocks[-1]))

    for number, line in enumerate(re.sub(dialect.ignored, "", assembly).splitlines()):
        line = line.strip().strip("{}").strip()
        if label := _LABEL.fullmatch(line):
            start_block(is_reached=True)
            labels[label[1]], line = blocks[-1], label[2]
        if instruction := _INSTRUCTION.match(line):
            blocks[-1].instructions.append(Instruction(number, instruction[1], instruction[2]))
            branch, ends = branch_pattern.match(line), end_pattern.match(line)
            if branch:
                edges.append((blocks[-1], branch[1]))
            if branch or ends:
                start_block(is_reached=not ends)
    for source, end in edges:
        if target := labels.get(end) if isinstance(end, str) else end:
            source.successors.append(target)
            target.predecessors.append(source)
    return blocks


def loops(entry: Block) -> list[frozenset[Block]]:
    """Return the blocks of each natural loop, including those of its nested loops."""
    return [_loop(header, latches) for header, latches in _latches(entry).items()]


def _latches(entry: Block) -> dict[Block, list[Block]]:
    """Map each loop header to the blocks that jump back to it."""
    latches: dict[Block, list[Block]] = {}
    seen, path = {entry}, {entry: iter(entry.successors)}
    while path:
        block = next(reversed(path))
        successor = next(path[block], None)
        if successor is None:
            del path[block]
        elif successor in path:
            latches.setdefault(successor, []).append(block)
        elif successor not in seen:
            seen.add(successor)
            path[successor] = iter(successor.successors)
    return latches


def _loop(header: Block, latches: list[Block]) -> frozenset[Block]:
    before = _reached(latches, lambda block: () if block is header else block.predecessors)
    return frozenset(before & _reached([header], lambda block: block.successors))


def _reached(starts: Collection[Block], step: Callable[[Block], Iterable[Block]]) -> set[Block]:
    seen, waiting = set(starts), list(starts)
    while waiting:
        fresh = [block for block in step(waiting.pop()) if block not in seen]
        seen.update(fresh)
        waiting += fresh
    return seen


@dataclass(frozen=True)
class InstructionMix:
    """A loop's instructions by class. Each counts once, whether or not a branch skips it."""

    dialect: str
    classes: dict[str, int]
    opcodes: dict[str, int]
    multiply_adds: int  # of one wave's matrix instructions
    label: str = ""  # the dialect's

    @property
    def instructions(self) -> int:
        return sum(self.classes.values())

    def per_matrix_instruction(self, shape: tuple[int, int, int] | None = None) -> float | None:
        """Instructions for each matrix instruction, which `shape` normalises to one of that size."""
        count = self.multiply_adds / prod(shape) if shape else self.classes["matrix"]
        return self.instructions / count if count else None


def main_loop(assembly: str, dialect: Dialect) -> InstructionMix | None:
    """Find a kernel's main loop, and count its instructions.

    That is the innermost loop with the most matrix multiply-adds; a tie goes to the shorter, unmasked one.
    In a kernel without matrix instructions, it is the longest innermost loop.
    """
    blocks = read_blocks(assembly, dialect)
    mixes = {loop: _mix((each for each in blocks if each in loop), dialect) for loop in loops(blocks[0])}
    with_matrix = [loop for loop, mix in mixes.items() if mix.classes["matrix"]]
    candidates = with_matrix or list(mixes)
    innermost = [mixes[loop] for loop in candidates if not any(other < loop for other in candidates)]
    sign = -1 if with_matrix else 1
    return max(innermost, key=lambda mix: (mix.multiply_adds, sign * mix.instructions), default=None)


def _mix(blocks: Iterable[Block], dialect: Dialect) -> InstructionMix:
    opcodes = Counter(each.opcode for block in blocks for each in block.instructions)
    classes, multiply_adds = dict.fromkeys(CLASSES, 0), 0
    for opcode, count in opcodes.items():
        classes[dialect.class_of(opcode)] += count
        if dialect.class_of(opcode) == "matrix":
            multiply_adds += count * prod(dialect.shape(opcode))
    return InstructionMix(dialect.name, classes, dict(opcodes.most_common()), multiply_adds, dialect.label)
