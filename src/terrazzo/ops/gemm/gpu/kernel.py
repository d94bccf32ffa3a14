"""The GEMM on every GPU. Chips differ in their atoms, and in their rows of `gpu_configs`."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.gemm.gpu.configs import CONFIGS, Config
from terrazzo.ops.gemm.gpu.formats import halved, is_fine, needs_halving, operand, product_dtype
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.shuffling import SQUARE

CHUNK_BYTES = 16
# This many tiles of tokens go through all the weights before the next do, so that they stay in the cache.
BAND = 16
# A part of K shorter than this many steps costs more to add up than it saves.
MIN_STEPS = 4
SUM_BLOCK = 1024
# A tile's offsets are 32-bit, and so are the sums of int8 products.
MAX_TILE_ROWS, MAX_DEPTH, MAX_INT8_DEPTH = 256, 1_000_000, (1 << 17) - 1


class Rows(NamedTuple):
    """A workgroup's rows of one operand. `is_aligned` says that `first` is a multiple of `count`."""

    matrix: Matrix
    first: Any
    size: int
    is_aligned: bool

    @tz.function
    def feed(self, blocks: Any, product: tz.DType, multicast: int) -> tz.Feed:
        """Their tiles, through a range of blocks of K."""
        width, band, layout = DEPTH // self.matrix.codes_per_element(), 1, None
        if self.matrix.packing is not None:
            band, shape = SQUARE, ((SQUARE, self.size // SQUARE), (SQUARE, width // SQUARE))
            layout = Layout(shape, ((SQUARE, SQUARE * width), (1, SQUARE * SQUARE)))
        source = self.matrix.data[self.first // band :, blocks[0] * band * width : blocks[1] * band * width]
        convert = halved if needs_halving(self.matrix, product) else None
        return tz.Feed(source, (self.size // band, band * width), layout, convert, multicast)

    @tz.function
    def read(self, table: tz.Tensor, column: Any) -> Any:
        """Their scales or offsets: one for each block that they span. Rows past the last take its."""
        height = self.matrix.scheme.block[0]  # type: ignore[union-attr]
        if height is None:
            return table.unchecked()[0, column]
        rows: Any = self.first
        if not self.is_aligned or height < self.size:
            step = height if self.is_aligned else 1
            rows += tz.span(0, self.size // step) * step
        last = (self.matrix.rows - 1).to(tz.uint32)
        return table.unchecked()[tz.minimum(rows.to(tz.uint32), last) // height, column]

    @tz.function
    def for_each(self, scales: Any) -> Any:
        """What `read` gave, for each row."""
        if scales is None:
            return 1.0
        if scales.shape in ((), (self.size,)):
            return scales
        return tz.broadcast_to(scales[:, None], (len(scales), self.size // len(scales))).reshape(self.size)

    @tz.function
    def scales(self, block: Any) -> Any:
        """For one block of K: its scales and its offsets. Each is None if it has none of its own."""
        matrix = self.matrix
        if matrix.scheme is None or matrix.scheme.block[1] is None:
            return None, None
        if is_fine(matrix):
            groups = DEPTH // matrix.group()
            place = tz.span(self.first, self.size), tz.span(block * groups, groups)
            return matrix.scale[place], matrix.extra[place] if matrix.has_offset() else None
        return self.read(matrix.scale, block), self.read(matrix.extra, block) if matrix.has_offset() else None

    @tz.function
    def last_factor(self, product: tz.DType) -> Any:
        """All that is the same along K, for each row."""
        matrix, factor = self.matrix, 2.0 if needs_halving(self.matrix, product) else 1.0
        if matrix.scheme is not None and matrix.scheme.block[1] is None:
            factor *= self.for_each(self.read(matrix.scale, 0))
        if matrix.has_tensor_scale():
            factor *= matrix.tensor_scale_tile(self.first, self.size)
        return tz.full(self.size, 1.0) * factor


@tz.function
def _merged(x: Any, w: Any) -> Any:
    """A scale that all the weights share goes into the tokens', unless the matrix unit may take both."""
    if x[0] is None or w[0] is None or x[1] is not None or w[1] is not None:
        return x, w
    if w[0].shape or len(x[0].shape) > 1 or x[0].dtype is w[0].dtype is tz.float8_e8m0fnu:
        return x, w
    return (x[0] * w[0], None), (None, None)


@tz.function
def _terms(rows: Rows, stage: tz.Tensor, scales: Any, product: tz.DType, depth_left: Any) -> Any:
    """Pairs of a tile and its rows' scales, which add up to the operand. An offset scales a tile of ones."""
    codes = operand(rows.matrix, stage, scales[0], product), None if is_fine(rows.matrix) else scales[0]
    if scales[1] is None:
        return [codes]
    if is_fine(rows.matrix):  # the values are float32 already, and take their offsets
        width, offsets = rows.matrix.group(), scales[1][:, :, None].to(tz.float32)
        groups = codes[0].reshape(rows.size, DEPTH // width, width) + offsets
        return [(tz.where(tz.span(0, DEPTH) < depth_left, groups.reshape(rows.size, DEPTH), 0.0), None)]
    return [codes, ((tz.zeros((rows.size, 1)) + (tz.span(0, DEPTH) < depth_left)).to(product), scales[1])]


@tz.function
def product_tile(
    x: Matrix,
    w: Matrix,
    first_token: Any,
    first_row: Any,
    config: Config,
    blocks: Any = None,
    is_aligned: bool = True,
) -> Any:
    """One workgroup's float32 tile of `x @ w.T`, over all of K or a range of its blocks.

    Both have been through `feedable`. `is_aligned` says that `first_row` is a multiple of the tile's rows.
    """
    first, end = blocks or (0, tz.cdiv(x.depth, DEPTH))
    tokens, rows = Rows(x, first_token, config.tokens, False), Rows(w, first_row, config.rows, is_aligned)
    product = product_dtype(x, w)
    feeds = tokens.feed((first, end), product, multicast=1), rows.feed((first, end), product, multicast=0)
    pipeline = tz.Pipeline(*feeds, stages=config.stages, backwards=True)
    total = tz.zeros((config.tokens, config.rows), tz.int32 if product is tz.int8 else tz.float32)
    is_summed_apart = product.is_float and tz.target().truncates_sums
    if first < end:
        lowest, block = (end * 0 + first).to(tz.int32), (end - 1).to(tz.int32)
        x_scales, w_scales = _merged(tokens.scales(block), rows.scales(block))
        while block >= lowest:
            x_stage, w_stage = pipeline.next()
            depth_left, block = x.depth - block * DEPTH, block - 1
            # Loads return in order, so scales for this same step would come only after the copies above.
            following: Any = max(block, 0)
            upcoming = [each.scales(following.to(tz.uint32)) for each in (tokens, rows)]
            x_terms = _terms(tokens, x_stage, x_scales, product, depth_left)
            w_terms = _terms(rows, w_stage, w_scales, product, depth_left)
            for (a, by_token), (b, by_row) in [(one, other) for one in x_terms for other in w_terms]:
                if product.bits == 8 and is_fine(x):
                    total = tz.dot_mx(a, x_scales[0], b.T, w_scales[0], total)
                elif by_token is None and by_row is None and not is_summed_apart:
                    total = tz.dot(a, b.T, total)
                else:
                    total = tz.dot(a, b.T, total, (tokens.for_each(by_token), rows.for_each(by_row)))
            x_scales, w_scales = _merged(*upcoming)
    return total * tokens.last_factor(product)[:, None] * rows.last_factor(product)


@tz.kernel
def multiply_tiles(
    x: Matrix,
    w: Matrix,
    output: Output,
    parts: tz.Tensor | None,
    gain: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """With `parts`, the grid's last axis splits K; if into more than one, each sum goes to its part."""
    tz.set_workgroup(config.threads, config.cluster)
    band, part = (tz.program_id(2), 0) if parts is None else (0, tz.program_id(2))
    first_token, first_row = (band * BAND + tz.program_id(0)) * config.tokens, tz.program_id(1) * config.rows
    if first_token >= x.rows and config.cluster == (1, 1):
        return
    blocks = tz.cdiv(x.depth, DEPTH)
    share = blocks if parts is None else tz.cdiv(blocks.to(tz.uint32), tz.num_programs(2).to(tz.uint32))
    total = product_tile(
        x, w, first_token, first_row, config, (part * share, min(part * share + share, blocks))
    )

    tokens, rows = tz.span(first_token, config.tokens), tz.span(first_row, config.rows)
    if parts is not None and tz.num_programs(2) > 1:
        parts[part, tokens, rows] = total * gain
    else:
        output.store(tokens, rows, total * gain)


@tz.kernel
def add_parts(parts: tz.Tensor, output: Output) -> None:
    """In a fixed order, so that results repeat bit for bit."""
    token, rows = tz.program_id(0), tz.span(tz.program_id(1) * SUM_BLOCK, SUM_BLOCK)
    total = tz.zeros(SUM_BLOCK)
    for part in range(parts.shape[0]):
        total += parts[part, token, rows]
    output.store(token, rows, total)


@tz.kernel
def copy_rows(source: tz.Tensor, copy: tz.Tensor) -> None:
    """Of a matrix or a stack of them. Zeros pad each row."""
    row, count = (tz.program_id(2), tz.program_id(0))[3 - source.ndim :], CHUNK_BYTES // source.dtype.itemsize
    columns = tz.lanes((tz.program_id(1) * tz.target().threads + tz.thread_id()) * count, count)
    if columns.start < copy.shape[-1]:
        chunk = source[*row, columns]
        copy.unchecked()[*row, columns] = chunk if copy.dtype is source.dtype else halved(chunk)


@tz.function
def _copied(matrix: Matrix, dtype: tz.DType) -> Matrix:
    *stack, rows, columns = matrix.data.shape
    chunks = tz.cdiv(columns * dtype.itemsize, CHUNK_BYTES)
    copy = tz.workspace((*stack, rows, chunks * (CHUNK_BYTES // dtype.itemsize)), dtype)
    copy_rows[rows, tz.cdiv(chunks, tz.target().threads), *stack](matrix.data, copy)
    return Matrix(copy, *matrix[1:])


@tz.function
def feedable(matrix: Matrix) -> Matrix:
    """In a program: the matrix or stack itself, or a copy if its rows are not whole, aligned chunks."""
    data, limit = matrix.data.unchecked(), MAX_INT8_DEPTH if matrix.element() is tz.int8 else MAX_DEPTH
    tz.require(matrix.depth <= limit, f"K is {matrix.depth}; on a GPU it should be at most {limit}")
    is_ready = tz.can_feed(data if data.ndim == 2 else data[0], MAX_TILE_ROWS)
    if data.ndim == 3:
        is_ready = is_ready and data[1].is_aligned(CHUNK_BYTES)
    return matrix if is_ready else _copied(matrix, data.dtype)


@tz.function
def configs_for(x: Matrix, w: Matrix) -> tuple[Config, ...]:
    """The chip's configurations for such operands, from the fewest tokens to any number."""
    dtypes = x.data.dtype, w.data.dtype, product_dtype(x, w)
    configs = CONFIGS[tz.target().name, *[each.itemsize for each in dtypes]]
    # A scale for each row of the weights in each step takes registers that the largest tiles need.
    if w.scheme is not None and w.scheme.block == (1, DEPTH):
        return configs[0], Config(None, configs[1].tokens, configs[1].rows, 256, *configs[1][4:])
    return configs


@tz.function
def multiply_with(x: Matrix, w: Matrix, output: Output, config: Config) -> None:
    """Both have been through `feedable`."""
    # With many tokens, each operand is halved once, and not again by each workgroup that reads it.
    product = product_dtype(x, w)
    halving = [config.max_tokens is None and needs_halving(each, product) for each in (x, w)]
    x, w = [_copied(each, product) if is_due else each for each, is_due in zip((x, w), halving, strict=True)]
    gain = 1 << sum(halving)

    down = tz.cdiv(x.rows, config.tokens * config.cluster[0]) * config.cluster[0]
    across = tz.cdiv(w.rows, config.rows * config.cluster[1]) * config.cluster[1]
    if not config.workgroups:
        multiply_tiles[min(down, BAND), across, tz.cdiv(down, BAND)](x, w, output, None, gain, config)
        return
    blocks = tz.cdiv(x.depth, DEPTH)
    share = max(MIN_STEPS, tz.cdiv(blocks, max(1, config.workgroups // (down * across))))
    count = max(1, tz.cdiv(blocks, share))
    parts = tz.workspace((count if count > 1 else 0, x.rows, w.rows), tz.float32)
    multiply_tiles[down, across, count](x, w, output, parts, gain, config)
    if count > 1:
        add_parts[x.rows, tz.cdiv(w.rows, SUM_BLOCK)](parts, output)


@tz.function
def multiply(x: Matrix, w: Matrix, output: Output, configs: tuple[Config, ...] | None = None) -> None:
    x, w = feedable(x), feedable(w)
    for config in configs or configs_for(x, w):
        if config.max_tokens is None or x.rows <= config.max_tokens:
            multiply_with(x, w, output, config)
            break
