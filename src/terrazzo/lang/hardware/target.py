"""`Target`: the facts and atoms of a chip, as kernels and passes see them."""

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
    def name(self) -> str:
        """The chip or CPU path, such as "gfx950" or "avx2"."""

    @property
    def is_gpu(self) -> bool:
        """Whether kernels run on a device, in waves of threads. On a CPU a workgroup is a single thread."""

    @property
    def features(self) -> frozenset[str]:
        """The instruction-set features that an atom may require."""

    @property
    def threads(self) -> int:
        """Threads in a workgroup."""

    @property
    def wave_size(self) -> int:
        """Threads in a wave (a warp), which run in lockstep: 1 on a CPU."""

    @property
    def max_cluster(self) -> int:
        """The most workgroups in a cluster: 1 on a chip without clusters."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a workgroup can have."""

    @property
    def banks(self) -> Banks | None:
        """The banks of shared memory, or None on a CPU."""

    @property
    def atoms(self) -> tuple[Atom, ...]:
        """The chip's atoms, the fastest first."""

    @property
    def copy_atoms(self) -> tuple[CopyAtom, ...]:
        """The chip's copies from global memory, the fastest first."""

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

    @property
    def fuses_multiply_add(self) -> bool:
        """Whether `tz.fma` rounds once. Without an FMA instruction, the product is rounded too."""

    @property
    def shuffles_need_whole_wave(self) -> bool:
        """Whether every thread of a wave must take part in a shuffle."""

    def with_workgroup(self, threads: int, cluster: tuple[int, int, int] = (1, 1, 1)) -> Target:
        """Return this chip for workgroups of this size. Raise CompileError if the size cannot run."""

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        """Return the default layout of a tile, which is also the best one for loads."""

    def supports(self, atom: Atom | CopyAtom) -> bool:
        """Whether the atom compiles to its instruction. Otherwise its reference body runs."""

    def find_atom(self, name: str) -> Atom | None:
        """Return the chip's atom for the instruction with this name, or None. Copy atoms are not searched."""

    def atom(self, name: str) -> Atom | CopyAtom:
        """Return the atom or copy atom for the instruction with this name, or raise CompileError."""

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        """Return the fastest atom whose operands hold `dtype` exactly and that divides (m, n, k)."""

    def conversion_atom(self, source: DType, result: DType, count: int) -> Atom | None:
        """Return an atom that converts vectors of `count` elements faster than portable code, or None."""
