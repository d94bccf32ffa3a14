"""Completes a kernel's use of mbarriers and TMA: it counts arrivals, and adds fences and the last waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.warps.mbarriers import MAX_MBARRIERS
from terrazzo.lang.warps.roles import Team
from terrazzo.passes.gpu.dataflow import arrays_of, pointer_sources
from terrazzo.passes.rewriting import nested
from terrazzo.passes.warpgroups.waits import releases_operands

_ASYNCHRONOUS = ("tma_load", "tma_store", "start_product", "tensor_product")


def _within(block: Block, team: Team | None = None, loops: int = 0) -> Iterator[tuple[Op, Team | None, int]]:
    """Yield each operation with its role, and the number of loops around it."""
    for op in block.ops:
        yield op, team, loops
        for inner in op.blocks:
            yield from _within(inner, op.attrs.get("role", team), loops + (op.name == "loop"))


def count_arrivals(kernel: Function, target: Target) -> None:
    """Give each `mbarrier_init` that lacks them its `arrivals`: the waves of the roles that arrive."""
    ops, sources, total = list(_within(kernel.body)), pointer_sources(kernel), 0
    counts: defaultdict[Var, set[tuple[Team | None, int]]] = defaultdict(set)
    for op, team, _ in ops:
        if op.name == "mbarrier_arrive":
            waves = (team or kernel).threads // target.wave_size
            for array in arrays_of(op.operands[0], sources):
                counts[array].add(
                    (team, waves * (prod(kernel.cluster) if op.attrs["scope"] == "cluster" else 1))
                )
    for op, _, loops in ops:
        if op.name != "mbarrier_init":
            continue
        if loops:
            raise CompileError("mbarriers and rings are made once; move this out of the loop", op.location)
        if (total := total + op.attrs["count"]) > MAX_MBARRIERS:
            raise CompileError(f"a kernel can have {MAX_MBARRIERS} mbarriers; a stage takes two", op.location)
        if op.attrs["arrivals"] is None:
            arriving = counts[op.operands[0]]
            teams = [team for team, _ in arriving]
            if len(teams) > len(set(teams)) or (None in teams and len(teams) > 1):
                raise CompileError(
                    "the arrivals at these mbarriers cannot be counted, since some have another scope, or "
                    "are outside the roles; move them, or give tz.mbarriers its arrivals",
                    op.location,
                )
            op.attrs["arrivals"] = sum(count for _, count in arriving) or 1


def fence_before_refills(kernel: Function) -> None:
    """Put a proxy fence between a thread's plain accesses to a buffer that TMA fills, and its release of it.

    A barrier or an arrival alone lets the next copy overtake even a load.
    """
    ops = list(kernel.body.walk())
    if not (places := [op.operands[1] for op in ops if op.name == "tma_load"]):
        return
    sources = pointer_sources(kernel)
    filled = {array for place in places for array in arrays_of(place, sources)}
    accesses = {
        op
        for op in ops
        if not (op.name in _ASYNCHRONOUS or op.receivers or any(var in sources for var in op.results))
        and any(var.type.is_pointer and arrays_of(var, sources) & filled for var in op.operands)
    }

    def fence(block: Block, is_due: bool) -> None:
        given, block.ops = block.ops, []
        for op in given:
            if is_due and releases_operands(op):
                block.ops.append(Op("proxy_fence", location=op.location))
            block.ops.append(op)
            touches = not accesses.isdisjoint(nested(op))
            for inner in op.blocks:
                fence(inner, is_due or (touches and op.name == "loop"))
            is_due = touches or (is_due and not releases_operands(op) and op.name != "proxy_fence")

    fence(kernel.body, False)


def wait_before_exit(kernel: Function) -> None:
    """Keep a workgroup's shared memory alive while its stores read it, or its neighbours may reach it."""
    ops, last = list(kernel.body.walk()), kernel.body.ops[-1]
    waits = []
    if any(op.name == "tma_store" for op in ops):
        waits.append(Op("await_stores", attrs={"pending": 0}, location=last.location))
    if any(
        op.attrs.get("is_multicast") or (op.name == "mbarrier_arrive" and op.attrs["scope"] == "cluster")
        for op in ops
    ):
        attrs = {"phase": "both", "scope": "cluster", "memory": "shared"}
        waits.append(Op("barrier", attrs=attrs, location=last.location))
    if last.name == "return":
        kernel.body.ops[-1:-1] = waits
