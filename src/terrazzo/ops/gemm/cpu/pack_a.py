"""Copies the activations, which are small beside the weights, into the form that a schedule reads."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.decoders import SAFE, Decoder, code_values
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.quantization.blocks import largest_magnitude

# precision="fast": weights become integers below 2**13, at most 15 * 2**9. Tokens are scaled so that DEPTH
# products cannot overflow 32 bits, which bounds the sum of their magnitudes; rounding adds to each.
WEIGHT_INTEGER_BITS = 13
_TOKEN_SUM_LIMIT = (2**31 / (15 * 2**9) - DEPTH) * 0.999
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_WORKGROUP_BLOCKS = 256
# Byte products take unsigned weights, so this is added to each. Sums may then wrap, until it is taken back.
BYTE_BIAS = 128
_MAX_INTEGRAL_DEPTH = (2**31 - 1) // 128**2


class TokenFormat(NamedTuple):
    dtype: tz.DType = tz.float32
    # The weights' decoder: tokens make up for its exponent.
    decoder: Decoder = SAFE
    # This many tokens lie side by side, in runs of this many elements.
    tile: tuple[int, int] = (1, DEPTH)
    # If not 0, each run of this many elements is in the order in which the decoder gives weights.
    decoded_run: int = 0
    # Whether all of K is summed in integers, and scaled only then.
    is_integral: bool = False
    # If not 0, the weights have offsets, which multiply the tokens' sums over runs of this many elements.
    # For int8 the offset is BYTE_BIAS, and a token's first sum is that of all its codes.
    summed_run: int = 0


class Tokens(NamedTuple):
    """For each DEPTH of K: the tokens' values, zero past the edges, and what to scale their sums by."""

    values: tz.Tensor  # [block, token * DEPTH]
    factors: Any  # [block, token], or None for ones
    sums: Any = None  # [run, token], or None

    @tz.function
    def from_token(self, first: Any) -> "Tokens":
        factors, sums = [None if each is None else each.unchecked()[:, first:] for each in self[1:]]
        return Tokens(self.values.unchecked()[:, first * DEPTH :], factors, sums)

    @tz.function
    def accumulate(self, total: Any, part: Any, scales: Any, block: Any, token: Any) -> Any:
        """Adds a sum of products from one block. Integers are left for `finish` to scale."""
        if total.dtype.is_integer:
            return total + part.to(total.dtype)
        return tz.fma(
            part, scales if self.factors is None else scales * self.factors.unchecked()[block, token], total
        )

    @tz.function
    def finish(self, total: Any, w: Matrix, first_row: Any, token: Any) -> Any:
        """The result, for one row or a band."""
        if total.dtype.is_integer:
            if w.depth == 0:
                return total.to(tz.float32)
            if self.sums is not None:
                total -= self.sums.unchecked()[0, token].to(tz.int32) * BYTE_BIAS
            scales = w.scales_of(first_row, len(total) if total.shape else 1, 0)
            return total.to(tz.float32) * (scales * self.factors.unchecked()[0, token])
        return add_offsets(total, w, first_row, self.sums, token)


@tz.function
def add_offsets(total: Any, w: Matrix, first_row: Any, sums: Any, token: Any) -> Any:
    if w.has_offset():
        for group in range(tz.cdiv(w.depth, w.group())):
            offsets = w.of_rows(w.extra, first_row, len(total) if total.shape else 1, group)
            total = tz.fma(offsets.to(tz.float32), sums.unchecked()[group, token], total)
    return total


@tz.function
def summed_run(w: Matrix) -> int:
    return w.group() if w.has_offset() else 0


@tz.function
def allocate_sums(depth: Any, count: Any, run: int) -> Any:
    return tz.workspace((tz.cdiv(depth, DEPTH) * (DEPTH // run), count), tz.float32) if run else None


@tz.function
def store_sums(sums: tz.Tensor, values: Any, scale: Any, block: Any, token: Any, run: int) -> None:
    runs = DEPTH // run
    sums.unchecked()[tz.span(block * runs, runs), token] = tz.sum(values.reshape(runs, run), axis=1) * scale


@tz.function
def is_integral(x: Matrix, w: Matrix) -> bool:
    return x.is_int8_throughout() and w.is_int8_throughout()


@tz.function
def has_inner_scales(matrix: Matrix) -> bool:
    """Whether scales change within a DEPTH, so that they go into the values and not into their sum."""
    return matrix.group() < DEPTH


@tz.function
def outer_scales(matrix: Matrix, first_row: Any, count: int, block: Any) -> Any:
    if has_inner_scales(matrix):
        return matrix.tensor_scales(first_row, count)
    return matrix.scales_of(first_row, count, block)


@tz.function
def token_block(x: Matrix, row: Any, block: Any) -> Any:
    """One DEPTH of a row in float32, zero past the edges, and what remains to scale it by."""
    width, last = DEPTH // x.codes_per_element(), min(row, x.rows - 1)
    values = code_values(x.data[tz.span(row, 1), tz.span(block * width, width)], x.element())
    if x.has_offset() or has_inner_scales(x):
        count = DEPTH // x.group()
        groups = tz.minimum(tz.span(block * count, count), x.scale.shape[1] - 1)
        values, scales = values.reshape(count, x.group()), x.scale[last, groups][:, None].to(tz.float32)
        if x.has_offset():
            exists = (tz.span(block * DEPTH, DEPTH) < x.depth) & (row < x.rows)
            values = tz.fma(values, scales, x.extra[last, groups][:, None].to(tz.float32))
            return tz.where(exists, values.reshape(1, DEPTH), 0.0), 1.0
        values = (values * scales).reshape(1, DEPTH)
    return values, outer_scales(x, last, 1, block)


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
    if format.is_integral and format.dtype.is_integer:
        return nearest_integer(values, 1.0), 1.0
    if format.dtype is tz.int16:
        step = tz.maximum(largest_magnitude(values) / 32767, tz.sum(abs(values) * (1 / _TOKEN_SUM_LIMIT)))
        step = tz.maximum(step, 2.0**-126)
        return nearest_integer(values, 1 / step), step + step * 0.0  # NaN unless all are finite
    if format.decoder.exponent == 0:
        return values, 1.0
    headroom = 254 - (largest_magnitude(values).bitcast(tz.int32) >> 23)
    exponent = tz.clamp(headroom, 0, format.decoder.exponent)
    return values * power_of_two(exponent), power_of_two(format.decoder.exponent - exponent)


@tz.function
def stage_token(x: Matrix, row: Any, staged: Tokens, token: Any, format: TokenFormat) -> None:
    """A row past the last gives zeros."""
    (height, run), count = format.tile, staged.values.shape[1] // DEPTH
    code_sum = 0.0  # exact, since K is limited
    for block in range(staged.values.shape[0]):
        values, scale = token_block(x, row, block)
        if format.dtype is tz.int8:
            staged.sums.unchecked()[0, token] = code_sum = code_sum + tz.sum(values)
        elif format.summed_run:
            store_sums(staged.sums, values, scale, block, token, format.summed_run)
        values, factor = _normalize(values, format)
        if staged.factors is not None:
            staged.factors.unchecked()[block, token] = factor * scale
        if format.decoded_run:
            width, parts = format.decoded_run, format.decoder.parts
            values = tz.transpose(values.reshape(DEPTH // width, width // parts, parts), (0, 2, 1))
        tiles = staged.values.unchecked()[block].reshape(count // height, DEPTH // run, height, run)
        place = token // height, tz.span(0, DEPTH // run), token % height, tz.span(0, run)
        tiles[place] = values.reshape(DEPTH // run, run)


@tz.kernel
def _stage(x: Matrix, first: int, staged: Tokens, share: int, format: tz.Const[TokenFormat]) -> None:
    count = staged.values.shape[1] // DEPTH
    for token in range(tz.program_id(0) * share, min((tz.program_id(0) + 1) * share, count)):
        stage_token(x, first + token, staged, token, format)


@tz.function
def allocate_tokens(x: Matrix, count: Any, format: TokenFormat) -> Tokens:
    if format.is_integral:
        limit = _MAX_INTEGRAL_DEPTH
        tz.require(
            x.depth <= limit, f"K is {x.depth}; for int8 sums to fit 32 bits it should be at most {limit}"
        )
    blocks = tz.cdiv(x.depth, DEPTH)
    has_factors = x.scheme is not None or format.dtype is tz.int16 or format.decoder.exponent != 0
    factors = tz.workspace((blocks, count), tz.float32) if has_factors else None
    sums = allocate_sums(x.depth, count, format.summed_run)
    return Tokens(tz.workspace((blocks, count * DEPTH), format.dtype), factors, sums)


@tz.function
def stage_tokens(x: Matrix, first: Any, count: Any, staged: Tokens, format: TokenFormat) -> None:
    share = tz.cdiv(_WORKGROUP_BLOCKS, staged.values.shape[0] + 1)
    wanted = Tokens(staged.values.unchecked()[:, : count * DEPTH], *staged[1:])
    _stage[tz.cdiv(count, share)](x, first, wanted, share, format)
