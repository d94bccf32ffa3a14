"""Quantises a model's matrices by GPTQ, each as a single step over all the calibration passages reaches it.

The step holds the passages twice. Its first half of tokens meets the original weights, and its second the
quantised ones. So any architecture is calibrated by its own code, with one layer's weights in memory.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from terrazzo.checkpoints.gptq import Gptq
from terrazzo.checkpoints.quantizing import Keep, Quantized
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array
from terrazzo.formats.dtypes import DType
from terrazzo.models.catalog import HEAD
from terrazzo.models.divergence import prefill
from terrazzo.models.loading import load_model
from terrazzo.models.streamed import StreamedWeights, Unread, read
from terrazzo.models.weights import Experts, Linear, Tensor
from terrazzo.ops import QuantizedTensor, linear
from terrazzo.ops.rowwise.activations import gated_activation


def calibrate(
    checkpoint: Checkpoint, passages: Sequence[Sequence[int]], planned: Collection[Quantized], keep: Keep
) -> None:
    """Quantise those of the planned weights that the model multiplies by, and hand each to `keep`."""
    model = load_model(checkpoint, weights=partial(_Calibrating, planned, keep))
    prefill(model, [*passages, *passages])


class _Calibrating(StreamedWeights):
    def __init__(self, planned: Collection[Quantized], keep: Keep, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._planned, self._keep = {each.floats.first.tensor.name: each for each in planned}, keep
        # The latest input and its quantiser, which q, k and v share. So do the copies for inner prefixes.
        self._latest: list[tuple[Array, Gptq]] = []

    def run_linear(self, layer: Linear, x: Tensor, out_dtype: DType | None) -> Tensor:
        if layer.weight.wanted.weight is self.catalog.sources[HEAD]:
            return np.zeros((1, layer.out_features), np.float32)  # Nothing reads the logits.
        if (plan := self._plan(layer.weight)) is None:
            return super().run_linear(layer, x, out_dtype)
        if not (self._latest and self._latest[0][0] is x):
            self._latest.clear()
            self._latest.append((x, _gptq(plan, *x.reshape(2, -1, x.shape[-1]))))
        weight = self._quantized(plan, lambda _: self._latest[0][1])
        run, twins = super().run_linear, (layer, replace(layer, weight=weight.packed()))
        return np.concatenate([run(*each, out_dtype) for each in zip(twins, np.split(x, 2), strict=True)])

    def run_experts(self, layer: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        halves = [np.split(each, 2) for each in (x, topk_weights, topk_ids)]
        (_, shares), (_, ids) = halves[1:]
        first, second = self._plan(layer.w1), self._plan(layer.w2)
        original = replace(layer, w1=read(layer.w1), w2=read(layer.w2))
        w1, w2 = original.w1, original.w2

        def gptq(plan: Quantized, is_second: bool, expert: int) -> Gptq:
            """An expert learns from the tokens that reach it in the quantised model, by their weight."""
            tokens, slots = np.nonzero(ids == expert)
            inputs = [half[tokens] for half in halves[0]]
            if is_second:
                pairs = zip(inputs, (original.w1, w1), strict=True)
                inputs = [_activated(each, _member(stack, expert), layer) for each, stack in pairs]
            return _gptq(plan, *(each * shares[tokens, slots, None] for each in inputs))

        if first is not None:
            w1 = self._quantized(first, partial(gptq, first, False))
        if second is not None and "activation" not in layer.options:  # `_activated` lacks gpt-oss's.
            w2 = self._quantized(second, partial(gptq, second, True))
        packed = [each.packed() if isinstance(each, QuantizedTensor) else each for each in (w1, w2)]
        run, twins = super().run_experts, (original, replace(layer, w1=packed[0], w2=packed[1]))
        return np.concatenate([run(*each) for each in zip(twins, *halves, strict=True)])

    def _plan(self, matrix: Unread) -> Quantized | None:
        return self._planned.pop(matrix.wanted.weight.first.tensor.name, None)

    def _quantized(self, plan: Quantized, gptq_of: Callable[[int], Gptq]) -> QuantizedTensor:
        content = replace(plan, calibrated=gptq_of).read()
        assert isinstance(content, QuantizedTensor)
        self._keep(plan, content)
        return content


def _gptq(plan: Quantized, original: Array, inputs: Array) -> Gptq:
    try:
        return Gptq(original, inputs)
    except FloatingPointError:
        raise ValueError(f"the inputs of {plan.floats} are not finite, so it cannot be calibrated") from None


def _member(stack: Array | QuantizedTensor, index: int) -> Array | QuantizedTensor:
    if not isinstance(stack, QuantizedTensor):
        matrix: Array = stack[index]
        return matrix
    outer = None if stack.tensor_scale is None else stack.tensor_scale[index]
    return QuantizedTensor(stack.data[index], stack.scale[index], stack.scheme, tensor_scale=outer).packed()


def _activated(x: Array, w1: Array | QuantizedTensor, layer: Experts) -> Array:
    """The input of an expert's down projection."""
    gate, up = np.split(linear(x, w1), 2, axis=1)
    result: Array = gated_activation(gate, up, "silu", layer.options.get("limit"))
    return result
