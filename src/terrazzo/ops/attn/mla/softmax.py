"""Online softmax, in base 2, on vectors or tiles with an element for each head; and the merging of splits."""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH

LOG2_E = math.log2(math.e)
# A running maximum stays finite, so that no difference from it is inf - inf.
LARGEST = tz.float32.max
# Smaller weights cannot matter, and their products would be subnormal, which some CPUs are slow at.
_NEGLIGIBLE = -80.0
# Adding this leaves the nearest integer in a float32's low bits, with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in range(7))


class Scales(NamedTuple):
    """The factors that are known on the host, and those of q and kv that lie in one-element tensors."""

    score: Any
    value: Any
    q: Any
    kv: Any

    @tz.function
    def of_scores(self) -> Any:
        return self.score * (1.0 if self.q is None else self.q.unchecked()[0]) * self.of_values()

    @tz.function
    def of_values(self) -> Any:
        return self.value * (1.0 if self.kv is None else self.kv.unchecked()[0])


@tz.function
def weight(score: Any, peak: Any) -> Any:
    """`2 ** (score - peak)`, for scores up to the peak. That range halves the work of tz.exp2."""
    distance = (score - peak).to(tz.float32)
    rounded = distance + _ROUNDER
    fraction, power = distance - (rounded - _ROUNDER), _EXP2_SERIES[-1]
    for coefficient in reversed(_EXP2_SERIES[:-1]):
        power = tz.fma(power, fraction, coefficient)
    return tz.where(
        distance < _NEGLIGIBLE, 0.0, power * (rounded.bitcast(tz.int32) << 23).bitcast(tz.float32)
    )


@tz.function
def closing(peak: Any, mass: Any) -> Any:
    """What normalises the weighted sum, and the log-sum-exp in base 2."""
    return tz.where(mass == 0, 0.0, 1.0 / mass), peak + tz.log2(mass)


@tz.function
def _closing_with(sink: Any, heads: Any, peak: Any, mass: Any) -> Any:
    """The sink joins last, so that however large it is, it costs the weights no precision."""
    if sink is None:
        return closing(peak, mass)
    score = tz.minimum(sink[heads].to(tz.float32) * LOG2_E, LARGEST)
    top = tz.maximum(peak, score)
    shrinkage = tz.exp2(peak - top)
    factor, lse = closing(top, mass * shrinkage + tz.exp2(score - top))
    return factor * shrinkage, lse


class Results(NamedTuple):
    """With several splits, each leaves its output and log-sum-exp, without the sink, in the parts."""

    out: tz.Tensor
    lse: Any
    sink: Any
    parts: tz.Tensor
    part_lse: tz.Tensor

    @tz.function
    def conclude(self, token: Any, heads: Any, peak: Any, mass: Any) -> Any:
        """Stores the log-sum-exp of all a token's keys, and gives what normalises their weighted sum."""
        factor, lse = _closing_with(self.sink, heads, peak, mass)
        if self.lse is not None:
            self.lse[token, heads] = lse / LOG2_E
        return factor

    @tz.function
    def conclude_split(self, split: Any, token: Any, heads: Any, peak: Any, mass: Any) -> Any:
        if self.parts.shape[0] == 0:
            return self.conclude(token, heads, peak, mass)
        factor, self.part_lse[split, token, heads] = closing(peak, mass)
        return factor

    @tz.function
    def store_values(self, split: Any, token: Any, heads: Any, columns: Any, values: Any) -> None:
        if self.parts.shape[0] > 0:
            self.parts[split, token, heads, columns] = values
        else:
            self.out[token, heads, columns] = values


@tz.kernel
def merge_splits(results: Results) -> None:
    """In a fixed order, so that results repeat bit for bit."""
    tz.set_workgroup(128)
    token, head, columns = tz.program_id(0), tz.program_id(1), tz.span(0, VALUE_WIDTH)
    parts, scores = results.parts.unchecked()[:, token, head], results.part_lse.unchecked()[:, token, head]
    peak, mass, total = tz.full(1, -LARGEST, tz.float32), tz.zeros(1), tz.zeros(VALUE_WIDTH)
    for split in range(parts.shape[0]):
        peak = tz.maximum(peak, scores[split])
    for split in range(parts.shape[0]):
        share = weight(scores[split], peak)
        mass, total = mass + share, tz.fma(parts[split, columns], share, total)
    results.out[token, head, columns] = total * results.conclude(token, tz.span(head, 1), peak, mass)
