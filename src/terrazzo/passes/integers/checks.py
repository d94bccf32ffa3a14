"""Hoists checks out of loops and fuses them. A check is a branch to a failure, as of `i` in `x[i, cols]`."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import BOOL
from terrazzo.passes.integers.ranges import COMPARISONS
from terrazzo.passes.rewriting import cloned, passing_arm


def hoist_checks(block: Block) -> None:
    """Move each loop's invariant checks to before it, if they come before any effect in its body."""
    ops, block.ops = block.ops, []
    for op in ops:
        for inner in op.blocks:
            hoist_checks(inner)
        block.ops += [*_hoisted(op), op] if op.name == "loop" else [op]


def _is_check(op: Op) -> bool:
    arm = passing_arm(op)
    effects = () if arm is None else (each for each in op.blocks[1 - arm].ops if SPECS[each.name].has_effects)
    return [each.name for each in effects] == ["fail"]


def _hoisted(loop: Op) -> list[Op]:
    """Remove a loop's invariant checks. Return a copy of its first iteration, as far as the last of them.

    The copy has the loop's other tests too, so a loop that does not run raises nothing, and errors keep their
    order. What it computes for no test is dead code.
    """
    body = loop.blocks[0]
    start = list(
        takewhile(lambda op: not SPECS[op.name].has_effects or passing_arm(op) is not None, body.ops)
    )
    varying: set[Var] = set(body.params)
    for op in start:
        is_arithmetic = op.name in ("const", "program_id", "num_programs") or SPECS[op.name].is_elementwise
        if not (is_arithmetic and varying.isdisjoint(op.operands)):
            varying.update(op.results)
    invariant = [op for op in start if _is_check(op) and op.operands[0] not in varying]
    if not invariant:
        return []
    copied = start[: start.index(invariant[-1]) + 1]
    if any(each.target is loop and each.name == "repeat" for each in Block(ops=copied).walk()):
        return []  # a later iteration may be the first to get that far
    scope = Op("scope", blocks=[Block()], location=loop.location)
    copies: dict[Any, Any] = dict(zip(body.params, loop.operands, strict=True))
    for op in copied:
        copy = cloned(op, copies)
        if (arm := passing_arm(op)) is not None and not _is_check(op):
            copy.blocks[1 - arm] = Block(ops=[Op("leave", location=op.location, target=scope)])
        scope.blocks[0].ops.append(copy)
    scope.blocks[0].ops.append(Op("leave", location=loop.location, target=scope))
    body.ops = [op for op in body.ops if op not in invariant]
    return [scope]


def fuse_checks(block: Block) -> None:
    """Test neighbouring checks with one branch, whose failing arm finds the first of them that fails.

    A later check joins if no effect lies between, and it compares values that are known at the first.
    """
    for op in block.ops:
        for inner in op.blocks:
            fuse_checks(inner)
    groups: dict[Op, list[Op]] = {}
    first, since = None, dict[Var, Op]()
    for op in block.ops:
        if not _is_check(op) or passing_arm(op):
            first = None if SPECS[op.name].has_effects else first
            since.update(dict.fromkeys(op.results, op))
        elif first is not None and (needed := _comparisons_behind(op, since)) is not None:
            groups[first] += [*needed, op]
            since = {var: each for var, each in since.items() if each not in needed}
        else:
            first, since, groups[op] = op, {}, [op]
    moved = {op for group in groups.values() for op in group}
    block.ops = [
        each
        for op in block.ops
        for each in (_fused(groups[op]) if op in groups else [op] * (op not in moved))
    ]


def _comparisons_behind(check: Op, since: dict[Var, Op]) -> list[Op] | None:
    """List the operations of `since` that a check needs, or return None if they do more than compare."""
    wanted, found = {var for op in Block(ops=[check]).walk() for var in op.operands}, []
    for op in reversed(since.values()):
        if not wanted.isdisjoint(op.results):
            if op.name not in ("const", "and", *COMPARISONS):
                return None
            wanted.update(op.operands)
            found.append(op)
    return found[::-1]


def _fused(group: list[Op]) -> list[Op]:
    *checks, last = [op for op in group if op.blocks]
    ops, condition = [op for op in group if not op.blocks], last.operands[0]
    for check in checks:
        ops.append(
            Op("and", [check.operands[0], condition], [condition := Var(BOOL)], location=last.location)
        )
    last.operands = [condition]
    last.blocks[1].ops[:0] = checks
    return [*ops, last]
