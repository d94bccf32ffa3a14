"""The MoE's two grouped GEMMs on GPUs. A workgroup multiplies one sorted block by a tile of its expert."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.operands import Layer, Routing, Variant
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.kernel import align_rows
from terrazzo.ops.gemm.gpu.mainloop import configs_for, mainloop
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.packing import SQUARE
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, store_rows

MAX_CHUNK_PAIRS = 1 << 15
# Rows of workspace are zero-padded to a multiple of this, so that they are whole load chunks in any format.
PADDING = 32
# With fewer threads, the gate and up accumulators together would spill.
_MIN_GEMM1_THREADS = 256


@tz.function
def _has_row_scales(x: Matrix) -> bool:
    return x.scale_block()[0] == 1


@tz.kernel
def _permute_tokens(x: Matrix, routing: Routing, permuted: Matrix) -> None:
    """Copy one token's row of x, and its scales, to a sorted position."""
    tz.set_workgroup(THREADS)
    position = tz.program_id(0)
    if position < routing.sorted.num_positions():
        token = routing.first_token + routing.token_and_slot(position)[0]
        copies = [(x.data, permuted.data), *([(x.scale, permuted.scale)] if _has_row_scales(x) else [])]
        for source, copy in copies:
            for start in range(0, copy.shape[1], WIDTH):
                copy[position, tz.span(start, WIDTH)] = source[token, tz.span(start, WIDTH)]


@tz.function
def _first_rows(x: Matrix, end: tz.Index) -> Matrix:
    """Cut x at a block's end, since the rows after it may never have been written."""
    scale = x.scale[:end] if _has_row_scales(x) else x.scale
    return Matrix(x.data[:end], scale, x.scheme, None, end, x.K, x.extra)


@tz.kernel
def moe_gemm1(
    x: Matrix,
    routing: Routing,
    layer: Layer,
    hidden: tz.Tensor,
    variant: tz.Const[Variant],
    config: tz.Const[Config],
) -> None:
    """Compute one tile of the gate and up projections, and activate it."""
    tz.set_workgroup(max(config.threads, _MIN_GEMM1_THREADS))
    if tz.program_id(0) >= routing.sorted.num_blocks():
        return
    (expert, m0, M), n0 = routing.sorted.block(tz.program_id(0)), tz.program_id(1) * config.block_n
    x, w, m = _first_rows(x, m0 + M), layer.weights.member(expert), tz.span(m0, config.block_m)
    N = w.rows // variant.halves()
    if variant.weighs_first:
        pairs, k = routing.sorted.pairs[: m0 + M][m], routing.weights.shape[1].to(tz.int32)
        weights = tz.zeros(config.block_m)
        for slot in range(k):
            weights = tz.where(pairs % k == slot, routing.weights[pairs // k, slot], weights)
    gate: tz.Value = tz.zeros((config.block_m, config.block_n))
    up = gate
    for half in range(variant.halves()):  # a run-time loop, so that the mainloop is compiled once
        acc = mainloop(x, w, m0, half * N + n0, config, is_aligned=variant.is_aligned)
        acc = acc * weights[:, None] if variant.weighs_first else acc
        gate, up = up, layer.add_bias(acc, expert, tz.span(half * N + n0, config.block_n))
        tz.barrier(memory="shared")
    n, values = tz.span(n0, config.block_n), variant.activation.apply([gate, up][-variant.halves() :])
    hidden[: m0 + M][m, n] = tz.where(n < N, values, 0.0)


@tz.kernel
def moe_gemm2(
    x: Matrix, routing: Routing, layer: Layer, results: tz.Tensor, config: tz.Const[Config]
) -> None:
    """Compute one tile of the down projection, in sorted order."""
    tz.set_workgroup(config.threads)
    if tz.program_id(0) >= routing.sorted.num_blocks():
        return
    expert, m0, M = routing.sorted.block(tz.program_id(0))
    n = tz.span(tz.program_id(1) * config.block_n, config.block_n)
    acc = mainloop(_first_rows(x, m0 + M), layer.weights.member(expert), m0, n.start, config)
    results[: m0 + M][tz.span(m0, config.block_m), n] = layer.add_bias(acc, expert, n)


class _Unpermute(NamedTuple):
    """A row source: each token's weighted sum of its sorted results, added in the order of its slots."""

    results: tz.Tensor
    positions: tz.Tensor  # [tokens, k]
    weights: tz.Tensor | None
    token: tz.Index = 0

    @tz.function
    def row(self, index: tz.Index) -> "_Unpermute":
        return _Unpermute(self.results, self.positions, self.weights, index)

    @tz.function
    def values(self, start: tz.Index) -> tz.Tile:
        total = tz.zeros(WIDTH)
        for slot in range(self.positions.shape[1]):
            position = self.positions.unchecked()[self.token, slot]
            if position >= 0:
                weight = 1.0 if self.weights is None else self.weights.unchecked()[self.token, slot]
                total = tz.fma(self.results[position, tz.span(start, WIDTH)], weight, total)
        return total

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch nothing: a GPU hides latency with other waves."""


class Schedule(NamedTuple):
    """The workspace and the launches of both GEMMs."""

    layers: tuple[Layer, ...]
    permuted: Matrix
    results: tz.Tensor
    # Whether the GEMMs take their second configurations, and the block size that both can take.
    is_large: bool
    block_m: tz.Index

    @tz.function
    def gemm1(self, x: Matrix, routing: Routing, hidden: tz.Tensor, variant: Variant) -> None:
        """Write each sorted position's activated projection of its token to `hidden`."""
        _permute_tokens[hidden.shape[0]](x, routing, self.permuted)
        for is_large, config in enumerate(configs_for(x, self.layers[0].weights)[:2]):
            if is_large == self.is_large:
                grid = routing.sorted.blocks.shape[0], tz.cdiv(hidden.shape[1], config.block_n)
                moe_gemm1[grid](self.permuted, routing, self.layers[0], hidden, variant, config)

    @tz.function
    def gemm2(self, hidden: Matrix, routing: Routing, out: tz.Tensor, variant: Variant) -> None:
        """Write each token's weighted sum of its down projections to `out`."""
        layer, (tokens, k) = self.layers[1], routing.weights.shape
        for is_large, config in enumerate(configs_for(hidden, layer.weights)[:2]):
            if is_large == self.is_large:
                grid = routing.sorted.blocks.shape[0], tz.cdiv(out.shape[1], config.block_n)
                moe_gemm2[grid](hidden, routing, layer, self.results, config)
        positions = routing.sorted.positions[: tokens * k].reshape(tokens, k)
        weights = None if variant.weighs_first else routing.weights
        store_rows(_Unpermute(self.results, positions, weights), out)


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
    w1, w2, pairs = layers[0].weights, layers[1].weights, hidden.rows
    tz.require(
        w1.packing is None or w1.rows == hidden.K or hidden.K % SQUARE == 0,
        f"w1 is packed and I is {hidden.K}; on a GPU it should then be a multiple of {SQUARE}",
    )
    small, large = [min(configs_for(x, w1)[i].block_m, configs_for(hidden, w2)[i].block_m) for i in (0, 1)]
    is_large = pairs > small * experts
    data = tz.workspace((pairs, tz.cdiv(x.data.shape[1], PADDING) * PADDING), x.data.dtype)
    scale = tz.workspace((pairs, x.scale.shape[1]), x.scale.dtype) if _has_row_scales(x) else x.scale
    return Schedule(
        tuple(Layer(align_rows(each.weights), each.bias) for each in layers),
        Matrix(data, scale, x.scheme, None, pairs, x.K, x.extra),
        tz.workspace((pairs, x.K), tz.float32),
        is_large,
        large if is_large else small,
    )
