"""The GPU kernel of batched and grouped GEMMs, whose w is a stack of matrices, and its launches."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.gpu import persistent
from terrazzo.ops.gemm.gpu.configs import Config, stack_configs
from terrazzo.ops.gemm.gpu.kernel import align_rows
from terrazzo.ops.gemm.gpu.mainloop import configs_for, mainloop
from terrazzo.ops.gemm.gpu.stages import Work
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix

# `plan_groups` scans this many sizes at once, and clears this many columns.
_SCANNED_GROUPS, _ZEROED_COLUMNS = 256, 128


class _Batch(NamedTuple):
    """The `stages.Problem` of a batched GEMM. Each member's rows of tiles follow those of the one before."""

    K: tz.Index
    epilogue: Epilogue
    aligned_out: tz.Tensor | None
    config: Config

    @tz.function
    def _locate(self, row: Any, column: tz.Index) -> tuple[tz.Index, tz.Index, tz.Index]:
        """A tile's member, its first row and its first column."""
        m_tiles = tz.cdiv(self.epilogue.out.shape[1], self.config.block_m)
        batch, m_tile = divmod(row.to(tz.uint32), tz.maximum(m_tiles.to(tz.uint32), 1))
        return batch, m_tile.to(tz.int64) * self.config.block_m, column * self.config.block_n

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
def plan_groups(sizes: tz.Tensor, out: tz.Tensor, plan: tz.Tensor, block_m: tz.Const[int]) -> None:
    """Write a row of tiles' group, first row and group's end to `plan`, or clear it in `out` if it has none.

    The last row of `plan` gets the number of rows of tiles in groups, or 0 if the sizes are wrong. They are
    checked here because a failure among warp roles would end the process's use of the GPU.
    """
    tile, is_writer, M, count = tz.program_id(0), tz.thread_id() == 0, out.shape[0], sizes.shape[0]
    if is_writer:
        plan[tile, 0] = 0
    # Of all groups, and of those that end before this row of tiles.
    rows, tiles, rows_before, tiles_before, group = 0, 0, 0, 0, 0
    for first in range(0, count, _SCANNED_GROUPS):
        groups = tz.span(first, _SCANNED_GROUPS)
        own = tz.minimum(sizes[groups].to(tz.int64), M + 1)
        suspect = tz.min(tz.where(own < 0, groups, count - 1))
        tz.require(
            sizes[suspect] >= 0, f"group_sizes[{suspect}] is {sizes[suspect]}; it should not be negative"
        )
        own_tiles = tz.cdiv(own, block_m)
        is_before = (tiles + tz.cumsum(own_tiles) <= tile) & (groups < count)
        rows_before += tz.sum(tz.where(is_before, own, 0))
        tiles_before += tz.sum(tz.where(is_before, own_tiles, 0))
        group += tz.sum(is_before)
        rows, tiles = rows + tz.sum(own), tiles + tz.sum(own_tiles)
        tz.require(rows <= M, f"group_sizes add up to more than the {M} rows of x")
    m0 = rows_before + (tile - tiles_before) * block_m
    if group == count and m0 < M:
        for n0 in range(0, out.shape[1], _ZEROED_COLUMNS):
            out[tz.span(m0, block_m), tz.span(n0, _ZEROED_COLUMNS)] = 0
    if is_writer:
        plan[tile, 0] = tiles if tile == plan.shape[0] - 1 else group
        plan[tile, 1], plan[tile, 2] = m0, rows_before + sizes[group] if group < count else M


class _Groups(NamedTuple):
    """The `stages.Problem` of a grouped GEMM. `plan` is from `plan_groups`."""

    K: tz.Index
    epilogue: Epilogue
    aligned_out: tz.Tensor | None
    config: Config
    plan: tz.Tensor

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
def stacked_gemm_kernel(
    x: Matrix,
    w: Matrix,
    epilogue: Epilogue,
    plan: tz.Tensor | None,
    aligned_out: tz.Tensor | None,
    k_run: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """Compute this workgroup's tiles of a grouped GEMM, or without a `plan`, of a batched one."""
    fields = x.K, epilogue, aligned_out, config
    problem = _Batch(*fields) if plan is None else _Groups(*fields, plan)
    if config.is_persistent:
        persistent.set_workgroup(config)
        persistent.run(x, w, problem, config, k_run)
        return
    tz.set_workgroup(config.threads)
    tile = tz.program_id(0), tz.program_id(1)
    if plan is None or tile[0] < problem.tile_counts()[0]:
        (work,) = problem.passes(*tile)
        own = x.member(work.member) if plan is None else x
        problem.store(*tile, [mainloop(own, w.member(work.member), work.m0, work.n0, config)])


@tz.function
def _launch(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor | None, config: Config) -> None:
    count, m_tiles, plan = w.data.shape[0], tz.cdiv(x.rows, config.block_m), None
    # The sizes stay on the GPU, so the grid covers the worst case.
    tiles = count * m_tiles if sizes is None else m_tiles + count + 1, tz.cdiv(w.rows, config.block_n)
    if sizes is not None:
        plan = tz.workspace((tiles[0], 3), tz.int64)
        plan_groups[tiles[0]](sizes, epilogue.out, plan, config.block_m)
    if config.is_persistent:
        (x, k_run), grid = persistent.widened(x, w, config), persistent.grid_for(*tiles, config)
        aligned_out = persistent.aligned_part(epilogue.out, config)
        stacked_gemm_kernel[grid](x, w, epilogue, plan, aligned_out, k_run, config)
    else:
        stacked_gemm_kernel[tiles](x, w, epilogue, plan, None, 0, config)


@tz.function
def stacked_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor | None) -> None:
    """Launch a grouped GEMM, or without `sizes`, `x[b] @ w[b].T` for every b."""
    x, w = align_rows(x), align_rows(w)
    # A stack fills the chip with the plain mainloop's two smallest tiles.
    small, medium, *_ = configs_for(x, w)
    configs = persistent.persistent_configs(stack_configs(), x, w, "exact", epilogue.out)
    for config in configs or (small, Config(None, *medium[1:])):
        if config.max_m is None or x.rows <= config.max_m * (1 if sizes is None else sizes.shape[0]):
            _launch(x, w, epilogue, sizes, config)
            break
