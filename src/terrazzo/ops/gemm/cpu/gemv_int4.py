"""The x86 GEMV for packed 4-bit weights, where decoding to floats would take longer than memory does.

Weights become small unsigned integers and meet A in u8 x s8 products. For that, each K step of A is split,
as in the Ozaki scheme, into a power-of-two scale and two or three int8 *digits* a value. The few values that
are too small beside their neighbours to keep their bits leave *residuals*, which are multiplied as floats.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4
from terrazzo.ops.cpu_atoms import has_maddubs, madd, maddubs, pin
from terrazzo.ops.decoders import quickest_decoder
from terrazzo.ops.gemm.cpu.gemv import rows_per_workgroup
from terrazzo.ops.gemm.cpu.int8 import ENCODINGS, Encoding
from terrazzo.ops.gemm.cpu.pack_a import add_offsets, allocate_sums, load_block, power_of_two, store_sums
from terrazzo.ops.gemm.operands import BLOCK_K, AnyEpilogue, Epilogue, Matrix, OptionalTensor, Scale
from terrazzo.ops.packing import CACHE_LINE, panel_rows
from terrazzo.ops.quantization.blocks import largest_magnitude

_CELL_K = 8
# A value leaves a residual unless its digits hold it to this relative error.
_TOLERANCE = 2.0**-18
_NR = 2  # panels that are read side by side
_PREFETCH_BYTES = 2048


# The products of a longer K step could overflow 16 bits.
_MAX_K_STEPS = {int4: 64, float4_e2m1fn: 32}


class DigitFormat(NamedTuple):
    """How one K step of A is stored in int32 words: digits by (cell, nibble, digit), compensation, scale."""

    digits: int
    k_step: int
    encoding: Encoding
    sum_group: int

    @tz.function
    def compensation_word(self) -> int:
        """Where the compensation starts: for each digit, two int16 sums that cancel the zero point."""
        return self.k_step // 4 * self.digits

    @tz.function
    def scale_word(self) -> int:
        return self.compensation_word() + self.digits


class QuantizedA(NamedTuple):
    """A, split into digits and residuals."""

    words: tz.Tensor  # [m, k step, word]
    residuals: tz.Tensor  # [m, residual, 2]: its k, and its value's bits
    residual_counts: tz.Tensor  # [m]
    sums: OptionalTensor  # [k group, m], where the weights have offsets

    @tz.function
    def from_row(self, m0: tz.Index) -> "QuantizedA":
        sums = None if self.sums is None else self.sums[:, m0:]
        return QuantizedA(self.words[m0:], self.residuals[m0:], self.residual_counts[m0:], sums)


@tz.function
def supports(w: Matrix) -> bool:
    return w.element() in _MAX_K_STEPS and w.packing is not None and not w.packing.has_nan and has_maddubs()


@tz.function
def format_for(x: Matrix, w: Matrix) -> DigitFormat:
    """Choose enough digits that only a few in a hundred Gaussian values leave residuals."""
    digits = 3 if x.element() in (tz.float32, tz.float16) or x.has_offset() else 2
    k_step = min(_MAX_K_STEPS[w.element()], w.group_size())
    return DigitFormat(digits, k_step, ENCODINGS[w.element()], w.offset_group())


@tz.function
def allocate_a(w: Matrix, M: tz.Index, format: DigitFormat) -> QuantizedA:
    tz.require(w.K <= tz.int32.max, f"K is {w.K}; it should be at most {tz.int32.max}")
    words = tz.workspace((M, tz.cdiv(w.K, format.k_step), format.scale_word() + 1), tz.int32)
    sums = allocate_sums(w.K, M, format.sum_group)
    return QuantizedA(words, tz.workspace((M, w.K + 1, 2), tz.int32), tz.workspace(M, tz.int32), sums)


@tz.function
def _quantize_step(words: tz.Tensor, values: tz.Vector, scale: Scale, format: DigitFormat) -> tz.Vector:
    """Store one K step of finite values as digits, and return the rounding errors."""
    # Signed digits reach a little less than a power of two, so the largest value is first raised by a 64th.
    top = (largest_magnitude(values).bitcast(tz.int32) + (1 << 17) >> 23) - 127
    exponent, count = tz.maximum(top - (8 * format.digits - 2), -125), format.digits
    integers, unit = tz.rint(values * power_of_two(-exponent)), power_of_two(exponent)

    offset = sum([0x80 << 8 * digit for digit in range(count)])
    digits = (integers.to(tz.int32) + offset ^ offset).bitcast(tz.int8)
    order = [4 * (2 * i + nibble) + digit for nibble in range(2) for digit in range(count) for i in range(4)]
    sums = tz.splat(0, 4 * count, tz.int16)
    for cell in tz.unrolled(format.k_step // _CELL_K):
        ordered = tz.permute(digits[4 * _CELL_K * cell : 4 * _CELL_K * (cell + 1)], order)
        words[tz.lanes(2 * count * cell, 2 * count)] = ordered.bitcast(tz.int32)
        pairs = ordered.bitcast(tz.int16)
        sums = (pairs << 8 >> 8) + (pairs >> 8) + sums
    compensation = (sums[: 2 * count] + sums[2 * count :]) * -format.encoding.zero_point
    words[tz.lanes(format.compensation_word(), count)] = compensation.bitcast(tz.int32)
    words[format.scale_word()] = (unit * format.encoding.unit * scale).bitcast(tz.int32)
    return tz.fma(integers, -unit, values)


@tz.function
def quantize_row(x: Matrix, row: tz.Index, a: QuantizedA, m: tz.Index, format: DigitFormat) -> None:
    """Split `x[row]` into row m of `a`. Infinities and NaNs become residuals."""
    words, residuals, count = a.words.unchecked()[m], a.residuals.unchecked()[m], 0
    buffer, step = tz.private(BLOCK_K, tz.float32).unchecked(), format.k_step
    for k_block in range(tz.cdiv(x.K, BLOCK_K)):
        block, scale = load_block(x, row, k_block)
        buffer[tz.span(0, BLOCK_K)] = block.reshape(BLOCK_K)
        if a.sums is not None:
            store_sums(a.sums, block, scale, k_block, m, format.sum_group)
        for start in range(0, min(BLOCK_K, x.K - k_block * BLOCK_K), step):
            values, k = buffer[tz.lanes(start, step)], k_block * BLOCK_K + start
            is_finite = abs(values) < math.inf
            finite = tz.where(is_finite, values, 0.0)
            errors = tz.where(is_finite, _quantize_step(words[k // step], finite, scale, format), values)
            is_close = abs(errors) <= abs(finite) * _TOLERANCE
            if not tz.all(is_close):
                buffer[tz.lanes(start, step)] = tz.where(is_close, 0.0, errors)
                for i in range(min(step, x.K - k)):
                    residual = (buffer[start + i] * scale).bitcast(tz.int32)
                    residuals[count, 0], residuals[count, 1] = k + i, residual
                    count += buffer[start + i] != 0
    a.residual_counts.unchecked()[m] = count


@tz.function
def _broadcast(word: tz.Scalar, dtype: tz.DType) -> tz.Vector:
    return tz.splat(word, panel_rows()).bitcast(dtype)


@tz.function
def _combine_digits(sums: list[tz.Vector]) -> tz.Vector:
    """Combine the digits' int16 sums into one float for each row of the panel. Two digits are exact."""
    low = (madd(sums[0], 1) + madd(sums[1], 256)).to(tz.float32)
    return low if len(sums) == 2 else tz.fma(madd(sums[2], 1).to(tz.float32), 65536.0, low)


@tz.function
def _load_scales(w: Matrix, panel: tz.Index, group: tz.Index) -> Scale:
    return w.block_scales(panel * panel_rows(), panel_rows(), group)


@tz.function
def _mainloop(w: Matrix, panels: list[tz.Index], a_words: tz.Tensor, format: DigitFormat) -> list[tz.Vector]:
    """Multiply the digits of one row of A by some panels, over all of K."""
    width, cells, digits = tz.target().vector_bytes, format.k_step // _CELL_K, range(format.digits)
    sources = [w.data.unchecked()[panel] for panel in panels]
    acc = [tz.splat(0.0, panel_rows())] * len(panels)
    for step in range(a_words.shape[0]):
        words, blocks = a_words[step], [source[step * cells * width :] for source in sources]
        for block in blocks:
            for line in tz.unrolled(0, cells * width, CACHE_LINE):
                tz.prefetch(block, _PREFETCH_BYTES + line)
        sums = [[_broadcast(words[format.compensation_word() + d], tz.int16) for d in digits]] * len(panels)
        for cell in tz.unrolled(cells):
            b = [format.encoding.unpack_nibbles(block[tz.lanes(cell * width, width)]) for block in blocks]
            for nibble in tz.unrolled(2):
                cell_words = words[(2 * cell + nibble) * format.digits :]
                a = [_broadcast(cell_words[d], tz.int8) for d in digits]
                sums = [
                    [pin(row[d] + maddubs(b[j][nibble], a[d])) for d in digits] for j, row in enumerate(sums)
                ]
        # Promote with scales.
        a_scale = words[format.scale_word()].bitcast(tz.float32)
        group = step // (w.group_size() // format.k_step)
        acc = [
            tz.fma(_combine_digits(sums[j]) * a_scale, _load_scales(w, panel, group), acc[j])
            for j, panel in enumerate(panels)
        ]
    return acc


@tz.function
def _load_column(w: Matrix, panel: tz.Index, k: tz.Index) -> tz.Vector:
    """Decode column k of a panel to float32, without its scales."""
    width = tz.target().vector_bytes
    words = w.data.unchecked()[panel, tz.lanes(k // _CELL_K * width, width)].bitcast(tz.uint32)
    decoder, shifted = quickest_decoder(w.element()), words >> k % _CELL_K * 4
    return decoder.decode(shifted.bitcast(tz.uint8))[: panel_rows()] * 2.0**decoder.exponent


@tz.function
def _add_residuals(
    w: Matrix, panels: list[tz.Index], acc: list[tz.Vector], residuals: tz.Tensor, count: tz.Index
) -> list[tz.Vector]:
    for i in range(count):
        k, value = residuals[i, 0].to(tz.uint32).to(tz.int64), residuals[i, 1].bitcast(tz.float32)
        acc = [
            tz.fma(_load_column(w, panel, k) * value, _load_scales(w, panel, k // w.group_size()), total)
            for panel, total in zip(panels, acc, strict=True)
        ]
    return acc


@tz.function
def gemv_slice(
    w: Matrix,
    a: QuantizedA,
    epilogue: AnyEpilogue,
    M: tz.Index,
    first: tz.Index,
    count: tz.Index,
    format: DigitFormat,
) -> None:
    """Multiply M rows of A by `count` panels, from `first`. Later rows find the weights in cache."""
    stride, lanes = tz.cdiv(count, _NR), panel_rows()
    for i in range(stride):
        panels = [first + min(i + j * stride, count - 1) for j in range(_NR)]
        for m in range(M):
            words, residuals, residual_count = [each.unchecked()[m] for each in a[:3]]
            acc = _add_residuals(w, panels, _mainloop(w, panels, words, format), residuals, residual_count)
            for j, panel in enumerate(panels):
                if i + j * stride < count:
                    n = panel * lanes
                    result = add_offsets(acc[j] * w.tensor_scales(n, lanes), w, n, a.sums, m)
                    epilogue.store(m, tz.lanes(n, lanes), result)


@tz.kernel
def _quantize_kernel(x: Matrix, a: QuantizedA, format: tz.Const[DigitFormat]) -> None:
    quantize_row(x, tz.program_id(0), a, tz.program_id(0), format)


@tz.kernel
def _gemv_kernel(
    w: Matrix, a: QuantizedA, epilogue: Epilogue, count: int, format: tz.Const[DigitFormat]
) -> None:
    first = tz.program_id(0) * count
    gemv_slice(w, a, epilogue, epilogue.out.shape[0], first, min(count, w.data.shape[0] - first), format)


@tz.function
def gemv(x: Matrix, w: Matrix, epilogue: Epilogue, format: DigitFormat) -> None:
    """Split x into digits, and launch `x @ w.T`."""
    a = allocate_a(w, x.rows, format)
    _quantize_kernel[x.rows](x, a, format)
    count = rows_per_workgroup(w, x.rows, _NR)
    _gemv_kernel[tz.cdiv(w.data.shape[0], count)](w, a, epilogue, count, format)
