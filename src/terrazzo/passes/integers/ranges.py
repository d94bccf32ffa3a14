"""Range analysis: the least and the greatest value of each integer and boolean in a kernel.

One range covers all the elements of a vector or a tile. Arithmetic that may wrap has its type's whole range.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from terrazzo.formats.dtypes import DType, bool_
from terrazzo.ir.nodes import Block, Fact, Function, Op, Var

Bounds = tuple[int, int]
FALSE, TRUE, EITHER = (0, 0), (1, 1), (0, 1)
# The narrower bounds that hold at one point, because of the conditions on the way there.
_Context = dict[Var, Bounds]

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
COMPARISONS = frozenset(_OPPOSITES)
# The operations whose every element is one of their first operand's.
_REARRANGING = {"broadcast", "reshape", "transpose", "convert", "extract"}
# A loop's body is read a few times, so deeper loops would take exponential time.
_MAX_LOOP_DEPTH = 4


@cache
def whole_range(dtype: DType) -> Bounds:
    return EITHER if dtype is bool_ else (int(dtype.min), int(dtype.max))


def is_within(bounds: Bounds, limits: Bounds) -> bool:
    return limits[0] <= bounds[0] and bounds[1] <= limits[1]


def is_integral(var: Var) -> bool:
    return var.type.space is None and not var.type.dtype.is_float


def _hull(ranges: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _truncated(x: int, y: int) -> int:
    return x // y if (x < 0) == (y < 0) else -(-x // y)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    sides = [side for side in ((b[0], min(b[1], -1)), (max(b[0], 1), b[1])) if side[0] <= side[1]]
    return _hull(_corners(_truncated, a, side) for side in sides) if sides else a


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    most = max(-b[0], b[1], 1) - 1
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _same_width(a: Bounds, b: Bounds) -> Bounds:
    """The range of the numbers that need no more bits than these do."""
    top = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
    return -top if min(a[0], b[0]) < 0 else 0, top - 1


def _and(a: Bounds, b: Bounds) -> Bounds:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _same_width(a, b)


def _or(a: Bounds, b: Bounds) -> Bounds:
    low, high = _same_width(a, b)
    return low or max(a[0], b[0]), high


def _decided(always: bool, never: bool) -> Bounds:
    return TRUE if always else FALSE if never else EITHER


def _shift_counts(counts: Bounds) -> Bounds:
    return min(max(counts[0], 0), 63), min(max(counts[1], 0), 63)


_BINARY: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _corners(int.__mul__, a, b),
    "div": _quotient,
    "rem": _remainder,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "and": lambda a, b: (a[0] & b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else _and(a, b),
    "or": lambda a, b: (a[0] | b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else _or(a, b),
    "xor": lambda a, b: (a[0] ^ b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else _same_width(a, b),
    "shl": lambda a, b: _corners(int.__lshift__, a, _shift_counts(b)),
    "shr": lambda a, b: _corners(int.__rshift__, a, _shift_counts(b)),
    "lt": lambda a, b: _decided(a[1] < b[0], a[0] >= b[1]),
    "le": lambda a, b: _decided(a[1] <= b[0], a[0] > b[1]),
    "gt": lambda a, b: _decided(a[0] > b[1], a[1] <= b[0]),
    "ge": lambda a, b: _decided(a[0] >= b[1], a[1] < b[0]),
    "eq": lambda a, b: _decided(a[0] == a[1] == b[0] == b[1], a[1] < b[0] or b[1] < a[0]),
    "ne": lambda a, b: _decided(a[1] < b[0] or b[1] < a[0], a[0] == a[1] == b[0] == b[1]),
    "permute": lambda a, b: _hull((a, b)),
}


def _satisfying(comparison: str, a: Bounds, b: Bounds) -> tuple[Bounds, Bounds]:
    """Narrow two ranges to the values for which the comparison can hold. They may come out empty."""
    if comparison in ("gt", "ge"):
        b, a = _satisfying("lt" if comparison == "gt" else "le", b, a)
        return a, b
    if comparison == "eq":
        both = max(a[0], b[0]), min(a[1], b[1])
        return both, both
    if comparison == "ne":
        return (a[0] + (a[0] == b[0] == b[1]), a[1] - (a[1] == b[0] == b[1])), b
    gap = comparison == "lt"
    return (a[0], min(a[1], b[1] - gap)), (max(b[0], a[0] + gap), b[1])


class _Arrival(NamedTuple):
    """What is known at a jump: its context, and the bounds of what it passes."""

    context: _Context
    passed: list[Bounds]


class Ranges:
    """The ranges in one kernel, from its facts, its grid, and the tests of its branches and loops."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._defined: dict[Var, Bounds] = {}
        self._definitions: dict[Var, Op] = {}
        self._contexts: dict[Op | None, _Context] = {}
        self._arrivals: defaultdict[tuple[Op, str], list[_Arrival]] = defaultdict(list)
        self._loop_depth = 0
        for var, fact in function.facts.items():
            if is_integral(var):
                low, high = whole_range(var.type.dtype)
                self._defined[var] = max(low, fact.low), high if fact.high == Fact().high else fact.high
        self._scan(function.body, {})

    def bounds(self, var: Var, at: Op | None = None) -> Bounds:
        """Return an integer's least and greatest value: anywhere, or when the operation `at` runs."""
        return self._bounds(var, self._contexts.get(at, {}))

    def choice(self, op: Op) -> int | None:
        """Return the arm, 0 or 1, that an `if` or a `select` always takes, if that is known."""
        condition = self.bounds(op.operands[0], op)
        return 0 if condition == TRUE else 1 if condition == FALSE or "if_proven" in op.attrs else None

    def _bounds(self, var: Var, context: _Context) -> Bounds:
        if found := context.get(var) or self._defined.get(var):
            return found
        return whole_range(var.type.dtype) if is_integral(var) else EITHER

    def _scan(self, block: Block, context: _Context) -> None:
        for op in block.ops:
            self._contexts[op] = context
            if op.target is not None:
                passed = [self._bounds(var, context) for var in op.operands]
                self._arrivals[op.target, op.name].append(_Arrival(context, passed))
            elif op.blocks:
                if not (exits := self._exits(op, context)):
                    return
                for number, var in enumerate(op.results):
                    self._defined[var] = _hull(each.passed[number] for each in exits)
                context = exits[0].context
                for other, _ in exits[1:]:
                    if other is not context:
                        context = {var: _hull((context[var], other[var])) for var in context if var in other}
            elif len(op.results) == 1 and is_integral(op.result):
                whole, found = whole_range(op.result.type.dtype), self._of_result(op, context)
                self._defined[op.result] = found if found and is_within(found, whole) else whole
                self._definitions[op.result] = op

    def _exits(self, op: Op, context: _Context) -> list[_Arrival]:
        if op.name == "loop":
            self._scan_loop(op, context)
        elif op.name == "scope":
            self._scan(op.blocks[0], context)
        else:
            for block, holds in zip(op.blocks, (True, False), strict=True):
                if self._assume(op.operands[0], holds, inner := dict(context)):
                    self._scan(block, inner)
        return self._arrivals.pop((op, "leave"), [])

    def _scan_loop(self, loop: Op, context: _Context) -> None:
        """Guess that each counter rises, or else falls, until one pass through the body bears that out."""
        initial = [self._bounds(var, context) for var in loop.operands]

        def reached(assumed: list[Bounds]) -> list[Bounds]:
            self._arrivals.pop((loop, "leave"), None)
            self._defined.update(zip(loop.receivers, assumed, strict=True))
            self._scan(loop.blocks[0], context)
            passed = [each.passed for each in self._arrivals.pop((loop, "repeat"), [])]
            return list(map(_hull, zip(initial, *passed, strict=True)))

        self._loop_depth += 1
        guesses = []
        for var, (low, high) in zip(loop.receivers, initial, strict=True):
            whole = whole_range(var.type.dtype) if is_integral(var) else EITHER
            may_count = var.type.is_scalar and var.type.dtype.is_integer
            tries = [(low, whole[1]), (whole[0], high)] if may_count else []
            guesses.append([*tries, whole] if self._loop_depth <= _MAX_LOOP_DEPTH else [whole])
        for _ in range(3):
            assumed = [each[0] for each in guesses]
            found = reached(assumed)
            if all(holds := list(map(is_within, found, assumed))):
                if found != assumed and self._loop_depth <= _MAX_LOOP_DEPTH:
                    reached(found)
                break
            guesses = [each if is_right else each[1:] for each, is_right in zip(guesses, holds, strict=True)]
        else:
            reached([each[-1] for each in guesses])
        self._loop_depth -= 1

    def _assume(self, condition: Var, holds: bool, context: _Context, depth: int = 8) -> bool:
        """Add to a context what follows from a condition. Return whether that outcome is possible."""
        low, high = self._bounds(condition, context)
        if not low <= holds <= high:
            return False
        context[condition] = TRUE if holds else FALSE
        op = self._definitions.get(condition)
        if op is None or not depth:
            return True
        if op.name == ("and" if holds else "or"):
            return all(self._assume(var, holds, context, depth - 1) for var in op.operands)
        if op.name == "xor" and self._bounds(op.operands[1], context) == TRUE:
            return self._assume(op.operands[0], not holds, context, depth - 1)
        if op.name == "select" and (arm := self.choice(op)) is not None:
            return self._assume(op.operands[1 + arm], holds, context, depth - 1)
        if op.name in COMPARISONS and is_integral(op.operands[0]):
            given = [self._bounds(var, context) for var in op.operands]
            narrowed = _satisfying(op.name if holds else _OPPOSITES[op.name], *given)
            context.update(zip(op.operands, narrowed, strict=True))
            return all(low <= high for low, high in narrowed)
        return True

    def _of_result(self, op: Op, context: _Context) -> Bounds | None:
        """Return the range of an operation's exact result, which its type may not hold."""
        name, operands, function = op.name, op.operands, self.function
        if name == "const":
            values = op.attrs["value"] if isinstance(op.attrs["value"], tuple) else (op.attrs["value"],)
            return int(min(values)), int(max(values))
        if not all(map(is_integral, operands)):
            return None
        if name in _BINARY:
            return _BINARY[name](self._bounds(operands[0], context), self._bounds(operands[1], context))
        if name in _REARRANGING or name == "cast":
            return self._bounds(operands[0], context)
        if name == "select":
            return self._of_select(op, context)
        if name in ("program_id", "num_programs"):
            most = function.max_grid[op.attrs["axis"]]
            return (0, most - 1) if name == "program_id" else (1, most)
        if name in ("thread_id", "wave_id", "iota"):
            return 0, (op.result.type.size if name == "iota" else function.threads) - 1
        return None

    def _of_select(self, op: Op, context: _Context) -> Bounds | None:
        condition, *arms = op.operands
        if (arm := self.choice(op)) is not None:
            return self._bounds(arms[arm], context)
        found = []
        for var, holds in zip(arms, (True, False), strict=True):
            if self._assume(condition, holds, inner := dict(context)):
                found.append(self._bounds(var, inner))
        return _hull(found) if found else None
