"""The IR builder, to which the operations of the function being traced are appended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from terrazzo.interrupts import assigned, safe_contextmanager
from terrazzo.ir.nodes import Block, Function, Location, Op, Var
from terrazzo.ir.types import Type
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target

# Operations and unrolled steps in one kernel. Past this, LLVM would take minutes.
MAX_STEPS = 200_000

_active: ContextVar[Builder | None] = ContextVar("builder", default=None)


class Builder:
    """Appends operations to one function."""

    def __init__(self, function: Function, target: Target) -> None:
        self.function = function
        self.target = target
        self.block = function.body
        self.location: Location | None = None
        self.call_depth = 0
        self.steps = 0
        self.constant_items = 0  # see `frontend.limits`
        # Whether anything has been traced that depends on the workgroup's size.
        self.workgroup_is_settled = False
        self.threads_asked: int | None = None
        self.role: Any = None  # the `Team` of the role that is being traced
        # The pending jumps of each open control operation; see `control.Join`.
        self.open_edges: list[list[Any]] = []
        self.definitions: dict[Var, Op] = {}

    def count_step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise CompileError(
                f"the kernel unrolls to more than {MAX_STEPS:,} operations; "
                "use range() in place of tz.unrolled() for the outer loops",
                self.location,
            )

    def emit(self, name: str, operands: Sequence[Var] = (), result: Type | None = None, **attrs: Any) -> Op:
        self.count_step()
        op = Op(name, list(operands), [] if result is None else [Var(result)], attrs, [], self.location)
        self.block.ops.append(op)
        if result is not None:
            self.definitions[op.result] = op
        return op

    @safe_contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    @safe_contextmanager
    def active(self) -> Iterator[Builder]:
        with assigned(_active, self):
            yield self


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Builder:
    builder = _active.get()
    if builder is None:
        raise CompileError("this belongs to the kernel language; use it inside a @tz.kernel or @tz.program")
    return builder


def only_in(kind: str, what: str) -> None:
    if current().function.kind != kind:
        raise CompileError(f"{what} belongs in a @tz.{kind}, not in a @tz.{current().function.kind}")
