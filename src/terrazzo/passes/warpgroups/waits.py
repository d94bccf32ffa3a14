"""Places the waits for asynchronous products, in thread IR, as late as is safe.

A product is awaited before its result is used by anything but a further product, before other threads are
told that they may overwrite its operands, and before control leaves its block. A loop that only accumulates
keeps each iteration's products in flight during the next, if all its barriers are marked `overlaps`: each
frees only memory that no product read the last time that it ran.

The matrix unit sees what threads wrote only after a proxy fence, which follows the barrier before a product.
"""

from __future__ import annotations

from collections import Counter

from terrazzo.ir.effects import ATOMICS
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import ACQUIRING, RELEASING
from terrazzo.passes.rewriting import exits, nested, passing_arm, straighten


def releases_operands(op: Op) -> bool:
    """Whether other threads may overwrite, after this operation, shared memory that this one has read."""
    is_release = op.name in (*ATOMICS, "fence") and op.attrs["order"] in RELEASING
    return is_release or op.name in ("barrier", "mbarrier_arrive")


def _acquires(op: Op) -> bool:
    return op.name in ("barrier", "mbarrier_wait") or op.attrs.get("order") in ACQUIRING


def _leaves(op: Op) -> bool:
    return exits(op, ["return"])  # a thread that fails need not wait


def _accumulator(op: Op) -> Var | None:
    return op.operands[-1] if op.name == "start_product" and op.attrs["product"].accumulates else None


def _carried(loop: Op) -> list[Var | None]:
    """If a loop can overlap its iterations: for each product, the parameter that it is last to add to."""
    body = loop.blocks[0]
    products = [op for op in body.walk() if op.name == "start_product"]
    if not products or not all("overlaps" in op.attrs for op in body.walk() if releases_operands(op)):
        return []
    straighten(loop)
    *ops, repeat = body.ops
    if repeat.name != "repeat" or repeat.target is not loop or not set(products) <= set(ops):
        return []
    # The whole warpgroup takes an exit that comes before a product, so it can wait there.
    guards = [op for op in ops[: ops.index(products[0])] if passing_arm(op) is not None and _leaves(op)]
    rest = [op for op in ops if op not in guards]
    if any(map(_leaves, rest)) or any(
        each.target is loop and each.name == "repeat" for op in guards for each in nested(op)
    ):
        return []
    uses = Counter(var for op in (*rest, repeat) for each in nested(op) for var in each.operands)
    params = {param: param for param in body.params}
    for op in products:
        total = _accumulator(op)
        if total not in params or uses[total] > 1 or uses[op.result] > 1 or op.attrs["product"].a is None:
            return []
        params[op.result] = params.pop(total)
    passed = dict(zip(body.params, repeat.operands, strict=True))
    if any(passed[params[op.result]] is not op.result for op in products if op.result in params):
        return []
    return [params.get(op.result) for op in products]


def place_waits(function: Function) -> None:
    ops = list(function.body.walk())
    if any(op.name == "start_product" for op in ops):
        _Schedule(Counter(var for op in ops for var in op.operands), [], {}).run(function.body)


class _Schedule:
    """The products in flight at a point in one block."""

    def __init__(self, uses: Counter[Var], flying: list[Var | None], awaited: dict[Var, Var]) -> None:
        self.uses, self.awaited = uses, dict(awaited)
        self.flying = list(flying)  # the oldest first; None if a later product has taken over its result
        self.ops: list[Op] = []

    def emit_wait(self, pending: int, before: Op, *totals: Var) -> Op:
        results = [Var(var.type) for var in totals]
        self.ops.append(Op("await_products", [*totals], results, {"pending": pending}, [], before.location))
        return self.ops[-1]

    def wait(self, count: int, before: Op) -> None:
        """Wait for the oldest `count` products."""
        for var in self.flying[:count]:
            del self.flying[0]
            if var is not None:
                self.awaited[var] = self.emit_wait(len(self.flying), before, var).result

    def needed_by(self, op: Op) -> int:
        """Count the products that have to finish before an operation."""
        inside = list(nested(op))
        if _leaves(op) or any(
            releases_operands(each) or (op.blocks and each.name == "start_product") for each in inside
        ):
            return len(self.flying)
        used = {
            var
            for each in inside
            for var in each.operands
            if var is not _accumulator(op) or self.uses[var] > 1
        }
        return max((number for number, var in enumerate(self.flying, 1) if var in used), default=0)

    def run(self, block: Block, *, overlaps: bool = False) -> None:
        fence_at: int | None = 0
        each_pass = len(self.flying)
        for op in block.ops:
            if not overlaps:
                self.wait(self.needed_by(op), op)
            elif any(map(releases_operands, nested(op))) and not _leaves(op):
                self.emit_wait(each_pass, op)
            op.operands = [self.awaited.get(var, var) for var in op.operands]
            carried = _carried(op) if op.name == "loop" else []
            for number in (op.receivers.index(param) for param in carried if param):
                # Else a path around the loop sets the totals where they seem to be in flight.
                op.operands[number] = self.emit_wait(0, op, op.operands[number]).result
            self.ops.append(op)
            if op.name == "start_product":
                self.flying = [None if var is _accumulator(op) else var for var in self.flying] + [op.result]
                if op.attrs.pop("needs_fence") and fence_at is not None:
                    self.ops.insert(fence_at, Op("proxy_fence", location=op.location))
                    fence_at = None
            elif any(map(_acquires, nested(op))):
                fence_at = len(self.ops)
            for number, inner in enumerate(op.blocks):
                is_exit = overlaps and _leaves(op) and number != passing_arm(op)
                flying = self.flying if is_exit else carried
                _Schedule(self.uses, flying, self.awaited).run(inner, overlaps=bool(carried))
        block.ops = self.ops
