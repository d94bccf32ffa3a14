"""Expands comparisons of sums of spans and scalars, such as `cols < N` or a causal mask.

A thread's elements of such a sum differ by constants. So it computes one difference of the two sides, and
compares that with a constant for each element. Elements that divisibility cannot tell apart share the test.
One side may instead be any small integers that are broadcast, such as a limit for each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from terrazzo.formats.dtypes import bool_, int32, int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import INDEX, vector_type
from terrazzo.lang.core.promotion import cast, coerce
from terrazzo.lang.core.values import emit
from terrazzo.lang.ops.maths import clamp
from terrazzo.lang.ops.vectors import vector
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import Fragments, Reader, thread_offset
from terrazzo.passes.integers.ranges import COMPARISONS, is_within, whole_range
from terrazzo.passes.layout import VIEWS, BitMap, LinearLayout, onto_source

_MAX_DEPTH = 8
_SMALL = 1 << 30  # above any sum of that many spans' indices
# A term's sign, and either a scalar, or the maps through views that lead to an iota.
_Term = tuple[int, Var | int | list[BitMap]]


class _NoSum(Exception):
    pass


def _terms(
    var: Var, sign: int, maps: list[BitMap], definitions: Mapping[Var, Op], depth: int
) -> Iterator[_Term]:
    op = definitions.get(var) if depth else None
    if var.type.is_scalar:
        yield sign, var
    elif op is None or op.name not in ("const", "iota", "add", "sub", *VIEWS):
        raise _NoSum
    elif not op.operands:
        yield sign, maps if op.name == "iota" else op.attrs["value"]
    else:
        inner = [*maps, onto_source(op)] if op.name in VIEWS and op.operands[0].type.is_tile else maps
        for operand, factor in zip(op.operands, (1, -1 if op.name == "sub" else 1), strict=False):
            yield from _terms(operand, sign * factor, inner, definitions, depth - 1)


def _side(var: Var, sign: int, definitions: Mapping[Var, Op]) -> list[_Term]:
    try:
        return list(_terms(var, sign, [], definitions, _MAX_DEPTH))
    except _NoSum:
        return []


def index_mask(
    op: Op, definitions: Mapping[Var, Op], known: KnownValues, fragments: Fragments
) -> Reader | None:
    """Return a reader of an operation's result, if it is such a comparison, of sides that cannot wrap."""
    if op.name not in COMPARISONS or op.operands[0].type.dtype is not int64:
        return None
    left, right = (known.bounds(var, op) for var in op.operands)
    if not all(is_within(side, (-1 << 61, 1 << 61)) for side in (left, right)):
        return None
    gap = right[0] - left[1], right[1] - left[0]
    is_wide, is_small = not is_within(gap, whole_range(int32)), is_within(gap, (-_SMALL, _SMALL))
    terms, limits = list[_Term](), list[tuple[int, Var]]()
    for var, sign in zip(op.operands, (-1, 1), strict=True):
        terms += (side := _side(var, sign, definitions))
        if not side:
            if not is_small or var not in definitions or definitions[var].name != "broadcast":
                return None
            limits.append((sign, var))
    if limits and not any(isinstance(term, list) for _, term in terms):
        return None

    def read(position: LinearLayout) -> Any:
        difference: Any = 0
        constants, divisors = [0] * len(position.offsets), [known.divisor(0)]
        for sign, term in terms:
            if isinstance(term, list):
                indices = position
                for bits in term:
                    indices = indices.mapped(bits)
                constants = [
                    each - sign * index for each, index in zip(constants, indices.offsets, strict=True)
                ]
                value = thread_offset(indices.threads)
                divisors += filter(None, indices.threads)
            else:
                value = known.value(term) if isinstance(term, Var) else term
                divisors.append(known.divisor(term))
            value = coerce(value, INDEX)
            difference = difference + value if sign > 0 else difference - value
        for sign, limit in limits:
            difference = fragments.read(limit, position).to(int32) * sign + cast(difference, int32)
        if op.name not in ("eq", "ne") and not limits:
            step = min(divisors)
            constants = [(each + (step - 1) * (op.name in ("le", "gt"))) & -step for each in constants]
        if is_wide:
            difference = clamp(difference, -_SMALL, _SMALL)
        dtype = int32 if limits else int64
        operands = vector(constants, dtype), coerce(difference, vector_type(dtype, len(constants)))
        return emit(op.name, operands, vector_type(bool_, len(constants)))

    return read
