"""Copies the activations, which are small beside the weights, into the form that a schedule reads."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.decoders import SAFE, Decoder
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.quantization.kernels import largest_magnitude

# precision="fast": weights become integers below 2**13, at most 15 * 2**9. Tokens are scaled so that DEPTH
# products cannot overflow 32 bits, which bounds the sum of their magnitudes; rounding adds to each.
WEIGHT_INTEGER_BITS = 13
_TOKEN_SUM_LIMIT = (2**31 / (15 * 2**9) - DEPTH) * 0.999
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_WORKGROUP_BLOCKS = 256


class TokenFormat(NamedTuple):
    dtype: tz.DType = tz.float32
    # The weights' decoder: tokens make up for its exponent.
    decoder: Decoder = SAFE
    # This many tokens lie side by side, in runs of this many elements.
    tile: tuple[int, int] = (1, DEPTH)
    # Whether each register of elements is in the order in which the decoder gives weights.
    is_in_decoded_order: bool = False


class Tokens(NamedTuple):
    """For each DEPTH of K: the tokens' values, zero past the edges, and what to scale their sums by."""

    values: tz.Tensor  # [block, token * DEPTH]
    factors: Any  # [block, token], or None for ones

    @tz.function
    def scaled(self, scales: Any, block: Any, token: Any) -> Any:
        return scales if self.factors is None else scales * self.factors.unchecked()[block, token]


@tz.function
def nearest_integer(values: Any, gain: Any) -> Any:
    """`values * gain`, in the low 16 bits of an int32."""
    return tz.fma(values, gain, _ROUNDER).bitcast(tz.int32)


@tz.function
def power_of_two(exponent: Any) -> Any:
    return ((exponent.to(tz.int32) + 127) << 23).bitcast(tz.float32)


@tz.function
def _normalize(values: Any, format: TokenFormat) -> Any:
    """The values to store, and the factor that restores them."""
    if format.dtype is tz.int16:
        step = tz.maximum(largest_magnitude(values) / 32767, tz.sum(abs(values) * (1 / _TOKEN_SUM_LIMIT)))
        step = tz.maximum(step, 2.0**-126)
        return nearest_integer(values, 1 / step), step + step * 0.0  # NaN unless all are finite
    if format.decoder.exponent == 0:
        return values, 1.0
    headroom = 254 - (largest_magnitude(values).bitcast(tz.int32) >> 23)
    exponent = tz.clamp(headroom, 0, format.decoder.exponent)
    return values * power_of_two(exponent), power_of_two(format.decoder.exponent - exponent)


@tz.kernel
def _stage(x: Matrix, first: int, staged: Tokens, share: int, format: tz.Const[TokenFormat]) -> None:
    (height, run), count = format.tile, staged.values.shape[1] // DEPTH
    for token in range(tz.program_id(0) * share, min((tz.program_id(0) + 1) * share, count)):
        for block in range(staged.values.shape[0]):
            values = x.data[tz.span(first + token, 1), tz.span(block * DEPTH, DEPTH)]
            values, factor = _normalize(values.to(tz.float32), format)
            if staged.factors is not None:
                staged.factors.unchecked()[block, token] = factor * x.scale_of(
                    min(first + token, x.rows - 1), block
                )
            if format.is_in_decoded_order:
                width, parts = tz.target().vector_bytes, format.decoder.parts
                values = tz.transpose(values.reshape(DEPTH // width, width // parts, parts), (0, 2, 1))
            tiles = staged.values.unchecked()[block].reshape(count // height, DEPTH // run, height, run)
            place = token // height, tz.span(0, DEPTH // run), token % height, tz.span(0, run)
            tiles[place] = values.reshape(DEPTH // run, run)


@tz.function
def allocate_tokens(x: Matrix, count: Any, format: TokenFormat) -> Tokens:
    blocks = tz.cdiv(x.depth, DEPTH)
    has_factors = x.scheme is not None or format.dtype is tz.int16 or format.decoder.exponent != 0
    factors = tz.workspace((blocks, count), tz.float32) if has_factors else None
    return Tokens(tz.workspace((blocks, count * DEPTH), format.dtype), factors)


@tz.function
def stage_tokens(x: Matrix, first: Any, count: Any, staged: Tokens, format: TokenFormat) -> None:
    share = tz.cdiv(_WORKGROUP_BLOCKS, staged.values.shape[0] + 1)
    wanted = Tokens(staged.values.unchecked()[:, : count * DEPTH], staged.factors)
    _stage[tz.cdiv(count, share)](x, first, wanted, share, format)
