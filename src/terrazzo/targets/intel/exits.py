"""Failures in kernels with barriers, where a workgroup has to exit as one.

On Intel's GPUs a barrier may wait for ever for a thread that has returned. So the threads meet at the end of
each stretch of code between barriers in which some of them may fail, and vote on whether all of them return.
"""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import Type
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.intel.scalars import ScalarEmitter

_FAILED, _WENT_ON = 0, 1  # how a thread left a stretch; the numbers from 2 are its jumps


class _Stretch(NamedTuple):
    """Operations with no barrier among them. A thread carries to the vote all that it may need afterwards."""

    label: str
    jumps: dict[Op, list[Var]]  # each that leaves it, and what carries its operands
    carried: list[Var]


def _has_barrier(op: Op) -> bool:
    return any(each.name == "barrier" for each in Block(ops=[op]).walk())


class VotingEmitter(ScalarEmitter):
    def __init__(self, kernel: Function, target: Target) -> None:
        super().__init__(kernel, target)
        self._may_diverge = False
        self._stretch: _Stretch | None = None

    def any_in_workgroup(self, condition: str) -> str:
        raise NotImplementedError

    def block(self, block: Block) -> None:
        if self._may_diverge:
            return super().block(block)
        for has_barrier, group in groupby(block.ops, _has_barrier):
            run = Block(ops=list(group))
            self._may_diverge = not has_barrier
            can_fail = any(op.name == "fail" and "by_all" not in op.attrs for op in run.walk())
            if can_fail and not has_barrier and run.ops[-1] is not self.kernel.body.ops[-1]:
                self._vote_after(run)
            else:
                super().block(run)
            self._may_diverge = False
        return None

    def _vote_after(self, run: Block) -> None:
        inside = set(run.walk())
        leaving = [op for op in run.walk() if op.name == "return" or (op.target and op.target not in inside)]
        jumps = {op: [Var(var.type) for var in op.operands] for op in leaving}
        results = [var for op in run.ops for var in op.results]
        carried = [*results, *(var for each in jumps.values() for var in each)]
        self._stretch = _Stretch(self.fresh("vote"), jumps, carried)
        super().block(run)
        if not run.is_terminated:
            self._go_to_vote(_WENT_ON, {var: var for var in results})
        way, label, self._stretch = Var(Type(int32)), self._stretch.label, None
        self.receive(label, [way, *carried])()
        has_failed = self.any_in_workgroup(self.let(f"icmp eq {self.typed(way)}, {_FAILED}"))
        self._only_if(has_failed, Op("return"))
        for number, op in enumerate(jumps, _WENT_ON + 1):
            jump = Op(op.name, jumps[op], target=op.target)
            if run.is_terminated and op is leaving[-1]:
                self.operation(jump)
            else:
                self._only_if(self.let(f"icmp eq {self.typed(way)}, {number}"), jump)
        if run.is_terminated and not jumps:
            self.operation(Op("return"))

    def _only_if(self, condition: str, jump: Op) -> None:
        taken, after = self.fresh("then"), self.fresh("else")
        self.do(f"br i1 {condition}, label %{taken}, label %{after}")
        self.start(taken)
        self.operation(jump)
        self.start(after)

    def _go_to_vote(self, way: int, given: dict[Var, Var]) -> None:
        assert self._stretch
        operands = [
            given.get(var) or self.bind(var.type, self.from_lanes(var.type, ["undef"] * var.type.size))
            for var in self._stretch.carried
        ]
        self.jump(self._stretch.label, [self.bind(Type(int32), str(way)), *operands])

    def operation(self, op: Op) -> str | None:
        if not self._stretch or op not in self._stretch.jumps:
            return super().operation(op)
        given = dict(zip(self._stretch.jumps[op], op.operands, strict=True))
        self._go_to_vote(_WENT_ON + 1 + list(self._stretch.jumps).index(op), given)
        return None

    def end_failure(self, failure: Op) -> None:
        return self._go_to_vote(_FAILED, {}) if self._stretch else super().end_failure(failure)
