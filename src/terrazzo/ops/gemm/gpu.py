"""The GEMM on every GPU. Chips differ in their atoms, and in their rows of `gpu_configs`."""

from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.gemm.gpu_configs import CONFIGS, Config
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output

# Preshuffled weights are squares of this many rows and bytes, with those along K adjacent.
SHUFFLE = 16
CHUNK_BYTES = 16
# This many tiles of tokens go through all the weights before the next do, so that they stay in the cache.
BAND = 16
# A part of K shorter than this many steps costs more to add up than it saves.
MIN_STEPS = 4
SUM_BLOCK = 1024
# A tile's offsets are 32-bit.
MAX_TILE_ROWS, MAX_DEPTH = 256, 1_000_000


@tz.function
def _product_dtype(x: tz.DType, w: tz.DType) -> tz.DType:
    """The narrowest type that the chip multiplies, and that holds both exactly or but for a factor of 2."""
    if x.bits == w.bits == 8:
        if tz.target().matrix_atom(tz.float8_e4m3fnuz).operand_dtype is tz.float8_e4m3fnuz:
            return tz.float8_e4m3fnuz
        return x if x is w is tz.float8_e4m3fn else tz.bfloat16
    if min(x.bits, w.bits) == 8:
        return x if w.bits == 8 else w
    return x if x is w else tz.float32


@tz.function
def _halved(codes: Any) -> Any:
    """16 e4m3fn codes as e4m3fnuz, in which the same bits are worth half.

    That format's NaN is the code of -0, so zeros lose their sign. A NaN among the codes becomes a NaN in
    the first place: they all lie in one row, and so go into the same sums.
    """
    words: list[Any] = []
    carries = 0
    for word in codes.bitcast(tz.uint32):
        magnitude = word & 0x7F7F7F7F
        # Each addition carries into a byte's top bit: unless the byte is zero, and if it is NaN.
        words = [*words, word & (magnitude + 0x7F7F7F7F) | magnitude]
        carries |= magnitude + 0x01010101
    first = tz.where(carries & 0x80808080 != 0, 0x80, words[0])
    return tz.vector([first, *words[1:]]).bitcast(tz.float8_e4m3fnuz)


@tz.function
def _needs_halving(dtype: tz.DType, product: tz.DType) -> bool:
    return dtype is tz.float8_e4m3fn and product is tz.float8_e4m3fnuz


@tz.function
def _feed(matrix: Matrix, first: Any, count: int, blocks: Any, product: tz.DType, multicast: int) -> tz.Feed:
    """Tiles of `count` rows, through a range of blocks of K."""
    convert = _halved if _needs_halving(matrix.data.dtype, product) else None
    band, layout = 1, None
    if matrix.packing is not None:
        band = SHUFFLE
        layout = Layout(
            ((band, count // band), (band, DEPTH // band)), ((band, band * DEPTH), (1, band * band))
        )
    source = matrix.data[first // band :, blocks[0] * band * DEPTH : blocks[1] * band * DEPTH]
    return tz.Feed(source, (count // band, band * DEPTH), layout, convert, multicast)


@tz.function
def _operand(tile: tz.Tensor, product: tz.DType) -> Any:
    held = tile.view(product) if product.bits == 8 else tile
    return held[tz.span(0, tile.shape[0]), tz.span(0, DEPTH)].to(product)


@tz.function
def _scales(matrix: Matrix, first: Any, count: int, block: Any) -> Any:
    """For `count` rows: a tile, or one that they share. Rows past the last take its scale."""
    if matrix.scheme is None:
        return None
    height = matrix.scheme.block[0]
    rows: Any = (first if height % count == 0 else tz.span(first, count)).to(tz.uint32)
    return matrix.scale.unchecked()[tz.minimum(rows, (matrix.rows - 1).to(tz.uint32)) // height, block]


@tz.function
def _merged(by_token: Any, by_row: Any) -> Any:
    """A scale that all rows share goes into the tokens', unless the matrix unit may take both as they are."""
    if by_token is None or by_row is None:
        return [1.0 if each is None else each for each in (by_token, by_row)]
    if by_row.shape or by_token.dtype is by_row.dtype is tz.float8_e8m0fnu:
        return by_token, by_row
    return by_token * by_row, 1.0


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
    first, end = part * share, tz.minimum(part * share + share, blocks)

    product = _product_dtype(x.data.dtype, w.data.dtype)
    pipeline = tz.Pipeline(
        _feed(x, first_token, config.tokens, (first, end), product, multicast=1),
        _feed(w, first_row, config.rows, (first, end), product, multicast=0),
        stages=config.stages,
        backwards=True,
    )
    total, is_scaled = tz.zeros((config.tokens, config.rows)), x.scheme is not None or w.scheme is not None
    if first < end:
        lowest, block = first.to(tz.int32), (end - 1).to(tz.int32)
        scales = _merged(
            _scales(x, first_token, config.tokens, block), _scales(w, first_row, config.rows, block)
        )
        while block >= lowest:
            x_tile, w_tile = pipeline.next()
            # Loads return in order, so scales for this same step would come only after the copies above.
            block -= 1
            ahead = max(block, 0).to(tz.uint32)
            upcoming = (
                _scales(x, first_token, config.tokens, ahead),
                _scales(w, first_row, config.rows, ahead),
            )
            total = tz.dot(
                _operand(x_tile, product), _operand(w_tile, product).T, total, scales if is_scaled else None
            )
            scales = _merged(*upcoming)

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
    """Zeros pad each row."""
    row, count = tz.program_id(0), CHUNK_BYTES // source.dtype.itemsize
    columns = tz.lanes((tz.program_id(1) * tz.target().threads + tz.thread_id()) * count, count)
    if columns.start < copy.shape[1]:
        chunk = source[row, columns]
        copy.unchecked()[row, columns] = chunk if copy.dtype is source.dtype else _halved(chunk)


@tz.function
def _copied(matrix: Matrix, dtype: tz.DType) -> Matrix:
    rows, columns = matrix.data.shape
    chunks = tz.cdiv(columns * dtype.itemsize, CHUNK_BYTES)
    copy = tz.workspace((rows, chunks * (CHUNK_BYTES // dtype.itemsize)), dtype)
    copy_rows[rows, tz.cdiv(chunks, tz.target().threads)](matrix.data, copy)
    return Matrix(copy, *matrix[1:])


@tz.function
def _feedable(matrix: Matrix) -> Matrix:
    """The matrix itself, unless its rows are strided or are not whole, aligned chunks."""
    return matrix if tz.can_feed(matrix.data, MAX_TILE_ROWS) else _copied(matrix, matrix.data.dtype)


@tz.function
def multiply_with(x: Matrix, w: Matrix, output: Output, config: Config) -> None:
    product = _product_dtype(x.data.dtype, w.data.dtype)
    gain = 1 << sum(_needs_halving(each.data.dtype, product) for each in (x, w))
    # With many tokens, each operand is halved once, and not again by each workgroup that reads it.
    x, w = [
        _copied(each, product)
        if config.max_tokens is None and _needs_halving(each.data.dtype, product)
        else _feedable(each)
        for each in (x, w)
    ]

    down, across = (
        tz.cdiv(x.rows, config.tokens * config.cluster[0]) * config.cluster[0],
        tz.cdiv(w.rows, config.rows * config.cluster[1]) * config.cluster[1],
    )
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
def multiply(x: Matrix, w: Matrix, output: Output, configs: tuple[Config, ...] | None) -> None:
    tz.require(x.depth <= MAX_DEPTH, f"K is {x.depth}; on a GPU it should be at most {MAX_DEPTH}")
    dtypes = x.data.dtype, w.data.dtype, _product_dtype(x.data.dtype, w.data.dtype)
    for config in configs or CONFIGS[tz.target().name, *[each.itemsize for each in dtypes]]:
        if config.max_tokens is None or x.rows <= config.max_tokens:
            multiply_with(x, w, output, config)
            break
