"""Pack the A operand, which is small beside the weights, into the layout and type that a schedule reads."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.decoders import PORTABLE, Decoder, code_values
from terrazzo.ops.gemm.cpu.int8 import Int8Format, compensation, quantize_group, widen
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix, OptionalTensor, Scale
from terrazzo.ops.quantization.blocks import largest_magnitude, nearest_integer

# precision="fast": B becomes integers below 2**13, at most 15 * 2**9. A is scaled so that BLOCK_K products
# cannot overflow 32 bits, which bounds the sum of its magnitudes; rounding adds to each.
B_INTEGER_BITS = 13
_MAX_A_SUM = (2**31 / (15 * 2**9) - BLOCK_K) * 0.999
_BLOCKS_PER_WORKGROUP = 256
# u8 x s8 instructions take B unsigned, so B gets this zero point. Sums may wrap until it is taken back.
ZERO_POINT = 128
_MAX_INT8_K = (2**31 - 1) // 128**2


class PackFormat(NamedTuple):
    """How A is packed."""

    dtype: tz.DType = tz.float32
    # B's decoder. A is scaled to make up for the decoder's exponent.
    decoder: Decoder = PORTABLE
    # The [m, k] shape of the row-major tiles that a K block is made of.
    tile: tuple[int, int] = (1, BLOCK_K)
    # If not 0, each run of this many values is permuted into the order in which the decoder yields B.
    interleave: int = 0
    # Whether all of K is accumulated in int32, and scaled only in the epilogue.
    is_integer: bool = False
    # If not 0, B has offsets, which multiply A's sums over groups of this size. In an integer GEMM the offset
    # is ZERO_POINT, and a row's first sum covers all of K.
    sum_group: int = 0
    # For precision="int8". A's scales are then by group, and not by K block.
    int8: Int8Format | None = None

    @tz.function
    def accumulator_dtype(self) -> tz.DType:
        return tz.int32 if self.is_integer else tz.float32


class PackedA(NamedTuple):
    """A, packed by K block and zero-padded, with what turns its dot products into results."""

    values: tz.Tensor  # [k block, m * BLOCK_K]
    scales: OptionalTensor  # [k block, m], or None for ones
    sums: OptionalTensor = None  # [k group, m]
    compensations: OptionalTensor = None  # [k group, m], where int8 weights have a zero point

    @tz.function
    def from_row(self, m0: tz.Index) -> "PackedA":
        tables = [None if each is None else each.unchecked()[:, m0:] for each in self[1:]]
        return PackedA(self.values.unchecked()[:, m0 * BLOCK_K :], *tables)

    @tz.function
    def first_sums(self, atom: tz.MatrixAtom, group: tz.Index, m: tz.Index) -> tz.Vector:
        """The accumulator from which the atom starts a K group, for the rows from m on."""
        dtype, count = atom.result
        if self.compensations is None:
            return tz.splat(0, count, dtype)
        return tz.splat(self.compensations.unchecked()[group, m], atom.shape[1]).bitcast(dtype)

    @tz.function
    def group(self, slot: tz.Index, M: tz.Index) -> "PackedA":
        """M rows' worth of the buffer as a contiguous PackedA, whose K blocks do not alias in the cache."""
        values = _carve(self.values, slot * BLOCK_K, M * BLOCK_K)
        return PackedA(values, *[None if each is None else _carve(each, slot, M) for each in self[1:]])

    @tz.function
    def promote(
        self, acc: tz.Vector, partial: tz.Vector, b_scales: Scale, k_block: tz.Index, m: tz.Index
    ) -> tz.Vector:
        """Add one K block's dot products to `acc`, with both scales. Integers are scaled by `finish`."""
        if acc.dtype.is_integer:
            return acc + partial.to(acc.dtype)
        scales = b_scales if self.scales is None else b_scales * self.scales.unchecked()[k_block, m]
        return tz.fma(widen(partial), scales, acc)

    @tz.function
    def finish(self, acc: tz.Value, w: Matrix, n: tz.Index, m: tz.Index) -> tz.Value:
        """Turn the accumulator of one row of w, or of the panel at n, into float32 results."""
        if acc.dtype.is_integer:
            if w.K == 0:
                return acc.to(tz.float32)
            if self.sums is not None:
                acc -= self.sums.unchecked()[0, m].to(tz.int32) * ZERO_POINT
            b_scales = w.scales(n, len(acc) if acc.shape else 1, 0)
            return acc.to(tz.float32) * (b_scales * self.scales.unchecked()[0, m])
        return add_offsets(acc, w, n, self.sums, m)


@tz.function
def _carve(buffer: tz.Tensor, start: tz.Index, columns: tz.Index) -> tz.Tensor:
    """View a buffer's memory as a contiguous [rows, columns] matrix that follows one of `start` columns."""
    rows = buffer.shape[0]
    return buffer.unchecked().reshape(rows * buffer.shape[1])[rows * start :].reshape(rows, columns)


@tz.function
def add_offsets(acc: tz.Value, w: Matrix, n: tz.Index, sums: OptionalTensor, m: tz.Index) -> tz.Value:
    """Add each K group's offset, if w has them, times the sum of A's row over that group."""
    if w.has_offset():
        for group in range(tz.cdiv(w.K, w.group_size())):
            offsets = w.load_group(w.extra, n, len(acc) if acc.shape else 1, group)
            acc = tz.fma(offsets, sums.unchecked()[group, m], acc)
    return acc


@tz.function
def allocate_sums(K: tz.Index, M: tz.Index, group: int) -> tz.Tensor | None:
    return tz.workspace((tz.cdiv(K, BLOCK_K) * (BLOCK_K // group), M), tz.float32) if group else None


@tz.function
def store_sums(
    sums: tz.Tensor, values: tz.Tile, scale: Scale, k_block: tz.Index, m: tz.Index, group: int
) -> None:
    count = BLOCK_K // group
    totals = tz.sum(values.reshape(count, group), axis=1) * scale
    sums.unchecked()[tz.span(k_block * count, count), m] = totals


@tz.function
def is_integer_gemm(x: Matrix, w: Matrix) -> bool:
    return x.is_rowwise_int8() and w.is_rowwise_int8()


@tz.function
def load_block(x: Matrix, row: tz.Index, k_block: tz.Index) -> tuple[tz.Tile, Scale]:
    """Load one K block of a row as zero-padded float32, and the scale that is still to be applied."""
    width, last = BLOCK_K // x.codes_per_element(), min(row, x.rows - 1)
    values = code_values(x.data[tz.span(row, 1), tz.span(k_block * width, width)], x.element())
    if x.has_offset() or x.has_fine_scales():
        count = BLOCK_K // x.group_size()
        groups = tz.minimum(tz.span(k_block * count, count), x.scale.shape[1] - 1)
        values, scales = values.reshape(count, x.group_size()), x.scale[last, groups][:, None].to(tz.float32)
        if x.has_offset():
            exists = (tz.span(k_block * BLOCK_K, BLOCK_K) < x.K) & (row < x.rows)
            values = tz.fma(values, scales, x.extra[last, groups][:, None].to(tz.float32))
            return tz.where(exists, values.reshape(1, BLOCK_K), 0.0), 1.0
        values = (values * scales).reshape(1, BLOCK_K)
    return values, x.promotion_scales(last, 1, k_block)


@tz.function
def power_of_two(exponent: tz.Value) -> tz.Value:
    return ((exponent.to(tz.int32) + 127) << 23).bitcast(tz.float32)


@tz.function
def _rescale(values: tz.Tile, format: PackFormat) -> tuple[tz.Value, Scale]:
    """Scale a block into the packed type's range. Returns the values, and the scale that undoes it."""
    if format.is_integer and format.dtype.is_integer:
        return nearest_integer(values, 1.0), 1.0
    if format.dtype is tz.int16:
        step = tz.maximum(largest_magnitude(values) / 32767, tz.sum(abs(values) * (1 / _MAX_A_SUM)))
        step = tz.maximum(step, 2.0**-126)
        return nearest_integer(values, 1 / step), step + step * 0.0  # NaN unless all are finite
    if format.decoder.exponent == 0:
        return values, 1.0
    headroom = 254 - (largest_magnitude(values).bitcast(tz.int32) >> 23)
    exponent = tz.clamp(headroom, 0, format.decoder.exponent)
    return values * power_of_two(exponent), power_of_two(format.decoder.exponent - exponent)


@tz.function
def _quantize_block(
    block: tz.Tile, scale: Scale, a: PackedA, k_block: tz.Index, m: tz.Index, format: Int8Format
) -> tz.Tile:
    """Round a K block to int8, store each group's scale and compensation, and return the codes."""
    floats, codes = [tz.private(BLOCK_K, dtype).unchecked() for dtype in (tz.float32, tz.int8)]
    floats[tz.span(0, BLOCK_K)] = block.reshape(BLOCK_K)
    for k in tz.unrolled(0, BLOCK_K, format.group):
        lanes, group = tz.lanes(k, format.group), k_block * (BLOCK_K // format.group) + k // format.group
        codes[lanes], step = quantize_group(floats[lanes], format)
        a.scales.unchecked()[group, m] = step * scale
        if a.compensations is not None:
            a.compensations.unchecked()[group, m] = compensation(codes[lanes], format)
    return codes[tz.span(0, BLOCK_K)]


@tz.function
def pack_row(x: Matrix, row: tz.Index, a: PackedA, m: tz.Index, format: PackFormat) -> None:
    """Pack `x[row]` as row m of `a`. A row past the end of x packs as zeros."""
    (tile_m, tile_k), M = format.tile, a.values.shape[1] // BLOCK_K
    code_sum = 0.0  # exact, since K is limited
    for k_block in range(a.values.shape[0]):
        block, scale = load_block(x, row, k_block)
        if format.is_integer and format.sum_group:
            a.sums.unchecked()[0, m] = code_sum = code_sum + tz.sum(block)
        elif format.sum_group:
            store_sums(a.sums, block, scale, k_block, m, format.sum_group)
        if format.int8 is not None:
            values: tz.Value = _quantize_block(block, scale, a, k_block, m, format.int8)
        else:
            values, undo = _rescale(block, format)
            if a.scales is not None:
                a.scales.unchecked()[k_block, m] = undo * scale
        if format.interleave:
            width, parts = format.interleave, format.decoder.parts
            values = tz.transpose(values.reshape(BLOCK_K // width, width // parts, parts), (0, 2, 1))
        tiles = a.values.unchecked()[k_block].reshape(M // tile_m, BLOCK_K // tile_k, tile_m, tile_k)
        index = m // tile_m, tz.span(0, BLOCK_K // tile_k), m % tile_m, tz.span(0, tile_k)
        tiles[index] = values.reshape(BLOCK_K // tile_k, tile_k)


@tz.kernel
def _pack_a_kernel(x: Matrix, m0: int, a: PackedA, mc: int, format: tz.Const[PackFormat]) -> None:
    M = a.values.shape[1] // BLOCK_K
    for m in range(tz.program_id(0) * mc, min((tz.program_id(0) + 1) * mc, M)):
        pack_row(x, m0 + m, a, m, format)


@tz.function
def allocate_a(x: Matrix, M: tz.Index, format: PackFormat) -> PackedA:
    """In a program: allocate room for M packed rows that have x's K and format."""
    if format.is_integer:
        limit = _MAX_INT8_K
        tz.require(x.K <= limit, f"K is {x.K}; for int8 sums to fit 32 bits it should be at most {limit}")
    blocks = tz.cdiv(x.K, BLOCK_K)
    groups = blocks if format.int8 is None else blocks * (BLOCK_K // format.int8.group)
    has_scales = x.scheme is not None or format.dtype.is_integer or format.decoder.exponent != 0
    scales = tz.workspace((groups, M), tz.float32) if has_scales else None
    sums = allocate_sums(x.K, M, format.sum_group)
    has_zero_point = format.int8 is not None and format.int8.zero_point() != 0
    compensations = tz.workspace((groups, M), tz.int32) if has_zero_point else None
    return PackedA(tz.workspace((blocks, M * BLOCK_K), format.dtype), scales, sums, compensations)


@tz.function
def pack_rows(x: Matrix, m0: tz.Index, M: tz.Index, a: PackedA, format: PackFormat) -> None:
    """In a program: pack M rows of x, from row m0, into the start of `a`."""
    mc = tz.cdiv(_BLOCKS_PER_WORKGROUP, a.values.shape[0] + 1)
    used = PackedA(a.values.unchecked()[:, : M * BLOCK_K], *a[1:])
    _pack_a_kernel[tz.cdiv(M, mc)](x, m0, used, mc, format)
