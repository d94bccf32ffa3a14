"""A kernel's control-flow graph, with the functions that it calls, and forward dataflow over it."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from terrazzo.verify.amd.checker.calls import Addresses, Functions, addresses_after, held_in
from terrazzo.verify.amd.checker.effects import Effects, effects_of
from terrazzo.verify.amd.checker.findings import Doubt, Finding, Rule
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel
from terrazzo.verify.amd.isa.instructions import UNDECODED, Instruction, Operand, wait_text

__all__ = ["Program"]

State = TypeVar("State")

_JUMPS = ("s_setpc", "s_set_pc")
_INDIRECT_JUMPS = (*_JUMPS, "s_add_pc", "s_rfe", "s_cbranch_join", "s_cbranch_g_fork")
CALLS = ("s_swappc", "s_swap_pc", "s_call")
_ENDS = ("s_endpgm", "s_code_end")
_GRAPHICS = ("image_", "exp", "lds_")
_CONTROL = (*_INDIRECT_JUMPS, *CALLS, *_ENDS, *_GRAPHICS, "s_branch", "s_cbranch", "s_trap", UNDECODED)
_ABORT_TRAP = 2
_MOST_COPIED = 300_000  # Instructions of called functions, over all their calls.


@dataclass(eq=False)
class _Frame:
    """One call's own copy of the code that it runs, so that a return leads back to that call alone."""

    entry: int
    link: Operand | None  # The pair that holds the return address.
    caller: "_Frame | None"
    starts: dict[range, int] = field(default_factory=dict)  # By function: the index of its copy.
    resumes: list[int] = field(default_factory=list)  # Where its returns lead.
    returns: set[int] = field(default_factory=set)

    def running(self, entry: int) -> "_Frame | None":
        """The frame on this one's stack that runs the function at `entry`."""
        frame: _Frame | None = self
        while frame and frame.entry != entry:
            frame = frame.caller
        return frame


class _Graph:
    """Finds the instructions that the entry reaches, and the successors of each."""

    def __init__(self, kernel: Kernel, functions: Functions, entry: int) -> None:
        self.kernel, self.functions = kernel, functions
        self.instructions: list[Instruction] = []
        self.effects: list[Effects] = []
        self.successors: dict[int, tuple[int, ...]] = {}
        self.doubts: dict[int, Doubt] = {}
        self._places: list[tuple[_Frame, range]] = []  # The instructions of one copy share one entry.
        self._frames: dict[tuple[int | None, int], _Frame] = {}
        self._copied = -len(next(iter(functions.decoded.values())))
        self._index_of(entry, _Frame(-1, None, None))
        self._work = [0]
        known: dict[int, Addresses] = {0: {}}
        while self._work:
            index = self._work.pop()
            following = self._successors_of(index, known[index])
            if index in self.successors:  # A call's target may have become unknown.
                following = tuple(dict.fromkeys((*self.successors[index], *following)))
            self.successors[index] = following
            after = addresses_after(self.instructions[index], self.effects[index], known[index])
            for successor in following:
                before = known.get(successor)
                if before is None or not before.items() <= after.items():
                    known[successor] = after if before is None else dict(before.items() & after.items())
                    self._work.append(successor)

    def _index_of(self, address: int, frame: _Frame) -> int | None:
        if (extent := self.functions.around(address)) is None:
            return None
        if extent not in frame.starts:
            code, frame.starts[extent] = self.functions.decoded[extent], len(self.instructions)
            self.instructions += code
            self.effects += (effects_of(each, self.kernel.descriptor.wave_size) for each in code)
            self._places += [(frame, extent)] * len(code)
            self._copied += len(code)
        return frame.starts[extent] + self.functions.positions(extent)[address]

    def _successors_of(self, index: int, known: Addresses) -> tuple[int, ...]:
        instruction, frame = self.instructions[index], self._places[index][0]
        opcode = instruction.opcode
        has_next = index + 1 < len(self._places) and self._places[index + 1] is self._places[index]
        following = [index + 1 if has_next else None]
        if instruction.banks is None:
            return self._doubt(index, "its register bank depends on the path taken")
        if opcode.startswith(_CONTROL):
            if opcode == UNDECODED:
                return self._doubt(index, f"this word is no {self.kernel.chip} instruction that LLVM knows")
            if opcode.startswith("s_endpgm") or (opcode == "s_trap" and instruction.immediate == _ABORT_TRAP):
                return ()
            if opcode.startswith(_GRAPHICS):
                return self._doubt(index, "the checker has no rules for graphics instructions")
            target = instruction.branch_target
            if target is None and opcode.startswith((*CALLS, *_JUMPS)):
                target = held_in(instruction.operands[-1], known)
            if opcode.startswith(CALLS):
                return self._call(index, target, has_next)
            if target is None and opcode.startswith(_JUMPS) and instruction.operands[0] == frame.link:
                frame.returns.add(index)
                return tuple(frame.resumes)
            if target is None and opcode.startswith(_INDIRECT_JUMPS):
                return self._doubt(index, "the target of this jump is computed")
            if target is not None:
                following = [*following[: opcode.startswith("s_cbranch")], self._index_of(target, frame)]
        return self._inside(index, [None] if opcode == "s_code_end" else following)

    def _call(self, index: int, target: int | None, has_next: bool) -> tuple[int, ...]:
        """Enters the target of a call or, if that is computed, each function of the code object."""
        targets, caller = self.functions.entries if target is None else [target], self._places[index][0]
        if not targets:
            return self._doubt(index, "the target of this call is computed")
        if self._copied > _MOST_COPIED:
            return self._doubt(index, f"the kernel's calls run over {_MOST_COPIED} instructions")
        entries: list[int | None] = [] if has_next else [None]
        for entry in targets:
            # Recursive calls share a frame, and so do computed ones, which keeps the graph finite and small.
            key, link = (None if target is None else index, entry), self.instructions[index].operands[0]
            frame = caller.running(entry) or self._frames.setdefault(key, _Frame(entry, link, caller))
            if has_next and index + 1 not in frame.resumes:
                frame.resumes.append(index + 1)
                self._work += frame.returns
            entries.append(self._index_of(entry, frame))
        return self._inside(index, entries)

    def _inside(self, index: int, following: list[int | None]) -> tuple[int, ...]:
        if None in following:
            return self._doubt(index, "control leaves the kernel's instructions here")
        return tuple(following)  # type: ignore[arg-type]

    def _doubt(self, index: int, reason: str) -> tuple[int, ...]:
        instruction = self.instructions[index]
        self.doubts[instruction.address] = Doubt(instruction, f"{reason}, so what follows is unchecked")
        return ()


class Program:
    """The control-flow graph of a kernel's reachable instructions, which are known by their index.

    With the kernel's `code_object`, calls of its other functions are followed too.
    """

    def __init__(
        self, kernel: Kernel, instructions: Sequence[Instruction], code_object: CodeObject | None = None
    ) -> None:
        self.kernel, self.chip = kernel, CHIPS[kernel.chip]
        self.functions = Functions(kernel, instructions, code_object)
        graph = _Graph(kernel, self.functions, instructions[0].address)
        self.instructions, self.effects = graph.instructions, graph.effects
        self.doubts = list(graph.doubts.values())
        self.successors = graph.successors  # A conditional branch has its target last.
        self.reached = sorted(self.successors)
        self.blocks = self._blocks()
        self._number_at = {block.start: number for number, block in enumerate(self.blocks)}
        self.preceding: list[list[int]] = [[] for _ in self.blocks]
        for number in range(len(self.blocks)):
            for successor in self.following(number):
                self.preceding[successor].append(number)
        self.joins = {
            block.start for block, before in zip(self.blocks, self.preceding, strict=True) if len(before) > 1
        }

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
        fix = f"insert `{wait_text(counter, left, self.chip.generation)}` before the second"
        return Finding(
            rule, self.instructions[first], self.instructions[second], message, fix, counter=counter
        )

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
