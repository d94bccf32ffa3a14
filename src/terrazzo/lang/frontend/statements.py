"""Executes statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int64, uint64
from terrazzo.host.abi import ERRORS
from terrazzo.interrupts import assigned as setting
from terrazzo.lang.core.arithmetic import if_proven, proves_ranges, where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import Diverged, Loop, State, build_loop, finish_value, open_control, unless
from terrazzo.lang.core.merging import nodes
from terrazzo.lang.core.promotion import cast, is_constant
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.builtins import Range, elements
from terrazzo.lang.frontend.expressions import Expressions
from terrazzo.lang.frontend.limits import charge
from terrazzo.lang.frontend.probes import RESULT, Prober, probes
from terrazzo.lang.frontend.source import Source, is_ours
from terrazzo.lang.ops.messages import raise_error
from terrazzo.lang.ops.views import Tensor

MAX_CALL_DEPTH = 32


class _Jumps(NamedTuple):
    on_break: Callable[[State], None]
    on_continue: Callable[[State], None]


def trace_call(function: FunctionType, source: Source, arguments: State) -> Any:
    """Inlines a call, and gives what it returns."""
    builder = current()
    if builder.call_depth == MAX_CALL_DEPTH:
        raise CompileError(
            f"calls nest more than {MAX_CALL_DEPTH} deep; recursion has to end at compile time"
        )
    builder.call_depth += 1
    try:
        kind = Statements if probes.get() is None or is_ours(function) else ProbedStatements
        return kind(function, source, arguments).run()
    finally:
        builder.call_depth -= 1


def _assigned_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Store) else []
    if isinstance(node, ast.comprehension):  # its variables are its own
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)]


def _storable(value: Any) -> Any:
    """Refuses to store an iterator, which tracing would use up once, however often its reader runs."""
    charge(value)
    if any(issubclass(kind, Iterator) for kind in set(map(type, nodes(value)))):
        raise CompileError("an iterator cannot be kept or returned; wrap it in tuple()")
    return value


def _trip_count(start: Any, stop: Any, step: Any) -> Any:
    """The trip count of `range(start, stop, step)`, computed unsigned so that no bounds overflow it."""
    if all(map(is_constant, (start, stop, step))):
        return len(range(start, stop, step))
    rising = step > 0
    low, high = (start, stop) if rising is True else (where(rising, start, stop), where(rising, stop, start))
    stride = abs(step) if is_constant(step) else cast(abs(step), uint64)
    return where(low < high, cast((cast(high - low, uint64) - 1) // stride + 1, int64), 0)


def _can_step_plainly(steps: range | Range) -> Any:
    """Whether `index < stop` and `index += step` run a range with no overflow, if that can be shown."""
    if is_constant(steps.step) and steps.step == 1:
        return True
    return proves_ranges() and (steps.step > 0) & (steps.step <= 1 << 61) & (steps.stop <= 1 << 61)


class Statements(Expressions):
    def run(self) -> Any:
        for node in self.source.declarations:
            self.visit(node)  # refuses it
        self.loops: list[_Jumps] = []
        self.returns = open_control("scope", {})
        with current().inside(self.returns.op.blocks[0]):
            self.execute(self.source.tree.body)
            self.leave(None)
        return finish_value(self.returns, f"what {self.function.__name__} returns")

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if current().block.is_terminated:
                return
            with suppress(Diverged):
                self.visit(statement)

    def leave(self, result: Any) -> None:
        self.returns.arrive({"": _storable(result)})

    def _resume(self, state: State | None) -> None:
        if state is not None:
            self.variables = state

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = _storable(value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, list(elements(value)))
        else:
            tensor, index = self._place(target)
            tensor[index] = value

    def _unpack(self, targets: list[ast.expr], items: list[Any]) -> None:
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = position + len(items) - len(targets) + 1
                items[position:end] = [items[position:end]]
        if len(items) != len(targets):
            raise CompileError(f"cannot unpack {len(items)} values into {len(targets)}")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _place(self, target: ast.expr) -> tuple[Tensor, Any]:
        if not isinstance(target, ast.Subscript):
            raise CompileError("a kernel cannot set an attribute; use a variable, or write to a tensor")
        container = self.visit(target.value)
        if not isinstance(container, Tensor):
            raise CompileError(
                f"{describe(container)} does not change in a kernel; build a new one, or use tz.private"
            )
        return container, self.visit(target.slice)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            old = self.visit(node.target)
            if isinstance(old, list | dict):
                raise CompileError("lists and dicts do not change in a kernel; write `a = a + b`")
            self.assign(node.target, self.binary(node.op, old, self.visit(node.value)))
        else:
            tensor, index = self._place(node.target)
            tensor[index] = self.binary(node.op, tensor[index], self.visit(node.value))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Return(self, node: ast.Return) -> None:
        self.leave(None if node.value is None else self.visit(node.value))

    def visit_Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            raise_error(AssertionError, "assertion failed" if node.msg is None else self.visit(node.msg))

        unless(self.condition(node.test), fail)

    def visit_Raise(self, node: ast.Raise) -> None:
        call = node.exc if isinstance(node.exc, ast.Call) else None
        error = node.exc and self.visit(call.func if call else node.exc)
        if (
            not any(error is each for each in ERRORS)
            or node.cause
            or (call and (call.keywords or call.args[1:]))
        ):
            names = ", ".join(each.__name__ for each in ERRORS)
            raise CompileError(f"a kernel can raise only {names}, with at most a message")
        raise_error(error, self.visit(call.args[0]) if call and call.args else "")  # type: ignore[arg-type]

    def visit_If(self, node: ast.If) -> None:
        self._choose(
            self.condition(node.test), lambda: self.execute(node.body), lambda: self.execute(node.orelse)
        )

    def _choose(self, condition: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if not isinstance(condition, Value):
            then() if condition else otherwise()
            return
        join = open_control("if", self.variables, condition)
        for block, trace in zip(join.op.blocks, (then, otherwise), strict=True):
            self.variables = dict(join.entry)
            with current().inside(block):
                trace()
                join.arrive(self.variables)
        self._resume(join.finish())

    def visit_Break(self, node: ast.Break) -> None:
        self.loops[-1].on_break(self.variables)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.loops[-1].on_continue(self.variables)

    def _iterate(self, body: list[ast.stmt], jumps: _Jumps) -> None:
        self.loops.append(jumps)
        self.execute(body)
        self.loops.pop()
        jumps.on_continue(self.variables)

    def _loop(
        self, node: ast.While | ast.For, goes_on: Callable[[], Any], start: Callable[[], None], *hidden: str
    ) -> None:
        def finish(loop: Loop) -> None:
            self.execute(node.orelse)
            loop.exit.arrive(self.variables)

        def body(state: State, loop: Loop) -> None:
            self.variables = state
            with suppress(Diverged):
                self._choose(goes_on(), lambda: None, lambda: finish(loop))
            if not current().block.is_terminated:
                start()
                self._iterate(node.body, _Jumps(loop.exit.arrive, loop.repeat))

        in_body = [node.target, *node.body] if isinstance(node, ast.For) else node.body
        assigned = dict.fromkeys([*hidden, *(name for each in in_body for name in _assigned_names(each))])
        self._resume(build_loop(self.variables, assigned, body))

    def visit_While(self, node: ast.While) -> None:
        self._loop(node, lambda: self.condition(node.test), lambda: None)

    def visit_For(self, node: ast.For) -> None:
        steps = self.visit(node.iter)
        if not isinstance(steps, range | Range):
            self._unroll(node, elements(steps))
            return
        is_plain = _can_step_plainly(steps)
        trips = None if is_plain is True else _trip_count(steps.start, steps.stop, steps.step)
        # Names that Python cannot spell. A loop needs only one of the two, and the other is dead code.
        index, count = (f"#{what}{node.lineno}:{node.col_offset}" for what in ("index", "count"))

        def start() -> None:
            at, done = self.variables[index], self.variables[count]
            self.variables |= {index: at + steps.step, count: done + 1}
            self.assign(node.target, if_proven(is_plain, lambda: at, lambda: steps.start + done * steps.step))

        def goes_on() -> Any:  # a trip count may be past the largest int64
            at, done = self.variables[index], self.variables[count]
            return if_proven(is_plain, lambda: at < steps.stop, lambda: done != trips)

        self.variables |= {index: steps.start, count: 0}
        self._loop(node, goes_on, start, index, count)
        for name in (index, count):
            self.variables.pop(name, None)

    @contextmanager
    def _scope(self) -> Iterator[Callable[[State], None]]:
        """Opens an IR scope, and yields the function that jumps to its end."""
        join = open_control("scope", self.variables)
        with current().inside(join.op.blocks[0]):
            yield join.arrive
            join.arrive(self.variables)
        self._resume(join.finish())

    def _unroll(self, node: ast.For, items: Sequence[Any]) -> None:
        with self._scope() as on_break:
            for item in items:
                if not current().block.is_terminated:
                    with suppress(Diverged):
                        self.assign(node.target, item)
                if current().block.is_terminated:
                    break
                with self._scope() as on_continue:
                    self._iterate(node.body, _Jumps(on_break, on_continue))
            self.execute(node.orelse)


class ProbedStatements(Statements):
    """The statements of a debug build, with a probe wherever Python would tell a debugger of a line."""

    def run(self) -> Any:
        self.prober = Prober(self.function, self.source)
        return super().run()

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not is_docstring:
            self.prober.probe("line", self.variables, node.lineno)
        return super().visit(node)

    def leave(self, result: Any) -> None:
        self.prober.probe("return", {**self.variables, RESULT: result})
        super().leave(result)

    def _iterate(self, body: list[ast.stmt], jumps: _Jumps) -> None:
        header = current().location
        assert header is not None

        def on_continue(state: State) -> None:
            self.prober.probe("line", state, header.line)
            jumps.on_continue(state)

        super()._iterate(body, jumps._replace(on_continue=on_continue))

    def call(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if callee is breakpoint and not (arguments or keywords):
            return self.prober.probe("breakpoint", self.variables)
        # The language may call back, as a scan does, into code that has to stay free of effects.
        is_stepped = getattr(callee, "traceable", False) is True and not is_ours(
            getattr(callee, "python", None)
        )
        with setting(probes, probes.get() if is_stepped else None):
            return super().call(callee, arguments, keywords)
