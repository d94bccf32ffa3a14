"""The warp-specialised mainloop, for chips with TMA and matrix instructions that read shared memory.

Workgroups are persistent. In each, a producer fills a ring with K blocks of x and w and their scales, and
runs on into the next tile while the consumers, which multiply them, are in their epilogue.
A chip with tensor memory multiplies as `tensor_memory.py` says. On the others the consumers do it themselves.
The matrix unit reads x from the ring. It reads w there too, unless w has to be decoded: w is then its first
operand, which may be in registers, and the result is transposed.
"""

from math import prod
from typing import Any

import terrazzo as tz
from terrazzo.ops.gemm.gpu import tensor_memory
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.mainloop import exact_dtypes, mma_dtype, multiply_block
from terrazzo.ops.gemm.gpu.stages import Problem, Stages, Work, consume, each_pass, scale_shapes
from terrazzo.ops.gemm.gpu.widening import allocate_wide, widen_rows, widening_grid
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix

WARPGROUP = 128
# The consumers take the registers that the producer gives up.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40
# This many N tiles sweep all of M before the next ones start, so that they stay in L2.
_GROUP_N = 16
# By the output's bits, the rows of the tiles that TMA stores. Shorter ones go straight from registers, and
# taller ones would take the room of too many stages.
_TMA_STORE_ROWS = {16: (128, 256), 32: (64,)}
# A `k_run` of 4-bit codes reorders this much of K.
_MIN_SUMMED_GROUP = 32


# Choosing a configuration


@tz.function
def _atom_for(dtype: tz.DType) -> Any:
    atoms = [each for each in tz.target().warpgroup_atoms if each.wave_atom.operand_dtype is dtype]
    return (*atoms, None)[0]


@tz.function
def unit_dtype(x: Matrix, w: Matrix, precision: str) -> tz.DType:
    """The type that the matrix unit is given. FP8 is widened if the unit would sum it too roughly."""
    dtype = x.data.dtype if tensor_memory.is_block_scaled(x, w) else mma_dtype(x, w)
    if dtype is tz.float32 and _MIN_SUMMED_GROUP <= w.group_size() < BLOCK_K:
        return (*exact_dtypes(x), dtype)[0]  # w's scales then apply to each group's sums
    atom = _atom_for(dtype)
    return tz.float16 if atom is not None and atom.promotes_every and precision != "fast" else dtype


@tz.function
def k_run_for(x: Matrix, w: Matrix, dtype: tz.DType) -> int:
    """The `OperandTile.k_run` of both operands: a word of w's codes, if x is converted anyway."""
    is_reordered = dtype not in (x.data.dtype, w.data.dtype) and not tz.target().tensor_atoms
    return 4 * w.codes_per_element() if is_reordered else 0


@tz.function
def _stores_by_tma(config: Config, out: tz.Tensor) -> bool:
    """Whether a kernel has room for its output tile in shared memory, and gains by it."""
    step = out.layout.stride[-1]
    is_contiguous = tz.Layout(2, step).is_static and step == 1
    is_wide = config.block_n >= WARPGROUP
    return is_contiguous and is_wide and config.block_m in _TMA_STORE_ROWS.get(out.dtype.bits, ())


@tz.function
def _fit(config: Config, x: Matrix, w: Matrix, out: tz.Tensor | None, precision: str) -> Config:
    """Give a configuration as many of its stages as shared memory has room for."""
    if w.has_fine_scales() and w.has_offset():  # two products for each group would spill a taller tile
        config = Config(config.max_m, min(config.block_m, WARPGROUP // 2), *config[2:])
    dtype = unit_dtype(x, w, precision)
    x_row = BLOCK_K // 2 if dtype is tz.uint8 else BLOCK_K * dtype.itemsize
    w_row = BLOCK_K * w.data.dtype.itemsize // w.codes_per_element()
    scales = sum(4 * prod(shape) for shape in scale_shapes(x, w, config, False) if shape)
    room = tz.target().ring_bytes
    if out is not None and _stores_by_tma(config, out):
        room -= config.block_m * config.block_n * out.dtype.itemsize
    decoders = tensor_memory.decoders_for(config, w, dtype)
    if decoders:
        room -= tensor_memory.DECODED_STAGES * config.block_n * x_row
    stages = min(config.stages, room // (config.block_m * x_row + config.block_n * w_row + scales))
    return Config(*config[:4], stages, config.split_k_workgroups, config.cluster, precision, True, decoders)


@tz.function
def persistent_configs(
    configs: tuple[Config, ...], x: Matrix, w: Matrix, precision: str, out: tz.Tensor | None = None
) -> tuple[Config, ...]:
    """Fit configurations to the operands and the output. There are none if this mainloop cannot serve."""
    dtype = unit_dtype(x, w, precision)
    # The unit reads x as it lies in memory, so x's offsets and coarse 4-bit scales have no place.
    is_plain = not x.has_offset() and (x.has_fine_scales() or x.codes_per_element() == 1)
    has_unit = _atom_for(dtype) is not None or tensor_memory.can_multiply(w, dtype)
    if not (tz.target().has_tma and has_unit and is_plain):
        return ()
    # Decoded weights, and a scale for each of their rows, take registers that larger tiles need.
    is_light = dtype.bits == 8 and w.scale_block() != (1, BLOCK_K) and not w.has_fine_scales()
    *kept, last = [each for each in configs if is_light or max(each[1:3]) <= WARPGROUP]
    return tuple(_fit(each, x, w, out, precision) for each in (*kept, Config(None, *last[1:])))


# The kernel


@tz.function
def _multiply(stages: Stages, ring: tz.Ring, work: Work) -> tz.Tile:
    """The consumers' side of a pass, which gives the float32 tile of `x @ w.T`."""
    (a, b), dtype = stages.operands(work), stages.x.data.dtype
    is_swapped = stages.w.data.dtype is not dtype or a.size < _atom_for(dtype).rows
    order = -1 if is_swapped else 1
    acc = tz.zeros((a.size, b.size)[::order], tz.int32 if dtype is tz.int8 else tz.float32)
    # It counts down, since ptxas would compute a bound, divisions and all, anew in each iteration.
    blocks: Any = work.end_block - work.first_block
    blocks = blocks.to(tz.int32)
    while blocks > 0:
        left, right = stages.sides(work, ring.wait())[::order]
        acc = multiply_block(acc, left, right, dtype, BLOCK_K, stages.config.precision)
        ring.release()
        blocks -= 1
    acc = acc.T if is_swapped else acc
    return acc * a.epilogue_scales(dtype)[:, None] * b.epilogue_scales(dtype)


@tz.function
def store_tile(
    acc: tz.Tile,
    corner: tuple[tz.Index, ...],
    epilogue: Epilogue,
    aligned_out: tz.Tensor | None,
    may_overrun: Any = True,
) -> None:
    """Store a tile to `epilogue.out`, a matrix. `aligned_out` is from `aligned_part`, and may be a stack.

    Unless the tile `may_overrun` the end of that matrix as far as that of `aligned_out`, TMA cannot clip it.
    """
    m, n = tz.span(corner[-2], acc.shape[0]), tz.span(corner[-1], acc.shape[1])
    if aligned_out is not None and aligned_out.shape[0] > 0 and may_overrun:
        tz.TensorMap(aligned_out, acc.shape).store(corner, epilogue.add_bias(acc, n))
    else:
        epilogue.store(m, n, acc)


@tz.function
def set_workgroup(config: Config) -> None:
    """A persistent kernel's first statement. The producer has a warpgroup beside `config.threads`."""
    tz.set_workgroup(config.threads + config.decoders + WARPGROUP, (config.cluster[1],))


@tz.function
def run(x: Matrix, w: Matrix, problem: Problem, config: Config, k_run: int, is_aligned: bool = True) -> None:
    """A persistent kernel's last statement. x has the unit's type, and both have whole, aligned rows."""
    stages = Stages(x, w, config, k_run, is_aligned)
    ring, tiles = stages.ring(), tz.TileScheduler(*problem.tile_counts(), _GROUP_N, axis=1)
    if tz.target().tensor_atoms:
        tensor_memory.run_roles(stages, ring, tiles, problem)
        return
    producers = WARPGROUP if any(stages.scale_shapes()) else tz.target().wave_size
    tz.run_roles(
        tz.Role(
            consume,
            tiles,
            problem,
            _multiply,
            stages,
            ring,
            threads=config.threads,
            registers=_CONSUMER_REGISTERS,
        ),
        tz.Role(
            each_pass, tiles, problem, stages.load, ring, threads=producers, registers=_PRODUCER_REGISTERS
        ),
    )


# In a program


@tz.function
def widened(x: Matrix, w: Matrix, config: Config) -> tuple[Matrix, int]:
    """Give x the unit's type, in a workspace if it has another. Also return the kernel's `k_run`."""
    dtype = unit_dtype(x, w, config.precision)
    k_run = k_run_for(x, w, dtype)
    if x.data.dtype is dtype:
        return x, k_run
    wide = allocate_wide(x, dtype)
    widen_rows[widening_grid(x)](x, wide.data, k_run)
    return wide, k_run


@tz.function
def aligned_part(out: tz.Tensor, config: Config) -> tz.Tensor | None:
    """The output if TMA can store to it, or else an empty slice of it. None if the kernel never would."""
    return out[: out.shape[0] if tz.can_map(out) else 0] if _stores_by_tma(config, out) else None


@tz.function
def grid_for(rows: tz.Index, columns: tz.Index, config: Config) -> tz.Index:
    """The grid of a persistent kernel for at most this many tiles."""
    cluster = config.cluster[1]
    return tz.persistent_grid(rows * tz.cdiv(columns, cluster) * cluster, cluster)
