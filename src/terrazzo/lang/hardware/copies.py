"""Copy atoms: the instructions that load from global memory with bounds, as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from terrazzo.formats.dtypes import int32, uint8
from terrazzo.ir.types import INDEX, Type, pointer_type, vector_type
from terrazzo.lang.semantics import SEMANTICS

CHUNK_BYTES = 16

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

    def meaning(self, *operands: Any) -> Any:
        """Traces the atom's body, which sees each pointer as unbounded bytes."""
        return SEMANTICS["copy body"](self, *operands)

    def __call__(self, *operands: Any) -> Any:
        return SEMANTICS["copy()"](self, *operands)

    def __repr__(self) -> str:
        return self.name
