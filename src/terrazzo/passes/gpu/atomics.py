"""Expands the atomics that belong to a whole workgroup: those on tiles, and scalar ones that run once."""

from __future__ import annotations

from functools import partial
from typing import Any

from terrazzo.ir.nodes import Op
from terrazzo.ir.spec import ACQUIRING, RELEASING
from terrazzo.ir.types import Type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.ops.grid import barrier, thread_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import axis_bits
from terrazzo.lang.ops.vectors import concat, splat
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import Fragments, Registers, is_first_copy, scratch
from terrazzo.passes.gpu.placement import relayout
from terrazzo.passes.gpu.tile_access import TileAccess
from terrazzo.passes.layout import LinearLayout
from terrazzo.passes.rewriting import atomic_attrs, atomic_inputs


def is_packed(atomic: Op) -> bool:
    """Whether an atomic on a tile can update two adjacent elements with one instruction."""
    return atomic.attrs["combine"] == "add" and atomic.result.type.dtype.bits == 16


def expand_atomic_tile(op: Op, fragments: Fragments, known: KnownValues, *, is_read: bool) -> Registers:
    """Trace each thread's atomics, between one pair of fences. Only one holder of an element updates it."""
    position, dtype, attrs = LinearLayout.of(op.result.type.layout), op.result.type.dtype, atomic_attrs(op)
    access = TileAccess(op, position, fragments, known)
    access.needs_alignment = True
    pair = axis_bits(op.result.type.shape, access.along)[:1] if is_packed(op) and access.run > 1 else []
    pieces, is_first = position.split(pair), is_first_copy(position.threads)

    def update(run: LinearLayout) -> Any:
        values = [fragments.read(op.operands[number], run) for number in atomic_inputs(op)]
        values = [each if run.values else each[0] for each in values]
        type: Type = values[0].type
        old = branch(
            is_first & access._is_inside(run),
            lambda: emit("atomic", (access._address(run), *values), type, **attrs, is_fenced=True),
            partial(coerce, 0, type),
        )
        return old if run.values else splat(old, 1)

    def one_by_one() -> list[Any]:
        return [concat(*map(update, piece.split([]))) for piece in pieces]

    if attrs["order"] in RELEASING:
        perform("fence", order="release", scope=attrs["scope"])
    olds = branch(
        bool(pair) and access._runs_are_whole(), lambda: list(map(update, pieces)), one_by_one, usually=True
    )
    if is_read and attrs["order"] in ACQUIRING:
        perform("fence", order="acquire", scope=attrs["scope"])
    old = Registers(zip(pieces, olds, strict=True))
    return relayout(old, position, position, dtype) if is_read and not all(position.threads) else old


def run_once(op: Op, *, is_read: bool) -> Value:
    """Trace a scalar atomic that the first thread does for all, with the barriers that its order needs."""
    target, order, operands = current().target, op.attrs["order"], list(map(Value, op.operands))
    needs_memory = is_read and target.threads > target.wave_size
    memory = scratch(1, op.result.type.dtype) if needs_memory else None

    def update() -> Value:
        old = emit("atomic", operands, op.result.type, **op.attrs)
        if memory is not None:
            perform("store", memory, old)
        return old

    def synchronize(is_ordered: bool) -> None:
        if is_ordered or needs_memory:
            barrier(memory="all" if is_ordered else "shared")

    synchronize(order in RELEASING)
    old: Value = branch(thread_id() == 0, update, lambda: operands[1])
    synchronize(order in ACQUIRING)
    if memory is not None:
        return emit("load", (memory,), old.type)
    return wave_shuffle(old, 0) if is_read else old
