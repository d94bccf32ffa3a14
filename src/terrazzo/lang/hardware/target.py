"""What the language knows of a chip."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from terrazzo.formats.dtypes import DType
from terrazzo.layout import Layout

if TYPE_CHECKING:
    from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
    from terrazzo.lang.hardware.banks import Banks
    from terrazzo.lang.hardware.copies import CopyAtom


class Target(Protocol):
    """A chip's facts and atoms. A kernel gets its own from `tz.target()`, at compile time."""

    @property
    def name(self) -> str: ...

    @property
    def threads(self) -> int:
        """Threads in a workgroup."""

    @property
    def wave_size(self) -> int:
        """Threads that run in step. It is 1 on a CPU."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a workgroup can have."""

    @property
    def banks(self) -> Banks | None:
        """How shared memory is banked, if it is."""

    @property
    def atoms(self) -> tuple[Atom, ...]:
        """The chip's atoms, the fastest first."""

    @property
    def copy_atoms(self) -> tuple[CopyAtom, ...]:
        """The chip's ways to fill shared memory, the fastest first."""

    @property
    def needs_alignment(self) -> bool:
        """Whether a vector in global memory has to start at a multiple of its size."""

    @property
    def truncates_sums(self) -> bool:
        """Whether the matrix unit rounds its sums towards zero, so that errors pile up along a long K."""

    @property
    def vector_bytes(self) -> int:
        """The width of a thread's vector registers."""

    @property
    def registers(self) -> int:
        """How many vector registers a thread has."""

    @property
    def converts_float16(self) -> bool:
        """Whether instructions convert between float16 and float32."""

    @property
    def fast_subnormals(self) -> bool:
        """Whether subnormal float32 operands multiply at full speed."""

    def with_workgroup(self, threads: int, cluster: tuple[int, int, int] = (1, 1, 1)) -> Target:
        """The same chip, for workgroups of this size. Raises CompileError if it cannot run them."""

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        """The layout of a tile that nothing else decides, and in which tiles are best loaded."""

    def supports(self, atom: Atom | CopyAtom) -> bool:
        """Whether the atom becomes its instruction here. If not, its body runs."""

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        """The fastest atom whose operands hold `dtype` exactly, and that divides (m, n, k) if given."""

    def conversion_atom(self, source: DType, result: DType, count: int) -> Atom | None:
        """An atom that converts vectors of `count` elements faster than the portable code does."""
