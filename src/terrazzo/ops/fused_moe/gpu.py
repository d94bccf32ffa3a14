"""The MoE's two grouped GEMMs on GPUs. A workgroup multiplies one sorted block by a tile of its expert."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.operands import Layer, Routing, Variant
from terrazzo.ops.gemm.gpu import heuristics, persistent
from terrazzo.ops.gemm.gpu.configs import Config, expert_configs
from terrazzo.ops.gemm.gpu.kernel import align_rows
from terrazzo.ops.gemm.gpu.mainloop import block_scaled, configs_for, mainloop
from terrazzo.ops.gemm.gpu.stages import Work
from terrazzo.ops.gemm.gpu.widening import WIDENED_ROWS, allocate_wide, widen_tile, widening_grid
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix
from terrazzo.ops.packing import SQUARE

MAX_CHUNK_PAIRS = 1 << 15
# Rows of workspace are zero-padded to a multiple of this, so that they are whole load chunks in any format.
PADDING = 32
# With fewer threads, the gate and up accumulators together would spill.
_MIN_GEMM1_THREADS = 256
# A row is copied in tiles of this many bytes, which all load at once.
_COPY_THREADS, _COPY_BYTES = 128, 8192
# A token's results are summed in tiles of this width, with this many slots' loads in flight.
_SUM_WIDTH, _SLOTS, _MAX_ACROSS = 1024, 8, 1024


@tz.function
def _has_row_scales(x: Matrix) -> bool:
    return x.scale_block()[0] == 1


@tz.function
def _reach(routing: Routing) -> tz.Index:
    """The positions that the persistent kernels may read: TMA copies whole tiles, even for a short block."""
    return tz.cdiv(routing.sorted.num_positions() + expert_configs()[-1].block_m, WIDENED_ROWS) * WIDENED_ROWS


@tz.kernel
def _permute_tokens(x: Matrix, routing: Routing, permuted: Matrix, padded: list[tz.Tensor]) -> None:
    """Copy one token's row of x, and its scales, to a sorted position. Past the last, clear `padded`."""
    tz.set_workgroup(_COPY_THREADS)
    position = tz.program_id(0)
    if position < routing.sorted.num_positions():
        token = routing.first_token + routing.token_and_slot(position)[0]
        copies = [(x.data, permuted.data, _COPY_BYTES // x.data.dtype.itemsize)]
        copies = [*copies, (x.scale, permuted.scale, _COPY_THREADS)] if _has_row_scales(x) else copies
        for source, copy, width in copies:
            for start in range(0, copy.shape[1], width):
                copy[position, tz.span(start, width)] = source[token, tz.span(start, width)]
    elif padded and position < _reach(routing):
        for rows in padded:
            for start in range(0, rows.shape[1], 4 * _COPY_THREADS):
                rows[position, tz.span(start, 4 * _COPY_THREADS)] = 0


@tz.kernel
def _widen_tokens(x: Matrix, routing: Routing, wide: tz.Tensor, k_run: tz.Const[int]) -> None:
    if tz.program_id(0) * WIDENED_ROWS < _reach(routing):
        widen_tile(x, wide, k_run)


@tz.function
def _first_rows(x: Matrix, end: tz.Index) -> Matrix:
    """Cut x at a block's end, since the rows after it may never have been written."""
    scale = x.scale[:end] if _has_row_scales(x) else x.scale
    return Matrix(x.data[:end], scale, x.scheme, None, end, x.K, x.extra)


class _Projection(NamedTuple):
    """One of the two GEMMs, as a `stages.Problem` whose rows of tiles are the sorted blocks.

    The first has a `variant`: it activates its gate and up projections. The second has none, and may have
    the `aligned_out` of `persistent.store_tile`.
    """

    routing: Routing
    layer: Layer
    out: tz.Tensor
    aligned_out: tz.Tensor | None
    variant: Variant | None
    config: Config

    @tz.function
    def halves(self) -> int:
        return 1 if self.variant is None else self.variant.halves()

    @tz.function
    def is_aligned(self) -> bool:
        return self.variant is None or self.variant.is_aligned

    @tz.function
    def _width(self) -> tz.Index:
        return self.layer.weights.rows // self.halves()

    @tz.function
    def tile_counts(self) -> tuple[tz.Index, tz.Index]:
        return self.routing.sorted.num_blocks(), tz.cdiv(self.out.shape[1], self.config.block_n)

    @tz.function
    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]:
        (expert, m0, _), n0 = self.routing.sorted.block(row), column * self.config.block_n
        blocks = tz.cdiv(self.layer.weights.K, BLOCK_K)
        return [Work(m0, n0 + n * self._width(), 0, blocks, expert) for n in range(self.halves())]

    @tz.function
    def _routing_weights(self, m: tz.Span, end: tz.Index) -> tz.Tile:
        pairs, k = self.routing.sorted.pairs[:end][m], self.routing.weights.shape[1].to(tz.int32)
        weights = tz.zeros(self.config.block_m)
        for slot in range(k):
            weights = tz.where(pairs % k == slot, self.routing.weights[pairs // k, slot], weights)
        return weights

    @tz.function
    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None:
        (expert, m0, M), config, variant = self.routing.sorted.block(row), self.config, self.variant
        m = tz.span(m0, config.block_m)
        if variant is not None and variant.weighs_first:
            weights = self._routing_weights(m, m0 + M)
            products = [each * weights[:, None] for each in products]
        # Beside decoders, there are too few registers to activate a whole large tile at once.
        is_cut = variant is not None and config.decoders and config.block_m >= config.block_n
        width = config.block_n // 2 if is_cut else config.block_n
        for left in tz.unrolled(0, config.block_n, width):
            n = tz.span(column * config.block_n + left, width)
            parts = [each[:, left : left + width] for each in products] if is_cut else products
            halves: list[Any] = [
                self.layer.add_bias(each, expert, tz.span(n.start + half * self._width(), width))
                for half, each in enumerate(parts)
            ]
            if variant is not None:
                halves = [tz.where(n < self._width(), variant.activation.apply(halves), 0.0)]
            own, is_whole = Epilogue(self.out[: m0 + M], None), config.block_m == M
            persistent.store_tile(halves[0], (m0, n.start), own, self.aligned_out, is_whole)


@tz.function
def _compute_tile(x: Matrix, problem: _Projection) -> None:
    """Compute this workgroup's one tile, on the mainloop that every chip has."""
    blocks, config = problem.routing.sorted.num_blocks(), problem.config
    row, column = heuristics.my_tile(blocks, config)
    if row >= blocks:
        return
    (expert, m0, M), halves = problem.routing.sorted.block(row), problem.halves()
    x, w = _first_rows(x, m0 + M), problem.layer.weights.member(expert)
    gate = up = tz.zeros((config.block_m, config.block_n))
    for half in range(halves):  # a run-time loop, so that the mainloop is compiled once
        n0 = half * (w.rows // halves) + column * config.block_n
        gate, up = up, mainloop(x, w, m0, n0, config, is_aligned=problem.is_aligned())
        if halves > 1:
            tz.barrier(memory="shared")
    problem.store(row, column, [gate, up][-halves:])


@tz.kernel
def moe_gemm(
    x: Matrix,
    routing: Routing,
    layer: Layer,
    out: tz.Tensor,
    aligned_out: tz.Tensor | None,
    variant: tz.Const[Variant | None],
    k_run: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """Multiply each sorted block of x by its expert's layer. With a `variant`, activate the result."""
    problem = _Projection(routing, layer, out, aligned_out, variant, config)
    if config.is_persistent:
        persistent.set_workgroup(config)
        persistent.run(x, layer.weights, problem, config, k_run, problem.is_aligned())
    else:
        tz.set_workgroup(config.threads if variant is None else max(config.threads, _MIN_GEMM1_THREADS))
        _compute_tile(x, problem)


class _Launcher(NamedTuple):
    """One layer's GEMM, in a program. `wide` is the workspace for an x that has to be converted first."""

    layer: Layer
    wide: Matrix | None
    configs: tuple[Config, ...]

    @tz.function
    def launch(
        self, x: Matrix, routing: Routing, out: tz.Tensor, variant: Variant | None, is_large: bool
    ) -> None:
        k_run = 0
        if self.wide is not None:
            k_run = persistent.k_run_for(x, self.layer.weights, self.wide.data.dtype)
            _widen_tokens[widening_grid(x)](x, routing, self.wide.data, k_run)
            x = self.wide
        for number, config in enumerate(self.configs):
            if number == is_large:
                tiles = routing.sorted.blocks.shape[0], tz.cdiv(out.shape[1], config.block_n)
                grid = persistent.grid_for(*tiles, config) if config.is_persistent else tiles
                may_map = config.is_persistent and variant is None
                aligned_out = persistent.aligned_part(out, config) if may_map else None
                moe_gemm[grid](x, routing, self.layer, out, aligned_out, variant, k_run, config)


@tz.function
def _launcher(x: Matrix, layer: Layer, number: int, precision: str, results: tz.Tensor) -> _Launcher:
    w, wide = align_rows(layer.weights), None
    configs = persistent.persistent_configs(expert_configs(), x, w, precision, results if number else None)
    dtype = persistent.unit_dtype(x, w, precision)
    if configs and x.data.dtype is not dtype:
        wide = allocate_wide(x, dtype)
    own = block_scaled(x, w)
    configs = configs if own is None else own.experts[number]
    return _Launcher(Layer(w, layer.bias), wide, configs or configs_for(x, w, precision)[:2])


@tz.kernel
def _unpermute(results: tz.Tensor, positions: tz.Tensor, weights: tz.Tensor | None, out: tz.Tensor) -> None:
    """Write a tile of one token's weighted sum of its sorted results, added in the order of its slots."""
    (_, k), token = positions.shape, tz.program_id(0)
    for start in range(tz.program_id(1) * _SUM_WIDTH, out.shape[1], tz.num_programs(1) * _SUM_WIDTH):
        columns, total = tz.span(start, _SUM_WIDTH), tz.zeros((1, _SUM_WIDTH))
        for first in range(0, k, _SLOTS):
            slots = [min(first + i, k - 1) for i in range(_SLOTS)]
            found = [positions.unchecked()[token, slot] for slot in slots]
            factors = [1.0 if weights is None else weights.unchecked()[token, slot] for slot in slots]
            rows = [tz.where(first + i < k, position, -1) for i, position in enumerate(found)]
            tiles = [results[tz.span(row, 1), columns] for row in rows]
            for row, tile, factor in zip(rows, tiles, factors, strict=True):
                total = tz.fma(tile, tz.where(row >= 0, factor, 0.0), total)
        out[tz.span(token, 1), columns] = total


class Schedule(NamedTuple):
    """The workspace and the launches of both GEMMs."""

    launchers: list[_Launcher]
    permuted: Matrix
    padded: list[tz.Tensor]  # the GEMMs' inputs, of which more rows are read than are in use
    results: tz.Tensor
    # Whether the GEMMs take their second configurations, and the block size that both can take.
    is_large: bool
    block_m: tz.Index

    @tz.function
    def gemm1(self, x: Matrix, routing: Routing, hidden: tz.Tensor, variant: Variant) -> None:
        """Write each sorted position's activated projection of its token to `hidden`."""
        _permute_tokens[self.permuted.rows](x, routing, self.permuted, self.padded)
        self.launchers[0].launch(self.permuted, routing, hidden, variant, self.is_large)

    @tz.function
    def gemm2(self, hidden: Matrix, routing: Routing, out: tz.Tensor, variant: Variant) -> None:
        """Write each token's weighted sum of its down projections to `out`."""
        self.launchers[1].launch(hidden, routing, self.results, None, self.is_large)
        tokens, k = routing.weights.shape
        positions = routing.sorted.positions[: tokens * k].reshape(tokens, k)
        weights = None if variant.weighs_first else routing.weights
        across = min(tz.cdiv(out.shape[1], _SUM_WIDTH), _MAX_ACROSS)
        _unpermute[tokens, across](self.results, positions, weights, out)


@tz.function
def prepare(
    x: Matrix,
    hidden: Matrix,
    layers: tuple[Layer, ...],
    tokens: tz.Index,
    experts: tz.Index,
    variant: Variant,
) -> Schedule:
    """In a program: allocate for chunks of up to `tokens`, whose pairs are the rows of `hidden`."""
    w1, pairs = layers[0].weights, hidden.rows
    tz.require(
        w1.packing is None or w1.rows == hidden.K or hidden.K % SQUARE == 0,
        f"w1 is packed and I is {hidden.K}; on a GPU it should then be a multiple of {SQUARE}",
    )
    data = tz.workspace((pairs, tz.cdiv(x.data.shape[1], PADDING) * PADDING), x.data.dtype)
    scale = tz.workspace((pairs, x.scale.shape[1]), x.scale.dtype) if _has_row_scales(x) else x.scale
    permuted, precision = Matrix(data, scale, x.scheme, None, pairs, x.K, x.extra), variant.precision
    results = tz.workspace((pairs, x.K), tz.float32)
    launchers = [
        _launcher(each, layers[n], n, precision, results) for n, each in enumerate((permuted, hidden))
    ]
    small, large = [min(each.configs[n].block_m for each in launchers) for n in (0, 1)]
    most = min(small, launchers[0].configs[0].max_m or small)
    is_large = pairs > most * experts
    inputs = [data, *([scale] if _has_row_scales(x) else [])], [hidden.data] if hidden.scheme is None else []
    padded = [rows for n in (0, 1) if launchers[n].configs[0].is_persistent for rows in inputs[n]]
    return Schedule(launchers, permuted, padded, results, is_large, large if is_large else small)
