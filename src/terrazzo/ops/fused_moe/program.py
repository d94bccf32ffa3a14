"""The program of `moe`: sort the tokens, the first GEMM and its activation, requantise, the second GEMM."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.binder import flat_signature
from terrazzo.ops.fused_moe import cpu, gpu
from terrazzo.ops.fused_moe.operands import Layer, Routing, Variant
from terrazzo.ops.fused_moe.sorting import TopK, allocate_sorter, require_mask_fits
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.gemm.program import as_matrix
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import Blocks, store_or_quantize
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.ops.rowwise.rows import prefetch_tile


class _Live(NamedTuple):
    """A `RowSource` of a matrix's rows, with zeros from row `end` on, so that dead rows reach no scale."""

    matrix: tz.Tensor
    end: tz.Tensor | None  # one element, or None for all
    at: tz.Index = 0

    @tz.function
    def row(self, index: tz.Index) -> "_Live":
        return _Live(self.matrix, self.end, index)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        live = self.matrix if self.end is None else self.matrix[: max(self.end.unchecked()[0], 0)]
        return live[tz.span(self.at, 1), tz.span(start, width)].reshape(width).to(tz.float32)

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        prefetch_tile(self.matrix, self.at + 1, start)


@tz.function
def _allocate_codes(floats: Matrix, scheme: Scheme, static_scale: tz.Tensor | None = None) -> Matrix:
    data = tz.workspace(scheme.data_shape(floats.data.shape), scheme.storage)
    shape = scheme.scale_shape(floats.data.shape)
    scale = tz.workspace(shape, scheme.scale) if static_scale is None else static_scale
    return Matrix(data, scale, scheme, None, floats.rows, floats.K)


@tz.function
def _quantize(floats: tz.Tensor, live: tz.Tensor | None, codes: Matrix, recipe: Recipe) -> None:
    store_or_quantize(_Live(floats, live), Blocks(codes.data[: floats.shape[0]], codes.scale, recipe))


@tz.function
def _moe(
    operands: tuple[Any, ...],
    hidden_scale: tz.Tensor | None,
    out: tz.Tensor,
    scheme: Scheme | None,
    variant: Variant,
) -> None:
    x, w1, w2, weights, ids, mask, live_tokens, bias1, bias2 = operands
    (tokens, k), D, width, experts = ids.shape, out.shape[1], w2.columns, w1.data.shape[0]
    inputs = as_matrix(x, tokens, D)
    layers = Layer(as_matrix(w1, variant.halves() * width, D), bias1), Layer(as_matrix(w2, D, width), bias2)
    topk, target = TopK(ids, experts, mask, live_tokens), gpu if tz.target().is_gpu else cpu
    if tokens == 0 or D == 0:
        return
    if mask is not None:
        require_mask_fits[1](mask, experts)
    if scheme is not None and x.scale is None:
        inputs = _allocate_codes(inputs, scheme)
        _quantize(x.data, live_tokens, inputs, Recipe(scheme))

    # Taking a chunk of tokens at a time bounds the workspace, but one scale for all of them needs them all.
    shares_scale = scheme is not None and scheme.block[0] is None and hidden_scale is None
    chunk = tokens if shares_scale else tz.cdiv(tokens, tz.cdiv(tokens * max(k, 1), target.MAX_CHUNK_PAIRS))
    shape = chunk * k, tz.cdiv(width, target.PADDING) * target.PADDING
    tz.require(
        shape[0] < 2**31, f"topk_ids has {shape[0]} elements; for one scale it should have under 2**31"
    )
    floats = tz.workspace(shape, x.data.dtype if x.scale is None else tz.bfloat16)
    hidden = Matrix(floats, None, None, None, shape[0], width)
    if scheme is not None:
        hidden = _allocate_codes(hidden, scheme, hidden_scale)
    schedule = target.prepare(inputs, hidden, layers, chunk, topk.global_experts(), variant)
    sorter = allocate_sorter(topk, shape[0], schedule.block_m)

    for start in range(0, tokens, chunk):
        end = min(start + chunk, tokens)
        pairs = sorter.sort(TopK(ids[start:end], experts, mask, live_tokens, start))
        routing, activations = Routing(pairs, weights[start:end], start), floats[: (end - start) * k]
        schedule.gemm1(inputs, routing, activations, variant)
        if scheme is not None:
            recipe = Recipe(scheme, scales="computed" if hidden_scale is None else "given")
            _quantize(activations, pairs.totals[1:], hidden, recipe)
        schedule.gemm2(hidden, routing, out[start:end], variant)


@tz.program
@flat_signature("""
    x=x.data, x_scale=x.scale, x_extra=x.extra, w1=w1.data, w1_scale=w1.scale, w1_extra=w1.extra,
    w2=w2.data, w2_scale=w2.scale, w2_extra=w2.extra, weights, ids, mask, live_tokens, bias1, bias2, out,
    width: int = w2.columns,
    formats: constant = ((x.scheme, x.packing), (w1.scheme, w1.packing), (w2.scheme, w2.packing)),
    scheme, variant
""")
def moe_program(
    x: QuantizedOperand,
    w1: QuantizedOperand,
    w2: QuantizedOperand,
    weights: tz.Tensor,
    ids: tz.Tensor,
    mask: tz.Tensor | None,
    live_tokens: tz.Tensor | None,
    bias1: tz.Tensor | None,
    bias2: tz.Tensor | None,
    out: tz.Tensor,
    scheme: tz.Const[Scheme | None],
    variant: tz.Const[Variant],
) -> None:
    """The operator has checked the shapes. `scheme` is that in which to quantise the activations."""
    _moe((x, w1, w2, weights, ids, mask, live_tokens, bias1, bias2), None, out, scheme, variant)


@tz.program
def static_moe_program(
    operands: tuple[Any, ...],
    hidden_scale: tz.Tensor,
    out: tz.Tensor,
    scheme: tz.Const[Scheme],
    variant: tz.Const[Variant],
) -> None:
    """`moe_program` with a static scale, [1, 1], for which its C function has no parameter."""
    _moe(operands, hidden_scale, out, scheme, variant)
