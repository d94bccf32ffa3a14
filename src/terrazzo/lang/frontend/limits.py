"""Limits on compile-time constants, which keep a kernel from exhausting the compiler's memory or time.

`check_constant` measures what an expression has computed. The other checks come before the few operations
whose result can be far larger than their operands.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from terrazzo.lang.core.builder import MAX_STEPS, current
from terrazzo.lang.core.merging import nodes
from terrazzo.lang.core.values import Value
from terrazzo.lang.errors import CompileError

MAX_CONSTANT_BITS = 4096
MAX_CONSTANT_ITEMS = 200_000
# A kernel may compute, assign or pass on constants larger than `_SMALL` until their items add up to this.
MAX_TOTAL_ITEMS, _SMALL = 4_000_000, 1000
# Text is built, and then measured, only if an upper bound on its length is below this.
_MAX_TEXT_BOUND = 1 << 26
_TEXT = (str, bytes)
_TAKE_WIDTHS = {"center", "expandtabs", "ljust", "rjust", "to_bytes", "zfill"}
_REPEAT_ARGUMENTS = {"join", "replace", "translate"}


def _refuse_bits() -> NoReturn:
    raise CompileError(f"this constant has more than {MAX_CONSTANT_BITS} bits; use a float")


def _refuse_items() -> NoReturn:
    raise CompileError(f"this constant has more than {MAX_CONSTANT_ITEMS:,} items; use a tensor")


def _count_items(value: Any, most: int) -> int:
    """Count nested items and characters, stopping once there are more than `most`."""
    count = -1  # the value itself is no item
    for node in nodes(value):
        count += 1 + (len(node) if isinstance(node, _TEXT) else 0)
        if count > most:
            break
    return count


def charge(value: Any, most: int = MAX_TOTAL_ITEMS) -> int:
    """Add a large value's items to the kernel's total, and return their count."""
    count = 0 if isinstance(value, Value) else _count_items(value, most)
    if count > _SMALL:
        builder = current()
        builder.constant_items += count
        if builder.constant_items > MAX_TOTAL_ITEMS:
            raise CompileError(
                f"the kernel computes or passes on constants of more than {MAX_TOTAL_ITEMS:,} items in all; "
                "build them outside the kernel, or use a tensor"
            )
    return count


def check_constant(value: Any) -> Any:
    """Return a value that the kernel has just computed, unless it is too large."""
    if isinstance(value, int):
        if value.bit_length() > MAX_CONSTANT_BITS:
            _refuse_bits()
    elif charge(value, MAX_CONSTANT_ITEMS) > MAX_CONSTANT_ITEMS:
        _refuse_items()
    return value


def check_range(value: Any) -> None:
    """Refuse a range that is too long to go through at compile time."""
    if isinstance(value, range) and value[MAX_STEPS:]:
        raise CompileError(
            f"more than {MAX_STEPS:,} steps are too many to unroll; use a for statement over range()"
        )


def check_operation(operation: Callable[..., Any], left: Any, right: Any) -> None:
    """Refuse a power, shift, repetition or `%` format whose result would be too large."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {operator.pow: (abs(left).bit_length() - 1) * right, operator.lshift: right}.get(operation, 0)
        if bits > MAX_CONSTANT_BITS and right > 0:
            _refuse_bits()
    elif operation is operator.mul:
        for items, count in ((left, right), (right, left)):
            repeats = isinstance(items, str | bytes | tuple | list) and isinstance(count, int)
            if repeats and len(items) * count > MAX_CONSTANT_ITEMS:
                _refuse_items()
    elif operation is operator.mod and isinstance(left, str | bytes):
        template = left if isinstance(left, str) else left.decode("latin-1")
        widths = _numbers_in(re.findall(r"%(?:\([^)]*\))?([-+ #.*\d]*)", template))
        _check_text(template.count("%"), right, [*widths, *(nodes(right) if "*" in template else ())])


def check_format_spec(spec: str) -> None:
    """Refuse a width or a precision that would make too long a text."""
    _check_text(1, (), _numbers_in([spec]))


def check_call(callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Refuse a call of a built-in function or method that would take too much memory or time."""
    if callee in (len, isinstance):  # they go through nothing
        return
    given = [*arguments, *keywords.values()]
    charge(given)
    for argument in given:
        check_range(argument)
    owner, name = getattr(callee, "__self__", None), callee.__name__
    if callee is pow:
        named = dict(zip(("base", "exp", "mod"), arguments, strict=False)) | keywords
        if named.get("mod") is None:
            check_operation(operator.pow, named.get("base"), named.get("exp"))
    elif callee is round and len(given) == 2 and all(isinstance(each, int) for each in given):
        check_operation(operator.pow, 10, -keywords.get("ndigits", given[1]))
    elif callee in (math.factorial, math.comb, math.perm):
        check_operation(operator.lshift, 1, min((each for each in given if each is not None), default=0))
    elif callee in (math.prod, math.lcm):
        factors = nodes([tuple(each) if isinstance(each, range) else each for each in given])
        if sum(each.bit_length() - 1 for each in factors if isinstance(each, int)) > MAX_CONSTANT_ITEMS:
            _refuse_bits()
    elif isinstance(owner, str) and name in ("format", "format_map"):
        specs = re.findall(r":([^}]*)", owner)
        nested = [each for each in nodes(given) if isinstance(each, int | str) and "{" in "".join(specs)]
        _check_text(owner.count("{"), given, _numbers_in([*specs, *map(str, nested)]))
    elif name in _TAKE_WIDTHS | _REPEAT_ARGUMENTS:
        times = len(owner) if isinstance(owner, str) and name in ("expandtabs", *_REPEAT_ARGUMENTS) else 1
        _check_text(times, given, given if name in _TAKE_WIDTHS else ())


def _numbers_in(texts: Iterable[str]) -> list[int]:
    return [int(digits[:20]) for text in texts for digits in re.findall(r"[1-9]\d*", text)]


def _check_text(fields: int, arguments: Any, widths: Iterable[Any]) -> None:
    """Refuse text of this many fields if each may hold all the arguments, padded to the largest width."""
    width = max((abs(each) for each in widths if isinstance(each, int)), default=0)
    if fields * (width + _count_items(arguments, MAX_TOTAL_ITEMS)) > _MAX_TEXT_BOUND:
        _refuse_items()
