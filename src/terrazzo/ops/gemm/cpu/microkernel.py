"""Register blocking for each kind of CPU, and the float32 microkernel that GEMM and attention share."""

from typing import NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.packing import panel_rows, transpose_panel

K_UNROLL = 4

# Accumulators that stay in registers, as a list of rows of vectors.
Accumulators: TypeAlias = list[list[tz.Vector]]


class CpuConfig(NamedTuple):
    """A microkernel keeps `mr` x `nr_vectors` accumulators in registers, or `mr_tail` rows at M's tail."""

    mr: int
    mr_tail: int
    nr_vectors: int
    # For M = 1, 2 and so on: how many rows or panels of w the GEMV reads side by side.
    gemv_nr: tuple[int, ...]
    # Where `gemv_nr` is constant, further passes take more of M while the weights are in cache. Up to this
    # many beat the float32 blocked GEMM.
    gemv_passes: int = 1
    # How `gemv_nr` goes on for packed 8-bit and unpacked 16-bit weights. Each entry takes time to compile.
    more_gemv_nr: tuple[int, ...] = ()
    # As `gemv_nr`, for byte products.
    int8_gemv_nr: tuple[int, ...] = (4, 4, 3, 3, 2, 2, 2, 2)
    # How far ahead that GEMV prefetches while memory sets its pace, if not as far as the others. On Zen 3 a
    # longer distance, which runs ahead of the hardware's own prefetcher, costs a sixth of the bandwidth.
    int8_prefetch_bytes: int | None = None


# For a CPU that has no row below: it needs only 16 registers.
DEFAULT = CpuConfig(6, 4, 2, (4, 3, 2, 2))
# By the number of vector registers, and their bytes.
CONFIGS = {
    (16, 32): CpuConfig(
        6,
        4,
        2,
        (3, 3, 2, 2, 2),
        more_gemv_nr=(1, 1, 1),
        int8_gemv_nr=(3, 3, 2, 2, 1, 1, 1, 1),
        int8_prefetch_bytes=256,
    ),
    (32, 16): CpuConfig(6, 4, 4, (6, 4, 4, 3)),
    (32, 64): CpuConfig(12, 8, 2, (4, 4, 4, 4), gemv_passes=2),
}


@tz.function
def cpu_config() -> CpuConfig:
    return CONFIGS.get((tz.target().registers, tz.target().vector_bytes), DEFAULT)


@tz.function
def register_tile() -> tuple[int, int]:
    """The float32 microkernel's MR and NR."""
    return cpu_config().mr, cpu_config().nr_vectors * panel_rows()


@tz.function
def microkernel(acc: list[tz.Vector], a: tz.Tensor, b: tz.Tensor, K: tz.Index) -> list[tz.Vector]:
    """Return `acc + a @ b`, for a of [MR, K] and b of [K, NR] in cache. K is rounded up to K_UNROLL."""
    for start in range(0, K, K_UNROLL):
        for k in [start + offset for offset in range(K_UNROLL)]:
            b_row = b[k, tz.lanes(0, len(acc[0]))]
            acc = [tz.fma(a[m, k], b_row, total) for m, total in enumerate(acc)]
    return acc


@tz.function
def transpose(source: tz.Tensor, destination: tz.Tensor, rows: int, columns: int) -> None:
    """Transpose a float32 matrix in cache, whose sizes are multiples of a vector's lanes."""
    lanes = panel_rows()
    for top in range(0, rows, lanes):
        for left in range(0, columns, lanes):
            square = [source[top + i, tz.lanes(left, lanes)] for i in range(lanes)]
            for i, row in enumerate(transpose_panel(square, tz.float32)):
                destination[left + i, tz.lanes(top, lanes)] = row
