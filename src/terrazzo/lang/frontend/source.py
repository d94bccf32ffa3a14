"""What a traced function is made of: its source text, and the Python objects that it may capture."""

import ast
import linecache
from enum import Enum
from functools import cache, cached_property, lru_cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from terrazzo.ir.nodes import Location
from terrazzo.lang.errors import CompileError


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, ast.FunctionDef]:
    """The functions of a file, by the line at which Python says that they start."""
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    return {min([node.lineno, *(each.lineno for each in node.decorator_list)]): node for node in nodes}


class Source:
    """A function's source, read at definition, so that a later edit to its file cannot change its meaning."""

    def __init__(self, function: FunctionType) -> None:
        self.code = function.__code__
        self.file = self.code.co_filename
        linecache.checkcache(self.file)
        self.lines = linecache.getlines(self.file, function.__globals__)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        name = self.code.co_name
        if not self.lines:
            raise CompileError(
                f"the source of {name} cannot be found; define it in a file or a notebook cell"
            )
        try:
            node = _definitions("".join(self.lines)).get(self.code.co_firstlineno)
        except SyntaxError:
            node = None
        if node is None or node.name != name:
            raise CompileError(f"{name} is not a plain `def` at {self.file}:{self.code.co_firstlineno}")
        return node

    @cached_property
    def declarations(self) -> list[ast.expr | ast.stmt]:
        """The `yield`, `global` and `nonlocal` nodes, which affect the function even if they never run."""
        kinds = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
        return [node for node in ast.walk(self.tree) if isinstance(node, kinds)]

    @cached_property
    def names_read(self) -> tuple[list[str], set[str]]:
        """The globals and attributes that the text names. The text is what is traced, not the bytecode."""
        try:
            statements = self.tree.body
        except CompileError:  # an error only if it is called
            return [], set()
        code, names, attributes = self.code, set(), set()
        local = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        pending: list[tuple[ast.AST, frozenset[str]]] = [(statement, local) for statement in statements]
        while pending:
            node, bound = pending.pop()
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in bound:
                names.add(node.id)
            elif isinstance(node, ast.Attribute):
                attributes.add(node.attr)
            elif isinstance(node, ast.ListComp | ast.GeneratorExp):
                pending.append((node.generators[0].iter, bound))
                targets = (each for generator in node.generators for each in ast.walk(generator.target))
                bound |= {each.id for each in targets if isinstance(each, ast.Name)}
            pending += [(child, bound) for child in ast.iter_child_nodes(node)]
        return sorted(names), attributes

    def location(self, line: int, caller: Location | None) -> Location:
        return Location(self.file, line, self.lines[line - 1].strip(), caller)


_TRANSPARENT = (int, float, str, bytes, tuple, list, dict, range, frozenset, type, Enum)
_OPERATORS = ("len", "getitem", "iter", "contains", "bool", "index", "float", "add", "mul", "lt")


def is_ours(value: object) -> bool:
    module = getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "terrazzo"


@cache
def hides_state(kind: type) -> bool:
    """Whether a change to an object of this type could go unseen, so that a kernel may not capture one.

    A kernel is compiled again when something that it read has changed. That can be seen for plain containers
    and for attributes, but not for state that an object hides behind its own operators.
    """
    if issubclass(kind, _TRANSPARENT) or is_ours(kind) or kind.__module__ == "builtins":
        return kind in (set, bytearray, memoryview)
    if kind is SimpleNamespace:
        return False
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in map("__{}__".format, _OPERATORS))


def captured(value: Any) -> Any:
    """The value as a kernel sees it. NumPy's scalars become Python's."""
    if isinstance(value, np.generic):
        return value.item()
    kind: type = type(value)
    if hides_state(kind):
        raise CompileError(
            f"a kernel cannot capture a {kind.__name__}, since a change to it would go unseen; "
            "pass it as an argument, or make it a tuple"
        )
    return value
