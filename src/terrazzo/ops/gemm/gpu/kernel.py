"""The GPU kernels around the mainloop, and their launches: plain and split-K, batched, and grouped GEMMs."""

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config, GpuOverride
from terrazzo.ops.gemm.gpu.mainloop import configs_for, mainloop, mma_dtype, needs_fnuz, to_fnuz
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix

# The width and the alignment of a vectorised global load.
CHUNK_BYTES = 16
# Tile rasterisation: this many M tiles sweep all of N before the next ones start, so that they stay in L2.
GROUP_M = 16
# A split of fewer K blocks costs more to reduce than it saves.
MIN_SPLIT_BLOCKS = 4
REDUCE_BLOCK_N = 1024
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
    data, limit = matrix.data.unchecked(), MAX_INT8_K if matrix.element() is tz.int8 else MAX_K
    tz.require(matrix.K <= limit, f"K is {matrix.K}; on a GPU it should be at most {limit}")
    is_aligned = tz.can_feed(data if data.ndim == 2 else data[0], MAX_TILE_ROWS)
    if data.ndim == 3:
        is_aligned = is_aligned and data[1].is_aligned(CHUNK_BYTES)
    return matrix if is_aligned else _padded_copy(matrix, data.dtype)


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
    m0, n0 = (group * GROUP_M + tz.program_id(0)) * config.block_m, tz.program_id(1) * config.block_n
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


@tz.kernel
def splitk_reduce(partials: tz.Tensor, epilogue: Epilogue) -> None:
    """Sum the split-K partials in a fixed order, so that results repeat bit for bit, and run the epilogue."""
    m, n = tz.program_id(0), tz.span(tz.program_id(1) * REDUCE_BLOCK_N, REDUCE_BLOCK_N)
    acc = tz.zeros(REDUCE_BLOCK_N)
    for split in range(partials.shape[0]):
        acc += partials[split, m, n]
    epilogue.store(m, n, acc)


# The documented symbols of `terrazzo compile`'s binaries.
gemm_kernel.symbol, splitk_reduce.symbol = "multiply_tiles", "add_parts"


@tz.function
def launch_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, config: Config) -> None:
    """Launch the GEMM in one configuration. Both operands have been through `align_rows`."""
    # For large M, convert each operand to e4m3fnuz once, and not in every workgroup that reads it.
    dtype = mma_dtype(x, w)
    converts = [config.max_m is None and needs_fnuz(each, dtype) for each in (x, w)]
    x, w = [_padded_copy(each, dtype) if due else each for each, due in zip((x, w), converts, strict=True)]
    alpha = 1 << sum(converts)

    m_tiles = tz.cdiv(x.rows, config.block_m * config.cluster[0]) * config.cluster[0]
    n_tiles = tz.cdiv(w.rows, config.block_n * config.cluster[1]) * config.cluster[1]
    if not config.split_k_workgroups:
        grid = min(m_tiles, GROUP_M), n_tiles, tz.cdiv(m_tiles, GROUP_M)
        gemm_kernel[grid](x, w, epilogue, None, alpha, config)
        return
    blocks = tz.cdiv(x.K, BLOCK_K)
    wanted = max(1, config.split_k_workgroups // (m_tiles * n_tiles))
    splits = max(1, tz.cdiv(blocks, max(MIN_SPLIT_BLOCKS, tz.cdiv(blocks, wanted))))
    partials = tz.workspace((splits if splits > 1 else 0, x.rows, w.rows), tz.float32)
    gemm_kernel[m_tiles, n_tiles, splits](x, w, epilogue, partials, alpha, config)
    if splits > 1:
        splitk_reduce[x.rows, tz.cdiv(w.rows, REDUCE_BLOCK_N)](partials, epilogue)


@tz.function
def gemm(
    x: Matrix, w: Matrix, epilogue: Epilogue, configs: GpuOverride | tuple[Config, ...] | None = None
) -> None:
    """Launch `x @ w.T` in the first configuration that takes this M. `configs` replaces the chip's own."""
    x, w = align_rows(x), align_rows(w)
    configs = configs.apply(configs_for(x, w)) if isinstance(configs, GpuOverride) else configs
    for config in configs or configs_for(x, w):
        if config.max_m is None or x.rows <= config.max_m:
            launch_gemm(x, w, epilogue, config)
            break


@tz.function
def _batch_configs(x: Matrix, w: Matrix) -> tuple[Config, ...]:
    """The two smallest configurations, since a batch or a group fills the chip without the larger tiles."""
    small, medium, *_ = configs_for(x, w)
    return small, Config(None, *medium[1:])


@tz.kernel
def batched_gemm_kernel(x: Matrix, w: Matrix, epilogue: Epilogue, config: tz.Const[Config]) -> None:
    tz.set_workgroup(config.threads)
    m_tiles = tz.cdiv(x.rows, config.block_m).to(tz.uint32)
    batch, m_tile = divmod(tz.program_id(0).to(tz.uint32), m_tiles)
    m0, n0 = m_tile.to(tz.int64) * config.block_m, tz.program_id(1) * config.block_n
    acc = mainloop(x.member(batch), w.member(batch), m0, n0, config)
    epilogue.member(batch).store(tz.span(m0, config.block_m), tz.span(n0, config.block_n), acc)


@tz.function
def batched_gemm(x: Matrix, w: Matrix, epilogue: Epilogue) -> None:
    """Launch `x[b] @ w[b].T` for every b."""
    x, w = align_rows(x), align_rows(w)
    for config in _batch_configs(x, w):
        if config.max_m is None or x.rows <= config.max_m:
            grid = x.data.shape[0] * tz.cdiv(x.rows, config.block_m), tz.cdiv(w.rows, config.block_n)
            batched_gemm_kernel[grid](x, w, epilogue, config)
            break


@tz.function
def _find_group_tile(sizes: tz.Tensor, M: tz.Index, block_m: int) -> tuple[tz.Index, tz.Index, tz.Index]:
    """Find this workgroup's group, its first row, and the group's end. Leftover rows form one last group."""
    tile, start = tz.program_id(0), 0
    for group in range(sizes.shape[0]):
        size = sizes[group].to(tz.int64)
        tz.require(size >= 0, f"group_sizes[{group}] is {size}; it should not be negative")
        tz.require(size <= M - start, f"group_sizes add up to more than the {M} rows of x")
        if tile < tz.cdiv(size, block_m):
            return group, start + tile * block_m, start + size
        tile, start = tile - tz.cdiv(size, block_m), start + size
    return sizes.shape[0], start + tile * block_m, M


@tz.kernel
def grouped_gemm_kernel(
    x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor, config: tz.Const[Config]
) -> None:
    tz.set_workgroup(config.threads)
    group, m0, m_end = _find_group_tile(sizes, x.rows, config.block_m)
    if m0 >= m_end:
        return
    n0 = tz.program_id(1) * config.block_n
    m, n = tz.span(m0, config.block_m), tz.span(n0, config.block_n)
    acc = tz.zeros((config.block_m, config.block_n))
    if group < sizes.shape[0]:
        acc = mainloop(x, w.member(group), m0, n0, config)
        bias = epilogue.member(group).bias
        acc = acc if bias is None else acc + bias[n]
    epilogue.out[:m_end][m, n] = acc


@tz.function
def grouped_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor) -> None:
    """Launch a grouped GEMM. `sizes` stays on the GPU, so the grid covers the worst case."""
    x, w, groups = align_rows(x), align_rows(w), sizes.shape[0]
    for config in _batch_configs(x, w):
        if config.max_m is None or x.rows <= config.max_m * groups:
            grid = tz.cdiv(x.rows, config.block_m) + groups + 1, tz.cdiv(w.rows, config.block_n)
            grouped_gemm_kernel[grid](x, w, epilogue, sizes, config)
            break
