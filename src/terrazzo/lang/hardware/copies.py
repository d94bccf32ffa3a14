"""Instructions that copy from global memory, as data, and the waits for those that are asynchronous."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from terrazzo.formats.dtypes import int32, int64, uint8
from terrazzo.ir.types import INDEX, Type, pointer_type, vector_type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.core.promotion import assignable
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.ops.views import Access, Tensor, retype_pointer
from terrazzo.layout import Layout

CHUNK_BYTES = 16
MAX_PENDING_GROUPS = 16

_GLOBAL, _SHARED, _WORD = pointer_type(uint8), pointer_type(uint8, "shared"), Type(int32)
_OPERANDS = {
    "registers": (_GLOBAL, _WORD, _WORD),
    "thread": (_SHARED, _GLOBAL, _WORD, _WORD),
    "wave": (_SHARED, _GLOBAL, _WORD, _WORD),
    "tile": (_SHARED, _GLOBAL, INDEX, *(_WORD,) * 6),
}


@dataclass(frozen=True, repr=False)
class CopyAtom:
    """One instruction that reads global memory with bounds. In a call, a view stands for its start.

    By `kind`, with all sizes in bytes and all addresses multiples of 16:

    - "registers": `atom(source, offset, bound)` gives the 16 bytes at `offset`, or zeros unless that is in
      `range(bound)`. The whole wave passes one source and one bound.
    - "thread": `atom(destination, source, offset, bound)` starts to copy them to shared memory.
    - "wave": the same, but the wave passes one destination, after which its lanes' bytes land in turn.
    - "tile": `atom(destination, source, stride, rows, width, tile_rows, tile_width, padding, multicast)`
      starts one copy for the wave: a tile, with zeros past the source's rows and width, and `padding` after
      each row. Padded rows are a power of two long, up to 1,024, and the padding is at most 512.
      `multicast` is a mask of the cluster's workgroups that all ask for the same, or 0.

    All but the first are asynchronous: see `commit_copies`. `counter` names the hardware counter that tracks
    the copy, and `always_counts` says that each call adds one to it. The other fields are as in `Atom`.
    """

    name: str
    kind: Literal["registers", "thread", "wave", "tile"]
    body: Callable[..., Any]
    llvm: str
    features: tuple[str, ...]
    counter: str | None = None
    always_counts: bool = True

    def __post_init__(self) -> None:
        if self.kind not in _OPERANDS:
            raise ValueError(f"kind is {self.kind!r}; it should be one of {', '.join(_OPERANDS)}")
        if not getattr(self.body, "traceable", False):
            raise TypeError(f"the body of atom {self.name} is {self.body!r}; it should be a @tz.function")

    @property
    def is_asynchronous(self) -> bool:
        return self.kind != "registers"

    @property
    def operand_types(self) -> tuple[Type, ...]:
        return _OPERANDS[self.kind]

    @property
    def signature(self) -> tuple[Type, ...]:
        """The operands' types, then the result's if there is one."""
        return self.operand_types + (() if self.is_asynchronous else (vector_type(uint8, CHUNK_BYTES),))

    def meaning(self, *operands: Value) -> Any:
        """Traces the body, which sees each pointer as unbounded bytes."""
        endless, unchecked = Layout((int64.max,), (1,)), Access(checked=False)
        return self.body(
            *(Tensor(each, endless, 0, unchecked) if each.type.space else each for each in operands)
        )

    def __call__(self, *operands: Any) -> Any:
        only_in("kernel", "a copy")
        if len(operands) != len(self.operand_types):
            raise CompileError(
                f"atom {self.name} takes {len(self.operand_types)} operands, not {len(operands)}"
            )
        values = [self._operand(*pair) for pair in zip(operands, self.operand_types, strict=True)]
        if not current().target.supports(self):
            return self.meaning(*values)
        if self.is_asynchronous:
            return perform("copy", *values, atom=self)
        return emit("copy", values, self.signature[-1], atom=self)

    def _operand(self, given: Any, type: Type) -> Value:
        if not type.is_pointer:
            return assignable(given, type)
        if not isinstance(given, Tensor) or given.pointer.type.space != type.space or given.access.swizzle:
            raise CompileError(
                f"atom {self.name} takes a view of {type.space} memory with no swizzle, not {describe(given)}"
            )
        return given.pointer if given.dtype is uint8 else retype_pointer(given.pointer, uint8)

    def __repr__(self) -> str:
        return self.name


def commit_copies() -> None:
    """Makes one group of the asynchronous copies that this thread has started since the last group."""
    only_in("kernel", "tz.commit_copies")
    if current().target.copy_atoms:
        perform("commit_copies")


def await_copies(pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups. Other threads see the data after a barrier."""
    only_in("kernel", "tz.await_copies")
    if type(pending) is not int or not 0 <= pending <= MAX_PENDING_GROUPS:
        raise CompileError(
            f"pending is {describe(pending)}; it should be a constant from 0 to {MAX_PENDING_GROUPS}"
        )
    if current().target.copy_atoms:
        perform("await_copies", pending=pending)
