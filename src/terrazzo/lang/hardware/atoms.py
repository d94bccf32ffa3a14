"""Atoms: hardware instructions as data, for vectors, matrix products and copies from global memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from terrazzo.formats.dtypes import DType, int32, uint8
from terrazzo.ir.types import INDEX, Type, pointer_type, vector_type
from terrazzo.lang.semantics import SEMANTICS
from terrazzo.layout import Layout

# A dtype and a lane count.
Operand = tuple[DType, int]


@dataclass(frozen=True, repr=False)
class Atom:
    """One instruction on vectors. Call it in a kernel like a function, on vectors or on tiles.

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
        lanes = self.result[1]
        return (*self.operands, self.result) == ((source, lanes), (result, lanes)) and count % lanes == 0

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class MatrixAtom(Atom):
    """`a @ b + c` for `shape` (m, n, k).

    Each layout maps (thread, value) to an offset in its row-major operand: a [m, k], b [k, n] and c [m, n].
    `block` is how many atoms, down and across, keep the unit busy without spilling registers.
    On a GPU a whole wave runs the atom. A scaled one takes two more operands, the scales of a and b:
    `scale_layout` places them in [m or n, k / `scale_block`], unless b has a `b_scale_layout` of its own.
    FP4 operands are uint8 pairs. An atom that is not `is_exact` sums in fewer bits than its result has.
    With `steps_along_k`, operands take so many registers that a dot holds them for only one atom's k.
    """

    shape: tuple[int, int, int] = field(kw_only=True)
    layouts: tuple[Layout, Layout, Layout] = field(kw_only=True)
    block: tuple[int, int] = field(kw_only=True)
    scale_layout: Layout | None = field(default=None, kw_only=True)
    b_scale_layout: Layout | None = field(default=None, kw_only=True)
    scale_block: int = field(default=32, kw_only=True)
    is_exact: bool = field(default=True, kw_only=True)
    steps_along_k: bool = field(default=False, kw_only=True)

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
    def scale_dtype(self) -> DType | None:
        return self.operands[3][0] if self.is_scaled else None

    @property
    def operand_dtype(self) -> DType:
        return self.operands[0][0]

    @property
    def accumulator_dtype(self) -> DType:
        return self.result[0]


@dataclass(frozen=True, repr=False)
class MatrixLoad:
    """A load from shared memory in which a wave's lanes exchange elements: a transposed read, or `ldmatrix`.

    Each lane gives the address of a run of adjacent elements of `itemsize` bytes. `lanes` and `values` say
    what each bit of the receiving lane and of its value index selects: "l2" is bit 2 of the lane that gave
    the address, and "r0" is bit 0 of the place in the run. `llvm` takes the address, and gives the words.
    A store such as `stmatrix` is described by the load that it inverts, and its `llvm` takes the words too.
    """

    name: str
    itemsize: int
    lanes: tuple[str, ...]
    values: tuple[str, ...]
    llvm: str

    @property
    def run_bytes(self) -> int:
        return self.itemsize << len(self.values)

    @property
    def threads(self) -> int:
        return 1 << len(self.lanes)

    @property
    def adjacent_values(self) -> int:
        """How many adjacent elements of a run one lane receives. It is 1 if the load transposes."""
        return 1 << sum(bit[0] == "r" for bit in self.values)

    def match(
        self, dtype: DType, lanes: Sequence[int], values: Sequence[int], adjacent: Sequence[int]
    ) -> tuple[list[int], list[int]] | None:
        """Fit the instruction to a tile's layout, given as the weights of its lane bits and value bits.

        `adjacent` are the weights of the bits of a run in memory. Returns the weights that each lane's
        address needs, and those of the values that the instruction then delivers; or None.
        """
        run = {f"r{n}": weight for n, weight in enumerate(adjacent[: len(self.values)])}
        if dtype.bits != 8 * self.itemsize or len(run) < len(self.values):
            return None
        spare = (weight for weight in values if weight and weight not in run.values())
        delivered = [run.get(bit) or next(spare, 0) for bit in self.values]
        found = dict(zip((*self.lanes, *self.values), (*lanes, *delivered), strict=False))
        if not (run.items() <= found.items() and all(weight and weight in values for weight in delivered)):
            return None
        return [found[f"l{n}"] for n in range(len(self.lanes))], delivered

    def sources(self) -> list[int]:
        """For each value of each lane in turn: which element it gets, of all the lanes' runs in turn."""
        shifts = [int(bit[1:]) + len(self.values) * (bit[0] == "l") for bit in (*self.values, *self.lanes)]
        return [sum((n >> at & 1) << to for at, to in enumerate(shifts)) for n in range(1 << len(shifts))]

    def __repr__(self) -> str:
        return self.name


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
