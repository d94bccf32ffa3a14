"""Sorts of vectors and tiles. Every dtype is mapped to integer keys, which a bitonic network sorts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from terrazzo.formats.dtypes import DType, float32, float64, int32, int64, integer_dtype
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.combiners import Fields, emit_parts
from terrazzo.lang.core.promotion import cast, coerce
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.maths import maximum, minimum
from terrazzo.lang.ops.reductions import checked_axis, checked_flag, indices_along, shaped
from terrazzo.lang.ops.slices import concatenate, resized, take
from terrazzo.lang.ops.tile_layouts import bits_of
from terrazzo.lang.ops.tiles import full
from terrazzo.lang.ops.vectors import permute, vector

MAX_COMPARISONS = 10_000  # past this, LLVM would take minutes

# The network. Each step compares the elements whose indices differ in some bits, and puts the lesser first.


def merge_steps(bits: Sequence[int], is_bitonic: bool = False) -> Iterator[Sequence[int]]:
    """Yield the bits that differ in each step that merges two sorted halves, or sorts a bitonic sequence."""
    for top in reversed(range(len(bits))):
        yield bits[top : top + 1] if is_bitonic or top < len(bits) - 1 else bits


def sort_steps(bits: Sequence[int]) -> Iterator[Sequence[int]]:
    for count in range(1, len(bits) + 1):
        yield from merge_steps(bits[:count])


def unrolled_steps(bits: Sequence[int], keys: Fields) -> list[Sequence[int]]:
    """List the steps of a sort in registers, unless it is too long to compile."""
    steps = list(sort_steps(bits))
    if (count := len(steps) * len(keys[0])) > MAX_COMPARISONS:
        raise CompileError(
            f"this sort would take {count:,} comparisons in a thread's registers, and may take "
            f"{MAX_COMPARISONS:,}; sort fewer elements at a time, or a tile with more threads",
            current().location,
        )
    return steps


def kept_of(own: Fields, other: Fields, is_upper: Any) -> Fields:
    """Trace the greater of two keys where `is_upper`, and elsewhere the lesser."""
    if len(own) == 1 and own[0].dtype.bits <= 32:
        return (where(is_upper, maximum(own[0], other[0]), minimum(own[0], other[0])),)
    is_less = other[-1] < own[-1]
    for mine, theirs in zip(own[-2::-1], other[-2::-1], strict=True):
        is_less = (theirs < mine) | ((theirs == mine) & is_less)
    takes_other = is_less ^ is_upper
    return tuple(where(takes_other, theirs, mine) for mine, theirs in zip(own, other, strict=True))


def exchange_lanes(keys: Fields, bits: Sequence[int]) -> Fields:
    """Trace one step within vectors. A lane whose partner lies past the end stays."""
    lanes = range(len(keys[0]))
    partners = [partner if (partner := lane ^ sum(bits)) in lanes else lane for lane in lanes]
    is_upper = vector([lane > partners[lane] for lane in lanes])
    return kept_of(keys, tuple(permute(each, partners) for each in keys), is_upper)


def _first(x: Value, count: int, axis: int) -> Any:
    return x[(*[slice(None)] * axis, slice(count))] if x.type.is_tile else x[:count]


def _sorted(keys: Fields, axis: int) -> Fields:
    shape = keys[0].shape
    size, whole = shape[axis], 1 << (shape[axis] - 1).bit_length()
    if keys[0].type.is_vector:
        return reduce(exchange_lanes, unrolled_steps(bits_of(whole), keys), keys)
    if size < whole:
        padding = resized(shape, axis, whole - size)
        keys = tuple(concatenate([key, full(padding, key.dtype.max, key.dtype)], axis) for key in keys)
    return tuple(_first(key, size, axis) for key in emit_parts("sort", keys, keys[0].shape, axis=axis))


# Keys


def flip_negatives(bits: Value) -> Any:
    """Map the bits of a float, as a signed integer, to an integer of the same order, or back."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.max)


def _wide(dtype: DType) -> DType:
    return float64 if dtype is float64 else float32


def _key(x: Value, descending: bool, *, merges_zeros: bool = False) -> Any:
    """Return integers of 32 or 64 bits that ascend as `x` should. NaN is the greatest."""
    key = cast(x, int32) if x.dtype.bits < 32 and not x.dtype.is_float else x
    if x.dtype.is_float:
        x = cast(x, _wide(x.dtype))
        bits = x.bitcast(integer_dtype(x.dtype.bits, signed=True))
        bits = where(bits == bits.dtype.min, 0, bits) if merges_zeros else bits
        key = where(x != x, bits.dtype.max, flip_negatives(bits))
    return ~key if checked_flag("descending", descending) else key


def sort(x: Any, axis: int = -1, descending: bool = False) -> Any:
    """A vector or tile, sorted along `axis`. NaN is greater than every number, and 0.0 than -0.0."""
    x = shaped(x, "tz.sort")
    (key,) = _sorted((_key(x, descending),), checked_axis(axis, len(x.shape)))
    key = ~key if descending else key
    return cast(flip_negatives(key).bitcast(_wide(x.dtype)) if x.dtype.is_float else key, x.dtype)


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Any:
    """The int64 indices that sort a vector or tile along `axis`. Equal elements keep their order."""
    x = shaped(x, "tz.argsort")
    axis, dtype = checked_axis(axis, len(x.shape)), x.dtype
    key, indices = _key(x, descending, merges_zeros=True), indices_along(x, axis)
    if dtype.bits == 64:
        return cast(_sorted((key, coerce(indices, key.type.with_dtype(int32))), axis)[1], int64)
    # The index goes below the key's bits, in 32 if there is room. A narrow float's lowest bits say nothing.
    unused = 23 - max(dtype.mantissa_bits, 1) if dtype.is_float else 0
    key_bits, index_bits = 32 - unused if dtype.is_float else dtype.bits + 1, (x.shape[axis] - 1).bit_length()
    packed = cast(key >> unused, int32 if key_bits + index_bits <= 32 else int64) << index_bits | indices
    return cast(_sorted((packed,), axis)[0] & ((1 << index_bits) - 1), int64)


def topk(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """The `k` greatest elements along `axis` in descending order, and their indices, as in `tz.argsort`."""
    x = shaped(x, "tz.topk")
    axis = checked_axis(axis, len(x.shape))
    if type(k) is not int or not 1 <= k <= x.shape[axis]:
        raise CompileError(f"k is {describe(k)}; it should be a constant from 1 to {x.shape[axis]}")
    indices = _first(argsort(x, axis, descending=True), k, axis)
    return take(x, indices, axis) if x.type.is_tile else vector([x[index] for index in indices]), indices
