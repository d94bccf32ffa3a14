"""Text with run-time values in it: `tz.print` and `tz.require`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from terrazzo.lang.core.arithmetic import truth
from terrazzo.lang.core.control import fail, unless
from terrazzo.lang.core.merging import Record, is_run_time
from terrazzo.lang.core.promotion import materialize
from terrazzo.lang.core.values import Value, describe, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import Span

MAX_PRINTED_ELEMENTS = 1 << 16
_CONVERSIONS: dict[str, Callable[[Any], str]] = {"s": str, "r": repr, "a": ascii}


class Field(NamedTuple):
    value: Value
    format_spec: str = ""


@dataclass(frozen=True, eq=False)
class Message(Record):
    """An f-string that has run-time values in it."""

    parts: tuple[str | Field, ...]

    def _refuse(self, _: object) -> NoReturn:
        raise CompileError("text with run-time values can only be printed or raised")

    __eq__ = __format__ = _refuse


def parts_of(item: Any, format_spec: str = "", conversion: str = "") -> list[str | Field]:
    """What f"{item!conversion:format_spec}" gives, with the run-time values left open."""
    if isinstance(item, Message) and not format_spec and conversion in ("", "s"):
        return list(item.parts)
    if isinstance(item, Value | Span) and not (conversion and format_spec):
        value = materialize(item)
        format(0.0 if value.dtype.is_float else 0, format_spec)  # a bad one fails now, not at run time
        if format_spec.endswith("c"):
            raise CompileError("not every integer is a character; print the number")
        return [Field(value, format_spec)]
    if type(item) in (tuple, list) and is_run_time(item) and not format_spec:
        opening, closing = "[]" if isinstance(item, list) else ("(", ",)" if len(item) == 1 else ")")
        inner = [part for each in item for part in (", ", *parts_of(each, conversion="r"))]
        return [opening, *inner[1:], closing]
    if is_run_time(item):
        raise CompileError(f"{describe(item)} cannot be formatted like this; show numbers, or tuples of them")
    return [format(_CONVERSIONS[conversion](item) if conversion else item, format_spec)]


def print(*items: Any, sep: str | None = " ", end: str | None = "\n") -> None:
    """Prints when the kernel runs, to `sys.stdout`. It takes text, f-strings, scalars, vectors and tiles."""
    between, parts = parts_of(" " if sep is None else sep), []
    for position, item in enumerate(items):
        parts += (between if position else []) + parts_of(item)
    parts += parts_of("\n" if end is None else end)
    fields = [part.value for part in parts if isinstance(part, Field)]
    if any(value.type.size > MAX_PRINTED_ELEMENTS for value in fields):
        raise CompileError(f"tz.print shows at most {MAX_PRINTED_ELEMENTS:,} elements of a tile")
    described = tuple(
        (part.value.dtype.name, part.value.shape, part.format_spec) if isinstance(part, Field) else str(part)
        for part in parts
    )
    perform("print", *fields, parts=described)


def raise_error(error: type[Exception], message: Any) -> None:
    parts = parts_of(message)
    if any(isinstance(part, Field) and (part.value.shape or part.format_spec) for part in parts):
        raise CompileError("an error message takes only run-time scalars, without format specifications")
    fail(error, *(part.value if isinstance(part, Field) else part for part in parts))


def scalar_truth(condition: Any) -> Any:
    """What `if condition:` tests: a bool, or a scalar bool Value."""
    if not isinstance(condition, Value | Span):
        return bool(condition)
    value = truth(condition)
    if value.shape:
        raise CompileError(f"{describe(value)} has no one truth value; use tz.where, tz.any, tz.all, & or |")
    return value


def require(condition: Any, message: str) -> None:
    """Raises ValueError with the message, which may be an f-string, unless the condition holds."""
    unless(scalar_truth(condition), lambda: raise_error(ValueError, message))
