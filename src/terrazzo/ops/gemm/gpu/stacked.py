"""The GPU kernels of batched and grouped GEMMs, whose w is a stack of matrices, and their launches."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.gpu import persistent
from terrazzo.ops.gemm.gpu.configs import Config, stack_configs
from terrazzo.ops.gemm.gpu.kernel import align_rows
from terrazzo.ops.gemm.gpu.mainloop import configs_for, mainloop
from terrazzo.ops.gemm.gpu.stages import Work
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix

_ZEROED_COLUMNS = 128


@tz.function
def _configs(x: Matrix, w: Matrix, out: tz.Tensor) -> tuple[Config, ...]:
    """The warp-specialised configurations, or else the two smallest: a stack fills the chip with those."""
    small, medium, *_ = configs_for(x, w)
    own = persistent.persistent_configs(stack_configs(), x, w, "exact", out)
    return own or (small, Config(None, *medium[1:]))


# Batches


@tz.function
def _find_batch_tile(row: Any, M: tz.Index, block_m: int) -> tuple[tz.Index, tz.Index]:
    """The member and the first row of a tile, where each member's tiles follow those of the one before."""
    batch, m_tile = divmod(row.to(tz.uint32), tz.maximum(tz.cdiv(M, block_m).to(tz.uint32), 1))
    return batch, m_tile.to(tz.int64) * block_m


class _Batch(NamedTuple):
    """The `stages.Problem` of a batched GEMM."""

    K: tz.Index
    epilogue: Epilogue
    aligned_out: tz.Tensor | None
    config: Config

    @tz.function
    def _locate(self, row: tz.Index, column: tz.Index) -> tuple[tz.Index, tz.Index, tz.Index]:
        return *_find_batch_tile(
            row, self.epilogue.out.shape[1], self.config.block_m
        ), column * self.config.block_n

    @tz.function
    def tile_counts(self) -> tuple[tz.Index, tz.Index]:
        count, M, N = self.epilogue.out.shape
        return count * tz.cdiv(M, self.config.block_m), tz.cdiv(N, self.config.block_n)

    @tz.function
    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]:
        batch, m0, n0 = self._locate(row, column)
        return [Work(m0, n0, 0, tz.cdiv(self.K, BLOCK_K), batch)]

    @tz.function
    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None:
        corner = self._locate(row, column)
        persistent.store_tile(products[0], corner, self.epilogue.member(corner[0]), self.aligned_out)


@tz.kernel
def persistent_batched_gemm_kernel(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    aligned_out: tz.Tensor | None,
    k_run: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    persistent.set_workgroup(config)
    persistent.run(x, w, _Batch(x.K, epilogue, aligned_out, config), config, k_run)


@tz.kernel
def batched_gemm_kernel(x: Matrix, w: Matrix, epilogue: Epilogue, config: tz.Const[Config]) -> None:
    tz.set_workgroup(config.threads)
    (batch, m0), n0 = (
        _find_batch_tile(tz.program_id(0), x.rows, config.block_m),
        tz.program_id(1) * config.block_n,
    )
    acc = mainloop(x.member(batch), w.member(batch), m0, n0, config)
    epilogue.member(batch).store(tz.span(m0, config.block_m), tz.span(n0, config.block_n), acc)


@tz.function
def batched_gemm(x: Matrix, w: Matrix, epilogue: Epilogue) -> None:
    """Launch `x[b] @ w[b].T` for every b."""
    x, w = align_rows(x), align_rows(w)
    for config in _configs(x, w, epilogue.out):
        if config.max_m is None or x.rows <= config.max_m:
            tiles = x.data.shape[0] * tz.cdiv(x.rows, config.block_m), tz.cdiv(w.rows, config.block_n)
            if config.is_persistent:
                (wide, k_run), aligned_out = (
                    persistent.widened(x, w, config),
                    persistent.aligned_part(epilogue.out, config),
                )
                grid = persistent.grid_for(*tiles, config)
                persistent_batched_gemm_kernel[grid](wide, w, epilogue, aligned_out, k_run, config)
            else:
                batched_gemm_kernel[tiles](x, w, epilogue, config)
            break


# Groups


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
        acc = epilogue.member(group).add_bias(acc, n)
    epilogue.out[:m_end][m, n] = acc


@tz.kernel
def plan_groups(sizes: tz.Tensor, out: tz.Tensor, plan: tz.Tensor, block_m: tz.Const[int]) -> None:
    """Write `_find_group_tile` of each row of tiles to `plan`, and clear the leftover rows of `out`.

    The last row of `plan` gets the number of rows of tiles in groups, or 0 if the sizes are wrong. They are
    checked here because a failure among warp roles would end the process's use of the GPU.
    """
    tile, is_writer = tz.program_id(0), tz.thread_id() == 0
    if is_writer:
        plan[tile, 0] = 0
    group, m0, m_end = _find_group_tile(sizes, out.shape[0], block_m)
    if group == sizes.shape[0] and m0 < m_end:
        for n0 in range(0, out.shape[1], _ZEROED_COLUMNS):
            out[tz.span(m0, block_m), tz.span(n0, _ZEROED_COLUMNS)] = 0
    if tile == plan.shape[0] - 1:
        group = 0
        for each in range(sizes.shape[0]):
            group += tz.cdiv(sizes[each].to(tz.int64), block_m)
    if is_writer:
        plan[tile, 0], plan[tile, 1], plan[tile, 2] = group, m0, m_end


class _Groups(NamedTuple):
    """The `stages.Problem` of a grouped GEMM. `plan` is from `plan_groups`."""

    K: tz.Index
    plan: tz.Tensor
    epilogue: Epilogue
    aligned_out: tz.Tensor | None
    config: Config

    @tz.function
    def tile_counts(self) -> tuple[tz.Index, tz.Index]:
        return self.plan[self.plan.shape[0] - 1, 0], tz.cdiv(self.epilogue.out.shape[1], self.config.block_n)

    @tz.function
    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]:
        group, m0 = self.plan[row, 0], self.plan[row, 1]
        return [Work(m0, column * self.config.block_n, 0, tz.cdiv(self.K, BLOCK_K), group)]

    @tz.function
    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None:
        group, m0, m_end = [self.plan[row, field] for field in range(3)]
        out, bias = self.epilogue.member(group)
        corner, is_whole = (m0, column * self.config.block_n), m0 + self.config.block_m <= m_end
        persistent.store_tile(products[0], corner, Epilogue(out[:m_end], bias), self.aligned_out, is_whole)


@tz.kernel
def persistent_grouped_gemm_kernel(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    plan: tz.Tensor,
    aligned_out: tz.Tensor | None,
    k_run: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    persistent.set_workgroup(config)
    persistent.run(x, w, _Groups(x.K, plan, epilogue, aligned_out, config), config, k_run)


@tz.function
def grouped_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor) -> None:
    """Launch a grouped GEMM. `sizes` stays on the GPU, so the grid covers the worst case."""
    x, w, groups = align_rows(x), align_rows(w), sizes.shape[0]
    for config in _configs(x, w, epilogue.out):
        if config.max_m is None or x.rows <= config.max_m * groups:
            tiles = tz.cdiv(x.rows, config.block_m) + groups + 1, tz.cdiv(w.rows, config.block_n)
            if config.is_persistent:
                plan = tz.workspace((tiles[0], 3), tz.int64)
                plan_groups[tiles[0]](sizes, epilogue.out, plan, config.block_m)
                (wide, k_run), aligned_out = (
                    persistent.widened(x, w, config),
                    persistent.aligned_part(epilogue.out, config),
                )
                grid = persistent.grid_for(*tiles, config)
                persistent_grouped_gemm_kernel[grid](wide, w, epilogue, plan, aligned_out, k_run, config)
            else:
                grouped_gemm_kernel[tiles](x, w, epilogue, sizes, config)
            break
