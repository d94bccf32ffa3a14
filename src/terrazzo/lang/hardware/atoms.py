"""Atoms: hardware instructions as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.semantics import SEMANTICS
from terrazzo.layout import Layout

# A dtype and a lane count.
Operand = tuple[DType, int]


@dataclass(frozen=True, repr=False)
class Atom:
    """One instruction on vectors. Call it in a kernel like a function.

    `body` is a `@tz.function` that says what the instruction means, and runs wherever the target lacks one
    of `features`. `llvm` is the text of an LLVM function body that emits it, on parameters %0, %1 and so on.
    """

    name: str
    operands: tuple[Operand, ...]
    result: Operand
    body: Callable[..., Any]
    llvm: str | None = None
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # What a plain function captures could change unseen.
        if not getattr(self.body, "traceable", False):
            raise TypeError(f"the body of atom {self.name} is {self.body!r}; it should be a @tz.function")

    @property
    def signature(self) -> tuple[Type, ...]:
        """The operands' types, then the result's."""
        return tuple(vector_type(dtype, lanes) for dtype, lanes in (*self.operands, self.result))

    def __call__(self, *operands: Any) -> Any:
        return SEMANTICS["atom()"](self, *operands)

    def converts(self, source: DType, result: DType, count: int) -> bool:
        """Whether a whole number of calls converts `count` elements."""
        dtypes = [dtype for dtype, _ in (*self.operands, self.result)]
        return dtypes == [source, result] and count % self.result[1] == 0

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class MatrixAtom(Atom):
    """`a @ b + c` for `shape` (m, n, k).

    Each layout maps (thread, value) to an offset in its row-major operand: a [m, k], b [k, n] and c [m, n].
    `block` is how many atoms, down and across, keep the unit busy without spilling registers.
    On a GPU a whole wave runs the atom. A scaled one takes two more operands, the E8M0 scales of a
    and b: `scale_layout` places them in [m or n, k / 32]. FP4 operands are uint8 pairs.
    """

    shape: tuple[int, int, int] = field(kw_only=True)
    layouts: tuple[Layout, Layout, Layout] = field(kw_only=True)
    block: tuple[int, int] = field(kw_only=True)
    scale_layout: Layout | None = field(default=None, kw_only=True)

    @property
    def threads(self) -> int:
        """How many threads execute the instruction together."""
        return int(self.layouts[2][0].size)

    def divides(self, shape: tuple[int, int, int] | None) -> bool:
        return all(size % step == 0 for size, step in zip(shape or self.shape, self.shape, strict=True))

    @property
    def is_scaled(self) -> bool:
        return self.scale_layout is not None

    @property
    def operand_dtype(self) -> DType:
        return self.operands[0][0]

    @property
    def accumulator_dtype(self) -> DType:
        return self.result[0]
