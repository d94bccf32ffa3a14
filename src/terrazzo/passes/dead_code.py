"""Removes what no effect depends on, values carried round loops included."""

from collections import defaultdict

from terrazzo.ir.nodes import Block, Function, Var
from terrazzo.ir.spec import SPECS


def remove_dead_code(function: Function) -> None:
    ops = list(function.body.walk())
    needs: defaultdict[Var, list[Var]] = defaultdict(list)
    pending: list[Var] = []
    for op in ops:
        if op.receivers:
            for receiver, passed in zip(op.receivers, op.operands, strict=True):
                needs[receiver].append(passed)
        elif SPECS[op.name].has_effects:
            pending += op.operands
        else:
            needs[op.result] = op.operands
    live: set[Var] = set()
    while pending:
        var = pending.pop()
        if var not in live:
            live.add(var)
            pending += needs.get(var, ())

    for op in ops:
        if op.receivers:
            op.operands = [
                var for var, receiver in zip(op.operands, op.receivers, strict=True) if receiver in live
            ]
    _sweep(function.body, live)


def _sweep(block: Block, live: set[Var]) -> None:
    block.ops = [op for op in block.ops if SPECS[op.name].has_effects or op.result in live]
    for op in block.ops:
        for inner in op.blocks:
            op.results = [var for var in op.results if var in live]
            inner.params = [var for var in inner.params if var in live]
            _sweep(inner, live)
