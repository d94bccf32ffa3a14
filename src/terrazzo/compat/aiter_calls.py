"""Counts how many of a program's calls of AITER import and bind on `terrazzo.compat.aiter`.

`python -m terrazzo.compat.aiter_calls WHEEL...` parses each wheel's Python, and runs none of it.
"""

import argparse
import ast
import inspect
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from terrazzo.compat import aiter
from terrazzo.diagnostics import printable

# The pieces from which engines build GPU kernels of their own, in FlyDSL and in Triton.
_KERNEL_PARTS = ("aiter.ops.flydsl.kernels.", "aiter.ops.triton._triton_kernels.")
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_MISSING = object()

SERVED, QUERY = "computes or converts", "only asks for tuning or a plan, and gets an empty one"
REFUSED, UNBOUND = "binds, but passes a literal that is refused", "imports, but does not bind"
BLOCKED, ABSENT = "is imported beside a name that is missing", "is missing"
KERNEL_PART = "left out: builds the caller's own GPU kernel"


class Binding(NamedTuple):
    """What an import binds a name to, and all that its statement imports."""

    path: str
    statement: tuple[str, ...]


class Call(NamedTuple):
    place: str
    path: str
    verdict: str
    is_starred: bool


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope, with the scopes in it but not their contents."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _in_scope(node)


def _imports(node: ast.AST) -> dict[str, Binding]:
    if isinstance(node, ast.Import):
        named = {
            each.asname or "aiter": each for each in node.names if each.name.partition(".")[0] == "aiter"
        }
        return {
            name: Binding(each.name if each.asname else name, (each.name,)) for name, each in named.items()
        }
    if isinstance(node, ast.ImportFrom) and not node.level and str(node.module).partition(".")[0] == "aiter":
        paths = {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        return {name: Binding(path, (*paths.values(),)) for name, path in paths.items()}
    return {}


def _imported_anywhere(tree: ast.Module) -> dict[str, list[Binding]]:
    """The names that any scope imports, as a lazy loader does, unless the module defines them itself."""
    defined = {getattr(node, "name", "") for node in _in_scope(tree) if isinstance(node, _SCOPES)}
    imported = [pair for node in ast.walk(tree) for pair in _imports(node).items()]
    return {name: [binding] for name, binding in imported if name not in defined}


def _shadowed(tree: ast.Module) -> Iterator[ast.AST]:
    """The uses of names that follow, in the same inner block, an import of them from another library."""
    for parent in ast.walk(tree):
        block, foreign = getattr(parent, "body", None), set[str]()
        for statement in block if isinstance(block, list) and parent is not tree else ():
            if isinstance(statement, ast.ImportFrom):
                foreign = (foreign | {each.asname or each.name for each in statement.names}) - {
                    *_imports(statement)
                }
            elif foreign:
                yield from (each for each in ast.walk(statement) if getattr(each, "id", None) in foreign)


def _calls(scope: ast.AST, outer: dict[str, list[Binding]]) -> Iterator[tuple[ast.Call, list[Binding]]]:
    """Each call of a name from AITER, with the imports of it in the nearest scope that has any."""
    nodes, own = list(_in_scope(scope)), dict[str, list[Binding]]()
    for node in nodes:
        for name, binding in _imports(node).items():
            own.setdefault(name, []).append(binding)
    parameters = {each.arg for each in nodes if isinstance(each, ast.arg)}
    visible = {name: each for name, each in outer.items() if name not in parameters} | own
    for node in nodes:
        if isinstance(node, _SCOPES):
            yield from _calls(node, visible)
        elif isinstance(node, ast.Call):
            callee, suffix = node.func, ""
            while isinstance(callee, ast.Attribute):
                suffix, callee = f".{callee.attr}{suffix}", callee.value
            if isinstance(callee, ast.Name) and callee.id in visible:
                yield node, [each._replace(path=each.path + suffix) for each in visible[callee.id]]


def _find(path: str) -> Any:
    found: Any = aiter.package()
    for name in path.split(".")[1:]:
        found = getattr(found, name, _MISSING)
    return found


def _is_refused(node: Any, choices: Any) -> bool:
    try:
        return ast.literal_eval(node) not in tuple(choices)
    except (ValueError, TypeError):  # its value is known only when the program runs
        return False


def _is_starred(call: ast.Call) -> bool:
    return any(isinstance(each, ast.Starred) for each in call.args) or any(not k.arg for k in call.keywords)


def _verdict(call: ast.Call, binding: Binding) -> str:
    function = _find(binding.path)
    if binding.path.startswith(_KERNEL_PARTS):
        return KERNEL_PART
    if function is _MISSING or isinstance(function, ModuleType):
        return ABSENT
    if any(_find(each) is _MISSING for each in binding.statement):
        return BLOCKED
    stars = [at for at, each in enumerate(call.args) if isinstance(each, ast.Starred)]
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    try:
        signature = inspect.signature(function)
        bind = signature.bind_partial if _is_starred(call) else signature.bind
        given = bind(*call.args[: min(stars, default=None)], **keywords).arguments
    except TypeError:
        return UNBOUND
    supported = getattr(function, "supported", {})
    if any(_is_refused(given[name], supported[name]) for name in given.keys() & supported.keys()):
        return REFUSED
    is_query = function.__module__ == aiter.get_gemm_config.__module__ and function.scheduling
    return QUERY if is_query else SERVED


def calls_in(source: str | bytes, file: str) -> list[Call]:
    """Judge one file's calls. Of several imports of a name, as in try and except, the best one counts."""
    order = [SERVED, QUERY, REFUSED, UNBOUND, BLOCKED, ABSENT, KERNEL_PART]
    found, tree = [], ast.parse(source, file)
    shadowed = set(_shadowed(tree))
    for call, bindings in _calls(tree, _imported_anywhere(tree)):
        if call.func in shadowed:
            continue
        verdict, path = min(((_verdict(call, b), b.path) for b in bindings), key=lambda x: order.index(x[0]))
        found.append(Call(f"{file}:{call.lineno}", path, verdict, _is_starred(call)))
    return found


def calls_in_wheel(path: Path) -> list[Call]:
    with zipfile.ZipFile(path) as wheel:
        sources = ((wheel.read(name), name) for name in wheel.namelist() if name.endswith(".py"))
        return [call for source, name in sources if b"aiter" in source for call in calls_in(source, name)]


def report(calls: list[Call]) -> Iterator[str]:
    counts = Counter(each.verdict for each in calls)
    total, good = len(calls) - counts[KERNEL_PART], counts[SERVED] + counts[QUERY]
    starred = sum(each.is_starred and each.verdict in (SERVED, QUERY) for each in calls)
    yield f"{good} of {total} calls import, bind and pass no refused literal: {good / max(total, 1):.1%}"
    yield f"{starred} of those pass * or **, so that only their other arguments are checked"
    for verdict in (SERVED, QUERY, REFUSED, UNBOUND, BLOCKED, ABSENT, KERNEL_PART):
        yield f"{counts[verdict]:5} {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true", help="also list the calls that are not served")
    arguments = parser.parse_args()
    for wheel in arguments.wheels:
        try:
            calls = calls_in_wheel(wheel)
        except (OSError, SyntaxError, zipfile.BadZipFile) as error:
            parser.error(printable(f"cannot read {wheel} as a wheel: {error}"))
        print(printable(wheel.name), *report(calls), sep="\n  ")
        for call in calls if arguments.list else ():
            if call.verdict not in (SERVED, QUERY, KERNEL_PART):
                print(printable(f"  {call.place}: {call.path} {call.verdict}"))


if __name__ == "__main__":
    main()
