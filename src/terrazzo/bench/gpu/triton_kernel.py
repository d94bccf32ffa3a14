"""A block-scaled FP8 GEMM in Triton, as a careful author would write it. Importing this needs Triton."""

import triton
import triton.language as tl


def block_scaled_gemm(
    x: tl.tensor, w: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, scale_stride: tl.tensor,
    TOKENS: tl.constexpr, TILE: tl.constexpr, DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    """K is a multiple of the tile. Rows past an edge repeat the last, so the loop has no masks.

    With `DESCRIPTORS`, tiles come through the chip's tensor copier (TDM or TMA).
    """
    first_row, first_column = tl.program_id(0) * TOKENS, tl.program_id(1) * TILE
    along = tl.arange(0, TILE)
    rows, columns = first_row + tl.arange(0, TOKENS), first_column + along
    if DESCRIPTORS:
        x_tiles = tl.make_tensor_descriptor(x, [m, k], [k, 1], [TOKENS, TILE])
        w_tiles = tl.make_tensor_descriptor(w, [n, k], [k, 1], [TILE, TILE])
    x_tile = x + (tl.minimum(rows, m - 1)[:, None] * k + along[None, :])
    w_tile = w + (tl.minimum(columns, n - 1)[None, :] * k + along[:, None])
    x_scales = x_scale + tl.minimum(rows, m - 1) * scale_stride
    w_scales = w_scale + tl.program_id(1) * scale_stride
    tl.assume(k >= TILE)
    total = tl.zeros((TOKENS, TILE), tl.float32)
    for block in range(k // TILE):
        if DESCRIPTORS:
            a, b = x_tiles.load([first_row, block * TILE]), w_tiles.load([first_column, block * TILE]).T
        else:
            a, b = tl.load(x_tile), tl.load(w_tile)
            x_tile += TILE
            w_tile += TILE
        scale = tl.load(x_scales + block) * tl.load(w_scales + block)
        total = tl.fma(tl.dot(a, b), scale[:, None], total)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + (rows[:, None] * n + columns[None, :]), total.to(tl.bfloat16), inside)


KERNEL = triton.jit(block_scaled_gemm)
