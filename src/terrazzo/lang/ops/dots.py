"""Matrix products of tiles."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float8_e8m0fnu, float32, int32, uint8
from terrazzo.ir.types import Type, tile_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import cast, checked_tile_shape, coerce, operand
from terrazzo.lang.core.values import Tile, Value, as_tile, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import k_order
from terrazzo.lang.ops.tiles import broadcast_to, check_tile
from terrazzo.lang.semantics import implements

# By the dtype of the scales, how many elements along k share one: the MX formats, and NVFP4.
SCALE_BLOCKS = {float8_e8m0fnu: 32, float8_e4m3fn: 16}

_FAST_PRODUCTS = 128  # the most that an inexact atom may sum
_FILLS_MATRIX_UNIT = 32  # a product with a smaller M, N or K loses little without one


@implements("@")
def dot(
    a: Tile,
    b: Tile,
    accumulator: Tile | None = None,
    scales: tuple[Any, Any] | None = None,
    *,
    precision: str = "exact",
) -> Tile:
    """`a @ b + accumulator`. Narrow floats accumulate in float32, and narrow integers in int32.

    Axes before the last two are a batch, and broadcast as in NumPy.
    `scales` multiply the rows and the columns of `a @ b` first, and the result is then float32.
    Each is a 1-D tile or a scalar.
    With `precision="fast"`, as in a kernel with `fast_math`, a matrix unit may sum up to 128 products of FP8
    with fewer bits than float32 has. Ada's and Hopper's keep 13, for a relative error near 1e-4.
    """
    if not isinstance(precision, str) or precision not in ("exact", "fast"):
        raise CompileError(f"precision is {describe(precision)}; it should be 'exact' or 'fast'")
    a, b = check_tile(a, "tz.dot"), check_tile(b, "tz.dot")
    batch = _batch_shape(a.shape, b.shape)
    if a.dtype is not b.dtype or a.dtype.kind == "bool":
        raise CompileError(
            f"tz.dot needs two numeric tiles of one dtype, not {a.dtype} and {b.dtype}; use .to()"
        )
    if a.layout is not None and b.layout is not None and not batch:
        orders = k_order(a.layout, a.shape, axis=1), k_order(b.layout, b.shape, axis=0)
        if orders[0] != orders[1]:
            raise CompileError(
                f"A in layout {a.layout} and B in layout {b.layout} have different K orders; use tz.convert"
            )
    (m, k), n = a.shape[-2:], b.shape[-1]
    atom = current().target.matrix_atom(a.dtype, (_largest_piece(m), _largest_piece(n), _largest_piece(k)))
    is_fast = precision == "fast" or current().function.fast_math
    if is_fast and not batch and k <= _FAST_PRODUCTS and (quicker := _inexact_atom(a.dtype, (m, n, k))):
        atom, scales = quicker, (1.0, 1.0) if scales is None else scales  # scales keep its sums apart
    if atom.threads == 1 < current().target.wave_size and min(m, n, k) >= _FILLS_MATRIX_UNIT:
        best = current().target.matrix_atom(a.dtype)
        warn_once(
            "tz.dot of %s runs on the vector units of %s, %s.",
            a.dtype,
            current().target.name,
            f"whose far faster matrix instruction needs m, n and k of at least {best.shape}"
            if best.threads > 1
            else "which has no matrix instruction for it; 16-bit floats and int8 are far faster",
        )
    type = tile_type(
        atom.accumulator_dtype if scales is None else float32, checked_tile_shape((*batch, m, n))
    )
    total = _initial_total(accumulator, type)
    factors = [] if scales is None else _check_scales(scales, (m, n))
    is_mx = (
        factors and not batch and a.dtype.is_float and all(each.dtype is float8_e8m0fnu for each in factors)
    )
    if is_mx and not current().target.truncates_sums:  # a scaled atom adds to the accumulator itself
        atom = _scaled_atom(a.dtype, float8_e8m0fnu, (m, n, k)) or atom
    factors = [each[:, None] if atom.is_scaled else cast(each, float32) for each in factors]
    if factors and (batch or atom.threads == 1 or atom.accumulator_dtype is not float32):
        return as_tile(fma(cast(dot(a, b), float32), factors[0][:, None] * factors[1][None, :], total))
    left, right = a.to(atom.operand_dtype), b.to(atom.operand_dtype)
    if batch:  # a matrix b that the whole batch shares stays one matrix
        left = broadcast_to(left, (*batch, m, k))
        right = right.reshape(k, n) if b.type.size == k * n else broadcast_to(right, (*batch, k, n))
    return as_tile(
        emit(
            "dot",
            (left, right, total, *factors),
            type,
            atom=atom,
            **{"fast": True} if precision == "fast" else {},
        )
    )


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if min(len(a), len(b)) >= 2 and a[-1] == b[-2]:
        with suppress(ValueError):
            return np.broadcast_shapes(a[:-2], b[:-2])
    raise CompileError(
        f"tz.dot needs shapes (m, k) and (k, n), after any axes that broadcast, not {a} and {b}"
    )


def _largest_piece(size: int) -> int:
    return 1 << size.bit_length() - 1


def dot_mx(a: Tile, a_scales: Tile, b: Tile, b_scales: Tile, accumulator: Tile | None = None) -> Tile:
    """`a @ b + accumulator` in the MX formats, where each 32 elements along k share a float8_e8m0fnu scale.

    Each of a [m, k] and b [k, n] is float8_e4m3fn, or uint8 that holds two FP4 along k, the first in its
    low half, and so is [m, k / 2] or [k / 2, n]. The scales are [m, k / 32] and [n, k / 32].
    In NVFP4 they are float8_e4m3fn instead, one for each 16 elements of FP4.
    """
    a, a_scales, b, b_scales = (check_tile(each, "tz.dot_mx") for each in (a, a_scales, b, b_scales))
    for codes, scales, axis in ((a, a_scales, 1), (b, b_scales, 0)):
        if len(codes.shape) != 2 or codes.dtype not in (float8_e4m3fn, uint8):
            raise CompileError(f"tz.dot_mx needs matrices of float8_e4m3fn or uint8, not {codes.type}")
        is_fp4, lines = codes.dtype is uint8, codes.shape[1 - axis]
        dtypes = SCALE_BLOCKS if is_fp4 else (float8_e8m0fnu,)
        wanted = {each: (lines, (codes.shape[axis] << is_fp4) // SCALE_BLOCKS[each]) for each in dtypes}
        if scales.shape != wanted.get(scales.dtype):
            choices = " or ".join(f"{shape} {dtype}" for dtype, shape in wanted.items())
            raise CompileError(f"the scales of {codes.type} should be {choices}, not {scales.type}")
    (m, blocks), n = a_scales.shape, b_scales.shape[0]
    atom = _scaled_atom(a.dtype, a_scales.dtype, (m, n, blocks * SCALE_BLOCKS[a_scales.dtype]))
    if atom is None or (a.dtype, a_scales.dtype, blocks) != (b.dtype, b_scales.dtype, b_scales.shape[1]):
        return dot(_decoded(a, a_scales), _decoded(b.T, b_scales).T, accumulator)
    type = tile_type(float32, checked_tile_shape((m, n)))
    total = _initial_total(accumulator, type)
    return as_tile(emit("dot", (a, b, total, a_scales, b_scales), type, atom=atom))


def e2m1_values(nibbles: Any) -> Any:
    """FP4 codes, as int32 from 0 to 15, as float32."""
    magnitude = nibbles & 7
    bits = where(magnitude < 2, magnitude * (126 << 23), (magnitude << 22) + (126 << 23))
    return (bits | nibbles >> 3 << 31).bitcast(float32)


def _decoded(codes: Any, scales: Any) -> Any:
    rows, blocks = scales.shape
    if codes.dtype is uint8:
        codes = e2m1_values(codes.to(int32)[:, :, None] >> span(0, 2).to(int32) * 4 & 15)
    width = SCALE_BLOCKS[scales.dtype]
    return (
        (codes.reshape(rows, blocks, width) * scales[:, :, None]).to(bfloat16).reshape(rows, blocks * width)
    )


def _scaled_atom(dtype: DType, scales: DType, shape: tuple[int, int, int]) -> MatrixAtom | None:
    atoms = (
        atom for atom in current().target.atoms if isinstance(atom, MatrixAtom) and atom.scale_dtype is scales
    )
    return next((atom for atom in atoms if atom.operand_dtype is dtype and atom.divides(shape)), None)


def _inexact_atom(dtype: DType, shape: tuple[int, int, int]) -> MatrixAtom | None:
    atoms = (atom for atom in current().target.atoms if isinstance(atom, MatrixAtom) and not atom.is_exact)
    return next((atom for atom in atoms if atom.operand_dtype is dtype and atom.divides(shape)), None)


def _check_scales(scales: Any, shape: tuple[int, int]) -> list[Any]:
    if not isinstance(scales, tuple | list) or len(scales) != 2:
        raise CompileError(f"scales is {describe(scales)}; it should be a pair, for the rows and the columns")
    dtypes = [each.dtype if isinstance(each, Value) and not each.weak else float32 for each in scales]
    return [
        coerce(operand(each), tile_type(dtype, (size,)))
        for each, dtype, size in zip(scales, dtypes, shape, strict=True)
    ]


def _initial_total(accumulator: Any, type: Type) -> Value:
    if accumulator is None:
        return coerce(0, type)
    tile = check_tile(accumulator, "the accumulator")
    if tile.type.with_layout(None) != type:
        raise CompileError(f"the accumulator is {tile.type}; it should be {type}")
    return tile
