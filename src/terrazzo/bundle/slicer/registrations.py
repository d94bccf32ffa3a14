"""Find the top-level statements that register something by side effect, and what each registers it with.

Nothing reads the name that `@op.register_fake` binds, so following names alone would leave it out.
A registration is shipped when its *subject* is: an object, by its id, or a PyTorch operator, by its name.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from terrazzo.host.operator import declarations
from terrazzo.lang.frontend.functions import Function
from terrazzo.lang.frontend.source import is_ours

Subject = int | str
# The subject of code that picks operators from `torch.ops` as it runs.
ANY_OPERATOR = "*"

# Methods that change the object they are called on.
_MUTATOR = re.compile(r"(add|append|extend|insert|update|set|define|impl|.*register).*")
# Functions of PyTorch and of the standard library that change an argument, or how it is treated.
_REGISTRAR = re.compile(r"setattr|setitem|.*register.*|add_safe_globals|(dis)?allow_in_graph|update_wrapper")
# In "ns::name", "name(Tensor x) -> Tensor" or "name.overload".
_OPERATOR_NAME = re.compile(r"(?:\w*::)?(\w*)")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_operator(value: Any) -> bool:
    """Whether `value` is a function that `tz.operator` made."""
    return isinstance(value, FunctionType) and value in declarations


def _custom_op_names(value: Any) -> set[Subject]:
    """The operator's name, if `value` is a result of `torch.library.custom_op`."""
    from torch.library import CustomOpDef  # type: ignore[attr-defined]

    return {value._name} if isinstance(value, CustomOpDef) else set()


def subjects_of_value(value: Any) -> set[Subject]:
    """The subjects that a bundle has once it has this global."""
    return set() if value is None or isinstance(value, ModuleType) else {id(value), *_custom_op_names(value)}


def subjects_of_chain(first: Any, attributes: list[str]) -> set[Subject]:
    """The operator that a chain such as `torch.ops.ns.name` calls, given the value of its first name."""
    import torch

    if first is torch and attributes[:1] == ["ops"]:
        first, attributes = torch.ops, attributes[1:]
    return {(attributes[1:] or [ANY_OPERATOR])[0]} if first is torch.ops else set()


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with the statement: of a function, only its decorators."""
    yield node
    is_function = isinstance(node, _FUNCTIONS)
    for child in getattr(node, "decorator_list", ()) if is_function else ast.iter_child_nodes(node):
        yield from _evaluated(child)


def _value(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    """The global that an expression such as `module.TABLE[key].add` starts from, or None."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id)
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return None
    owner = _value(node.value, namespace)
    if isinstance(owner, ModuleType) and isinstance(node, ast.Attribute):
        return getattr(owner, node.attr, None)
    return owner


def _called(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, list[ast.expr], bool]]:
    """Each call's and decorator's callee, its arguments, and whether it is a decorator."""
    for node in nodes:
        if isinstance(node, ast.Call):
            yield node.func, [*node.args, *(each.value for each in node.keywords)], False
        for each in getattr(node, "decorator_list", ()):
            yield each.func if isinstance(each, ast.Call) else each, [], True


def _mutated(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """The expressions whose objects these nodes change in place."""
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node.value
        elif isinstance(node, ast.Global):
            yield from (ast.Name(name) for name in node.names)
    for callee, arguments, is_decorator in _called(nodes):
        if isinstance(callee, ast.Attribute) and (is_decorator or _MUTATOR.fullmatch(callee.attr)):
            yield callee.value
        if _REGISTRAR.fullmatch(ast.unparse(callee).rpartition(".")[2]):
            yield from arguments[:1]


class Registration:
    """What a top-level statement registers. A statement with no `subjects` has no effect that is known."""

    def __init__(self, node: ast.stmt, module: ModuleType, is_project: Callable[[str], bool]) -> None:
        self.subjects: set[Subject] = set()
        # Whether it calls `define`, which PyTorch allows only once in a process for each operator.
        self.defines_operator = False
        self._is_project = is_project
        self._followed: set[FunctionType] = set()
        self._runs_kernels = False
        nodes, namespace = list(_evaluated(node)), vars(module)
        self._read(nodes, namespace)
        for each in nodes:
            if isinstance(each, ast.ClassDef) and inspect.isclass(kind := namespace.get(each.name)):
                self._read_class(kind)
            elif isinstance(each, ast.FunctionDef) and each.decorator_list:
                self.subjects |= _custom_op_names(namespace.get(each.name))
        if self._runs_kernels:  # a demonstration or a warm-up, which cannot run when a bundle is imported
            self.subjects.clear()

    def _read(self, nodes: list[ast.AST], namespace: Mapping[str, Any]) -> None:
        for each in _mutated(nodes):
            for part in each.elts if isinstance(each, ast.List | ast.Tuple) else [each]:
                self._add(_value(part, namespace))
        for callee, arguments, is_decorator in _called(nodes):
            value = _value(callee, namespace)
            home = str(getattr(value, "__module__", ""))
            if (
                (isinstance(value, Function) and not is_decorator)
                or is_operator(value)
                or home.startswith("terrazzo.ops")
            ):
                self._runs_kernels = True
            elif home in ("torch.library", "torch._library.custom_ops"):
                self.defines_operator |= ast.unparse(callee).rpartition(".")[2] == "define"
                self.subjects |= _operator_names(nodes, namespace)
            elif self._follow(value):
                for argument in arguments:
                    self._add(_value(argument, namespace))

    def _read_class(self, kind: type) -> None:
        """A base's `__init_subclass__`, or a metaclass, may keep a table of classes."""
        for base in kind.__mro__[1:]:
            hooks = [vars(base).get("__init_subclass__")]
            hooks += [vars(type(base)).get(name) for name in ("__new__", "__init__")]
            for hook in hooks:
                if self._follow(getattr(hook, "__func__", hook)):
                    self._add(base)

    def _follow(self, function: Any) -> bool:
        """Read a function of the project. Returns whether it changes one of its own arguments."""
        if not isinstance(function, FunctionType) or function in self._followed:
            return False
        if not self._is_project(function.__globals__["__name__"]) or function.__name__ == "<lambda>":
            return False
        self._followed.add(function)
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        except (OSError, SyntaxError):  # generated, as a dataclass's methods are
            return False
        nodes = list(ast.walk(tree))
        parameters = {each.arg: each for each in nodes if isinstance(each, ast.arg)}
        self._read(
            nodes, {name: each for name, each in function.__globals__.items() if name not in parameters}
        )
        return any(_value(each, parameters) for each in _mutated(nodes))

    def _add(self, value: Any) -> None:
        if not is_ours(value) or isinstance(value, Function):
            self.subjects |= subjects_of_value(value)


def _operator_names(nodes: list[ast.AST], namespace: Mapping[str, Any]) -> set[Subject]:
    """Every name that a use of `torch.library` may mean, from its strings and its attributes."""
    names: set[Subject] = {ANY_OPERATOR}
    for node in nodes:
        value = node.value if isinstance(node, ast.Constant) else _value(node, namespace)
        if isinstance(value, str):
            names.update(_OPERATOR_NAME.findall(value)[:1])
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        names |= _custom_op_names(value)
    return names
