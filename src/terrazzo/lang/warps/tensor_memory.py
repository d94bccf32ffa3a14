"""Accumulators in tensor memory: asynchronous products add to them, and warpgroups load them as tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from terrazzo.formats.dtypes import DType, float32, int32
from terrazzo.ir.types import BOOL, Type, tile_type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import cast, checked_tile_shape, coerce, is_constant, is_power_of_two
from terrazzo.lang.core.values import Tile, Value, as_tile, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.tensor_atoms import (
    CELL_SCALES,
    CHUNK_COLUMNS,
    CHUNK_SCALES,
    MIN_PRODUCT_COLUMNS,
    TENSOR_COLUMNS,
    TENSOR_ROWS,
    TensorAtom,
)
from terrazzo.lang.hardware.warpgroups import K_BYTES, MAX_LINES
from terrazzo.lang.ops.tiles import check_tile
from terrazzo.lang.ops.views import Tensor
from terrazzo.layout import Layout, coalesce


def scale_layout(shape: tuple[int, int]) -> Layout:
    """The layout, in shared memory, of the [lines, blocks] scales that `Accumulator.dot` takes.

    The lines are a multiple of 128, and the blocks of 4. Each 4 blocks are contiguous, as in cuBLAS.
    """
    sizes = checked_tile_shape(shape)
    if len(sizes) != 2 or sizes[0] % TENSOR_ROWS or sizes[1] % CELL_SCALES:
        raise CompileError(
            f"the scales' shape is {sizes}; it should be multiples of ({TENSOR_ROWS}, {CELL_SCALES})"
        )
    chunks, line = sizes[0] // TENSOR_ROWS, CHUNK_COLUMNS * CELL_SCALES
    lines = Layout((TENSOR_ROWS // CHUNK_COLUMNS, CHUNK_COLUMNS, chunks), (line, CELL_SCALES, CHUNK_SCALES))
    blocks = Layout((CELL_SCALES, sizes[1] // CELL_SCALES), (1, chunks * CHUNK_SCALES))
    lines, blocks = coalesce(lines), coalesce(blocks)
    return Layout((lines.shape, blocks.shape), (lines.stride, blocks.stride))


def _atom_for(dtype: DType, scale_dtype: DType | None) -> TensorAtom:
    atoms = {(each.operand_dtype, each.scale_dtype): each for each in current().target.tensor_atoms}
    if (dtype, scale_dtype) not in atoms:
        asked, *known = (f"{a} with {b} scales" if b else str(a) for a, b in [(dtype, scale_dtype), *atoms])
        raise CompileError(f"an accumulator takes no product of {asked}; it takes {', '.join(known)}")
    return atoms[dtype, scale_dtype]


def _scale_pointer(view: Tensor, lines: int, blocks: int, dtype: DType | None) -> Value:
    shape = max(lines, TENSOR_ROWS), blocks
    is_shared = view.pointer.type.space == "shared" and view.dtype is dtype and view.modes.is_static
    if not (is_shared and view.layout == scale_layout(shape)):
        raise CompileError(
            f"the scales are {describe(view)}; they should be {dtype} in shared memory, "
            f"with tz.scale_layout({shape})"
        )
    return view.pointer


@dataclass(frozen=True, eq=False)
class Accumulator(Record):
    """A matrix in tensor memory, from `tz.tensor_memory` or a ring. Its contents are no value of the kernel.

    A product finishes some time after it starts. Each later arrival of the same role at an mbarrier, as in
    `Ring.release` and `Ring.commit`, waits for it; nothing else does.
    """

    column: Value
    type: Type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def columns(self, first: int, count: int) -> Accumulator:
        """Some of the columns: a constant power of two of them, from a constant multiple of that."""
        is_part = type(first) is type(count) is int and is_power_of_two(count) and not first % count
        if not (is_part and count >= MIN_PRODUCT_COLUMNS and 0 <= first <= self.shape[1] - count):
            raise CompileError(
                f"cannot take {describe(count)} columns from {describe(first)}, of {self.shape[1]}; they "
                f"should be a constant power of two, at least {MIN_PRODUCT_COLUMNS}, from a multiple of that"
            )
        return Accumulator(self.column + first, tile_type(self.dtype, (TENSOR_ROWS, count)))

    def dot(
        self, a: Tile, b: Tile, accumulate: Any = True, scales: tuple[Tensor, Tensor] | None = None
    ) -> None:
        """Starts to add `a @ b` to this, or to replace it unless `accumulate`. A whole role calls it.

        a and b are loads from swizzled buffers, or their transposes; the matrix unit reads them in place.
        With `scales` they are as in `tz.dot_mx`, and the scales are shared views in `tz.scale_layout`.
        """
        a, b = check_tile(a, "an accumulator's dot"), check_tile(b, "an accumulator's dot")
        views = scales if isinstance(scales, tuple | list) else ()
        if scales is not None and [isinstance(each, Tensor) for each in views] != [True, True]:
            raise CompileError(f"scales is {describe(scales)}; it should be a pair of views, for a and b")
        atom, k = _atom_for(a.dtype, views[0].dtype if views else None), a.shape[-1]
        if b.dtype is not a.dtype or atom.accumulator_dtype is not self.dtype:
            raise CompileError(f"{a.dtype} times {b.dtype} cannot be added to {self.dtype}")
        least = K_BYTES // a.dtype.itemsize * (CELL_SCALES // atom.scales_per_step if views else 1)
        (m, n), fits = self.shape, is_power_of_two(k) and k >= least
        if (a.shape, b.shape) != ((m, k), (k, n)) or not fits or not MIN_PRODUCT_COLUMNS <= n <= MAX_LINES:
            raise CompileError(
                f"cannot add {a.shape} times {b.shape} to {self.shape}; K should be a power of two from "
                f"{least}, and N from {MIN_PRODUCT_COLUMNS} to {MAX_LINES}"
            )
        if not (isinstance(accumulate, bool) or getattr(accumulate, "type", None) == BOOL):
            raise CompileError(f"accumulate is {describe(accumulate)}; it should be a bool")
        blocks = k // K_BYTES * atom.scales_per_step
        pointers = [
            _scale_pointer(*each, blocks, atom.scale_dtype) for each in zip(views, (m, n), strict=False)
        ]
        perform("tensor_dot", a, b, self.column, coerce(accumulate, BOOL), *pointers, warpgroup=atom)

    def load(self) -> Tile:
        """The contents, once an mbarrier has said that their products are done."""
        if (threads := current().target.threads) < TENSOR_ROWS:
            raise CompileError(f"loading tensor memory takes at least {TENSOR_ROWS} threads, not {threads}")
        return as_tile(emit("tensor_read", (self.column,), self.type))


class Accumulators:
    """An accumulator for each of some stages."""

    def __init__(self, shape: Any, dtype: DType, stages: int) -> None:
        only_in("kernel", "tensor memory")
        if not (target := current().target).tensor_atoms:
            raise CompileError(
                f"{target.name} has no tensor memory, as sm_100 has; test tz.target().tensor_atoms, "
                "and use tz.dot without it"
            )
        *rows, columns = shape = checked_tile_shape(shape)
        is_width = is_power_of_two(columns) and MIN_PRODUCT_COLUMNS <= columns <= TENSOR_COLUMNS
        if rows != [TENSOR_ROWS] or not is_width or dtype not in (float32, int32):
            raise CompileError(
                f"an accumulator of {shape} {describe(dtype)} should be float32 or int32, with {TENSOR_ROWS} "
                f"rows, and a power of two of columns from {MIN_PRODUCT_COLUMNS} to {TENSOR_COLUMNS}"
            )
        self.type = tile_type(dtype, shape)
        self.first = emit("tensor_alloc", (), Type(int32), size=stages * columns)

    def __getitem__(self, stage: Any) -> Accumulator:
        index = stage if is_constant(stage) else cast(stage, int32)
        return Accumulator(self.first + index * self.type.shape[1], self.type)


def tensor_memory(shape: tuple[int, int], dtype: DType = float32) -> Accumulator:
    """An uninitialised accumulator of 128 rows. It lasts until the kernel ends."""
    return Accumulators(shape, dtype, 1)[0]
