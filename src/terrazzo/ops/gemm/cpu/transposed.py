"""The backward GEMM `x @ w` on CPUs, for x of [M, N] and w of [N, K].

A workgroup owns BLOCK_K columns of the result, and dequantises w into cache a square tile at a time.
"""

import terrazzo as tz
from terrazzo.ops.decoders import code_values
from terrazzo.ops.gemm.cpu.microkernel import K_UNROLL, microkernel, register_tile
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix, Scale
from terrazzo.ops.packing import PADDING, panel_rows, rearrange, transpose_panel, transposed_cell

# A workgroup's rows of x, its accumulators and the tile of w stay in L2.
MC, BLOCK_N = 240, 128
# Values are moved this many at a time. That many share an offset in every scheme that has offsets.
_LANES = 16


@tz.function
def _row_major_codes(w: Matrix, panel: tz.Index, k0: tz.Index, kc: tz.Index) -> tz.Tensor:
    """A row-major view of a panel's codes from column k0. Packed weights are transposed back for it."""
    lanes, start, dtype = panel_rows(), k0 // w.codes_per_element(), w.data.dtype
    if w.packing is None:
        return w.data[panel * lanes :, start:]
    codes, width = tz.private((lanes, BLOCK_K // w.codes_per_element()), dtype).unchecked(), 4 * lanes
    for offset in range(0, tz.cdiv(kc // w.codes_per_element(), PADDING) * PADDING, width):
        first = (start + offset) * lanes
        cells = [w.data.unchecked()[panel, tz.lanes(first + i * width, width)] for i in range(lanes)]
        words = [rearrange(cell, w.cell_layout(), transposed_cell(dtype)) for cell in cells]
        for row, register in enumerate(transpose_panel(words)):
            codes[row, tz.lanes(offset, width)] = register
    return codes


@tz.function
def _load_scales(w: Matrix, n: tz.Index, k: tz.Index) -> Scale:
    """Load the scales of _LANES values of row n from column k: a vector, or a scalar that they share."""
    size = w.group_size()
    scales = [w.scales(n, 1, min(k + i, w.K - 1) // size) for i in range(0, _LANES, size)]
    return scales[0] if len(scales) == 1 else tz.vector([scales[i // size] for i in range(_LANES)])


@tz.function
def _dequantize(w: Matrix, n0: tz.Index, nc: tz.Index, k0: tz.Index, kc: tz.Index, b: tz.Tensor) -> None:
    """Write w's nc x kc tile at (n0, k0) into `b` as float32, with zero rows up to a multiple of K_UNROLL."""
    lanes, per_element, nr = panel_rows(), w.codes_per_element(), register_tile()[1]
    for top in range(0, nc, lanes):
        codes = _row_major_codes(w, (n0 + top) // lanes, k0, kc)
        for row in range(min(lanes, nc - top)):
            n = n0 + top + row
            for k in range(0, tz.cdiv(kc, nr) * nr, _LANES):
                stored = codes[row, tz.lanes(k // per_element, _LANES // per_element)]
                values = code_values(stored, w.element()) * _load_scales(w, n, k0 + k)
                if w.has_offset():
                    values += w.load_group(w.extra, n, 1, min(k0 + k, w.K - 1) // w.group_size())
                b[top + row, tz.lanes(k, _LANES)] = values
    for row in range(nc, tz.cdiv(nc, K_UNROLL) * K_UNROLL):
        b[row, tz.lanes(0, BLOCK_K)] = 0


@tz.kernel
def _gemm_nn_kernel(x: tz.Tensor, w: Matrix, out: tz.Tensor, block_m: int) -> None:
    if x.ndim == 3:
        x, w, out = x[tz.program_id(2)], w.member(tz.program_id(2)), out[tz.program_id(2)]
    k0, m0, (mr, nr) = tz.program_id(0) * BLOCK_K, tz.program_id(1) * block_m, register_tile()
    kc, mc = min(BLOCK_K, w.K - k0), min(block_m, x.shape[0] - m0)
    # Rows are padded, so that a column spreads over the sets of the cache.
    c = tz.shared((MC, BLOCK_K + _LANES), tz.float32).unchecked()
    a = tz.shared((MC, BLOCK_N + _LANES), tz.float32).unchecked()
    b = tz.shared((BLOCK_N, BLOCK_K + _LANES), tz.float32).unchecked()
    padded_mc = tz.cdiv(mc, mr) * mr
    for m in range(padded_mc):
        c[m, tz.lanes(0, BLOCK_K)] = 0

    for n0 in range(0, w.rows, BLOCK_N):
        nc = min(BLOCK_N, w.rows - n0)
        _dequantize(w, n0, nc, k0, kc, b)
        for m in range(padded_mc):
            for n in range(0, nc, _LANES):
                a[m, tz.lanes(n, _LANES)] = x[m0 + min(m, mc - 1)][tz.lanes(n0 + n, _LANES)]
        # Each tile's products are summed apart, which keeps rounding errors small.
        for k in range(0, kc, nr):
            for m in range(0, mc, mr):
                zeros = [tz.splat(0, nr, tz.float32)] * mr
                for i, total in enumerate(microkernel(zeros, a[m:], b[:, k:], nc)):
                    c[m + i, tz.lanes(k, nr)] += total

    for m in range(mc):
        for k in range(0, kc, _LANES):
            out[m0 + m, tz.lanes(k0 + k, _LANES)] = c[m, tz.lanes(k, _LANES)]


@tz.function
def gemm_nn(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    """Launch `out = x @ w`. All three may have a batch axis."""
    count = x.shape[0] if x.ndim == 3 else 1
    M, k_tiles, mr = x.shape[-2], tz.cdiv(w.K, BLOCK_K), register_tile()[0]
    # Each further M tile dequantises w again, so there are only as many as keep the workers busy.
    m_tiles = max(tz.cdiv(M, MC), tz.cdiv(2 * tz.num_workers(), max(count, 1) * k_tiles))
    block_m = tz.cdiv(M, m_tiles * mr) * mr
    _gemm_nn_kernel[k_tiles, tz.cdiv(M, block_m), count](x, w, out, block_m)
