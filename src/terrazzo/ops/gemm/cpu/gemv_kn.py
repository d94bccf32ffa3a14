"""Float weights stored as [K, N], whose lanes already run along N: their GEMV, and their packing."""

import terrazzo as tz
from terrazzo.ops.gemm.cpu.pack_a import PackedA
from terrazzo.ops.gemm.operands import BLOCK_K, AnyEpilogue, Matrix
from terrazzo.ops.packing import CACHE_LINE, PADDING, Packing, packed_cell, panel_rows, rearrange

# Up to this M, reading w in the order of memory beats gathering panels from it.
MAX_M = 8
# The hardware prefetcher keeps up only in long reads, so a workgroup takes a multiple of MIN_NC of N.
MIN_NC, _MAX_NC = 512, 4096
# How much of K is in registers at once.
_K_STEP = 8
# A packed slab of this size is still in the last-level cache when the blocked GEMM reads it.
_SLAB_BYTES, _SLAB_ROW_MULTIPLE = 4 << 20, 256
_SLAB_PACKING = Packing("slab", has_nan=True)


@tz.function
def _load_step(w: Matrix, n: tz.Index, k: tz.Index) -> list[tz.Vector]:
    """Load the panel at row n, a vector for each of _K_STEP values of K, with zeros past w's edges."""
    stored, panel, every = w.data.T, tz.lanes(n, panel_rows()), tz.lanes(0, panel_rows())
    if n + panel_rows() <= w.rows and k + _K_STEP <= w.K:
        return [stored.unchecked()[k + i, panel] for i in range(_K_STEP)]
    edge = tz.private((_K_STEP, panel_rows()), w.data.dtype).unchecked()
    for i in range(_K_STEP):
        edge[i, every] = 0
        if k + i < w.K:
            edge[i, every] = stored[k + i, panel]
    return [edge[i, every] for i in range(_K_STEP)]


@tz.function
def _cell_layout(w: Matrix) -> tz.Layout:
    return tz.Layout((panel_rows(), 4 // w.data.dtype.itemsize), (1, panel_rows()))


@tz.function
def load_cells(w: Matrix, panel: tz.Index, k_block: tz.Index, kc: tz.Index) -> tuple[tz.Tensor, tz.Layout]:
    """Gather `kc` of a K block of a panel into cells. Returns them, and a cell's layout."""
    lanes, cells = panel_rows(), tz.private(BLOCK_K * panel_rows(), w.data.dtype).unchecked()
    for k in range(0, kc, _K_STEP):
        step = tz.concat(*_load_step(w, panel * lanes, k_block * BLOCK_K + k))
        cells[tz.lanes(k * lanes, _K_STEP * lanes)] = step
    return cells, _cell_layout(w)


@tz.function
def allocate_slab(w: Matrix) -> tz.Tensor:
    """In a program: allocate room for as many packed panels of w as stay in cache."""
    K, lanes = tz.cdiv(w.K, PADDING) * PADDING, panel_rows()
    rows = tz.cdiv(_SLAB_BYTES, max(K, 1) * w.data.dtype.itemsize * _SLAB_ROW_MULTIPLE) * _SLAB_ROW_MULTIPLE
    return tz.workspace((tz.cdiv(min(rows, w.rows), lanes), K * lanes), w.data.dtype)


@tz.kernel
def _pack_slab_kernel(w: Matrix, n0: int, slab: tz.Tensor) -> None:
    lanes, cell = panel_rows(), _cell_layout(w)
    for k in range(tz.program_id(0) * PADDING, (tz.program_id(0) + 1) * PADDING, _K_STEP):
        for panel in range(slab.shape[0]):
            step = tz.concat(*_load_step(w, n0 + panel * lanes, k))
            for start in tz.unrolled(0, len(step), cell.size):
                packed = rearrange(step[start : start + cell.size], cell, packed_cell(step.dtype))
                slab.unchecked()[panel, tz.lanes(k * lanes + start, cell.size)] = packed


@tz.function
def pack_slab(w: Matrix, n0: tz.Index, slab: tz.Tensor) -> Matrix:
    """In a program: pack as many rows from n0 as fit the slab. Unpacked, they may alias in the cache."""
    rows = min(slab.shape[0] * panel_rows(), w.rows - n0)
    used = slab[: tz.cdiv(rows, panel_rows())]
    _pack_slab_kernel[tz.cdiv(w.K, PADDING)](w, n0, used)
    return Matrix(used, None, None, _SLAB_PACKING, rows, w.K)


@tz.function
def prefetch(w: Matrix, n0: tz.Index, nc: tz.Index, k_start: tz.Index, k_end: tz.Index) -> None:
    for k in range(k_start, k_end):
        for n in range(n0, n0 + nc, CACHE_LINE // w.data.dtype.itemsize):
            tz.prefetch(w.data, (n, k))


@tz.function
def _axpy(acc: tz.Tensor, n: tz.Lanes, b: list[tz.Vector], a: list[tz.Scalar]) -> None:
    total = acc[n]
    for vector, scalar in zip(b, a, strict=True):
        total = tz.fma(vector.to(tz.float32), scalar, total)
    acc[n] = total


@tz.function
def _add_step(acc: tz.Tensor, w: Matrix, a_row: tz.Tensor, n0: tz.Index, nc: tz.Index, k: tz.Index) -> None:
    """Add one row of A's products over _K_STEP values of K. Later rows find these weights in cache."""
    stored, line = w.data.T.unchecked(), CACHE_LINE // w.data.dtype.itemsize
    a = [a_row[k % BLOCK_K + i] for i in range(_K_STEP)]
    inside = nc // line * line if k + _K_STEP <= w.K else 0
    for n in range(0, inside, line):
        _axpy(acc, tz.lanes(n, line), [stored[k + i, tz.lanes(n0 + n, line)] for i in range(_K_STEP)], a)
    for n in range(inside, nc, panel_rows()):
        _axpy(acc, tz.lanes(n, panel_rows()), _load_step(w, n0 + n, k), a)


@tz.function
def gemv_slice(
    w: Matrix, a: PackedA, epilogue: AnyEpilogue, M: tz.Index, first: tz.Index, rows: tz.Index
) -> None:
    """Multiply M <= MAX_M rows of A by `rows` rows of w, from a panel's start. Whole panels are stored."""
    lanes, values = panel_rows(), a.values.unchecked()
    acc, partial = [tz.shared((MAX_M, _MAX_NC), tz.float32).unchecked() for _ in range(2)]
    for n0 in range(first, first + rows, _MAX_NC):
        nc = min(_MAX_NC, first + rows - n0)
        for m in range(M):
            for n in range(0, nc, lanes):
                acc[m, tz.lanes(n, lanes)] = partial[m, tz.lanes(n, lanes)] = 0
        for k_block in range(values.shape[0]):
            for k in range(k_block * BLOCK_K, min((k_block + 1) * BLOCK_K, w.K), _K_STEP):
                for m in range(M):
                    _add_step(partial[m], w, values[k_block, m * BLOCK_K :], n0, nc, k)
            for m in range(M):
                for n in range(0, nc, lanes):
                    index = m, tz.lanes(n, lanes)
                    acc[index] = a.promote(acc[index], partial[index], 1.0, k_block, m)
                    partial[index] = 0
        for m in range(M):
            for n in range(0, nc, lanes):
                epilogue.store(m, tz.lanes(n0 + n, lanes), acc[m, tz.lanes(n, lanes)])
