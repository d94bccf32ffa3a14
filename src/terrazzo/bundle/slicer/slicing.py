"""Assembles a bundle's Python from the project's and Terrazzo's own, so that checks are written once.

`host` and what it imports are copied whole. Every other module gives a *slice*: the top-level definitions
that the bundle's exports reach, and the project's statements that register something with those. Kernels and
programs become dispatchers of prebuilt variants. Traced code and bodies of `if can_compile():` are left out.
"""

from __future__ import annotations

import ast
import copy
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from terrazzo.bundle.slicer.registrations import (
    Registration,
    Subject,
    is_operator,
    subjects_of_chain,
    subjects_of_value,
)
from terrazzo.bundle.slicer.statements import Import, Statements, attribute_chains, global_names
from terrazzo.diagnostics import warn_once
from terrazzo.lang.frontend.functions import Function
from terrazzo.lang.ops.views import Tensor
from terrazzo.runtime.jit.entry_points import JitFunction
from terrazzo.runtime.tables import Table
from terrazzo.runtime.tuning import TunedKernel, TunedProgram

PREBUILT = "terrazzo.bundle.prebuilt"
_ROOT = Path(__file__).parents[2]
_PRESENT = {*sys.stdlib_module_names, "torch"}
# Copied whole, below `terrazzo`. A bundle's library is built already, so it needs no compiler and no cache.
_COPIED = ("host", "formats", "diagnostics", "interrupts", "bundle.prebuilt")
_NOT_COPIED = ("host.build", "host.cache")
_HEADING = "# Written by `terrazzo build`, from {}.\nfrom __future__ import annotations\n"
_our_statements = cache(Statements)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "terrazzo"


@cache
def _copied_files() -> dict[str, Path]:
    """The source file of each module that is copied whole."""
    found = {}
    for name in _COPIED:
        path = _ROOT.joinpath(*name.split("."))
        for file in sorted(path.glob("*.py")) or [path.with_suffix(".py")]:
            module = ".".join(file.relative_to(_ROOT).with_suffix("").parts).removesuffix(".__init__")
            if module not in _NOT_COPIED:
                found[f"terrazzo.{module}"] = file
    return found


def _copies() -> Iterator[tuple[str, str]]:
    """The path and text of each copy. Only its imports change: a bundle's package can have any name."""
    for file in _copied_files().values():
        path = file.relative_to(_ROOT)
        text = re.sub(r"(?m)^( *from )terrazzo\.", r"\1" + "." * len(path.parts), file.read_text("utf-8"))
        yield path.as_posix(), text


def slice_name(module: str) -> str:
    """The module's name in the bundle's package `_python`."""
    if module in _copied_files():
        return module.removeprefix("terrazzo.")
    return ("" if _is_ours(module) else "project__") + module.replace(".", "__")


@dataclass
class _Slice:
    statements: Statements
    # Text by its place among the module's statements, and then by name.
    parts: dict[tuple[int, str], str] = field(default_factory=dict)


class Slicer:
    """Collects the slices. `is_project` tells the user's modules, and `kernel_name` names an entry point."""

    def __init__(self, is_project: Callable[[str], bool], kernel_name: Callable[[JitFunction], str]) -> None:
        self._is_project, self._kernel_name = is_project, kernel_name
        self._slices: dict[str, _Slice] = {}
        self._taken: set[tuple[str, str]] = set()
        self._trail: list[tuple[str, str]] = []
        self._subjects: set[Subject] = set()
        self.programs: dict[str, JitFunction] = {}
        # The modules that have to be imported for their registrations, though nothing may name them.
        self.registering: set[str] = set()

    def files(self) -> dict[str, bytes]:
        # Python runs a package before its modules, and circular imports depend on that.
        packages = [module for module in sorted(self._slices) if hasattr(sys.modules[module], "__path__")]
        texts = {"__init__.py": "".join(f"from . import {slice_name(each)}\n" for each in packages)}
        texts |= {"bundle/__init__.py": "", **dict(_copies())}
        for module, each in sorted(self._slices.items()):
            parts = [text for _, text in sorted(each.parts.items())]
            texts[f"{slice_name(module)}.py"] = "\n".join([_HEADING.format(module), *parts, ""])
        return {name: text.encode() for name, text in texts.items()}

    def modules(self) -> dict[str, str]:
        """The original of each module in `_python`."""
        return {slice_name(module): module for module in (*self._slices, *_copied_files())}

    def take(self, module: str, name: str) -> None:
        """Add a module's global, and all that it needs."""
        if (module, name) not in self._taken and module not in _copied_files():
            self._taken.add((module, name))
            self._trail.append((module, name))
            self._take(self._slice_of(module), module, name)
            self._trail.pop()
            if self._is_project(module):
                self._subjects |= subjects_of_value(vars(sys.modules[module]).get(name))

    def take_registrations(self, modules: Sequence[str]) -> None:
        """Add the statements of these modules that register something with what has been taken."""
        sources = {name: self._slices.get(name) or _Slice(Statements(sys.modules[name])) for name in modules}
        pending = {
            (name, place): Registration(node, sys.modules[name], self._is_project)
            for name, each in sources.items()
            for place, node in enumerate(each.statements.all)
        }
        while due := [where for where, each in pending.items() if each.subjects & self._subjects]:
            for module, place in due:
                self._try_registration(module, place, pending.pop((module, place)))
        for module in sources.keys() & self._slices.keys():
            self._keep_order_of_imports(self._slices[module])

    def _try_registration(self, module: str, place: int, registration: Registration) -> None:
        """Add a registration, or only warn: it may well be for something that the bundle never does."""
        parts = {name: _Slice(each.statements, dict(each.parts)) for name, each in self._slices.items()}
        before = parts, set(self._taken), set(self._subjects), dict(self.programs)
        statements = self._slice_of(module).statements
        node = statements.all[place]
        self._trail = [(module, f"<line {node.lineno}>")]
        if registration.defines_operator:
            raise self._refuse(
                "PyTorch lets `define` run once in a process, but a build imports both the project and "
                "its bundle; make the operator with torch.library.custom_op"
            )
        try:
            self._take_registration(statements, place)
            self.registering.add(module)
        except ValueError as error:
            self._slices, self._taken, self._subjects, self.programs = before
            warn_once("a registration is left out of the bundle: %s", error)
        self._trail = []

    def _take_registration(self, statements: Statements, place: int) -> None:
        module, node = statements.module.__name__, statements.all[place]
        parts, name = self._slices[module].parts, getattr(node, "name", "")
        value = vars(statements.module).get(name)
        if isinstance(node, ast.FunctionDef) and isinstance(value, Function | TunedKernel | TunedProgram):
            # The dispatcher stands for the innermost decorator, and the others are applied to it.
            self.take(module, name)
            outer = [f"({ast.unparse(each)})({name})" for each in reversed(node.decorator_list[:-1])]
            parts[place, f"{name} decorated"] = text = "\n".join(outer)
            self._take_reads(module, text, {})
        else:
            self._take_statement(self._slices[module], node)

    def _keep_order_of_imports(self, target: _Slice) -> None:
        """A module's registrations are made where it was imported, since what follows may need them."""
        for place, node in enumerate(target.statements.all):
            if isinstance(node, Import):
                named = {each.name for each in node.names if isinstance(node, ast.Import)}
                for _, origin, attribute in target.statements.imported(node):
                    named |= {origin, f"{origin}.{attribute}"}
                for module in named & self.registering:
                    target.parts[place, f" {module}"] = f"from . import {slice_name(module)}"

    def _slice_of(self, module: str) -> _Slice:
        if module not in self._slices:
            read = _our_statements if _is_ours(module) else Statements
            self._slices[module] = _Slice(read(importlib.import_module(module)))
        return self._slices[module]

    def _refuse(self, reason: str) -> ValueError:
        steps = {name: f"{module}.{name}" for module, name in self._trail}  # without the imports
        trail = " -> ".join(steps.values())
        return ValueError(f"cannot ship {trail}: {reason}")

    def _take(self, target: _Slice, module: str, name: str) -> None:
        statements = target.statements
        value, nodes = vars(statements.module).get(name), statements.defining.get(name, [])
        imports = [node for node in nodes if isinstance(node, Import)]
        if isinstance(value, TunedKernel | TunedProgram):
            raise self._refuse(
                "@tz.autotune times code where it runs; ship the kernel with the chosen constants"
            )
        if isinstance(value, Function) and not imports:
            target.parts[statements.all.index(nodes[-1]), name] = self._dispatcher_text(module, name, value)
            return
        if value is Tensor and not imports:  # only traced code has such values, but types may name it
            target.parts[-1, name] = f"class {name}: ..."
            return
        if not nodes and isinstance(value, ModuleType):  # a package's submodule
            target.parts[-1, name] = self._import_text(name, value.__name__, None)
        elif not nodes:
            raise self._refuse("no statement of its module defines it; import it by name, not with *")
        for node in imports if imports and isinstance(value, ModuleType | Function) else nodes:
            if isinstance(node, Import):
                target.parts[statements.all.index(node), name] = self._imports_text(statements, node, name)
            else:
                self._take_statement(target, node)

    def _take_statement(self, target: _Slice, node: ast.stmt) -> None:
        key = target.statements.all.index(node), ""
        if key not in target.parts:
            target.parts[key] = ""  # what the statement needs may lead back to it
            target.parts[key] = self._statement_text(target.statements, node)

    def _statement_text(self, statements: Statements, node: ast.stmt) -> str:
        module = statements.module.__name__
        edits = [(each, "pass") for each in (*_traced_methods(statements, node), *_needing_compiler(node))]
        left_out = {inner for each, _ in edits for inner in ast.walk(each)}
        local_modules: dict[str, Any] = {}
        for inner in ast.walk(node):
            if isinstance(inner, Import) and inner not in left_out:
                edits.append((inner, self._imports_text(statements, inner)))
                local_modules |= {each[0]: _imported(*each[1:]) for each in statements.imported(inner)}
        text = statements.text(node, edits)
        self._take_reads(module, text, local_modules)
        if isinstance(node, ast.FunctionDef) and is_operator(vars(statements.module).get(node.name)):
            self._take_reads(module, "\n".join(_annotations(node)), {})  # it evaluates them for its checks
        self._take_reads(module, "\n".join(_dataclass_markers(node)), {})
        return f"\n{text}\n" if isinstance(node, ast.FunctionDef | ast.ClassDef) else text

    def _take_reads(self, module: str, text: str, local_modules: dict[str, Any]) -> None:
        namespace, names = vars(sys.modules[module]), global_names(text)
        if "globals" in names:
            names |= set(self._slices[module].statements.defining)
        values = {
            name: namespace[name] for name in sorted(names) if name in namespace and not _is_dunder(name)
        }
        for name in values:
            self.take(module, name)
        for first, *attributes in attribute_chains(text):
            value = (values | local_modules).get(first)
            if self._is_project(module):
                self._subjects |= subjects_of_chain(value, attributes)
            while isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _PRESENT:
                if not attributes:
                    raise self._refuse(f"it uses the module {first} as a value; name what it needs from it")
                if not hasattr(value, attributes[0]):
                    raise self._refuse(f"{value.__name__} has no {attributes[0]}")
                self.take(value.__name__, attributes[0])
                value = getattr(value, attributes.pop(0))

    def _imports_text(self, statements: Statements, node: Import, only: str | None = None) -> str:
        lines = []
        for alias, (name, origin, attribute) in zip(node.names, statements.imported(node), strict=True):
            if only in (None, name) and origin.partition(".")[0] in _PRESENT and not self._is_project(origin):
                single = copy.copy(node)
                single.names = [alias]
                lines.append(ast.unparse(single))
            elif only in (None, name):
                lines.append(self._import_text(name, origin, attribute))
        return "; ".join(lines)

    def _import_text(self, name: str, origin: str, attribute: str | None) -> str:
        if not (_is_ours(origin) or self._is_project(origin)):
            raise self._refuse(
                f"it needs {origin}, but a bundle has only PyTorch and Python's standard library"
            )
        if isinstance(value := _imported(origin, attribute), ModuleType) and value.__name__ != origin:
            if value.__name__.partition(".")[0] in _PRESENT:
                return f"import {value.__name__} as {name}"
            return self._import_text(name, value.__name__, None)
        if attribute is None and origin in _copied_files():
            package, _, last = slice_name(origin).rpartition(".")
            return f"from .{package} import {last} as {name}"
        if attribute is None:
            self._slice_of(origin)
            return f"from . import {slice_name(origin)} as {name}"
        self.take(origin, attribute)
        return f"from .{slice_name(origin)} import {attribute}{'' if attribute == name else f' as {name}'}"

    def _dispatcher_text(self, module: str, name: str, function: Function) -> str:
        def need(origin: str, attribute: str) -> str:
            text = self._import_text(f"_tz_{attribute}", origin, attribute)
            self._slices[module].parts[-1, f"_tz_{attribute}"] = text
            return f"_tz_{attribute}"

        if not isinstance(function, JitFunction):
            return f"{name} = {need(PREBUILT, 'Traced')}({module!r}, {name!r})"
        if any(each.annotation in (Table, "tz.Table") for each in function.signature.parameters.values()):
            raise self._refuse("a bundle takes no tz.Table; pass a tuple of tensors")
        kernel = self._kernel_name(function)
        if self.programs.setdefault(kernel, function) is not function:
            raise self._refuse(f"another kernel or program is also named {kernel}; rename one of them")
        declared = "".join(f"\n    {tuple(each)}," for each in function.declared)
        flat = function.flat_signature and function.flat_signature.text
        arguments = copy.deepcopy(function.source.tree.args)
        for each in ast.walk(arguments):
            if isinstance(each, ast.arg):
                each.annotation = None
        binder = (
            f"lambda {ast.unparse(arguments)}: ({''.join(f'{each.name}, ' for each in function.parameters)})"
        )
        self._take_reads(module, binder, {})
        dispatcher = need(PREBUILT, function.kind.title())
        return (
            f"\n{name} = {dispatcher}({module!r}, {name!r}, {kernel!r}, [{declared}\n], {flat!r}, {binder})\n"
        )


def _is_dunder(name: str) -> bool:
    """Whether a global is Python's own, as `__name__` is."""
    return name.startswith("__") and name.endswith("__") and name != "__all__"


def _imported(module: str, attribute: str | None) -> Any:
    """The object that an import binds, or None if it is an optional import that is not installed."""
    try:
        found = __import__(module, fromlist=[attribute or "__name__"])
    except ImportError:
        return None
    return found if attribute is None else getattr(found, attribute, None)


def _dataclass_markers(node: ast.stmt) -> Iterator[str]:
    """The annotations that `dataclass` looks up in the class's module, to tell fields from what are none."""
    for each in ast.walk(node):
        if isinstance(each, ast.AnnAssign):
            name = ast.unparse(each.annotation).strip("'").partition("[")[0]
            if name.rpartition(".")[2] in ("ClassVar", "InitVar", "KW_ONLY"):
                yield name


def _annotations(function: ast.FunctionDef) -> Iterator[str]:
    parameters = [each.annotation for each in ast.walk(function.args) if isinstance(each, ast.arg)]
    for each in filter(None, [*parameters, function.returns]):
        yield str(each.value) if isinstance(each, ast.Constant) else ast.unparse(each)


def _needing_compiler(node: ast.stmt) -> Iterator[ast.stmt]:
    """The statements under each `if can_compile():`, or `if can_compile() and ...:`."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.If):
            test = inner.test
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
            if any(ast.unparse(each).rpartition(".")[2] == "can_compile()" for each in terms):
                yield from inner.body


def _traced_methods(statements: Statements, node: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(node, ast.ClassDef):
        members = getattr(vars(statements.module).get(node.name), "__dict__", {})
        for each in node.body:
            if isinstance(each, ast.FunctionDef) and isinstance(members.get(each.name), Function):
                yield each
