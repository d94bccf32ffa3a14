"""The GPU kernels of a plain GEMM around the mainloops, and their launches, with or without split-K."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.gpu import heuristics, persistent
from terrazzo.ops.gemm.gpu.configs import Config, GpuOverride, dense_configs
from terrazzo.ops.gemm.gpu.mainloop import (
    CHUNK_BYTES,
    configs_for,
    mainloop,
    mma_dtype,
    needs_fnuz,
    to_fnuz,
)
from terrazzo.ops.gemm.gpu.stages import Work
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix

# Tile rasterisation: this many M tiles sweep all of N before the next ones start, so that they stay in L2.
GROUP_M = 16
# The reduction loads this many splits at once, or it would wait for memory once for each.
REDUCE_BLOCK_N, REDUCE_SPLITS = 1024, 8
# A tile's offsets are 32-bit, and so are the sums of int8 products.
MAX_TILE_ROWS, MAX_K, MAX_INT8_K = 256, 1_000_000, (1 << 17) - 1


@tz.kernel
def copy_rows(source: tz.Tensor, copy: tz.Tensor) -> None:
    """Copy a matrix or a batch into zero-padded rows, converting to e4m3fnuz if the dtypes differ."""
    row, count = (tz.program_id(2), tz.program_id(0))[3 - source.ndim :], CHUNK_BYTES // source.dtype.itemsize
    columns = tz.lanes((tz.program_id(1) * tz.target().threads + tz.thread_id()) * count, count)
    if columns.start < copy.shape[-1]:
        chunk = source[*row, columns]
        copy.unchecked()[*row, columns] = chunk if copy.dtype is source.dtype else to_fnuz(chunk)


@tz.function
def _padded_copy(matrix: Matrix, dtype: tz.DType) -> Matrix:
    *batch, rows, columns = matrix.data.shape
    chunks = tz.cdiv(columns * dtype.itemsize, CHUNK_BYTES)
    copy = tz.workspace((*batch, rows, chunks * (CHUNK_BYTES // dtype.itemsize)), dtype)
    copy_rows[rows, tz.cdiv(chunks, tz.target().threads), *batch](matrix.data, copy)
    return Matrix(copy, *matrix[1:])


@tz.function
def align_rows(matrix: Matrix) -> Matrix:
    """In a program: return the operand, or a padded copy if its rows are not whole, aligned chunks."""
    limit = MAX_INT8_K if matrix.element() is tz.int8 else MAX_K
    tz.require(matrix.K <= limit, f"K is {matrix.K}; on a GPU it should be at most {limit}")
    return matrix if tz.can_feed(matrix.data, MAX_TILE_ROWS) else _padded_copy(matrix, matrix.data.dtype)


@tz.kernel
def gemm_kernel(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    partials: tz.Tensor | None,
    alpha: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """Compute one tile of `alpha * x @ w.T`. Grid axis 2 splits K if there are `partials`, else groups M."""
    tz.set_workgroup(config.threads, config.cluster)
    group, split = (tz.program_id(2), 0) if partials is None else (0, tz.program_id(2))
    row, column = heuristics.my_tile(tz.num_programs(0), config)
    m0, n0 = (group * GROUP_M + row) * config.block_m, column * config.block_n
    if m0 >= x.rows and config.cluster == (1, 1):
        return
    blocks = tz.cdiv(x.K, BLOCK_K)
    per_split = (
        blocks if partials is None else tz.cdiv(blocks.to(tz.uint32), tz.num_programs(2).to(tz.uint32))
    )
    acc = mainloop(x, w, m0, n0, config, (split * per_split, min(split * per_split + per_split, blocks)))

    m, n = tz.span(m0, config.block_m), tz.span(n0, config.block_n)
    if partials is not None and tz.num_programs(2) > 1:
        partials[split, m, n] = acc * alpha
    else:
        epilogue.store(m, n, acc * alpha)


class _Dense(NamedTuple):
    """The `stages.Problem` of a plain GEMM. Each split of K has its own rows of the grid of tiles."""

    K: tz.Index
    epilogue: Epilogue
    partials: tz.Tensor | None
    aligned_out: tz.Tensor | None
    config: Config

    @tz.function
    def _splits(self) -> tz.Index:
        return 1 if self.partials is None else tz.maximum(self.partials.shape[0], 1).to(tz.uint32)

    @tz.function
    def _locate(self, row: Any, column: tz.Index) -> tuple[tz.Index, tz.Index, tz.Index]:
        """A tile's split, its first row and its first column."""
        row, split = (row, 0) if self.partials is None else divmod(row.to(tz.uint32), self._splits())
        return split, row.to(tz.int64) * self.config.block_m, column * self.config.block_n

    @tz.function
    def tile_counts(self) -> tuple[tz.Index, tz.Index]:
        M, N = self.epilogue.out.shape
        return tz.cdiv(M, self.config.block_m) * self._splits(), tz.cdiv(N, self.config.block_n)

    @tz.function
    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]:
        (split, m0, n0), blocks = self._locate(row, column), tz.cdiv(self.K, BLOCK_K).to(tz.uint32)
        per_split = tz.cdiv(blocks, self._splits())
        return [Work(m0, n0, split * per_split, min(split * per_split + per_split, blocks))]

    @tz.function
    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None:
        (split, m0, n0), (acc,) = self._locate(row, column), products
        if self.partials is not None and self._splits() > 1:
            self.partials[split, tz.span(m0, self.config.block_m), tz.span(n0, self.config.block_n)] = acc
        else:
            persistent.store_tile(acc, (m0, n0), self.epilogue, self.aligned_out)


@tz.kernel
def persistent_gemm_kernel(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    partials: tz.Tensor | None,
    aligned_out: tz.Tensor | None,
    k_run: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """Compute this workgroup's tiles of `x @ w.T`, on the warp-specialised mainloop."""
    persistent.set_workgroup(config)
    persistent.run(x, w, _Dense(x.K, epilogue, partials, aligned_out, config), config, k_run)


@tz.kernel
def splitk_reduce(partials: tz.Tensor, epilogue: Epilogue) -> None:
    """Sum the split-K partials in a fixed order, so that results repeat bit for bit, and run the epilogue."""
    m, n = tz.program_id(0), tz.span(tz.program_id(1) * REDUCE_BLOCK_N, REDUCE_BLOCK_N)
    acc = tz.zeros(REDUCE_BLOCK_N)
    for first in range(0, partials.shape[0], REDUCE_SPLITS):
        for part in [
            partials.load((first + i, m, n), 0.0, first + i < partials.shape[0]) for i in range(REDUCE_SPLITS)
        ]:
            acc += part
    epilogue.store(m, n, acc)


# The documented symbols of `terrazzo compile`'s binaries.
gemm_kernel.symbol = persistent_gemm_kernel.symbol = "multiply_tiles"
splitk_reduce.symbol = "add_parts"


@tz.function
def _split_k(x: Matrix, w: Matrix, tiles: tz.Index, config: Config) -> tuple[tz.Index, tz.Tensor | None]:
    """How many ways to split K, and the workspace for the partial sums, which is empty for one way."""
    if not config.split_k_workgroups:
        return 1, None
    splits = heuristics.splits_of(x, w, tiles, config)
    return splits, tz.workspace((splits if splits > 1 else 0, x.rows, w.rows), tz.float32)


@tz.function
def _reduce_splits(partials: tz.Tensor | None, epilogue: Epilogue) -> None:
    if partials is not None and partials.shape[0] > 1:
        splitk_reduce[partials.shape[1], tz.cdiv(partials.shape[2], REDUCE_BLOCK_N)](partials, epilogue)


@tz.function
def _launch_persistent(x: Matrix, w: Matrix, epilogue: Epilogue, config: Config) -> None:
    (x, k_run), aligned_out = persistent.widened(x, w, config), persistent.aligned_part(epilogue.out, config)
    m_tiles, n_tiles = tz.cdiv(x.rows, config.block_m), tz.cdiv(w.rows, config.block_n)
    splits, partials = _split_k(x, w, m_tiles * n_tiles, config)
    grid = persistent.grid_for(m_tiles * splits, n_tiles, config)
    persistent_gemm_kernel[grid](x, w, epilogue, partials, aligned_out, k_run, config)
    _reduce_splits(partials, epilogue)


@tz.function
def launch_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, config: Config) -> None:
    """Launch the GEMM in one configuration. Both operands have been through `align_rows`."""
    if config.is_persistent:
        _launch_persistent(x, w, epilogue, config)
        return
    # For large M, convert each operand to e4m3fnuz once, and not in every workgroup that reads it.
    dtype = mma_dtype(x, w)
    converts = [config.max_m is None and needs_fnuz(each, dtype) for each in (x, w)]
    x, w = [_padded_copy(each, dtype) if due else each for each, due in zip((x, w), converts, strict=True)]
    alpha = 1 << sum(converts)

    m_tiles = tz.cdiv(x.rows, config.block_m * config.cluster[0]) * config.cluster[0]
    n_tiles = tz.cdiv(w.rows, config.block_n * config.cluster[1]) * config.cluster[1]
    splits, partials = _split_k(x, w, m_tiles * n_tiles, config)
    grid = m_tiles, n_tiles, splits
    if partials is None:
        grid = min(m_tiles, GROUP_M), n_tiles, tz.cdiv(m_tiles, GROUP_M)
    gemm_kernel[grid](x, w, epilogue, partials, alpha, config)
    _reduce_splits(partials, epilogue)


@tz.function
def gemm_configs(x: Matrix, w: Matrix, out: tz.Tensor, precision: str) -> tuple[Config, ...]:
    """A plain GEMM's configurations, from the smallest M up: the warp-specialised ones, if those serve."""
    return (
        heuristics.costed_configs(x, w)
        or persistent.persistent_configs(dense_configs(), x, w, precision, out)
        or configs_for(x, w, precision)
    )


@tz.function
def gemm(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    precision: str = "exact",
    configs: GpuOverride | tuple[Config, ...] | None = None,
) -> None:
    """Launch `x @ w.T` in a configuration that takes this M. `configs` replaces the chip's own."""
    x, w = align_rows(x), align_rows(w)
    own = gemm_configs(x, w, epilogue.out, precision)
    configs = configs.apply(own) if isinstance(configs, GpuOverride) else configs or own
    chosen = heuristics.choose(x, w, configs)
    for number, config in enumerate(configs):
        if number == chosen:
            launch_gemm(x, w, epilogue, config)
