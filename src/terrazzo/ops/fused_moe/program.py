"""The program of `moe`: sort, the first layer with its activation, requantise, the second with its sum."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.fused_moe import cpu, gpu
from terrazzo.ops.fused_moe.operands import Layer, Routed, Variant
from terrazzo.ops.fused_moe.sorting import Choices, allocate_sorter, require_mask_fits
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.packing import Packing
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rowwise.rows import WIDTH, is_cpu, prefetch_tile

Format = tuple[Scheme | None, Packing | None]


class _Live(NamedTuple):
    """A source of rows: those of a matrix, then zeros from `end` on. Dead rows must not reach a scale."""

    matrix: tz.Tensor
    end: Any  # one element, or None for all
    at: Any = 0

    @tz.function
    def row(self, index: Any) -> "_Live":
        return _Live(self.matrix, self.end, index)

    @tz.function
    def values(self, start: Any) -> Any:
        live = self.matrix if self.end is None else self.matrix[: max(self.end.unchecked()[0], 0)]
        return live[tz.span(self.at, 1), tz.span(start, WIDTH)].reshape(WIDTH).to(tz.float32)

    @tz.function
    def look_ahead(self, start: Any) -> None:
        prefetch_tile(self.matrix, self.at + 1, start)


@tz.function
def _allocate_codes(floats: Matrix, scheme: Scheme) -> Matrix:
    data = tz.workspace(scheme.data_shape(floats.data.shape), scheme.storage)
    scale = tz.workspace(scheme.scale_shape(floats.data.shape), scheme.scale)
    return Matrix(data, scale, scheme, None, floats.rows, floats.depth)


@tz.function
def _quantize(floats: tz.Tensor, live: Any, codes: Matrix, scheme: Scheme) -> None:
    rows = floats.shape[0]
    deliver_rows(_Live(floats, live), codes.data[:rows], codes.scale, None, None, Recipe(scheme))


@tz.program
def moe_program(
    x: tz.Tensor,
    x_scale: tz.Tensor | None,
    x_extra: tz.Tensor | None,
    w1: tz.Tensor,
    w1_scale: tz.Tensor | None,
    w1_extra: tz.Tensor | None,
    w2: tz.Tensor,
    w2_scale: tz.Tensor | None,
    w2_extra: tz.Tensor | None,
    weights: tz.Tensor,
    ids: tz.Tensor,
    mask: tz.Tensor | None,
    live_tokens: tz.Tensor | None,
    bias1: tz.Tensor | None,
    bias2: tz.Tensor | None,
    out: tz.Tensor,
    width: int,
    formats: tz.Const[tuple[Format, Format, Format]],
    scheme: tz.Const[Scheme | None],
    variant: tz.Const[Variant],
) -> None:
    """The shapes have been checked. `width` is I, and `scheme` that of the activations."""
    (tokens, slots), depth, experts = ids.shape, out.shape[1], w1.shape[0]
    inputs = Matrix(x, x_scale, *formats[0], tokens, depth, x_extra)
    first = Layer(Matrix(w1, w1_scale, *formats[1], variant.halves() * width, depth, w1_extra), bias1)
    second = Layer(Matrix(w2, w2_scale, *formats[2], depth, width, w2_extra), bias2)
    choices, target = Choices(ids, experts, mask, live_tokens), cpu if is_cpu() else gpu
    if tokens == 0 or depth == 0:
        return
    if mask is not None:
        require_mask_fits[1](mask, experts)
    if scheme is not None and x_scale is None:
        inputs = _allocate_codes(inputs, scheme)
        _quantize(x, live_tokens, inputs, scheme)

    # Taking some tokens at a time bounds the workspace, but one scale for all of them needs them all.
    shares_scale = scheme is not None and scheme.block[0] is None
    at_once = (
        tokens if shares_scale else tz.cdiv(tokens, tz.cdiv(tokens * max(slots, 1), target.PAIRS_AT_ONCE))
    )
    shape = at_once * slots, tz.cdiv(width, target.PADDING) * target.PADDING
    tz.require(
        shape[0] < 2**31, f"topk_ids has {shape[0]} elements; for one scale it should have under 2**31"
    )
    floats = tz.workspace(shape, x.dtype if x_scale is None else tz.bfloat16)
    hidden = Matrix(floats, None, None, None, shape[0], width)
    if scheme is not None:
        hidden = _allocate_codes(hidden, scheme)
    schedule = target.prepare(inputs, hidden, (first, second), at_once, choices.all_experts())
    sorter = allocate_sorter(choices, shape[0], schedule.run_length)

    for start in range(0, tokens, at_once):
        end = min(start + at_once, tokens)
        runs = sorter.sort(Choices(ids[start:end], experts, mask, live_tokens, start))
        routed, activations = Routed(runs, weights[start:end], start), floats[: (end - start) * slots]
        schedule.activate(inputs, routed, activations, variant)
        if scheme is not None:
            _quantize(activations, runs.totals[1:], hidden, scheme)
        schedule.combine(hidden, routed, out[start:end], variant)
