"""Runs a user's Python files, and finds a kernel or a program in one."""

import ast
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from terrazzo.bundle.compiling.arguments import Call, bind_arguments
from terrazzo.host.binder import Parameter
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.jit.entry_points import Kernel, Program

_MODULE = "terrazzo_compiled_file"


@contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    """Make the files in these folders importable, and send what they print to stderr."""
    with patch.object(sys, "path", [*map(str, folders), *sys.path]), redirect_stdout(sys.stderr):
        yield


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn what a user's file raises into a ValueError that names the file's line."""
    try:
        yield
    except CompileError:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        where = f"{path}:{frames[-1].lineno}" if frames else path
        raise ValueError(f"{where} raised {type(error).__name__}: {error}") from None


class _Called(BaseException):
    """Stops the user's file at its first call. Not an Exception, so that the file's handlers pass it on."""


@contextmanager
def opened(path: Path, name: str, given: Mapping[str, str]) -> Iterator[Call]:
    """Yield a file's kernel or program, and its arguments: those `given`, else those of its first call.

    The file runs as an import would, but only up to that call, which does not happen.
    """
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    path = path.resolve()
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    with patch.object(sys, "argv", [str(path)]), importing_from(path.parent):
        sys.modules[_MODULE] = module  # dataclasses and inspect look there
        try:
            first_call = _run(path, name, vars(module))
            function = _entry_point(path, name, vars(module))
            yield function, bind_arguments(function, given, first_call, vars(module))
        finally:
            del sys.modules[_MODULE]


def _run(path: Path, name: str, names: dict[str, Any]) -> dict[str, Any]:
    first_call: dict[str, Any] = {}

    def intercept(parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        first_call.update(zip((each.name for each in parameters), values, strict=True))
        raise _Called

    with blaming(path), suppress(_Called), ExitStack() as patches:
        source, watched = path.read_bytes(), None
        futures = compile(source, path, "exec", dont_inherit=True).co_flags
        for statement in ast.parse(source).body:
            exec(compile(ast.Module([statement], []), path, "exec", futures, dont_inherit=True), names)
            if isinstance(names.get(name), Kernel | Program) and names[name] is not watched:
                watched = names[name]
                patches.enter_context(patch.object(watched, "_prepare", intercept))
    return first_call


def _entry_point(path: Path, name: str, names: dict[str, Any]) -> Kernel | Program:
    found = {key: value for key, value in names.items() if isinstance(value, Kernel | Program)}
    if name not in found:
        wanted = f" named {name!r}" if name else f" chosen: write {path.name}:NAME"
        raise ValueError(f"{path.name} has no kernel or program{wanted}; it has {', '.join(found) or 'none'}")
    return found[name]
