"""Tools that the passes share: rewriters, queries about tiles, and dead-code elimination."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from terrazzo.ir.nodes import Block, Function, Location, Op, Remark, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.target import Target

_T = TypeVar("_T")


def tiles_of(ops: list[Op]) -> list[Var]:
    """List the tiles that these operations define."""
    defined = (var for op in ops for var in (*op.results, *(op.receivers if op.blocks else ())))
    return [var for var in defined if var.type.is_tile]


def whole_of(op: Op) -> Hashable:
    """Return a key that the parts of one reduction, scan or sort share."""
    return op.name, *op.operands, *(value for name, value in op.attrs.items() if name != "part")


def count_conversion(function: Function, tile: Var, location: Location | None, how: str) -> None:
    """Tell the compile report that a tile's elements are moved into another layout."""
    text = f"{'x'.join(map(str, tile.type.shape))} {tile.type.dtype}, {how}"
    function.report["conversions"] += 1
    function.remarks.append(Remark("conversion", text, location))


def cloned(op: Op, copies: dict[Any, Any]) -> Op:
    """Copy an operation and its blocks. `copies` maps variables and jump targets, and gains the new ones."""

    def renewed(variables: list[Var]) -> list[Var]:
        copies.update((var, Var(var.type)) for var in variables)
        return [copies[var] for var in variables]

    operands, target = [copies.get(var, var) for var in op.operands], copies.get(op.target, op.target)
    copy = copies[op] = Op(op.name, operands, [], dict(op.attrs), [], op.location, target)
    for block in op.blocks:
        copy.blocks.append(Block(renewed(block.params), [cloned(inner, copies) for inner in block.ops]))
    copy.results = renewed(op.results)
    return copy


def recomputed(var: Var, definitions: Mapping[Var, Op], copies: dict[Var, Var]) -> Var:
    """Trace a value's computation again, from the variables that `copies` maps.

    The checks that came before it are not repeated, so it is made safe for any divisor and shift count.
    """
    if var not in copies:
        op = definitions[var]
        operands = [Value(recomputed(each, definitions, copies)) for each in op.operands]
        if op.name in ("div", "rem") and var.type.dtype.is_integer:
            operands[1] = where(operands[1] == 0, 1, operands[1])
        elif op.name in ("shl", "shr"):
            operands[1] &= var.type.dtype.bits - 1
        copies[var] = emit(op.name, operands, var.type, **op.attrs).var
    return copies[var]


def passing_arm(op: Op) -> int | None:
    """Of a guard, an `if` with an empty arm and one that never comes back: the number of the empty arm."""
    if op.name != "if" or op.results:
        return None
    arms = [n for n, block in enumerate(op.blocks) if any(each.target is op for each in block.walk())]
    return arms[0] if len(arms) == 1 and len(op.blocks[arms[0]].ops) == 1 else None


def nested(op: Op) -> Iterator[Op]:
    """Yield an operation, and all those inside it."""
    return Block(ops=[op]).walk()


def exits(op: Op, endings: Sequence[str] = ("fail", "return")) -> bool:
    """Whether control may go from inside an operation to anywhere but its end, by a jump or an ending."""
    inside = set(nested(op))
    return any(each.name in endings or (each.target and each.target not in inside) for each in inside)


def straighten(loop: Op) -> None:
    """Turn `if c: body; repeat, else: exit` into a guard that the body follows."""
    ops = loop.blocks[0].ops
    while (last := ops[-1]).name == "if":
        arms = [
            block
            for block in last.blocks
            if any(op.name == "repeat" and op.target is loop for op in block.walk())
        ]
        if len(arms) != 1:
            return
        ops += arms[0].ops
        arms[0].ops = [Op("leave", location=last.location, target=last)]
        del last.attrs["diverges"]


class AccessOperands(NamedTuple):
    """The tile that a load_tile, or its like, moves, and where it lies along each axis of the view."""

    tile: Var
    starts: list[Var]  # a scalar, or for a gathered axis a tile of indices
    extents: list[Var]
    strides: list[Var]
    origin: Var

    @classmethod
    def of(cls, access: Op) -> AccessOperands:
        tile = access.result if access.results else access.operands[1]
        *axes, origin = access.operands[2 : 3 + 3 * len(access.attrs.get("shape", tile.type.shape))]
        return cls(tile, axes[::3], axes[1::3], axes[2::3], origin)

    def contiguous_axis(self, constants: Mapping[Var, Any]) -> int | None:
        """Return the axis along which the elements are adjacent in memory, if there is one."""
        for axis in reversed(range(len(self.starts))):
            is_span = self.tile.type.shape[axis] > 1 and self.starts[axis].type.is_scalar
            if is_span and constants.get(self.strides[axis]) == 1:
                return axis
        return None


def atomic_inputs(atomic: Op) -> list[int]:
    """Number the operands of an atomic_tile that each element's `atomic` takes, in that one's order."""
    return [len(atomic.operands) - 1, 1] if atomic.attrs["combine"] == "compare_exchange" else [1]


def atomic_attrs(atomic: Op) -> dict[str, Any]:
    return {name: atomic.attrs[name] for name in ("combine", "order", "scope")}


class Rewriter(ABC):
    """A pass that replaces operations by tracing kernel-language code in their place."""

    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.builder = Builder(function, target)
        self.replacements: dict[Var, Var] = {}

    @abstractmethod
    def handle(self, op: Op) -> None:
        """Keep an operation, or trace its replacement."""

    def run(self) -> None:
        self.rewrite(self.function.body)

    def rewrite(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        with self.builder.active(), self.builder.inside(block):
            for op in ops:
                op.operands = [self.replacements.get(var, var) for var in op.operands]
                self.builder.location = op.location
                self.handle(op)

    def keep(self, op: Op) -> None:
        self.builder.block.ops.append(op)
        for block in op.blocks:
            self.rewrite(block)

    def replace(self, op: Op, value: Value) -> None:
        self.replacements[op.result] = self.replacements.get(value.var, value.var)


class TileExpander(Rewriter):
    """A pass that removes all tiles. An operation on tiles goes to `expand_<name>`, or else to `compute`."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        # The variables that take the place of each tile that a jump passes.
        self.received: dict[Var, list[Var]] = {}
        self._fields: dict[Hashable, Sequence[Any]] = {}

    @abstractmethod
    def control(self, op: Op) -> None:
        """Prepare a jump, or an operation with blocks, to pass and receive no tiles."""

    @abstractmethod
    def compute(self, op: Op) -> None:
        """Expand an operation that only computes each element, such as an elementwise one or a view."""

    def run(self) -> None:
        super().run()
        for op in self.function.body.walk():
            for block in op.blocks:
                op.results, block.params = self._expanded(op.results), self._expanded(block.params)

    def jointly(self, op: Op, expand: Callable[[Op], Sequence[_T]]) -> _T:
        """Return an operation's `part` of what `expand` gives, which runs once for all the parts."""
        key = self.builder.block, whole_of(op)
        if key not in self._fields:
            self._fields[key] = expand(op)
        field: _T = self._fields[key][op.attrs["part"]]
        return field

    def _expanded(self, variables: list[Var]) -> list[Var]:
        return [piece for var in variables for piece in self.received.get(var, [var])]

    def handle(self, op: Op) -> None:
        if op.blocks or op.target is not None:
            self.control(op)
            self.keep(op)
        elif any(var.type.is_tile for var in (*op.operands, *op.results)):
            getattr(self, f"expand_{op.name}", self.compute)(op)
        else:
            self.keep(op)


def remove_dead_code(function: Function) -> None:
    """Remove the operations and loop-carried values that no effect depends on."""
    ops = list(function.body.walk())
    needs: defaultdict[Var, list[Var]] = defaultdict(list)
    pending: list[Var] = []
    for op in ops:
        if op.receivers:
            for receiver, passed in zip(op.receivers, op.operands, strict=True):
                needs[receiver].append(passed)
        elif SPECS[op.name].has_effects:
            pending += op.operands
        else:
            needs[op.result] = op.operands
    live: set[Var] = set()
    while pending:
        var = pending.pop()
        if var not in live:
            live.add(var)
            pending += needs.get(var, ())

    for op in ops:
        if op.receivers:
            op.operands = [
                var for var, receiver in zip(op.operands, op.receivers, strict=True) if receiver in live
            ]
    _sweep(function.body, live)


def _sweep(block: Block, live: set[Var]) -> None:
    block.ops = [op for op in block.ops if SPECS[op.name].has_effects or op.result in live]
    for op in block.ops:
        for inner in op.blocks:
            op.results = [var for var in op.results if var in live]
            inner.params = [var for var in inner.params if var in live]
            _sweep(inner, live)
