"""Online softmax in base 2, and the split-KV epilogue, on vectors or tiles with an element for each head."""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.operands import Indexer, Scale

LOG2_E = math.log2(math.e)
# Running maxima start at -FLOAT_MAX and stay finite, so that no difference from one is inf - inf.
FLOAT_MAX = tz.float32.max
# Smaller probabilities cannot matter, and their products would be subnormal, which some CPUs are slow at.
_MIN_EXPONENT = -80.0
# Adding this leaves the nearest integer in a float32's low bits, with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in range(7))
# A GPU's merge loads this many splits together, since one at a time it would only wait for memory.
_SPLITS_AT_ONCE = 16


@tz.function
def exp2_diff(score: tz.Value, row_max: tz.Value) -> tz.Value:
    """`2 ** (score - row_max)`, for scores up to the maximum. That range halves the work of `tz.exp2`."""
    exponent = (score - row_max).to(tz.float32)
    rounded = exponent + _ROUNDER
    fraction, power = exponent - (rounded - _ROUNDER), _EXP2_SERIES[-1]
    for coefficient in reversed(_EXP2_SERIES[:-1]):
        power = tz.fma(power, fraction, coefficient)
    is_negligible = exponent < _MIN_EXPONENT
    return tz.where(is_negligible, 0.0, power * (rounded.bitcast(tz.int32) << 23).bitcast(tz.float32))


@tz.function
def finalize(row_max: tz.Value, row_sum: Scale, sink: tz.Value | None = None) -> tuple[tz.Value, tz.Value]:
    """The factor that normalises the output, which is 0 for an empty row, and the log-sum-exp in base 2.

    A `sink` is one more logit, in base e, that has no value. It joins last, so that however large it is, it
    costs the probabilities no precision.
    """
    if sink is None:
        return tz.where(row_sum == 0, 0.0, 1.0 / row_sum), row_max + tz.log2(row_sum)
    logit = sink.to(tz.float32) * LOG2_E
    logit = tz.where(logit > FLOAT_MAX, FLOAT_MAX, logit)  # keeps a NaN, even with `fast_math`
    new_max = tz.maximum(row_max, logit)
    rescale = tz.exp2(row_max - new_max)
    factor, lse = finalize(new_max, row_sum * rescale + tz.exp2(logit - new_max))
    return factor * rescale, lse


class Scales(NamedTuple):
    """The host's factors for scores and values, and the one-element tensors that dequantise q and kv."""

    score: tz.Scalar
    value: tz.Scalar
    q: tz.Tensor | None
    kv: tz.Tensor | None

    @tz.function
    def of_scores(self) -> tz.Scalar:
        return self.score * (1.0 if self.q is None else self.q.unchecked()[0]) * self.of_values()

    @tz.function
    def of_values(self) -> tz.Scalar:
        return self.value * (1.0 if self.kv is None else self.kv.unchecked()[0])


@tz.function
def view_at(tensor: tz.Tensor, *index: tz.Index) -> tz.Tensor:
    """The view at an index that is known to exist. A check could make a GPU's warps diverge."""
    view = tensor.unchecked()[index]
    return tz.Tensor(view.pointer, view.layout)


class SplitKVEpilogue(NamedTuple):
    """Attention's outputs. With several KV splits, each writes partials, which `merge_splits` combines."""

    out: tz.Tensor
    lse: tz.Tensor | None
    sink: tz.Tensor | None
    partial_out: tz.Tensor  # [split, token, head, column], with no splits if there is only one
    partial_lse: tz.Tensor  # [split, token, head], without the sink

    @tz.function
    def finalize(self, token: tz.Index, heads: Indexer, row_max: tz.Value, row_sum: tz.Value) -> tz.Value:
        """Add the sink to a whole row's softmax, store its log-sum-exp, and return the normalising factor."""
        factor, lse = finalize(row_max, row_sum, None if self.sink is None else self.sink[heads])
        if self.lse is not None:
            view_at(self.lse, token)[heads] = lse / LOG2_E
        return factor

    @tz.function
    def finalize_split(
        self, split: tz.Index, token: tz.Index, heads: Indexer, row_max: tz.Value, row_sum: tz.Value
    ) -> tz.Value:
        """Store one split's log-sum-exp, and return the factor that normalises its output."""
        if self.partial_out.shape[0] == 0:
            return self.finalize(token, heads, row_max, row_sum)
        factor, view_at(self.partial_lse, split, token)[heads] = finalize(row_max, row_sum)
        return factor

    @tz.function
    def store(
        self, split: tz.Index, token: tz.Index, heads: Indexer, columns: Indexer, values: tz.Value
    ) -> None:
        if self.partial_out.shape[0] > 0:
            self.partial_out[split, token, heads, columns] = values
        else:
            self.out[token, heads, columns] = values


@tz.kernel
def merge_splits(epilogue: SplitKVEpilogue, width: tz.Const[int]) -> None:
    tz.set_workgroup(128)
    merge_head(epilogue, tz.program_id(0), tz.program_id(1), width)


@tz.function
def merge_head(epilogue: SplitKVEpilogue, token: tz.Index, head: tz.Index, width: int) -> None:
    """Combine one head's split-KV partials in a fixed order, so that results repeat bit for bit."""
    columns = tz.span(0, width)
    outputs, lses = [
        each.unchecked()[:, token, head] for each in (epilogue.partial_out, epilogue.partial_lse)
    ]
    row_max, row_sum, acc = tz.full(1, -FLOAT_MAX, tz.float32), tz.zeros(1), tz.zeros(width)
    count = outputs.shape[0]
    whole = count - count % _SPLITS_AT_ONCE
    runs = [(0, whole, _SPLITS_AT_ONCE), (whole, count, 1)] if tz.target().is_gpu else [(0, count, 1)]
    for start, end, size in runs:
        for first in range(start, end, size):
            for k in tz.unrolled(size):
                row_max = tz.maximum(row_max, lses[first + k])
    for start, end, size in runs:
        for first in range(start, end, size):
            for lse, values in [(lses[first + k], outputs[first + k, columns]) for k in range(size)]:
                weight = exp2_diff(lse, row_max)
                row_sum, acc = row_sum + weight, tz.fma(values, weight, acc)
    epilogue.out[token, head, columns] = acc * epilogue.finalize(token, tz.span(head, 1), row_max, row_sum)
