"""Finds a kernel or a program in a Python file."""

import ast
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from terrazzo.host.binder import Parameter
from terrazzo.lang.core.errors import CompileError
from terrazzo.runtime.jit.entry_points import Kernel, Program

_MODULE = "terrazzo_compiled_file"


@dataclass(frozen=True)
class Found:
    function: Kernel | Program
    first_call: dict[str, Any]  # its arguments, if the file calls it
    names: dict[str, Any]  # the file's globals


class _Called(BaseException):
    """Stops the user's file at its first call. Not an Exception, so that the file's handlers pass it on."""


@contextmanager
def opened(path: Path, name: str) -> Iterator[Found]:
    """Run the file as an import would, but only up to its first call of `name`, which does not happen.

    Until the block ends, the file's neighbours can be imported, and what it prints goes to stderr.
    """
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    path = path.resolve()
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    with (
        patch.object(sys, "argv", [str(path)]),
        patch.object(sys, "path", [str(path.parent), *sys.path]),
        redirect_stdout(sys.stderr),
    ):
        sys.modules[_MODULE] = module  # dataclasses and inspect look there
        try:
            first_call = _run(path, name, vars(module))
            yield Found(_entry_point(path, name, vars(module)), first_call, vars(module))
        finally:
            del sys.modules[_MODULE]


def _run(path: Path, name: str, names: dict[str, Any]) -> dict[str, Any]:
    first_call: dict[str, Any] = {}

    def intercept(parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        first_call.update(zip((each.name for each in parameters), values, strict=True))
        raise _Called

    try:
        source = path.read_bytes()
        futures = compile(source, path, "exec", dont_inherit=True).co_flags
        with ExitStack() as patches:
            watched = None
            for statement in ast.parse(source).body:
                exec(compile(ast.Module([statement], []), path, "exec", futures, dont_inherit=True), names)
                if isinstance(names.get(name), Kernel | Program) and names[name] is not watched:
                    watched = names[name]
                    patches.enter_context(patch.object(watched, "_run", intercept))
    except _Called:
        pass
    except CompileError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)
        ]
        where = f"{path}:{lines[-1]}" if lines else path
        raise ValueError(f"{where} raised {type(error).__name__}: {error}") from None
    return first_call


def _entry_point(path: Path, name: str, names: dict[str, Any]) -> Kernel | Program:
    found = {key: value for key, value in names.items() if isinstance(value, Kernel | Program)}
    if name not in found:
        wanted = f" named {name!r}" if name else f" chosen: write {path.name}:NAME"
        raise ValueError(f"{path.name} has no kernel or program{wanted}; it has {', '.join(found) or 'none'}")
    return found[name]
