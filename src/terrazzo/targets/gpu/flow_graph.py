"""The blocks and loops of a kernel's assembly text."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.targets.gpu.dialects import Dialect

_LABEL = re.compile(r"([\w.$]+):\s*(.*)")
_INSTRUCTION = re.compile(r"(?:@\S+\s+)?([A-Za-z][\w.:]*)(.*)")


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
    """Of a file with one kernel. The first is the entry."""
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
    """The blocks of each loop, those of the loops inside it included."""
    return [_loop(header, latches) for header, latches in _latches(entry).items()]


def _latches(entry: Block) -> dict[Block, list[Block]]:
    """For each loop's header, the blocks that jump back to it."""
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
