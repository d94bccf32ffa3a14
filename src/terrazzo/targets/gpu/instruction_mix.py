"""Finds the main loop in a kernel's assembly, and counts its instructions by class."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod

from terrazzo.targets.gpu.dialects import CLASSES, Dialect

_LABEL = re.compile(r"([\w.$]+):\s*(.*)")
_OPCODE = re.compile(r"(?:@\S+\s+)?([A-Za-z][\w.:]*)")


@dataclass(frozen=True)
class InstructionMix:
    """Static counts: each instruction of the loop counts once, whether or not a branch skips it."""

    dialect: str
    classes: dict[str, int]
    opcodes: dict[str, int]
    multiply_adds: int  # of one wave's matrix instructions

    @property
    def instructions(self) -> int:
        return sum(self.classes.values())

    def per_matrix_instruction(self, shape: tuple[int, int, int] | None = None) -> float | None:
        """With a shape, as if the same products were made by instructions of that shape."""
        count = self.multiply_adds / prod(shape) if shape else self.classes["matrix"]
        return self.instructions / count if count else None


@dataclass(eq=False)
class _Block:
    opcodes: list[str] = field(default_factory=list)
    successors: list["_Block"] = field(default_factory=list)
    predecessors: list["_Block"] = field(default_factory=list)


def main_loop(assembly: str, dialect: Dialect) -> InstructionMix | None:
    """Of the innermost loops with matrix instructions, that with the most products; of equals, the shortest,
    which is the one without masks. In a kernel that has none, the longest innermost loop."""
    blocks = _blocks(assembly, dialect)
    loops = {loop: _mix((each for each in blocks if each in loop), dialect) for loop in _loops(blocks[0])}
    with_matrix = [loop for loop, mix in loops.items() if mix.classes["matrix"]]
    candidates = with_matrix or list(loops)
    innermost = [loops[loop] for loop in candidates if not any(other < loop for other in candidates)]
    sign = -1 if with_matrix else 1
    return max(innermost, key=lambda mix: (mix.multiply_adds, sign * mix.instructions), default=None)


def _mix(blocks: Iterable[_Block], dialect: Dialect) -> InstructionMix:
    opcodes = Counter(opcode for block in blocks for opcode in block.opcodes)
    classes, multiply_adds = dict.fromkeys(CLASSES, 0), 0
    for opcode, count in opcodes.items():
        classes[dialect.class_of(opcode)] += count
        if dialect.class_of(opcode) == "matrix":
            multiply_adds += count * prod(dialect.shape(opcode))
    return InstructionMix(dialect.name, classes, dict(opcodes.most_common()), multiply_adds)


def _blocks(assembly: str, dialect: Dialect) -> list[_Block]:
    """The flow graph of a file with one kernel. The first block is the entry."""
    blocks, labels = [_Block()], {}
    edges: list[tuple[_Block, _Block | str]] = []

    def start_block(*, is_reached: bool) -> None:
        blocks.append(_Block())
        if is_reached:
            edges.append((blocks[-2], blocks[-1]))

    for line in re.sub(dialect.ignored, "", assembly).splitlines():
        line = line.strip().strip("{}").strip()
        if label := _LABEL.fullmatch(line):
            start_block(is_reached=True)
            labels[label[1]], line = blocks[-1], label[2]
        if opcode := _OPCODE.match(line):
            blocks[-1].opcodes.append(opcode[1])
            branch, ends = re.match(dialect.branch, line), re.match(dialect.no_return, line)
            if branch:
                edges.append((blocks[-1], branch[1]))
            if branch or ends:
                start_block(is_reached=not ends)
    for source, end in edges:
        if target := labels.get(end) if isinstance(end, str) else end:
            source.successors.append(target)
            target.predecessors.append(source)
    return blocks


def _reached(starts: Iterable[_Block], step: Callable[[_Block], Iterable[_Block]]) -> set[_Block]:
    seen, waiting = set(starts), list(starts)
    while waiting:
        fresh = [block for block in step(waiting.pop()) if block not in seen]
        seen.update(fresh)
        waiting += fresh
    return seen


def _back_edges(entry: _Block) -> dict[_Block, list[_Block]]:
    """For each loop's header, the blocks that jump back to it."""
    latches: dict[_Block, list[_Block]] = {}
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


def _loops(entry: _Block) -> Iterator[frozenset[_Block]]:
    for header, latches in _back_edges(entry).items():
        yield _loop(header, latches)


def _loop(header: _Block, latches: list[_Block]) -> frozenset[_Block]:
    before = _reached(latches, lambda block: () if block is header else block.predecessors)
    return frozenset(before & _reached([header], lambda block: block.successors))
