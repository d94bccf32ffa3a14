"""Finds the main loop in a kernel's assembly, and counts its instructions by class."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from terrazzo.targets.gpu.dialects import CLASSES, Dialect
from terrazzo.targets.gpu.flow_graph import Block, loops, read_blocks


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


def main_loop(assembly: str, dialect: Dialect) -> InstructionMix | None:
    """Of the innermost loops with matrix instructions, that with the most products; of equals, the shortest,
    which is the one without masks. In a kernel that has none, the longest innermost loop."""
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
    return InstructionMix(dialect.name, classes, dict(opcodes.most_common()), multiply_adds)
