"""The static figures of the bf16, int8 and int4 GEMMs beside Triton's, for `--gpus --op other_gemms`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

import terrazzo as tz
from terrazzo.bench.cross_compile import TritonBinary, cross_compile
from terrazzo.bench.report import Goal, Table
from terrazzo.bundle.compiling.arguments import LinearOptions, linear_call
from terrazzo.bundle.compiling.compilation import Compilation
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ops.gemm.gpu.kernel import gemm_kernel
from terrazzo.targets.gpu.binary import Binary, build
from terrazzo.targets.gpu.target import GpuTarget

NAME = "other_gemms"
# The activations and the weights; then the dtypes of Triton's x, w and scales, and the K of its tile.
KINDS = {
    ("bf16", "bf16"): (tz.bfloat16, tz.bfloat16, None, 64),
    ("int8-row", "int8-row"): (tz.int8, tz.int8, None, 128),
    ("bf16", "int4-group128"): (tz.bfloat16, tz.int8, tz.float32, 128),
}
# The rows of Triton's tiles, of 128 columns, and their waves. Scaled sums leave no registers for the others.
_TILES = ((128, 8), (128, 4), (256, 8))


@dataclass(frozen=True)
class Count:
    """One contender's main loop, for the largest M."""

    target: str
    operands: str
    contender: str
    registers: int
    spills: int
    per_matrix_instruction: float


def compile_triton(target: GpuTarget, kind: tuple[str, str], block_m: int, waves: int) -> TritonBinary:
    from terrazzo.bench.triton_kernels import dense_gemm

    *dtypes, block_k = KINDS[kind]
    tensors = [each and np.empty(0, numpy_dtype(each)) for each in (*dtypes, tz.bfloat16)]
    arguments = *tensors, 4096, 4096, 7168, block_m, 128, block_k
    return cross_compile(dense_gemm, arguments, target, num_warps=waves, num_stages=2)


def _compile_ours(target: GpuTarget, kind: tuple[str, str]) -> Binary:
    kernels = Compilation(*linear_call(LinearOptions(*kind)), target).kernels.values()
    *_, largest = (each for each in kernels if each.name == gemm_kernel.symbol)
    return build(largest, target.with_workgroup(largest.threads))


def measure(target: GpuTarget, shape: tuple[int, int, int], has_peer: bool) -> Iterator[Count]:
    """Count per matrix instruction of `shape`. Triton's best has the fewest spills, then instructions."""
    if target.tensor_atoms:
        raise ValueError(
            f"{NAME} counts one wave's loop, and on {target.name} waves have roles; leave it out"
        )

    def count(kind: tuple[str, str], contender: str, binary: Binary | TritonBinary) -> Count:
        loop, used = target.backend.main_loop(binary.code, binary.assembly), binary.resources
        if not (ratio := loop and loop.per_matrix_instruction(shape)):
            raise RuntimeError(f"a GEMM for {target.name} has no loop with matrix instructions")
        return Count(target.name, " by ".join(kind), contender, used.vector_registers, used.spills, ratio)

    for kind, (_, _, scales, _) in KINDS.items():
        yield count(kind, "terrazzo", _compile_ours(target, kind))
        if has_peer:
            tiles = _TILES[:1] if scales else _TILES
            tried = [count(kind, "triton", compile_triton(target, kind, *each)) for each in tiles]
            yield min(tried, key=lambda each: (each.spills, each.per_matrix_instruction))


def table(counts: Sequence[Count]) -> Table:
    rows = [
        (
            one.target,
            one.operands,
            one.contender,
            one.registers,
            one.spills,
            f"{one.per_matrix_instruction:.2f}",
        )
        for one in counts
    ]
    heads = "Target", "Operands", "Contender", "Registers", "Spills", "Ratio"
    return Table("Other GEMMs' main loops", heads, rows, 3, is_grouped=True)


def judge(counts: Sequence[Count]) -> Iterator[Goal]:
    """Judge each count of Triton's against ours, which precedes it."""
    for own, peer in pairwise(counts):
        if peer.contender == "triton":
            ratio, limit = own.per_matrix_instruction, peer.per_matrix_instruction
            name, case = "Instructions a matrix instruction", f"{own.target}, {own.operands}"
            met = ratio <= limit and not own.spills
            yield Goal(
                name, case, "at most Triton's, with no spill", ratio, f"{ratio:.2f} against {limit:.2f}", met
            )
