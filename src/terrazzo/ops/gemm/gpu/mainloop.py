"""The GPU GEMM's mainloop: pipelined loads, conversion to the MMA's type, and promotion with block scales."""

from typing import Any, NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.decoders import ChunkDecoder, code_values
from terrazzo.ops.gemm.gpu.configs import (
    BLOCK_SCALED,
    BlockScaled,
    Config,
    decodes_once,
    fitted_configs,
    is_transposed,
)
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix, Scale
from terrazzo.ops.packing import SQUARE

# The width and the alignment of a vectorised global load.
CHUNK_BYTES = 16
_FP8 = (tz.float8_e4m3fn, tz.float8_e4m3fnuz)
_BANKS, _TABLE_BLOCKS = 32, (32, 16, 8)

# One K block's scales and offsets. Each is a scalar, a tile, or None if none vary with K.
BlockScales: TypeAlias = tuple[tz.Tile | Any, tz.Tile | Any]


@tz.function
def _has_mx_atom(matrix: Matrix) -> bool:
    """Whether the operand is in an MX format or NVFP4, which a scaled matrix instruction takes as it is."""
    if not matrix.has_fine_scales() or not matrix.element().is_float:
        return False
    atoms = [each for each in tz.target().atoms if isinstance(each, tz.MatrixAtom)]
    taken = [(each.operand_dtype, each.scale_dtype, each.scale_block) for each in atoms]
    return (matrix.data.dtype, matrix.scale.dtype, matrix.group_size()) in taken


@tz.function
def exact_dtypes(matrix: Matrix) -> tuple[tz.DType, ...]:
    """The float types that hold the operand's MMA inputs exactly: its codes, times any fine scales."""
    if matrix.scheme is None:
        return (matrix.data.dtype,)
    if not matrix.has_fine_scales():
        return tz.bfloat16, tz.float16
    return (tz.bfloat16,) if matrix.scale.dtype.bits == 8 and not matrix.has_offset() else ()


@tz.function
def mma_dtype(x: Matrix, w: Matrix) -> tz.DType:
    """The narrowest MMA input type that holds both operands exactly, up to a factor of 2."""
    if (
        _has_mx_atom(x)
        and _has_mx_atom(w)
        and x.data.dtype is w.data.dtype
        and x.scale.dtype is w.scale.dtype
    ):
        return x.data.dtype
    if not (x.has_fine_scales() or w.has_fine_scales()):
        has_fnuz_atom = tz.target().matrix_atom(tz.float8_e4m3fnuz).operand_dtype is tz.float8_e4m3fnuz
        if has_fnuz_atom and x.element() in _FP8 and w.element() in _FP8:
            return tz.float8_e4m3fnuz
        if x.element() is w.element() is tz.float8_e4m3fn and decodes_once(x, w, 2):
            return tz.target().matrix_atom(x.element()).operand_dtype
        if (x.is_rowwise_int8() and w.is_rowwise_int8()) or x.element() is w.element() is tz.float8_e4m3fn:
            return x.element()
    elif decodes_once(x, w, 2):
        return exact_dtypes(x)[0]
    return (*[dtype for dtype in exact_dtypes(x) if dtype in exact_dtypes(w)], tz.float32)[0]


@tz.function
def block_scaled(x: Matrix, w: Matrix) -> BlockScaled | None:
    """The chip's configurations that keep these operands' scales in shared memory, if it has any.

    Where loads and copies end in one order, a load of scales in each step would drain the pipeline.
    """
    if (x.scale_block()[1], w.scale_block()) != (BLOCK_K, (BLOCK_K, BLOCK_K)) or mma_dtype(x, w) not in _FP8:
        return None
    return BLOCK_SCALED.get(tz.target().name) if x.scale.dtype is w.scale.dtype is tz.float32 else None


@tz.function
def configs_for(x: Matrix, w: Matrix, precision: str = "exact") -> tuple[Config, ...]:
    """The target's configurations for these operands, from the smallest M up."""
    dtype = mma_dtype(x, w)
    fitted = fitted_configs(x, w, dtype.itemsize)
    return tuple(Config(*each[:7], precision if dtype in _FP8 else "exact", *each[8:]) for each in fitted)


@tz.function
def needs_fnuz(matrix: Matrix, dtype: tz.DType) -> bool:
    """Whether the operand has to go through `to_fnuz` to reach an MMA of this type."""
    return matrix.data.dtype is tz.float8_e4m3fn and dtype is tz.float8_e4m3fnuz


@tz.function
def _scaled_decoder(dtype: tz.DType) -> tz.Atom | None:
    """On a chip without FP8, the atom that gives float16 values of 1/256 of the codes, which is cheapest."""
    return tz.target().find_atom("decode.e4m3.over256") if dtype is tz.float8_e4m3fn else None


@tz.function
def to_fnuz(codes: tz.Vector) -> tz.Vector:
    """Reinterpret 16 e4m3fn codes of one row as e4m3fnuz, in which the same bits are worth half.

    e4m3fnuz's NaN is the code of -0, so zeros lose their sign. Any NaN moves to the first lane, from where
    it reaches the same sums.
    """
    words: list[tz.Scalar] = []
    carries = 0
    for word in codes.bitcast(tz.uint32):
        magnitude = word & 0x7F7F7F7F
        # The first addition carries into a byte's top bit unless the byte is zero; the second, if it is NaN.
        words = [*words, word & (magnitude + 0x7F7F7F7F) | magnitude]
        carries |= magnitude + 0x01010101
    first = tz.where(carries & 0x80808080 != 0, 0x80, words[0])
    return tz.vector([first, *words[1:]]).bitcast(tz.float8_e4m3fnuz)


class OperandTile(NamedTuple):
    """A workgroup's `size` rows of one operand. `is_aligned` says that `first` is a multiple of `size`.

    A 16-bit MMA deals K out to four threads in pairs. With a `k_run`, K is reordered so that each thread's
    pairs come from that many adjacent codes, which it loads at once. The other operand needs the same order.
    """

    matrix: Matrix
    first: tz.Index
    size: int
    is_aligned: bool
    k_run: int = 0
    # Whether its feed decodes the codes, so that a stage holds the MMA's inputs.
    is_decoded: bool = False

    @tz.function
    def feed(
        self, first_block: tz.Index, end_block: tz.Index, dtype: tz.DType, multicast: int, stage_k: int
    ) -> tz.Feed:
        """Describe the copies of these rows into shared memory, for a range of K blocks, by `stage_k`."""
        codes, panel, layout = self.matrix.codes_per_element(), 1, None
        width, columns = BLOCK_K // codes, stage_k // codes
        if self.matrix.packing is not None:
            run, squares = SQUARE * (codes if self.is_decoded else 1), columns // SQUARE
            panel, shape = SQUARE, ((SQUARE, self.size // SQUARE), (run, squares))
            layout = tz.Layout(shape, ((run, SQUARE * run * squares), (1, SQUARE * run)))
        source = self.matrix.data[
            self.first // panel :, first_block * panel * width : end_block * panel * width
        ]
        convert: Any = to_fnuz if needs_fnuz(self.matrix, dtype) else None
        if self.is_decoded:
            convert = ChunkDecoder(self.matrix.element(), dtype).decode
        return tz.Feed(source, (self.size // panel, panel * columns), layout, convert, multicast)

    @tz.function
    def _load_column(self, table: tz.Tensor, column: tz.Index) -> tz.Tile:
        """Load a scale or offset for each scale block of the tile, clamping rows past the end to the last."""
        height = self.matrix.scale_block()[0]
        if height is None:
            return table.unchecked()[0, column]
        rows: Any = self.first
        if not self.is_aligned or height < self.size:
            step = height if self.is_aligned else 1
            rows += tz.span(0, self.size // step) * step
        last: Any = self.matrix.rows - 1
        return table.unchecked()[tz.minimum(rows.to(tz.uint32), last.to(tz.uint32)) // height, column]

    @tz.function
    def scale_rows(self) -> int:
        """How many rows of scales the tile takes."""
        return (
            max(self.size // (self.matrix.scale_block()[0] or self.size), 1) if self.is_aligned else self.size
        )

    @tz.function
    def load_table(self, first_block: tz.Index, end_block: tz.Index, blocks: int) -> tz.Tile:
        """Load the tile's scales for a run of K blocks, as [K block, row of scales]."""
        rows, matrix = self.scale_rows(), self.matrix
        own: Any = tz.minimum(self.first + tz.span(0, rows) * (self.size // rows), matrix.rows - 1)
        return matrix.scale[:, :end_block][
            own.to(tz.uint32) // matrix.scale_block()[0], tz.span(first_block, blocks)
        ].T

    @tz.function
    def per_row(self, scales: tz.Value | None) -> Scale:
        """Broadcast one scale for each scale block to one for each row."""
        if scales is None:
            return 1.0
        if scales.shape in ((), (self.size,)):
            return scales
        return tz.broadcast_to(scales[:, None], (len(scales), self.size // len(scales))).reshape(self.size)

    @tz.function
    def load_scales(self, k_block: tz.Index) -> BlockScales:
        matrix = self.matrix
        if matrix.scale_block()[1] is None:
            return None, None
        if matrix.has_fine_scales():
            groups = BLOCK_K // matrix.group_size()
            index = tz.span(self.first, self.size), tz.span(k_block * groups, groups)
            return matrix.scale[index], matrix.extra[index] if matrix.has_offset() else None
        scales = self._load_column(matrix.scale, k_block)
        return scales, self._load_column(matrix.extra, k_block) if matrix.has_offset() else None

    @tz.function
    def decode(self, codes: tz.Tile, fine_scales: tz.Value | None, dtype: tz.DType) -> tz.Tile:
        """Convert codes, times their `fine_scales` if those are given, to an MMA type of 16 bits or more."""
        element, rows = self.matrix.element(), self.size
        multiply = tz.target().find_atom("mul.bf16x2") if dtype is tz.bfloat16 else None
        values = code_values(codes, element, dtype if fine_scales is None or multiply else tz.float32)
        width, group = values.shape[1], self.matrix.group_size()
        if fine_scales is not None:
            groups, factors = values.reshape(rows, width // group, group), fine_scales[:, :, None]
            values = multiply(groups, factors.to(dtype)) if multiply else (groups * factors).to(dtype)
        if self.k_run:
            pairs = values.reshape(rows, width // (4 * self.k_run), 4, self.k_run // 2, 2)
            values = tz.transpose(pairs, (0, 1, 3, 2, 4))
        return values.reshape(rows, width)

    @tz.function
    def sum_width(self, dtype: tz.DType) -> int:
        """How much of K one product may span: a group, if 16-bit values cannot hold its scale."""
        is_apart = self.is_decoded or (dtype.bits == 16 and dtype not in exact_dtypes(self.matrix))
        return self.matrix.group_size() if is_apart else BLOCK_K

    @tz.function
    def mma_inputs(
        self,
        stage: tz.Tensor,
        block_scales: BlockScales,
        dtype: tz.DType,
        part: tuple[int, int],
        k_left: tz.Index,
    ) -> list[tuple[tz.Tile, tz.Value | None]]:
        """Split a K block's `part`, a start and a size, into (tile, row scales) pairs that add up to it.

        Offsets scale a tile of ones.
        """
        (k, size), (scales, offsets) = part, block_scales
        width, is_fine = self.matrix.group_size(), self.matrix.has_fine_scales()
        if self.sum_width(dtype) < BLOCK_K:  # the part is one group
            scales, offsets = [None if each is None else each[:, k // width] for each in block_scales]
            is_fine = False
        codes = 1 if self.is_decoded else self.matrix.codes_per_element()
        index = tz.span(0, self.size), tz.span(k // codes, size // codes)
        if dtype.bits == 8:
            tile, decoder = stage.view(dtype)[index], _scaled_decoder(dtype)
            tile = tile if decoder is None else decoder(tile)
        elif self.is_decoded:
            tile = stage[index]
        else:
            tile = self.decode(stage[index], scales if is_fine else None, dtype)
        if offsets is None:
            return [(tile, None if is_fine else scales)]
        is_inside = tz.span(k, size) < k_left
        if is_fine:  # the tile is float32, so it can take the offsets exactly
            shifted = tile.reshape(self.size, BLOCK_K // width, width) + offsets[:, :, None].to(tz.float32)
            return [(tz.where(is_inside, shifted.reshape(self.size, BLOCK_K), 0.0), None)]
        return [(tile, scales), ((tz.zeros((self.size, 1)) + is_inside).to(dtype), offsets)]

    @tz.function
    def epilogue_scales(self, dtype: tz.DType) -> tz.Tile:
        """Each row's product of the scales that do not vary with K."""
        matrix = self.matrix
        scale: Scale = 2.0 if needs_fnuz(matrix, dtype) else 1.0 if _scaled_decoder(dtype) is None else 256.0
        if matrix.scheme is not None and matrix.scheme.block[1] is None:
            scale *= self.per_row(self._load_column(matrix.scale, 0))
        if matrix.has_tensor_scale():
            scale *= matrix.tensor_scale_tile(self.first, self.size)
        return tz.full(self.size, 1.0) * scale


# An operand, its stage in shared memory, and that K block's scales.
Side: TypeAlias = tuple[OperandTile, tz.Tensor, BlockScales]


@tz.function
def _fold_scales(a: BlockScales, b: BlockScales) -> tuple[BlockScales, BlockScales]:
    """Fold a scale that the whole B tile shares into A's scales, unless the MMA may take both as E8M0."""
    if a[0] is None or b[0] is None or a[1] is not None or b[1] is not None:
        return a, b
    if b[0].shape or len(a[0].shape) > 1 or a[0].dtype is b[0].dtype is tz.float8_e8m0fnu:
        return a, b
    return (a[0] * b[0], None), (None, None)


@tz.function
def multiply_block(
    acc: tz.Tile, left: Side, right: Side, dtype: tz.DType, k_left: tz.Index, precision: str, block: int = 0
) -> tz.Tile:
    """Add the product of the stages' K block `block` to the accumulator, whose rows are `left`'s."""
    (a, a_stage, a_scales), (b, b_stage, b_scales) = left, right
    always_promotes = dtype is not tz.int8 and tz.target().truncates_sums
    width = min(a.sum_width(dtype), b.sum_width(dtype))
    for k in tz.unrolled(block * BLOCK_K, (block + 1) * BLOCK_K, width):
        a_inputs = a.mma_inputs(a_stage, a_scales, dtype, (k, width), k_left)
        b_inputs = b.mma_inputs(b_stage, b_scales, dtype, (k, width), k_left)
        for a_tile, by_row in a_inputs:
            for b_tile, by_column in b_inputs:
                if dtype.bits == 8 and a.matrix.has_fine_scales():
                    operands = a_tile, a_scales[0], b_tile.T, b_scales[0]
                    acc = acc + tz.dot_mx(*operands) if always_promotes else tz.dot_mx(*operands, acc)
                elif by_row is None and by_column is None and not always_promotes:
                    acc = tz.dot(a_tile, b_tile.T, acc)
                else:  # promote with scales
                    scales = a.per_row(by_row), b.per_row(by_column)
                    acc = tz.dot(a_tile, b_tile.T, acc, scales, precision=precision)
    return acc


@tz.function
def _table_blocks(a: OperandTile, b: OperandTile, config: Config) -> int:
    """For how many K blocks the scales wait in shared memory: as many as cost no occupancy, or 0."""
    if block_scaled(a.matrix, b.matrix) is None:
        return 0
    least = tz.target().threads * CHUNK_BYTES  # of a buffer
    staged = config.stages * sum(max(each.size * BLOCK_K * config.k_blocks, least) for each in (a, b))
    rows = a.scale_rows() + b.scale_rows()
    fits = [tz.target().shared_bytes // (staged + 4 * (each * rows + 4 * _BANKS)) for each in _TABLE_BLOCKS]
    return _TABLE_BLOCKS[fits.index(fits[-1])] if fits[-1] else 0


@tz.function
def _allocate_table(blocks: int, rows: int) -> tz.Tensor:
    """The padding keeps the transposed writes from conflicting."""
    run = _BANKS // blocks
    return tz.shared(tz.Layout((blocks, rows), ((tz.cdiv(rows, run) | 1) * run, 1)), tz.float32).unchecked()


@tz.function
def _read_table(table: tz.Tensor, at: tz.Index) -> BlockScales:
    return table[at, tz.span(0, table.shape[1]) if table.shape[1] > 1 else 0], None


@tz.function
def mainloop(
    x: Matrix,
    w: Matrix,
    m0: tz.Index,
    n0: tz.Index,
    config: Config,
    k_blocks: tuple[tz.Scalar, tz.Scalar] | None = None,
    is_aligned: bool = True,
) -> tz.Tile:
    """Compute the float32 tile of `x @ w.T` at (m0, n0), over all of K or a range of K blocks.

    Both operands have been through `align_rows`. `is_aligned` says that `n0` is a multiple of `block_n`.
    """
    first, end = k_blocks or (0, tz.cdiv(x.K, BLOCK_K))
    dtype = mma_dtype(x, w)
    decodes = [each.data.dtype is not dtype and decodes_once(x, w, dtype.itemsize) for each in (x, w)]
    a = OperandTile(x, m0, config.block_m, False, is_decoded=decodes[0])
    b = OperandTile(w, n0, config.block_n, is_aligned, is_decoded=decodes[1])
    blocks = _table_blocks(a, b, config)
    step = config.k_blocks if blocks else 1
    feeds = [each.feed(first, end, dtype, axis, step * config.block_k) for each, axis in ((a, 1), (b, 0))]
    pipeline = tz.Pipeline(*feeds, stages=config.stages, backwards=True)
    order = -1 if is_transposed(x, w, dtype.itemsize) else 1
    acc = tz.zeros((config.block_m, config.block_n)[::order], tz.int32 if dtype is tz.int8 else tz.float32)
    lowest, k_block = (end * 0 + first).to(tz.int32), (end - 1).to(tz.int32)
    if blocks:
        tables = [_allocate_table(blocks, each.scale_rows()) for each in (a, b)]
        k_block -= (k_block - lowest) % step  # the first of its stage
        while k_block >= lowest:
            base = max(k_block - (blocks - step), lowest)
            loaded = [each.load_table(base, end, blocks) for each in (a, b)]
            tz.barrier(memory="shared")
            for table, tile in zip(tables, loaded, strict=True):
                table[tz.span(0, blocks), tz.span(0, tile.shape[1])] = tile
            while k_block >= base:
                a_stage, b_stage = pipeline.next()
                for at in tz.unrolled(step):
                    a_scales, b_scales = _fold_scales(
                        *[_read_table(each, k_block - base + at) for each in tables]
                    )
                    sides = (a, a_stage, a_scales), (b, b_stage, b_scales)
                    acc = multiply_block(acc, *sides, dtype, BLOCK_K, config.precision, at)
                k_block -= step
    elif config.block_k < BLOCK_K:
        along = tz.span(0, config.block_k)
        for _ in range(tz.cdiv(min(end * BLOCK_K, x.K) - first * BLOCK_K, config.block_k).to(tz.int32)):
            a_stage, b_stage = pipeline.next()
            acc = tz.dot(a_stage[tz.span(0, a.size), along], b_stage[tz.span(0, b.size), along].T, acc)
    elif first < end:
        a_scales, b_scales = _fold_scales(a.load_scales(k_block), b.load_scales(k_block))
        while k_block >= lowest:
            a_stage, b_stage = pipeline.next()
            k_left, k_block = x.K - k_block * BLOCK_K, k_block - 1
            # Load the next step's scales. Loads return in order, so this step's would wait for the copies.
            next_block: Any = max(k_block, 0)
            next_scales = [each.load_scales(next_block.to(tz.uint32)) for each in (a, b)]
            sides = (a, a_stage, a_scales), (b, b_stage, b_scales)
            left, right = sides[::order]
            acc = multiply_block(acc, left, right, dtype, k_left, config.precision)
            a_scales, b_scales = _fold_scales(*next_scales)
    acc = acc if order == 1 else acc.T
    return acc * a.epilogue_scales(dtype)[:, None] * b.epilogue_scales(dtype)
