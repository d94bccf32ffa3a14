"""Builds structured control flow. The front end and the passes both use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import float32
from terrazzo.ir.nodes import Block, Op, next_serial
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.merging import Unusable, map_leaves, pack, slot_for, unify, unpack, varying
from terrazzo.lang.core.promotion import cast, materialize
from terrazzo.lang.core.values import Value, perform
from terrazzo.lang.errors import CompileError

State = dict[str, Any]

UNASSIGNED = Unusable("is not assigned on every path to here; assign it before the branch or loop")


class _Edge(NamedTuple):
    block: Block
    state: State

    def complete(self, templates: State) -> None:
        """Gives the jump that ends the block its operands."""
        jump = self.block.ops.pop()
        with current().inside(self.block):
            for name, template in templates.items():
                jump.operands += pack(template, self.state.get(name))
        self.block.ops.append(jump)


def _jump(name: str, target: Op, state: State) -> _Edge:
    current().emit(name).target = target
    return _Edge(current().block, dict(state))


class Join:
    """The point after a control operation. Its types are settled once every path has arrived."""

    def __init__(self, op: Op, entry: State) -> None:
        self.op = op
        self.entry = dict(entry)
        self.first_serial = next_serial()
        self.edges: list[_Edge] = []
        current().open_edges.append(self.edges)

    def arrive(self, state: State) -> None:
        """Ends the current block with a jump here, unless it has already ended."""
        if not current().block.is_terminated:
            self.edges.append(_jump("leave", self.op, state))

    def finish(self) -> State | None:
        """The variables after the operation, or None if no path gets there."""
        builder = current()
        builder.open_edges.pop()
        if not self.edges:
            self.op.attrs["diverges"] = True
            return None
        if self.op.name == "scope" and [edge.block for edge in self.edges] == self.op.blocks:
            builder.block.ops[-1:] = self.op.blocks[0].ops[:-1]  # nothing leaves early, so no scope is needed
            return self.edges[0].state
        merged, templates = {}, {}
        for name in dict.fromkeys(name for edge in self.edges for name in edge.state):
            values = [edge.state.get(name, UNASSIGNED) for edge in self.edges]
            if name in self.entry and all(value is self.entry[name] for value in values):
                merged[name] = values[0]
            else:
                templates[name] = reduce(unify, [map_leaves(self._slot_if_inner, each) for each in values])
                merged[name] = unpack(templates[name], self.op.results)
        for edge in self.edges:
            edge.complete(templates)
        return merged

    def _slot_if_inner(self, leaf: Any) -> Any:
        return slot_for(leaf) if isinstance(leaf, Value) and leaf.var.serial > self.first_serial else leaf


def open_control(name: str, entry: State, *operands: Value) -> Join:
    op = current().emit(name, [operand.var for operand in operands])
    op.blocks = [Block() for _ in range(2 if name == "if" else 1)]
    return Join(op, entry)


class Diverged(Exception):
    """Raised while tracing an expression after which no path continues."""


def finish_value(join: Join, what: str) -> Any:
    """The one value, stored under the empty name, that every path brought to the join."""
    merged = join.finish()
    if merged is None:
        raise Diverged
    if isinstance(merged[""], Unusable):
        raise CompileError(f"{what} {merged[''].reason}")
    return merged[""]


def branch(
    condition: Any,
    then: Callable[[], Any],
    otherwise: Callable[[], Any] = lambda: None,
    *,
    usually: bool = False,
) -> Any:
    """`then() if condition else otherwise()`, for a bool or a scalar bool Value.

    With `usually`, the other arm is a fallback, which the compile report leaves out of the hot path.
    """
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    join = open_control("if", {}, condition)
    if usually:
        join.op.attrs["usually"] = True
    for block, trace in zip(join.op.blocks, (then, otherwise), strict=True):
        with current().inside(block):
            try:
                join.arrive({"": trace()})
            except Diverged:
                continue
    return finish_value(join, "the result")


def _formattable(value: Value) -> Value:
    return cast(value, float32) if value.dtype.is_float and value.dtype.bits < 32 else value


def fail(error: type[Exception], *parts: Any) -> None:
    """Raises `error` when the kernel runs. The parts are text and scalar Values."""
    where = current().location
    parts = (*parts, f"\n  at {where.brief}\n    {where.text}") if where else parts
    values = [_formattable(part) for part in parts if isinstance(part, Value)]
    text = tuple(None if isinstance(part, Value) else str(part) for part in parts)
    perform("fail", *values, error=error.__name__, parts=text)


def unless(condition: Any, on_failure: Callable[[], None]) -> None:
    """Traces `on_failure` on the path where a bool or a scalar bool Value is false."""
    if condition is not True:
        # A constant False stays a run-time failure: this line may never be reached.
        branch(materialize(condition), lambda: None, on_failure)


def check(condition: Any, error: type[Exception], *parts: Any) -> None:
    """Raises `error` when the kernel runs, unless the condition holds."""
    unless(condition, lambda: fail(error, *parts))


class Loop:
    """The jumps out of a loop's body: to its exit, and along its back edges."""

    def __init__(self, exit: Join) -> None:
        self.exit = exit
        self.back_edges: list[_Edge] = []

    def repeat(self, state: State) -> None:
        if not current().block.is_terminated:
            self.back_edges.append(_jump("repeat", self.exit.op, state))


def _checkpoint() -> Callable[[], None]:
    """Returns a function that rolls back everything traced from now on."""
    builder = current()
    block, length = builder.block, len(builder.block.ops)
    edge_counts = [len(edges) for edges in builder.open_edges]

    def undo() -> None:
        del block.ops[length:], builder.open_edges[len(edge_counts) :]
        for edges, count in zip(builder.open_edges, edge_counts, strict=True):
            del edges[count:]

    return undo


def build_loop(entry: State, assigned: Iterable[str], body: Callable[[State, Loop], None]) -> State | None:
    """Traces `body`, which ends every path with a jump. Returns the variables after the loop.

    A variable's type may widen in the body, as `total = 0.0` does when float32 is added to it.
    The body is then traced again, until the types at its end are those at its start.
    """
    templates = {name: varying(entry[name]) for name in assigned if name in entry}
    while True:
        undo = _checkpoint()
        initial = [var for name, template in templates.items() for var in pack(template, entry[name])]
        loop = Loop(open_control("loop", entry, *map(Value, initial)))
        block = loop.exit.op.blocks[0]
        with current().inside(block):
            body(entry | {name: unpack(each, block.params) for name, each in templates.items()}, loop)
        settled = {
            name: reduce(unify, [edge.state.get(name, UNASSIGNED) for edge in loop.back_edges], template)
            for name, template in templates.items()
        }
        if all(settled[name] is templates[name] for name in templates):
            for edge in loop.back_edges:
                edge.complete(templates)
            return loop.exit.finish()
        templates = settled
        undo()


def count_up(count: Any, body: Callable[[Any, Any], Any], carried: Any = None, *, unroll: int = 1) -> Any:
    """`for i in range(count): carried = body(i, carried)`, unrolled if count is at most `unroll`."""
    if isinstance(count, int) and count <= unroll:
        for index in range(count):
            carried = body(index, carried)
        return carried

    def step(state: State, loop: Loop) -> None:
        branch(state["index"] >= count, lambda: loop.exit.arrive({"carried": state["carried"]}))
        loop.repeat({"carried": body(state["index"], state["carried"]), "index": state["index"] + 1})

    after = build_loop({"index": 0, "carried": carried}, ("index", "carried"), step)
    assert after is not None
    return after["carried"]
