"""Evaluates expressions."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, ItemsView, Iterator, Sequence, ValuesView
from types import FunctionType
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.lang import triton_names
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import UNASSIGNED, Diverged, State, branch
from terrazzo.lang.core.merging import Unusable, is_run_time
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.builtins import check_keys, elements, resolve_call
from terrazzo.lang.frontend.limits import check_constant, check_format_spec, check_operation, check_range
from terrazzo.lang.frontend.source import Source, captured
from terrazzo.lang.ops.indices import Span
from terrazzo.lang.ops.messages import Field, Message, parts_of, scalar_truth
from terrazzo.lang.ops.tables import pick
from terrazzo.layout import Layout, SwizzledLayout

_BINARY: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_UNARY: dict[type[ast.AST], Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
_REMEDIES: dict[type[ast.AST], str] = {
    ast.Lambda: "define a @tz.function instead",
    ast.FunctionDef: "define it outside, as a @tz.function",
    ast.NamedExpr: "assign in a statement of its own",
    ast.GeneratorExp: "write a list comprehension",
    ast.Set: "write a tuple",
    ast.SetComp: "write a list comprehension",
    ast.DictComp: "write a list comprehension",
    ast.Import: "import outside the kernel",
    ast.ImportFrom: "import outside the kernel",
    ast.Global: "pass the value as an argument, and write results to a tensor",
    ast.Nonlocal: "pass the value as an argument, and write results to a tensor",
    ast.Try: "test for the condition with `if`",
    ast.Match: "use if and elif",
}
# These built-ins use up a generator at once and in full, so evaluating it first changes nothing.
_CONSUMERS = (sum, tuple, list, min, max)
# The syntax that can build a larger constant out of smaller ones, apart from the binary operators.
_BUILDERS = (ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.JoinedStr, ast.Call)


def _negation(condition: Any) -> Any:
    return condition ^ True


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, Layout) and isinstance(b, Layout):
        return _equal((a.shape, a.stride), (b.shape, b.stride))
    if isinstance(a, SwizzledLayout) and isinstance(b, SwizzledLayout):
        return _equal((a.swizzle, a.layout), (b.swizzle, b.layout))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and is_run_time((a, b)):
        if isinstance(a, tuple) != isinstance(b, tuple) or len(a) != len(b):
            return False
        result = True
        for pair in zip(a, b, strict=True):
            result = result & scalar_truth(_equal(*pair))
        return result
    for value, other in ((a, b), (b, a)):
        if isinstance(value, Value) and isinstance(other, str | None if value.shape else str | tuple | None):
            return False
    return a == b


def _contains(container: Any, item: Any) -> Any:
    if not is_run_time((container, item)):
        if not isinstance(item, int):  # a range compares anything else with each of its elements
            check_range(container)
        return item in container
    if not isinstance(container, tuple | list):
        raise CompileError(
            f"`in` takes a run-time value only with a tuple or a list, not {describe(container)}"
        )
    result = False
    for each in container:
        result = result | scalar_truth(_equal(item, each))
    return result


def _identical(a: Any, b: Any) -> bool:
    if a is not None and b is not None and is_run_time((a, b)):
        raise CompileError("`is` compares run-time values only with None; use ==")
    return a is b


class Expressions:
    """Evaluates the expressions of one traced call. The subclass `Statements` executes its statements."""

    def __init__(self, function: FunctionType, source: Source, arguments: State) -> None:
        self.function = function
        self.source = source
        self.variables = arguments
        self.caller = current().location

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        builder = current()
        outer = builder.location
        if outer is None or outer.line != node.lineno or outer.caller is not self.caller:
            builder.location = self.source.location(node.lineno, self.caller)
        try:
            handler = getattr(self, f"visit_{type(node).__name__}", None)
            if handler is None:
                remedy = _REMEDIES.get(type(node), "do this outside the kernel")
                raise CompileError(f"a kernel cannot hold this {type(node).__name__} syntax; {remedy}")
            value = captured(handler(node))
            return check_constant(value) if isinstance(node, _BUILDERS) else value
        except CompileError as error:
            error.location = error.location or builder.location
            raise
        except Diverged:
            raise
        except RecursionError:
            raise CompileError(
                "the kernel nests too deeply; split it into statements", builder.location
            ) from None
        except Exception as error:
            advice = triton_names.for_call(error) if isinstance(error, TypeError) else ""
            raise CompileError(f"{type(error).__name__}: {error}{advice}", builder.location) from error
        finally:
            builder.location = outer

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        name, code = node.id, self.function.__code__
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unusable):
                raise CompileError(f"{name} {value.reason}")
            return value
        if name in code.co_varnames or name in code.co_cellvars:
            raise CompileError(f"{name} {UNASSIGNED.reason}")
        if name in code.co_freevars:
            return (self.function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
        for namespace in (self.function.__globals__, vars(builtins)):
            if name in namespace:
                return namespace[name]
        raise CompileError(f"{name} is not defined")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        try:
            return getattr(owner, node.attr)
        except AttributeError:
            if isinstance(owner, Value | Span | DType) and (advice := triton_names.for_method(node.attr)):
                raise CompileError(f"{describe(owner)} has no attribute {node.attr!r}{advice}") from None
            raise

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        container, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(container, dict):
            check_keys(index)
        if isinstance(container, tuple | list) and isinstance(index, Value):
            return pick(container, index)
        return container[index]

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(each and self.visit(each) for each in (node.lower, node.upper, node.step)))

    def sequence(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += elements(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]
        return items

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.sequence(node.elts))

    def visit_List(self, node: ast.List) -> list[Any]:
        return self.sequence(node.elts)

    def visit_Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result.update(self.visit(value) if key is None else {self.visit(key): self.visit(value)})
        check_keys(*result)
        return result

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        outer, self.variables = self.variables, dict(self.variables)
        try:
            return [self.visit(node.elt) for _ in self._bindings(node.generators)]
        finally:
            self.variables = outer

    def _bindings(self, generators: list[ast.comprehension]) -> Iterator[None]:
        if not generators:
            yield
            return
        for item in elements(self.visit(generators[0].iter)):
            current().count_step()
            self.assign(generators[0].target, item)
            if all(self.visit(test) for test in generators[0].ifs):
                yield from self._bindings(generators[1:])

    def binary(self, op: ast.operator, left: Any, right: Any) -> Any:
        check_operation(_BINARY[type(op)], left, right)
        if isinstance(left, str) and is_run_time(right):
            raise CompileError("a run-time value can be formatted only by an f-string")
        return check_constant(_BINARY[type(op)](left, right))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.binary(node.op, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return _negation(self.condition(node.operand))
        return _UNARY[type(node.op)](self.visit(node.operand))

    def condition(self, node: ast.expr) -> Any:
        """The truth of an expression. The operands of its `and` and `or` need not share a type."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self.condition)
        return scalar_truth(self.visit(node))

    def _short_circuit(
        self, op: ast.boolop, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Any]
    ) -> Any:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        arms = (lambda: self._short_circuit(op, nodes[1:], evaluate), lambda: first)
        return branch(scalar_truth(first), *(arms if isinstance(op, ast.And) else arms[::-1]))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return branch(
            self.condition(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )

    def visit_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, position: int) -> Any:
            right = self.visit(node.comparators[position])
            holds = self._compare(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return holds
            return branch(scalar_truth(holds), lambda: chain(right, position + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Eq | ast.NotEq):
            holds = _equal(left, right)
        elif isinstance(op, ast.Is | ast.IsNot):
            holds = _identical(left, right)
        elif isinstance(op, ast.In | ast.NotIn):
            holds = _contains(right, left)
        else:
            return _BINARY[type(op)](left, right)
        return _negation(holds) if isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn) else holds

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str | Message:
        parts = [part for each in node.values for part in parts_of(self.visit(each))]
        return (
            Message(tuple(parts))
            if any(isinstance(part, Field) for part in parts)
            else "".join(map(str, parts))
        )

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Message:
        value = self.visit(node.value)
        spec = "" if node.format_spec is None else format(self.visit(node.format_spec))
        check_format_spec(spec)
        return Message(tuple(parts_of(value, spec, "" if node.conversion < 0 else chr(node.conversion))))

    def visit_Call(self, node: ast.Call) -> Any:
        callee = self.visit(node.func)
        if (
            any(callee is each for each in _CONSUMERS)
            and node.args
            and isinstance(node.args[0], ast.GeneratorExp)
        ):
            arguments = [check_constant(self.visit_ListComp(node.args[0])), *self.sequence(node.args[1:])]
        else:
            arguments = self.sequence(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keywords = dict(**keywords, **(value if keyword.arg is None else {keyword.arg: value}))
        # zip and its like hide what they hold, so they are opened here.
        arguments = [elements(each) if isinstance(each, Iterator) else each for each in arguments]
        result = self.call(callee, arguments, keywords)
        # A dict's view would hide its run-time values when paths merge.
        return tuple(result) if isinstance(result, ValuesView | ItemsView) else result

    def call(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        return resolve_call(callee, arguments, keywords)(*arguments, **keywords)
