"""What a kernel may call, and what Python's built-in functions mean on run-time values."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any

from terrazzo.formats.dtypes import float64, int64, uint64
from terrazzo.lang import triton_names
from terrazzo.lang.core.arithmetic import divide_and_remainder, where
from terrazzo.lang.core.control import check
from terrazzo.lang.core.merging import Record, is_run_time
from terrazzo.lang.core.promotion import cast, operand, scalar_index
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.limits import check_call, check_range
from terrazzo.lang.frontend.probes import BreakpointError
from terrazzo.lang.ops import messages
from terrazzo.lang.ops.maths import rint
from terrazzo.lang.ops.tables import TableView
from terrazzo.lang.ops.views import Tensor

_LANGUAGE_MODULES = ("terrazzo.lang.", "terrazzo.layout.", "terrazzo.formats.", "terrazzo.targets.")
_PURE_METHODS = {
    str: None,
    int: None,
    float: None,
    tuple: {"count", "index"},
    list: {"count", "index"},
    dict: {"get", "items", "keys", "values"},
}


@dataclass(frozen=True)
class Range(Record):
    """A range with a run-time bound. Only a `for` statement can use it."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Any:
        raise CompileError("a range with a run-time bound works only in a for statement")

    __bool__ = __eq__ = __len__ = __reversed__ = lambda self, *_: self.__iter__()


def unrolled(*bounds: int) -> tuple[int, ...]:
    """Like `range`, but the loop is unrolled, so its variable is a compile-time constant."""
    return elements(range(*bounds))


def elements(iterable: Iterable[Any]) -> tuple[Any, ...]:
    check_range(iterable)
    return tuple(iterable)


def check_keys(*keys: Any) -> None:
    """Refuses run-time values as a dict's keys, which would be looked up by identity."""
    if is_run_time(keys):
        raise CompileError("a dict's keys should be compile-time constants; use if and elif, or a tensor")


def _dict(*arguments: Any, **keywords: Any) -> dict[Any, Any]:
    result = dict(*arguments, **keywords)
    check_keys(*result)
    return result


def _scalar(value: Any, name: str) -> Any:
    value = operand(value)
    if isinstance(value, Value) and value.shape:
        raise CompileError(f"{name}() takes scalars, not {describe(value)}; use .to(), or the tz function")
    return value


def _range(*bounds: Any) -> Range:
    if len(bounds) > 3:
        raise CompileError(f"range() takes at most 3 arguments, not {len(bounds)}")
    start, stop, step = (
        scalar_index(each, "a range's bound")
        for each in ((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1))[:3]
    )
    check(step != 0, ValueError, "range() arg 3 must not be zero")
    return Range(start, stop, step)


def _int(value: Any) -> Value:
    value = _scalar(value, "int")
    if value.dtype.is_float:
        check((value >= -(2.0**63)) & (value < 2.0**63), ValueError, "cannot convert ", value, " to int64")
    elif value.dtype is uint64:
        check(value <= int64.max, ValueError, "cannot convert ", value, " to int64")
    return cast(value, int64)


def _round(value: Any, *digits: Any) -> Value:
    if digits:
        raise CompileError("round() of a run-time value takes no digits; scale it, and use tz.rint")
    return _int(rint(_scalar(value, "round")))


def _extreme(name: str, *items: Any) -> Any:
    candidates = [_scalar(each, name) for each in (elements(items[0]) if len(items) == 1 else items)]
    if len(items) == 1 and isinstance(items[0], Value):
        _scalar(items[0], name)
    return reduce(
        lambda best, each: where(each < best if name == "min" else each > best, each, best), candidates
    )


def _len(sized: Any) -> Any:
    if isinstance(sized, TableView):
        return sized.length
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)


def _truths(items: Any) -> list[Any]:
    return [messages.scalar_truth(each) for each in items]


_ON_RUN_TIME_VALUES: dict[Any, Callable[..., Any]] = {
    range: _range,
    int: _int,
    float: lambda value: Value(cast(_scalar(value, "float"), float64).var, weak=True),
    bool: messages.scalar_truth,
    round: _round,
    dict: _dict,
    divmod: lambda a, b: divide_and_remainder(operand(a), operand(b)),
    min: partial(_extreme, "min"),
    max: partial(_extreme, "max"),
    any: lambda items: reduce(lambda a, b: a | b, _truths(items), False),
    all: lambda items: reduce(lambda a, b: a & b, _truths(items), True),
    len: _len,
    **{same: same for same in (abs, sum, pow, tuple, list, zip, enumerate, reversed, slice)},
}
_ON_CONSTANTS = {*_ON_RUN_TIME_VALUES, sorted, str, repr, isinstance}


def resolve_call(callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    """The function that stands for `callee`. Anything that could hide state or effects is refused."""
    if callee is builtins.print:
        raise CompileError("print() would run once, while compiling; use tz.print")
    if callee is builtins.breakpoint:
        raise BreakpointError(
            "breakpoint() stops only in a call that runs on the CPU, and not in a function that the "
            "language itself calls; remove it, or call the kernel on host tensors, outside tz.simulate"
        )
    if isinstance(callee, type | BuiltinFunctionType) and callee in _ON_CONSTANTS:
        _check_builtin_arguments(callee, arguments, keywords)
        if not is_run_time((arguments, keywords)):
            return callee
        if callee in _ON_RUN_TIME_VALUES:
            return _ON_RUN_TIME_VALUES[callee]
        raise CompileError(f"{callee.__name__}() takes only compile-time constants")
    if _is_pure(callee):
        _check_library_arguments(callee, arguments, keywords)
        return callee  # type: ignore[no-any-return]
    name = getattr(callee, "__name__", describe(callee))
    if str(getattr(callee, "__module__", "")).partition(".")[0] == "triton":
        raise CompileError(
            f"Triton cannot be called in a kernel{triton_names.for_name(name) or f'; use tz.{name}'}"
        )
    raise CompileError(
        f"{name} cannot be called in a kernel; mark it @tz.function, or call it outside and pass the result"
    )


def _check_builtin_arguments(callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
    check_call(callee, arguments, keywords)
    if callee in (min, max, sorted) and keywords:
        if is_run_time((arguments, keywords)):
            raise CompileError(f"{callee.__name__}() of run-time values takes no keywords; compare with `if`")
        if keywords.get("key") is not None:
            resolve_call(keywords["key"], [], {})


def _check_library_arguments(callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
    owner = getattr(callee, "__self__", None)
    if isinstance(owner, str) and is_run_time((arguments, keywords)):
        raise CompileError("a run-time value can be formatted only by an f-string")
    if isinstance(owner, dict):
        check_keys(*arguments[:1])
    if isinstance(callee, BuiltinFunctionType):
        check_call(callee, arguments, keywords)


def _is_pure(callee: Any) -> bool:
    if getattr(callee, "traceable", False) is True:
        return True
    if isinstance(callee, BuiltinFunctionType):
        if type(callee.__self__) in _PURE_METHODS:
            names = _PURE_METHODS[type(callee.__self__)]
            if names is not None and callee.__name__ not in names:
                raise CompileError(
                    f"lists and dicts do not change in a kernel, so .{callee.__name__}() is refused"
                )
            return True
        return callee.__module__ == "math"
    if isinstance(callee, type) and issubclass(callee, tuple):
        return hasattr(callee, "_fields")
    return callable(callee) and str(getattr(callee, "__module__", "")).startswith(_LANGUAGE_MODULES)
