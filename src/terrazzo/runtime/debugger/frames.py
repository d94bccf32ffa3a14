"""Real Python frames that follow a compiled function from line to line, which is all that a debugger needs.

A frame's code has the function's file and name, and on each of its lines it only performs the actions that
it is sent. Those are all built-ins, so that a debugger that steps sees nothing of Terrazzo.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from terrazzo.lang.frontend.source import Source

_NO_LINE = -1
_LINE = """
if "frame".line == {line}:
    [*"frame".actions]
    if "frame".errors:
        raise "frame".errors.pop()
    if "frame".has_returned:
        return "frame".result
"""


def _place(tree: ast.AST, line: int) -> None:
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)


@lru_cache(maxsize=256)
def _code_for(source: Source) -> CodeType:
    """Compile a loop that goes to whichever line `"frame".line` names. The jumps lie on no line."""
    lines = sorted({node.lineno for node in ast.walk(source.tree) if isinstance(node, ast.stmt)})
    module: Any = ast.parse("def function():\n    while True: pass")
    (function,), cases = module.body, [ast.parse(_LINE.format(line=line)).body[0] for line in lines]
    function.body[0].body = cases
    _place(module, _NO_LINE)
    function.lineno = function.end_lineno = source.tree.lineno
    for line, case in zip(lines, function.body[0].body, strict=True):
        for statement in case.body:
            _place(statement, line)
    code = next(each for each in compile(module, source.file, "exec").co_consts if isinstance(each, CodeType))
    return code.replace(
        co_name=source.code.co_name,
        co_qualname=source.code.co_qualname,
        co_flags=code.co_flags & ~(inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS),  # its locals are a dict
    )


class Frame:
    """The state of one call. Its Python frame reads this each time that its `actions` run out."""

    def __init__(self, function: FunctionType, source: Source) -> None:
        self._function, self._source = function, source
        self.line = source.tree.lineno
        self.actions: Iterable[object] = ()
        self.errors: list[BaseException] = []
        self.has_returned, self.result = False, None
        self.locals: dict[str, Any] = {}
        self.assigned: frozenset[str] = frozenset()  # the locals that are the function's own
        for name, cell in zip(source.code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                self.locals[name] = cell.cell_contents

    def starter(self) -> Callable[[], object]:
        """Return a built-in that runs the Python frame until the call ends."""
        code = _code_for(self._source)
        constants = tuple(self if each == "frame" else each for each in code.co_consts)
        return partial(eval, code.replace(co_consts=constants), self._function.__globals__, self.locals)
