"""A module's top-level statements: the names that each defines and reads, and its text, edited."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import symtable
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from types import ModuleType

Import = ast.Import | ast.ImportFrom
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NEVER_RUN = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


class Statements:
    """`all` lists the statements that an import runs, and `defining` those that affect each name."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module
        try:
            source = inspect.getsource(module)
        except OSError:  # an empty file
            source = ""
        self._text = source.encode()
        self._line_starts = [0, *accumulate(map(len, self._text.splitlines(keepends=True)))]
        self.all: list[ast.stmt] = []
        # Terrazzo's lazy packages declare what their `__getattr__` gives as imports under TYPE_CHECKING.
        is_lazy = "__getattr__" in vars(module) and module.__name__.partition(".")[0] == "terrazzo"
        for node in ast.parse(source).body:
            if not (isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_RUN):
                self.all.append(node)
            elif is_lazy:
                self.all += node.body
            elif node.orelse:
                self.all.append(node)
        self.defining: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        for node in self.all:
            for name in dict.fromkeys(_affected_names(node)):
                self.defining[name].append(node)

    def span(self, node: ast.stmt) -> tuple[int, int]:
        """The byte range of a statement, with its decorators."""
        decorators = getattr(node, "decorator_list", ())
        first = decorators[0].lineno if decorators else node.lineno
        assert node.end_lineno is not None and node.end_col_offset is not None
        end = self._line_starts[node.end_lineno - 1] + node.end_col_offset
        return self._line_starts[first - 1] + node.col_offset, end

    def text(self, node: ast.stmt, replacements: Iterable[tuple[ast.stmt, str]] = ()) -> str:
        at, end = self.span(node)
        parts = []
        for (start, stop), text in sorted((self.span(inner), text) for inner, text in replacements):
            if start >= at:  # else it lies in what has been replaced
                parts += [self._text[at:start].decode(), text]
                at = stop
        return "".join([*parts, self._text[at:end].decode()])

    def imported(self, node: Import) -> Iterator[tuple[str, str, str | None]]:
        """Yield each name that an import binds, its module, and its attribute or None for the module."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                yield _bound_name(alias), alias.name if alias.asname else _bound_name(alias), None
            else:
                relative = "." * node.level + (node.module or "")
                origin = importlib.util.resolve_name(relative, self.module.__package__)
                yield _bound_name(alias), origin, alias.name


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _affected_names(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds, or changes as `TABLE[key] = 1` and `TABLE.update()` do."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
        return
    if isinstance(node, ast.alias):
        yield _bound_name(node)
    elif isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        callee = node.value.func
        while isinstance(callee, ast.Attribute | ast.Subscript):
            callee = callee.value
        if isinstance(callee, ast.Name) and isinstance(node.value.func, ast.Attribute):
            yield callee.id
    if not isinstance(node, ast.Lambda):
        for child in node.ifs if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node):
            yield from _affected_names(child)


def global_names(text: str) -> set[str]:
    """The globals that code reads when it runs. Annotations are never evaluated."""
    pending, names = [symtable.symtable(f"from __future__ import annotations\n{text}", "", "exec")], set()
    while pending:
        table = pending.pop()
        if table.get_name() != "__annotate__":
            names |= {
                each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
            }
            pending += table.get_children()
    return names


def attribute_chains(text: str) -> Iterator[list[str]]:
    """`a.b.c` gives [a, b, c], and a plain `a` gives [a]. Annotations are left out."""
    pending: list[ast.AST] = [ast.parse(text)]
    while pending:
        node = pending.pop()
        chain: list[str] = []
        while isinstance(node, ast.Attribute):
            chain.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield [node.id, *chain]
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns"):
                children = value if isinstance(value, list) else [value]
                pending += [each for each in children if isinstance(each, ast.AST)]
