"""What reductions and scans combine their elements with: an operation's name, or a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from terrazzo.ir.nodes import Block, Var
from terrazzo.ir.printer import print_inline
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, tile_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import coerce, common_form, common_type, element_dtype, operand
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError

# Tiles, vectors or scalars of one shape: at each index, the fields of one element.
Fields = tuple[Any, ...]
# A combiner is traced on tiles of this shape.
_SHAPE = (2,)


class Combiner:
    """An associative function of two elements, as elementwise IR that applies to operands of any shape."""

    def __init__(self, name: str, body: Block) -> None:
        self.name, self.body = name, body

    def __call__(self, earlier: Fields, later: Fields) -> Fields:
        values, form = dict(zip(self.body.params, (*earlier, *later), strict=True)), earlier[0].type
        for op in self.body.ops[:-1]:
            type, operands = op.result.type, [values[var] for var in op.operands]
            if op.name == "broadcast" and form.is_scalar:
                values[op.result] = operands[0]
            else:
                type = form.with_dtype(type.dtype) if type.shape else type
                values[op.result] = emit(op.name, operands, type, **op.attrs)
        return tuple(values[var] for var in self.body.ops[-1].operands)

    def __repr__(self) -> str:
        return print_inline(self.name, self.body)


def combined(combine: str | Combiner, earlier: Fields, later: Fields) -> Fields:
    """Trace `combine(earlier, later)`. An operation that is given by name is commutative too."""
    if isinstance(combine, Combiner):
        return combine(earlier, later)
    return (emit(combine, (*earlier, *later), earlier[0].type),)


def emit_parts(name: str, fields: Fields, shape: tuple[int, ...], **attrs: Any) -> Fields:
    """Append a reduction, a scan or a sort: one operation for each field of the result."""
    types = [tile_type(each.dtype, shape) for each in fields]
    return tuple(emit(name, fields, type, part=part, **attrs) for part, type in enumerate(types))


def packed_like(x: Any, fields: Fields) -> Any:
    """Return the fields as `x` holds its own: alone, in a tuple or in a named tuple."""
    if not isinstance(x, tuple):
        return fields[0]
    return type(x)(*fields) if hasattr(x, "_fields") else fields


def with_combiner(what: str, function: Any, x: Any) -> tuple[Combiner, Fields]:
    """Trace a user's function for the fields of `x`, which are widened to the types that it returns."""
    if not getattr(function, "traceable", False):
        raise CompileError(f"{what} takes a @tz.function of (earlier, later) first, not {describe(function)}")
    try:
        inspect.signature(function).bind(x, x)
    except TypeError:
        raise CompileError(
            f"{function.__name__} should take two arguments, (earlier, later); each is a tuple if x is one"
        ) from None
    given = [operand(each) for each in (x if isinstance(x, tuple) else (x,))]
    form = common_form([each.type for each in given if isinstance(each, Value)])
    if not form.shape:
        raise CompileError(f"{what} needs a vector or a tile, or a tuple of them, not {describe(x)}")
    types = [tile_type(element_dtype([each], None), _SHAPE) for each in given]
    while True:
        body = Block([Var(type) for type in types * 2])
        with current().inside(body):
            results = _results(function, x, [Value(var) for var in body.params])
            wider = [_holding(type, result) for type, result in zip(types, results, strict=True)]
            if wider == types:
                perform("return", *map(coerce, results, types))
                break
        types = wider
    _check_elementwise(function.__name__, body)
    fields = (coerce(each, form.with_dtype(type.dtype)) for each, type in zip(given, types, strict=True))
    return Combiner(function.__name__, body), tuple(fields)


def _results(function: Any, x: Any, params: Sequence[Value]) -> list[Any]:
    count = len(params) // 2
    returned = function(packed_like(x, tuple(params[:count])), packed_like(x, tuple(params[count:])))
    results = returned if isinstance(returned, tuple) else (returned,)
    if returned is None or len(results) != count or isinstance(returned, tuple) != isinstance(x, tuple):
        wanted = f"a tuple of {count}" if isinstance(x, tuple) else "one value"
        got = f"a tuple of {len(results)}" if isinstance(returned, tuple) else describe(returned)
        raise CompileError(
            f"{function.__name__} returns {got}; it should return {wanted}, like each argument"
        )
    return [operand(each) for each in results]


def _holding(type: Type, result: Any) -> Type:
    return type.with_dtype(common_type([Value(Var(type)), result])[0].dtype)


def _check_elementwise(name: str, body: Block) -> None:
    own = set(body.params)
    for op in body.ops:
        is_plain = op.name in ("const", "broadcast", "return") or SPECS[op.name].is_elementwise
        if not is_plain or not own.issuperset(op.operands):
            raise CompileError(
                f"{name} combines elements, so it may only do elementwise arithmetic on its arguments and on "
                "constants; pass other values as more tiles of the tuple",
                op.location,
            )
        own.update(op.results)
