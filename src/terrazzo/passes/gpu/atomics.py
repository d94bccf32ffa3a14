"""Expands the atomics that belong to a whole workgroup: those on tiles, and scalar ones that run once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import float16
from terrazzo.ir.nodes import Op
from terrazzo.ir.spec import ACQUIRING, RELEASING
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.ops.grid import barrier, thread_id, wave_shuffle
from terrazzo.lang.ops.vectors import concat, splat
from terrazzo.passes.gpu.fragments import Registers, scratch
from terrazzo.passes.gpu.global_access import GlobalAccess
from terrazzo.passes.gpu.placement import relayout
from terrazzo.passes.gpu.tile_access import TileAccess
from terrazzo.passes.layout import LinearLayout
from terrazzo.passes.rewriting import atomic_attrs, atomic_inputs


def is_packed(atomic: Op) -> bool:
    """Whether an atomic on a tile can update two adjacent elements with one instruction."""
    return atomic.attrs["combine"] == "add" and atomic.result.type.dtype.bits == 16


def _adds_in_buffer(access: GlobalAccess) -> bool:
    """Whether buffer instructions can do a tile's atomics."""
    attrs, run = access.op.attrs, access.type
    is_word = run.dtype.bits == 32 or (run == vector_type(float16, 2) and access.target.adds_float16_pairs)
    is_addition = attrs["combine"] == "add" and attrs["scope"] != "system" and is_word
    return (
        access.target.has_buffers
        and is_addition
        and access.fits_buffer() is True
        and access.runs_are_whole() is True
    )


def expand_atomic_tile(op: Op, access: GlobalAccess | TileAccess, *, is_read: bool) -> Registers:
    """Trace each thread's atomics, between one pair of fences. Only one holder of an element updates it."""
    position, dtype, attrs = access.position, op.result.type.dtype, atomic_attrs(op)

    def update(locate: Callable[[LinearLayout], tuple[Value, Any]], run: LinearLayout) -> Any:
        values = [access.fragments.read(op.operands[number], run) for number in atomic_inputs(op)]
        values = [each if run.values else each[0] for each in values]
        (pointer, is_updated), type = locate(run), values[0].type
        old = branch(
            is_updated,
            lambda: emit("atomic", (pointer, *values), type, **attrs, is_fenced=True),
            partial(coerce, 0, type),
        )
        return old if run.values else splat(old, 1)

    def whole() -> list[Any]:
        return list(map(partial(update, access.locator()), access.runs))

    def one_by_one() -> list[Any]:
        update_one = partial(update, access.locator())
        return [concat(*map(update_one, run.split([]))) for run in access.runs]

    if attrs["order"] in RELEASING:
        perform("fence", order="release", scope=attrs["scope"])
    if isinstance(access, GlobalAccess) and _adds_in_buffer(access):
        olds = []
        for run, (operands, constant) in zip(
            access.runs, map(access.buffer_locator(), access.runs), strict=True
        ):
            values = access.fragments.read(op.operands[1], run)
            olds.append(emit("atomic_buffer", (*operands, values), values.type, **attrs, constant=constant))
    else:
        olds = branch(access.runs_are_whole(), whole, one_by_one, usually=True)
    if is_read and attrs["order"] in ACQUIRING:
        perform("fence", order="acquire", scope=attrs["scope"])
    old = Registers(zip(access.runs, olds, strict=True))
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
