"""`Target`: the facts and atoms of a chip, as kernels and passes see them."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol

from terrazzo.formats.dtypes import DType
from terrazzo.lang.errors import CompileError
from terrazzo.layout import Layout

if TYPE_CHECKING:
    from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom, MatrixLoad
    from terrazzo.lang.hardware.banks import Banks
    from terrazzo.lang.hardware.tensor_atoms import TensorAtom
    from terrazzo.lang.hardware.warpgroups import WarpgroupAtom

_RING_OVERHEAD_BYTES = 2048


class Target(Protocol):
    """A chip's facts and atoms. A kernel gets its own from `tz.target()`, at compile time."""

    name: str
    """The chip or CPU path, such as "gfx950" or "avx2"."""
    is_gpu: bool
    """Whether kernels run on a device, in waves of threads. On a CPU a workgroup is a single thread."""
    features: frozenset[str]
    """The instruction-set features that an atom may require."""
    threads: int
    """Threads in a workgroup."""
    wave_size: int
    """Threads in a wave (a warp), which run in lockstep: 1 on a CPU."""
    max_cluster: int
    """The most workgroups in a cluster: 1 on a chip without clusters."""
    shared_bytes: int
    """The most shared memory that a workgroup can have."""
    banks: Banks | None
    """The banks of shared memory, or None on a CPU."""
    atoms: tuple[Atom, ...]
    """The chip's atoms, the fastest first."""
    copy_atoms: tuple[CopyAtom, ...]
    """The chip's copies from global memory, the fastest first."""
    spreads_copies: bool = False
    """Whether a burst of copies holds up a wave, so that a pipeline's go among the matrix instructions."""
    matrix_loads: tuple[MatrixLoad, ...] = ()
    """The chip's reads of shared memory that exchange elements between lanes, which the compiler uses."""
    matrix_stores: tuple[MatrixLoad, ...] = ()
    """Its writes that do the inverse."""
    warpgroup_atoms: tuple[WarpgroupAtom, ...] = ()
    """The chip's asynchronous matrix instructions that read shared memory, which `tz.dot` uses."""
    tensor_atoms: tuple[TensorAtom, ...] = ()
    """The chip's matrix instructions that add to tensor memory, which `Accumulator.dot` uses."""
    wave_reductions: Mapping[str, Atom] = MappingProxyType({})
    """The chip's instructions that reduce over a whole wave, by "add", "min" or "max"."""
    needs_alignment: bool
    """Whether a vector in global memory has to start at a multiple of its size."""
    has_buffers: bool
    """Whether an instruction can access global memory at a 32-bit offset, and check that against a bound."""
    truncates_sums: bool
    """Whether the matrix unit rounds its sums towards zero, so that errors pile up along a long K."""
    vector_bytes: int
    """The width of a thread's vector registers."""
    registers: int
    """How many vector registers a thread has."""
    converts_float16: bool
    """Whether instructions convert between float16 and float32."""
    fast_subnormals: bool
    """Whether subnormal float32 operands multiply at full speed."""
    fuses_multiply_add: bool
    """Whether `tz.fma` rounds once. Without an FMA instruction, the product is rounded too."""
    approximations: Mapping[str, float]
    """The float32 functions that one instruction approximates, each with its vendor's bound in ulps."""
    shuffles_need_whole_wave: bool
    """Whether every thread of a wave must take part in a shuffle."""
    has_tma: bool = False
    """Whether the chip has tensor maps and their copies, with mbarriers and warp roles."""
    tma_multicasts: bool = True
    """Whether one TMA copy can serve a cluster. If not, each workgroup loads the whole tile."""
    swaps_rows: bool = False
    """Whether one instruction gives a lane both its own value and that of the lane 16 or 32 away."""
    fast_float64: bool = False
    """Whether float64 arithmetic runs at about the rate of float32, on a chip that has no fast division."""
    adds_float16_pairs: bool = True
    """Whether one atomic instruction adds a pair of 16-bit floats."""
    max_drops_nan: bool = False
    """Whether the chip's only minimum and maximum of floats ignore NaN, so that keeping it costs more."""

    @property
    def ring_bytes(self) -> int:
        """The shared memory for the stages of `tz.Ring`s, after their mbarriers and alignment gaps."""
        return self.shared_bytes - _RING_OVERHEAD_BYTES

    def with_workgroup(self, threads: int, cluster: tuple[int, int, int] = (1, 1, 1)) -> Target:
        """Return this chip for workgroups of this size. Raise CompileError if the size cannot run."""

    def registers_at_launch(self) -> int:
        """Return how many registers each thread starts with, if a workgroup takes a whole compute unit."""
        return self.registers

    def without_warpgroup_atoms(self) -> Target:
        """Return this chip for a kernel that has no room in shared memory for those atoms' operands."""
        return self

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        """Return the default layout of a tile, which is also the best one for loads."""

    def supports(self, atom: Atom | CopyAtom) -> bool:
        """Whether the atom compiles to its instruction. Otherwise its reference body runs."""
        return self.features.issuperset(atom.features)

    def find_atom(self, name: str) -> Atom | None:
        """Return the chip's atom for the instruction with this name, or None. Copy atoms are not searched."""
        return next((atom for atom in self.atoms if atom.name == name), None)

    def atom(self, name: str) -> Atom | CopyAtom:
        """Return the atom or copy atom for the instruction with this name, or raise CompileError."""
        named = {atom.name: atom for atom in self.atoms} | {atom.name: atom for atom in self.copy_atoms}
        if name not in named:
            raise CompileError(f"{self.name} has no atom {name!r}; it has {', '.join(named)}")
        return named[name]

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        """Return the fastest atom whose operands hold `dtype` exactly and that divides (m, n, k)."""

    def operand_load(self, itemsize: int | None) -> MatrixLoad | None:
        """Return a load that puts rows of shared memory straight into a matrix atom's registers, or None."""
        loads = (each for each in self.matrix_loads if each.itemsize == itemsize and each.adjacent_values > 1)
        return next(loads, None)

    def conversion_atom(self, source: DType, result: DType, count: int) -> Atom | None:
        """Return an atom that converts vectors of `count` elements faster than portable code, or None."""
        return next((atom for atom in self.atoms if atom.converts(source, result, count)), None)
