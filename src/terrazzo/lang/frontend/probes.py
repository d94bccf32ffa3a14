"""Probes: in a debug build, the operations that show a debugger each statement and its variables.

A probe is a `print` whose text is its number, so the passes carry it as they do any other. It and the
operations that serve it have the attribute `probe`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Literal, NamedTuple

from terrazzo.ir.nodes import Block
from terrazzo.ir.types import INDEX
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import State
from terrazzo.lang.core.merging import Unusable, nodes
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.source import Source
from terrazzo.lang.ops.grid import GRID_AXES
from terrazzo.lang.ops.views import Tensor

MARKER = "\0probe "
RESULT = "return"  # a name that no variable can have

Event = Literal["line", "breakpoint", "return"]


class BreakpointError(CompileError):
    """`breakpoint()` was traced outside a debug build."""


class Probe(NamedTuple):
    event: Event
    function: Any  # as Python made it
    source: Source
    line: int | None  # of a line event
    is_first: bool  # of its call
    names: frozenset[str]  # of the variables that have a value here
    changed: State  # since the probe before
    values: list[Value]  # the run-time leaves of `changed`, in the order of the print's operands


# While a debug build's own functions are traced, its probes so far.
probes: ContextVar[list[Probe] | None] = ContextVar("probes", default=None)


def is_plain(view: Tensor) -> bool:
    """Whether a debugger can look at a view in place: it is strided, and its memory outlasts the kernel."""
    return view.pointer.type.space == "global" and view.modes.depth < 2 and view.access.swizzle is None


class Prober:
    """Emits the probes of one traced call."""

    def __init__(self, function: FunctionType, source: Source) -> None:
        found = probes.get()
        assert found is not None
        self.found, self.function, self.source = found, function, source
        self.block: Block | None = None  # of the last probe
        self.shown: State = {}
        self.implicit: State = {}
        if current().function.kind == "kernel":
            ids = (emit("program_id", (), INDEX, axis=axis, probe=True) for axis in range(GRID_AXES))
            self.implicit["program_id"] = tuple(ids)

    def probe(self, event: Event, variables: State, line: int | None = None) -> None:
        builder = current()
        if builder.block.is_terminated:
            return
        variables = {
            name: value
            for name, value in (self.implicit | variables).items()
            if name.isidentifier() and not isinstance(value, Unusable)
        }
        # Only within a block is it certain which probe ran last.
        changed = dict(self._changed(variables)) if builder.block is self.block else variables
        values = [each for each in nodes(changed) if isinstance(each, Value)]
        operands = [
            emit("address", (each,), INDEX, probe=True) if each.type.is_pointer else each for each in values
        ]
        parts = (f"{MARKER}{len(self.found)}", *((each.dtype.name, each.shape, "") for each in operands))
        perform("print", *operands, parts=parts, probe=True)
        is_first, names = self.block is None, frozenset(variables)
        self.found.append(Probe(event, self.function, self.source, line, is_first, names, changed, values))
        self.block, self.shown = builder.block, variables

    def _changed(self, variables: State) -> Iterator[tuple[str, Any]]:
        for name, value in variables.items():
            is_copied = any(isinstance(each, Tensor) and not is_plain(each) for each in nodes(value))
            if is_copied or name not in self.shown or value is not self.shown[name]:
                yield name, value
