"""Thread IR as a flat list of steps.

The order is that of the source, and a loop repeats through a `latch` after its body. So threads that part at
a branch meet again if those that are furthest behind always run first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from terrazzo.ir.effects import ATOMICS
from terrazzo.ir.nodes import JUMPS, Block, Function, Op, Var
from terrazzo.runtime.device_kernels import AnyTarget
from terrazzo.verify.simulator.arithmetic import Computation, computation

_ENDING = ("commit_copies", "await_copies", "await_stores", "return")


@dataclass(eq=False, slots=True)
class Step:
    name: str  # the operation's, or "jump" or "latch"
    op: Op
    operands: Sequence[Var]
    # The variables that take a jump's operands, or the operation's result.
    results: Sequence[Var]
    compute: Computation | None = None
    # Where a jump or a latch goes, and an `if` whose condition is false.
    destination: int = 0
    is_in_loop: bool = False
    # Of an atomic, whether anything reads its result. Of a latch, whether its loop holds such an atomic.
    observes: bool = False
    last_uses: list[Var] = field(default_factory=list)


class Code:
    def __init__(self, function: Function, target: AnyTarget) -> None:
        self.params = function.body.params
        self.steps: list[Step] = []
        self._fuses = target.fuses_multiply_add
        self._open_loops: list[Op] = []
        self._loop_depths: dict[Var, int] = {}
        # Each variable's last use so far: a step's number, or the loop that it has to outlive.
        self._last_uses: dict[Var, int | Op] = {}
        self._jumps: list[Step] = []
        self._labels: dict[tuple[Op | None, str], int] = {}
        # A kernel's early `return` leaves a scope, after which only these are left. Such a thread ends at
        # once: it does not go on to miss the barriers in between.
        ops = function.body.ops
        self._ending = list(takewhile(lambda op: op.name in _ENDING and not op.operands, reversed(ops)))[::-1]
        work = ops[: len(ops) - len(self._ending)]
        self._last_scope = work[-1] if self._ending and work and work[-1].name == "scope" else None
        self._flatten(function.body)
        for step in self._jumps:
            step.destination = self._labels[step.op.target, step.op.name]
        for var, use in self._last_uses.items():
            number = use if isinstance(use, int) else self._labels[use, "leave"]
            if number < len(self.steps):
                self.steps[number].last_uses.append(var)
        for number, step in enumerate(self.steps):
            if step.name in ATOMICS:
                step.observes = step.op.result in self._last_uses
            elif step.name == "latch":
                step.observes = any(each.observes for each in self.steps[step.destination : number])

    def _add(self, name: str, op: Op, operands: Sequence[Var], results: Sequence[Var]) -> Step:
        loops = self._open_loops
        for var in operands:
            depth = self._loop_depths.get(var, 0)
            self._last_uses[var] = loops[depth] if depth < len(loops) else len(self.steps)
        self.steps.append(Step(name, op, operands, results, is_in_loop=bool(loops)))
        return self.steps[-1]

    def _flatten(self, block: Block) -> None:
        for op in block.ops:
            self._loop_depths.update(dict.fromkeys(op.results, len(self._open_loops)))
            if op.name == "leave" and op.target is self._last_scope:
                self._flatten(Block(ops=self._ending))
            elif op.name in JUMPS:
                self._jumps.append(self._add("jump", op, op.operands, op.receivers))
            elif not op.blocks:
                self._add(op.name, op, op.operands, op.results).compute = computation(op, fuses=self._fuses)
            elif op.name == "loop":
                self._flatten_loop(op)
            elif op.name == "if":
                branch = self._add("if", op, op.operands, ())
                self._flatten(op.blocks[0])
                branch.destination = len(self.steps)
                self._flatten(op.blocks[1])
            else:
                self._flatten(op.blocks[0])
            if op.blocks:
                self._labels[op, "leave"] = len(self.steps)

    def _flatten_loop(self, loop: Op) -> None:
        self._add("loop", loop, loop.operands, loop.receivers)
        first = len(self.steps)
        self._open_loops.append(loop)
        self._loop_depths.update(dict.fromkeys(loop.receivers, len(self._open_loops)))
        self._flatten(loop.blocks[0])
        self._labels[loop, "repeat"] = len(self.steps)
        self._add("latch", loop, (), ()).destination = first
        self._open_loops.pop()
