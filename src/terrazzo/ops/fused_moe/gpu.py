"""The experts' layers on every GPU. A workgroup takes one run of tokens and one tile of its expert's rows."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.operands import Layer, Routed, Variant
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.kernel import align_rows
from terrazzo.ops.gemm.gpu.mainloop import configs_for, mainloop
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, store_rows
from terrazzo.ops.shuffling import SQUARE

PAIRS_AT_ONCE = 1 << 15
# Rows of workspace are padded with zeros to a multiple of this, so that they are whole chunks in any format.
PADDING = 32
# With fewer threads, the gate's tile and the up's together would spill.
_GATE_THREADS = 256


@tz.kernel
def _gather(x: Matrix, routed: Routed, gathered: Matrix) -> None:
    tz.set_workgroup(THREADS)
    place = tz.program_id(0)
    if place < routed.runs.placed():
        token = routed.first_token + routed.token_and_slot(place)[0]
        copies = [(x.data, gathered.data), *([(x.scale, gathered.scale)] if _has_row_scales(x) else [])]
        for source, copy in copies:
            for start in range(0, copy.shape[1], WIDTH):
                copy[place, tz.span(start, WIDTH)] = source[token, tz.span(start, WIDTH)]


@tz.function
def _has_row_scales(x: Matrix) -> bool:
    return x.scheme is not None and x.scheme.block[0] == 1


@tz.function
def _up_to(x: Matrix, end: Any) -> Matrix:
    """The rows after a run's may never have been written."""
    scale = x.scale[:end] if _has_row_scales(x) else x.scale
    return Matrix(x.data[:end], scale, x.scheme, None, end, x.depth, x.extra)


@tz.kernel
def activate_tiles(
    x: Matrix,
    routed: Routed,
    layer: Layer,
    hidden: tz.Tensor,
    variant: tz.Const[Variant],
    config: tz.Const[Config],
) -> None:
    tz.set_workgroup(max(config.threads, _GATE_THREADS))
    if tz.program_id(0) >= routed.runs.in_use():
        return
    (expert, first, count), first_row = routed.runs.run(tz.program_id(0)), tz.program_id(1) * config.rows
    x, w, places = _up_to(x, first + count), layer.weights.member(expert), tz.span(first, config.tokens)
    width = w.rows // variant.halves()
    if variant.weighs_first:
        pairs, slots = routed.runs.pairs[: first + count][places], routed.weights.shape[1].to(tz.int32)
        factors = tz.zeros(config.tokens)
        for slot in range(slots):
            factors = tz.where(pairs % slots == slot, routed.weights[pairs // slots, slot], factors)
    gate = up = tz.zeros((config.tokens, config.rows))
    for half in range(variant.halves()):
        top = half * width + first_row
        products = mainloop(x, w, first, top, config, is_aligned=variant.is_aligned)
        products = products * factors[:, None] if variant.weighs_first else products
        gate, up = up, layer.biased(products, expert, tz.span(top, config.rows))
        tz.barrier(memory="shared")
    rows, values = tz.span(first_row, config.rows), variant.activation.apply([gate, up][-variant.halves() :])
    hidden[: first + count][places, rows] = tz.where(rows < width, values, 0.0)


@tz.kernel
def project_tiles(
    x: Matrix, routed: Routed, layer: Layer, results: tz.Tensor, config: tz.Const[Config]
) -> None:
    tz.set_workgroup(config.threads)
    if tz.program_id(0) >= routed.runs.in_use():
        return
    expert, first, count = routed.runs.run(tz.program_id(0))
    rows = tz.span(tz.program_id(1) * config.rows, config.rows)
    products = mainloop(_up_to(x, first + count), layer.weights.member(expert), first, rows.start, config)
    results[: first + count][tz.span(first, config.tokens), rows] = layer.biased(products, expert, rows)


class _Sums(NamedTuple):
    """Each token's results, added in the order of its slots, as a source of rows."""

    results: tz.Tensor
    places: tz.Tensor  # [tokens, k]
    weights: Any
    token: Any = 0

    @tz.function
    def row(self, index: Any) -> "_Sums":
        return _Sums(self.results, self.places, self.weights, index)

    @tz.function
    def values(self, start: Any) -> Any:
        total = tz.zeros(WIDTH)
        for slot in range(self.places.shape[1]):
            place = self.places.unchecked()[self.token, slot]
            if place >= 0:
                weight = 1.0 if self.weights is None else self.weights.unchecked()[self.token, slot]
                total = tz.fma(self.results[place, tz.span(start, WIDTH)], weight, total)
        return total

    @tz.function
    def look_ahead(self, start: Any) -> None:
        """A GPU has other waves to run meanwhile."""


class Schedule(NamedTuple):
    layers: tuple[Layer, ...]
    gathered: Matrix
    results: tz.Tensor
    # Which of each layer's two configurations runs, and the most tokens that both take.
    is_crowded: Any
    run_length: Any

    @tz.function
    def activate(self, x: Matrix, routed: Routed, hidden: tz.Tensor, variant: Variant) -> None:
        layer, runs = self.layers[0], routed.runs.table.shape[0]
        _gather[hidden.shape[0]](x, routed, self.gathered)
        for is_crowded, config in enumerate(configs_for(x, layer.weights)[:2]):
            if is_crowded == self.is_crowded:
                grid = runs, tz.cdiv(hidden.shape[1], config.rows)
                activate_tiles[grid](self.gathered, routed, layer, hidden, variant, config)

    @tz.function
    def combine(self, hidden: Matrix, routed: Routed, out: tz.Tensor, variant: Variant) -> None:
        layer, (tokens, slots) = self.layers[1], routed.weights.shape
        for is_crowded, config in enumerate(configs_for(hidden, layer.weights)[:2]):
            if is_crowded == self.is_crowded:
                grid = routed.runs.table.shape[0], tz.cdiv(out.shape[1], config.rows)
                project_tiles[grid](hidden, routed, layer, self.results, config)
        places = routed.runs.places[: tokens * slots].reshape(tokens, slots)
        store_rows(_Sums(self.results, places, None if variant.weighs_first else routed.weights), out)


@tz.function
def prepare(x: Matrix, hidden: Matrix, layers: Any, tokens: Any, all_experts: Any) -> Schedule:
    """For up to `tokens` at a time, whose pairs are the rows of `hidden`."""
    first, second, pairs = layers[0].weights, layers[1].weights, hidden.rows
    tz.require(
        first.packing is None or first.rows == hidden.depth or hidden.depth % SQUARE == 0,
        f"w1 is packed and I is {hidden.depth}; on a GPU it should then be a multiple of {SQUARE}",
    )
    lengths = [
        min(one.tokens, other.tokens)
        for one, other in zip(configs_for(x, first)[:2], configs_for(hidden, second)[:2], strict=True)
    ]
    is_crowded = pairs > lengths[0] * all_experts
    data = tz.workspace((pairs, tz.cdiv(x.data.shape[1], PADDING) * PADDING), x.data.dtype)
    scale = tz.workspace((pairs, x.scale.shape[1]), x.scale.dtype) if _has_row_scales(x) else x.scale
    return Schedule(
        tuple(Layer(align_rows(each.weights), each.bias) for each in layers),
        Matrix(data, scale, x.scheme, None, pairs, x.depth, x.extra),
        tz.workspace((pairs, x.depth), tz.float32),
        is_crowded,
        lengths[1] if is_crowded else lengths[0],
    )
