"""A kernel's control-flow graph, and forward dataflow over it."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from terrazzo.verify.amd.checker.effects import effects_of
from terrazzo.verify.amd.checker.findings import Doubt, Finding, Rule
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.instructions import UNDECODED, Constant, Instruction, Register, wait_text

__all__ = ["Program"]

State = TypeVar("State")

_INDIRECT_JUMPS = ("s_setpc", "s_set_pc", "s_add_pc", "s_rfe", "s_cbranch_join", "s_cbranch_g_fork")
_CALLS = ("s_swappc", "s_swap_pc", "s_call")
_ENDS = ("s_endpgm", "s_code_end")
_GRAPHICS = ("image_", "export")
_CONTROL = (*_INDIRECT_JUMPS, *_CALLS, *_ENDS, *_GRAPHICS, "s_branch", "s_cbranch", "s_trap", UNDECODED)
_ABORT_TRAP = 2


class Program:
    """The control-flow graph of a kernel's reachable instructions, which are known by their index."""

    def __init__(self, kernel: Kernel, instructions: Sequence[Instruction]) -> None:
        self.kernel, self.chip, self.instructions = kernel, CHIPS[kernel.chip], instructions
        self.effects = [effects_of(instruction, kernel.descriptor.wave_size) for instruction in instructions]
        self.doubts: list[Doubt] = []
        self._index_at = {instruction.address: index for index, instruction in enumerate(instructions)}
        # A conditional branch has its target last.
        self.successors: dict[int, tuple[int, ...]] = {}
        work = [0]
        while work:
            if (index := work.pop()) not in self.successors:
                self.successors[index] = self._successors_of(index)
                work += self.successors[index]
        self.reached = sorted(self.successors)
        self.blocks = self._blocks()
        self._number_at = {block.start: number for number, block in enumerate(self.blocks)}
        self.preceding: list[list[int]] = [[] for _ in self.blocks]
        for number in range(len(self.blocks)):
            for successor in self.following(number):
                self.preceding[successor].append(number)

    def following(self, number: int) -> list[int]:
        """The successors of the basic block `number`."""
        return [self._number_at[index] for index in self.successors[self.blocks[number][-1]]]

    def solve(
        self, entry: State, run: Callable[[range, State], State], join: Callable[[State, State], State]
    ) -> None:
        """Iterates a forward dataflow analysis to its fixed point. A block's last run is the final one."""
        states, work, waiting = {0: entry}, [(0, 0)], {0}
        while work:
            sweep, number = heapq.heappop(work)
            waiting.remove(number)
            leaving = run(self.blocks[number], states[number])
            for successor in self.following(number):
                known = successor in states
                joined = join(states[successor], leaving) if known else leaving
                if not known or joined != states[successor]:
                    states[successor] = joined
                    if successor not in waiting:
                        waiting.add(successor)
                        heapq.heappush(work, (sweep + (successor <= number), successor))

    def missing_wait(
        self, rule: Rule, first: int, second: int, message: str, counter: str, left: int
    ) -> Finding:
        """A finding that a wait on `counter`, which leaves `left` operations in flight, would mend."""
        fix = f"insert `{wait_text(counter, left)}` before the second"
        return Finding(rule, self.instructions[first], self.instructions[second], message, fix)

    def _blocks(self) -> list[range]:
        """The basic blocks in reverse postorder, so that only a back edge leads to an earlier block."""
        jumps = {index: targets for index, targets in self.successors.items() if targets != (index + 1,)}
        starts = {0, *itertools.chain.from_iterable(jumps.values())}
        blocks = {}
        for start in starts:
            last = next(index for index in itertools.count(start) if index in jumps or index + 1 in starts)
            blocks[start] = range(start, last + 1)
        order, seen, path = [], {0}, [0]
        while path:
            unseen = [start for start in self.successors[blocks[path[-1]][-1]] if start not in seen]
            if unseen:
                seen.add(unseen[-1])
                path.append(unseen[-1])
            else:
                order.append(blocks[path.pop()])
        return order[::-1]

    def _successors_of(self, index: int) -> tuple[int, ...]:
        instruction = self.instructions[index]
        opcode, addresses = instruction.opcode, [instruction.address + instruction.size]
        if instruction.banks is None:
            return self._doubt(index, "its register bank depends on the path taken")
        if opcode.startswith(_CONTROL):
            if opcode == UNDECODED:
                return self._doubt(index, f"this word is no {self.chip.name} instruction that LLVM knows")
            if opcode.startswith("s_endpgm") or (opcode == "s_trap" and instruction.immediate == _ABORT_TRAP):
                return ()
            if opcode.startswith(_GRAPHICS):
                return self._doubt(index, "the checker has no rules for graphics instructions")
            if opcode.startswith(_CALLS):
                return self._doubt(index, "calls are not followed")
            target = instruction.branch_target or self._long_jump_target(index)
            if target is None and opcode.startswith(_INDIRECT_JUMPS):
                return self._doubt(index, "the target of this jump is computed")
            if target is not None:
                addresses = [*addresses, target] if opcode.startswith("s_cbranch") else [target]
        if opcode == "s_code_end" or not all(address in self._index_at for address in addresses):
            return self._doubt(index, "control leaves the kernel's instructions here")
        return tuple(self._index_at[address] for address in addresses)

    def _doubt(self, index: int, reason: str) -> tuple[int, ...]:
        self.doubts.append(Doubt(self.instructions[index], f"{reason}, so what follows is unchecked"))
        return ()

    def _long_jump_target(self, index: int) -> int | None:
        """Follows `s_getpc; s_add; s_addc; s_setpc`, which compilers make of a branch beyond 128 KiB."""
        recent = self.instructions[max(0, index - 6) : index + 1]
        window = [instruction for instruction in recent if instruction.opcode != "s_wait_alu"][-4:]
        stems = tuple(instruction.opcode.replace("_", "")[:5] for instruction in window)
        if stems not in (("sgetp", "saddu", "saddc", "ssetp"), ("sgetp", "saddc", "saddc", "ssetp")):
            return None
        counter, low, high, jump = window
        pair = jump.operands[0]
        if not isinstance(pair, Register) or counter.operands != (pair,):
            return None
        distance = 0
        for word, addition in enumerate((low, high)):
            *registers, amount = addition.operands
            if registers != [Register("s", pair.first + word)] * 2 or not isinstance(amount, Constant):
                return None
            distance |= (int(amount.value) & 0xFFFFFFFF) << 32 * word
        return (counter.address + counter.size + distance) % (1 << 64)
