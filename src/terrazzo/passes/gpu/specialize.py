"""Specialises the launches of plain GPU kernels on the alignment and the size of their arguments.

Each launch becomes host code that picks a variant, so no calling convention changes. A variant may assume:

- *aligned*: the pointers, strides, extents and offsets behind its vector accesses are whole vectors;
- *near*: an access marked `near` reaches under 2 GiB, even with a tile past each edge, and its rows do not
  overlap: from its contiguous axis outward, each stride is at least 1, and `extent * stride` of the axis
  before it. No extent is negative, the integers that addresses depend on fit 32 bits, and the grid is modest.

The first variant also feeds its pipelines by TMA where it can, and takes their maps as further parameters.
A variant shares its general kernel's body until `instantiated` copies it, so one that never runs is free.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Block, Fact, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import INDEX
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.gpu.synchronization import asks_for_threads
from terrazzo.passes.rewriting import AccessOperands, Rewriter, cloned, recomputed
from terrazzo.passes.warps.feeds import MappedFeeds

NEAR_BYTES = 1 << 31
NEAR_WORKGROUPS = 1 << 20  # along the first axis, so that their tiles' starts fit 32 bits
_MAX_DEPTH = 48  # of the expressions that are looked through
_KEEPS_DIVISORS = {"add", "sub", "min", "max", "cast", "bitcast", "broadcast", "reshape", "transpose"}

# For each parameter, what has to divide it. None if no parameters can ensure what is wanted.
_Divisors = dict[Var, int] | None


def _joined(parts: Iterable[_Divisors]) -> _Divisors:
    result: dict[Var, int] = {}
    for part in parts:
        if part is None:
            return None
        result |= {var: max(divisor, result.get(var, 1)) for var, divisor in part.items()}
    return result


class _Reach(NamedTuple):
    """An access's axes from the innermost: the tile's size, a bound on the extent, and the stride."""

    itemsize: int
    axes: tuple[tuple[int, Var, Var], ...]


class Assumptions:
    """What a kernel's global tile accesses could use of its parameters, and the variants that assume it."""

    def __init__(self, kernel: Function, target: Target) -> None:
        self.kernel, ops = kernel, list(kernel.body.walk())
        self._definitions = {var: op for op in ops if not op.blocks for var in op.results}
        self._constants = {op.result: op.attrs["value"] for op in ops if op.name == "const"}
        self._incoming: defaultdict[Var, list[Var]] = defaultdict(list)
        self._uniform = set(kernel.body.params)  # what the host can compute too
        for op in ops:
            for receiver, passed in zip(op.receivers, op.operands, strict=False):
                self._incoming[receiver].append(passed)
            is_arithmetic = op.name == "const" or SPECS[op.name].is_elementwise
            if is_arithmetic and op.result.type.is_scalar and self._uniform.issuperset(op.operands):
                self._uniform.add(op.result)
        self._geometry = [var for tensor in kernel.tensors.values() for var in tensor]
        self._needed: dict[tuple[Var, int], _Divisors] = {}

        plain = [] if asks_for_threads(ops) else ops
        accesses = [op for op in plain if op.name.endswith("_tile") and op.operands[0].type.space == "global"]
        self.feeds = MappedFeeds(kernel, plain)
        self.unit_strides = [var for op in accesses for var in self._transposed_stride(op)]
        self._constants |= dict.fromkeys(self.unit_strides, 1)
        self.divisors = _joined(self._alignment(op, target) or {} for op in accesses) or {}
        self.reaches = {op: reach for op in accesses if (reach := self._reach(op))}
        self.ranges = self._ranges([op for op in ops if op.name == "if"]) if self.reaches else {}

    def variants(self) -> Iterator[Function]:
        """Yield the kernel's variants, those that assume most first."""
        if self.divisors or self.reaches or self.feeds.sources:
            yield self.feeds.applied(self._variant("specialized", self.divisors, bool(self.reaches)))
        if self.divisors and self.reaches:
            yield self._variant("aligned", self.divisors, is_near=False)
            yield self._variant("near", {}, is_near=True)

    def _variant(self, name: str, divisors: dict[Var, int], is_near: bool) -> Function:
        facts = self.kernel.facts | (self.ranges if is_near else {})
        facts |= {var: facts.get(var, Fact())._replace(divisor=each) for var, each in divisors.items()}
        facts |= dict.fromkeys(self.unit_strides, Fact(low=1, high=1))
        variant = replace(self.kernel, variant=name, facts=facts)
        if is_near:
            variant.near = {op: self._axes_outward(op)[-1] for op in self.reaches}
            variant.max_grid = (NEAR_WORKGROUPS, *variant.max_grid[1:])
        return variant

    def _contiguous_axis(self, access: Op) -> int | None:
        return AccessOperands.of(access).contiguous_axis(self._constants)

    def _transposed_stride(self, access: Op) -> list[Var]:
        """Guess a unit stride: a last stride of 1 is a constant already, so it is the one before the last."""
        strides = AccessOperands.of(access).strides
        given = [var for var in self._geometry if var in strides]
        is_guessed = len(given) == len(strides) > 1 and self._contiguous_axis(access) is None
        return given[-2:-1] if is_guessed else []

    # Alignment

    def _alignment(self, access: Op, target: Target) -> _Divisors:
        """Find what makes each thread's vectors of an access aligned, and whole at the view's edge."""
        tile, starts, extents, strides, origin = AccessOperands.of(access)
        along, itemsize = self._contiguous_axis(access), tile.type.dtype.itemsize
        if along is None or tile.type.size <= self.kernel.threads:
            return None
        lanes = min(target.vector_bytes // itemsize, tile.type.shape[along] & -tile.type.shape[along])
        parts = [self._dividing(access.operands[0], lanes * itemsize), self._dividing(origin, lanes)]
        for axis, (start, stride) in enumerate(zip(starts, strides, strict=True)):
            is_stepped = axis != along and start.type.is_scalar
            parts.append(self._dividing(stride, lanes) if is_stepped else self._product(start, stride, lanes))
        edge = self._dividing(extents[along], lanes) if access.attrs["checked"] else None
        return _joined([*parts, edge or {}])

    def _dividing(self, var: Var, divisor: int, depth: int = _MAX_DEPTH) -> _Divisors:
        """Find what makes a power of two divide an integer, or a pointer's address in bytes."""
        if divisor <= (var.type.dtype.itemsize if var.type.is_pointer else 1):
            return {}
        if (var, divisor) not in self._needed and depth:
            self._needed[var, divisor] = {}  # a loop's variable depends on itself
            self._needed[var, divisor] = self._dividing_anew(var, divisor, depth - 1)
        return self._needed.get((var, divisor))

    def _dividing_anew(self, var: Var, divisor: int, depth: int) -> _Divisors:
        if not (var.type.is_pointer or var.type.dtype.is_integer):
            return None
        if var in self._constants:
            return {} if var.type.is_vector or self._constants[var] % divisor == 0 else None
        if var in self._incoming:
            return _joined(self._dividing(each, divisor, depth) for each in self._incoming[var])
        if (op := self._definitions.get(var)) is None:
            return {var: divisor}
        if op.name == "offset":
            pointer, offset = op.operands
            elements = divisor // var.type.dtype.itemsize
            return _joined([self._dividing(pointer, divisor, depth), self._dividing(offset, elements, depth)])
        if op.name == "rebase":
            return self._dividing(op.operands[1], divisor, depth)
        if op.name in ("mul", "and"):
            return self._product(op.operands[0], op.operands[1], divisor, depth)
        if op.name == "shl" and op.operands[1] in self._constants:
            return self._dividing(op.operands[0], divisor >> self._constants[op.operands[1]], depth)
        if op.name in _KEEPS_DIVISORS or op.name == "select":
            return _joined(
                self._dividing(each, divisor, depth) for each in op.operands[op.name == "select" :]
            )
        return None

    def _product(self, a: Var, b: Var, divisor: int, depth: int = _MAX_DEPTH) -> _Divisors:
        """Ask as little as will do, and of a stride sooner than of the index that it multiplies."""
        for factor, other in ((a, b), (b, a)):
            if isinstance(constant := self._constants.get(factor), int):
                return self._dividing(other, divisor // (constant & -constant or divisor), depth)
        ways = [way for each in (b, a) if (way := self._dividing(each, divisor, depth)) is not None]
        return min(ways, key=lambda way: (len(way.keys() - self._geometry), len(way)), default=None)

    # Nearness

    def _ranges(self, branches: list[Op]) -> dict[Var, Fact]:
        """Bound the parameters that addresses and branches depend on. That leaves out a seed, for one."""
        pending = [var for op in self.reaches for var in (op.operands[0], *op.operands[2:])]
        pending += [op.operands[0] for op in branches]
        seen: set[Var] = set()
        while pending:
            if (var := pending.pop()) not in seen:
                seen.add(var)
                op = self._definitions.get(var)
                pending += op.operands if op else self._incoming.get(var, ())
        used = [var for var in self.kernel.body.params if var in seen]
        ranges = {var: Fact(low=-NEAR_BYTES, high=NEAR_BYTES - 1) for var in used}
        for pointer in filter(self.kernel.tensors.__contains__, used):
            most = Fact(low=0, high=NEAR_BYTES // pointer.type.dtype.itemsize - 1)
            ranges |= dict.fromkeys(self.kernel.tensors[pointer], most)
        for reach in self.reaches.values():
            bounds = (var for _, *axis in reach.axes for var in axis if var in ranges)
            ranges |= dict.fromkeys(bounds, Fact(low=0, high=NEAR_BYTES // reach.itemsize - 1))
        return {var: fact for var, fact in ranges.items() if var.type == INDEX}

    def _axes_outward(self, access: Op) -> list[int]:
        along = self._contiguous_axis(access)
        return sorted(range(len(AccessOperands.of(access).starts)), key=lambda axis: (axis != along, -axis))

    def _reach(self, access: Op) -> _Reach | None:
        tile, _, extents, strides, _ = AccessOperands.of(access)
        along, axes = self._contiguous_axis(access), []
        row: list[Var] = []  # a stride that is one of these steps over a contiguous row, whatever its value
        for axis in self._axes_outward(access):
            bounds, stride = self._bounds(extents[axis]), row[-1] if strides[axis] in row else strides[axis]
            if not bounds or stride not in self._uniform:
                return None
            if self._constants.get(bounds[-1], 0) >= NEAR_BYTES or self._constants.get(stride, 1) < 1:
                return None
            axes.append((tile.type.shape[axis], bounds[-1], stride))
            row = bounds if axis == along else []
        return None if access.attrs["swizzle"] else _Reach(tile.type.dtype.itemsize, tuple(axes))

    def _bounds(self, extent: Var, may_be_negative: bool = False) -> list[Var]:
        """List rising bounds from an extent to a value that the host knows, or nothing if there is none.

        None is negative unless the last is. So an extent that `may_be_negative` is itself left out.
        """
        if extent in self._uniform:
            return [extent]
        op = self._definitions.get(extent)
        if op is None or op.name not in ("min", "max", "select", "and"):
            return []
        a, b = op.operands[-2:]
        if op.name == "and":
            ways = [self._bounds(b)]
        elif op.name == "min":
            limits = [
                limit for limit, other in ((b, a), (a, b)) if may_be_negative or self._is_floored(other)
            ]
            ways = [self._bounds(limit, may_be_negative) for limit in limits]
        else:
            is_floor = self._constants.get(b) == 0
            ways = [self._bounds(a, may_be_negative or op.name == "max")] if is_floor else []
        # A tensor's size is sure to be small, which a mask's limit is not.
        found = sorted(filter(None, ways), key=lambda way: way[-1] not in self._geometry)
        return [extent] * (not may_be_negative) + found[0] if found else []

    def _is_floored(self, var: Var) -> bool:
        op = self._definitions.get(var)
        return op is not None and op.name == "max" and self._constants.get(op.operands[1]) == 0

    # Guards

    def guards(self, variants: Iterable[Function], launch: Op) -> Iterator[Any]:
        """Trace, in a program, whether each variant's assumptions hold of a launch's arguments."""
        copies = dict(zip(self.kernel.body.params, launch.operands[3:], strict=True))
        is_near = [
            test for reach in dict.fromkeys(self.reaches.values()) for test in self._tests(reach, copies)
        ]
        is_near.append(Value(launch.operands[0]) <= NEAR_WORKGROUPS)
        for variant in variants:
            tests = [test for var, fact in variant.facts.items() for test in _holds(fact, Value(copies[var]))]
            yield reduce(and_, tests + (is_near if variant.near else []), True)

    def _tests(self, reach: _Reach, copies: dict[Var, Var]) -> Iterator[Any]:
        inner: Any = 1
        total: Any = 0
        for size, *axis in reach.axes:
            extent, stride = (Value(recomputed(var, self._definitions, copies)) for var in axis)
            yield ((extent | stride) & -NEAR_BYTES == 0) & (stride >= inner)
            inner, total = extent * stride, total + (extent + size) * stride
            yield total < NEAR_BYTES // reach.itemsize


def _holds(fact: Fact, argument: Value) -> Iterator[Any]:
    number: Any = emit("address", (argument,), INDEX) if argument.type.is_pointer else argument
    if fact.divisor > 1:
        yield number & (fact.divisor - 1) == 0
    if fact._replace(divisor=1) != Fact():
        yield (number >= fact.low) & (number <= fact.high)


class LaunchSpecializer(Rewriter):
    """Replaces each launch in a program by a choice among its kernel's variants. `target` is the host."""

    def __init__(self, program: Function, host: Target, gpu: Target, limit: int | None = None) -> None:
        """`limit` is the most variants that a kernel gets, beside the general one."""
        super().__init__(program, host)
        self.gpu, self.limit = gpu, limit

    def handle(self, op: Op) -> None:
        if op.name != "launch":
            return self.keep(op)
        assumptions = Assumptions(op.attrs["kernel"], self.gpu)
        variants = list(assumptions.variants())[: self.limit]
        choices = zip(variants, list(assumptions.guards(variants, op)), strict=True)
        has_maps, maps = assumptions.feeds.arguments(op)

        def launch_first_that_holds() -> None:
            variant, holds = next(choices, (op.attrs["kernel"], True))
            holds, further = (holds & has_maps, maps) if variant.mapped else (holds, [])
            launch = partial(perform, "launch", *map(Value, op.operands), *further, kernel=variant)
            branch(holds, launch, launch_first_that_holds)

        return launch_first_that_holds()


def instantiated(kernel: Function) -> Function:
    """Copy a kernel. A variant's near accesses are marked, and its parameters of one value are constants."""
    params = kernel.body.params
    fixed = {var: Var(var.type) for var, fact in kernel.facts.items() if fact.low == fact.high}
    ops = [Op("const", [], [copy], {"value": kernel.facts[var].low}) for var, copy in fixed.items()]
    copies: dict[Any, Any] = dict(fixed)
    ops += [cloned(op, copies) for op in kernel.body.ops]
    for access, axis in kernel.near.items():
        copies[access].attrs |= {"near": True, "outer_axis": axis}
    for pipeline, operands in kernel.mapped.items():
        copies[pipeline].operands += [copies.get(var, var) for var in operands]
    return replace(kernel, body=Block(list(params), ops), report={}, remarks=list(kernel.remarks))


def describe_assumptions(variant: Function) -> list[str]:
    """Say what a variant assumes, in the names of its kernel's parameters."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for var, fact in variant.facts.items():
        if fact.low == fact.high:
            groups[f"equal to {fact.low}"].append(variant.names[var])
        elif fact.divisor > 1:
            how = (
                f"aligned to {fact.divisor} bytes" if var.type.is_pointer else f"divisible by {fact.divisor}"
            )
            groups[how].append(variant.names[var])
        if fact.low == -NEAR_BYTES:
            groups["within 32 bits"].append(variant.names[var])
    found = [f"{', '.join(sorted(names))} {how}" for how, names in sorted(groups.items())]
    near = f"tensors under 2 GiB, whose rows do not overlap; a grid up to {NEAR_WORKGROUPS:,} wide"
    return found + [near] * bool(variant.near) + ["feeds that TMA can copy"] * bool(variant.mapped)
