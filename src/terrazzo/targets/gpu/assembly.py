"""Static analysis of GPU assembly text: its basic blocks, its loops, and their instructions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field
from difflib import SequenceMatcher
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

CLASSES = ("matrix", "vector", "scalar", "shared", "global", "waits", "nops")
_CLASS_NAMES = {"shared": "LDS", "waits": "waits and barriers"}
_LOCAL_LABEL = re.compile(r"[.$]L\w+")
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
    accesses: tuple[tuple[str, str], ...]  # kinds of memory instruction; the first that matches
    width: Callable[[str, str], int]  # the bytes that a thread moves, given the opcode and the operands
    line_mark: str = r"\s*\.loc\s+\d+\s+(\d+)"  # an entry of a line table; its group is the line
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


class Loop(NamedTuple):
    """A natural loop. Its blocks include those of its nested loops."""

    header: Block
    latches: list[Block]
    blocks: frozenset[Block]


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


def between(start: Block, ends: Iterable[Block], allowed: Collection[Block]) -> set[Block]:
    """Return the blocks on the paths from `start` to any of `ends` that stay within `allowed`."""
    within = frozenset(allowed)
    after = _reached(within & {start}, lambda block: within.intersection(block.successors))
    return _reached(
        after.intersection(ends),
        lambda block: () if block is start else after.intersection(block.predecessors),
    )


def _reached(starts: Collection[Block], step: Callable[[Block], Iterable[Block]]) -> set[Block]:
    seen, waiting = set(starts), list(starts)
    while waiting:
        fresh = [block for block in step(waiting.pop()) if block not in seen]
        seen.update(fresh)
        waiting += fresh
    return seen


@dataclass(frozen=True)
class InstructionMix:
    """Instructions by class. Each counts once, whether or not a branch skips it."""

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

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "label"}
        return fields | {
            "instructions": self.instructions,
            "per_matrix_instruction": self.per_matrix_instruction(),
        }

    def describe_count(self) -> str:
        kind, ratio = f" {self.label}".rstrip(), self.per_matrix_instruction()
        each = "" if ratio is None else f", {ratio:.2f} for each matrix instruction"
        return f"{self.instructions}{kind} instructions{each}"

    def describe_classes(self) -> str:
        return ", ".join(f"{n} {_CLASS_NAMES.get(name, name)}" for name, n in self.classes.items() if n)


class Listing:
    """One kernel's assembly, read into blocks and loops."""

    def __init__(self, assembly: str, dialect: Dialect) -> None:
        self.dialect, self._lines = dialect, assembly.splitlines()
        self.blocks = read_blocks(assembly, dialect)
        found = _latches(self.blocks[0])
        self.loops = [
            Loop(header, found[header], frozenset(between(header, found[header], self.blocks)))
            for header in self.blocks
            if header in found
        ]

    def instructions(self, blocks: Collection[Block]) -> list[Instruction]:
        return [each for block in self.blocks if block in blocks for each in block.instructions]

    def mix(self, instructions: Iterable[Instruction]) -> InstructionMix:
        dialect, opcodes = self.dialect, Counter(each.opcode for each in instructions)
        classes, multiply_adds = dict.fromkeys(CLASSES, 0), 0
        for opcode, count in opcodes.items():
            classes[dialect.class_of(opcode)] += count
            if dialect.class_of(opcode) == "matrix":
                multiply_adds += count * prod(dialect.shape(opcode))
        return InstructionMix(
            dialect.name, classes, dict(opcodes.most_common()), multiply_adds, dialect.label
        )

    def main_loop(self) -> InstructionMix | None:
        """Find the main loop, and count all its instructions, hot or cold.

        That is the innermost loop with the most matrix multiply-adds; a tie goes to the shorter, unmasked
        one. In a kernel without matrix instructions, it is the longest innermost loop.
        """
        mixes = {loop.blocks: self.mix(self.instructions(loop.blocks)) for loop in self.loops}
        with_matrix = [loop for loop, mix in mixes.items() if mix.classes["matrix"]]
        candidates = with_matrix or list(mixes)
        innermost = [mixes[loop] for loop in candidates if not any(other < loop for other in candidates)]
        sign = -1 if with_matrix else 1
        return max(innermost, key=lambda mix: (mix.multiply_adds, sign * mix.instructions), default=None)

    def access(self, instruction: Instruction) -> tuple[str, int] | None:
        """Return the kind of an instruction that moves data, and its bytes a thread, or 0 if unknown."""
        _, opcode, operands = instruction
        text = opcode + operands
        kind = next((kind for kind, pattern in self.dialect.accesses if re.match(pattern, text)), None)
        if kind is None:
            return None
        return kind, 0 if kind.endswith("atomic") else self.dialect.width(opcode, operands)

    def line_numbers(self, numbered: Listing) -> dict[Instruction, int]:
        """Give instructions the numbers of their twins in a build that has a line table.

        One without a number, such as a no-op that a fix-up added, takes that of a neighbour in its block.
        """
        marks = (re.match(self.dialect.line_mark, line) for line in numbered._lines)
        in_force = list(accumulate(marks, lambda number, mark: int(mark[1]) if mark else number, initial=0))
        ours, theirs = (each.instructions(set(each.blocks)) for each in (self, numbered))
        our_keys, their_keys = (
            [(each.opcode, _LOCAL_LABEL.sub("", each.operands).strip()) for each in side]
            for side in (ours, theirs)
        )
        known = {
            ours[first + n]: in_force[theirs[twin + n].line]
            for first, twin, count in SequenceMatcher(None, our_keys, their_keys).get_matching_blocks()
            for n in range(count)
        }
        numbers = {}
        for block in self.blocks:
            number = next(filter(None, map(known.get, block.instructions)), 0)
            for each in block.instructions:
                numbers[each] = number = known.get(each) or number
        return numbers
