"""The cache-blocked CPU GEMM for large M, in the manner of BLIS.

A workgroup owns an MC x NC tile of the output. For each K block, it decodes NR rows of w into L1, and sweeps
the packed A past them, MR rows at a time. N runs along the vector lanes.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.cpu_atoms import pin
from terrazzo.ops.decoders import PORTABLE, quickest_decoder
from terrazzo.ops.gemm.cpu import gemv_kn, int8
from terrazzo.ops.gemm.cpu.microkernel import K_UNROLL, Accumulators, cpu_config
from terrazzo.ops.gemm.cpu.pack_a import PackedA, PackFormat, allocate_a, is_integer_gemm, pack_rows
from terrazzo.ops.gemm.cpu.pack_b import pack_int8_panel, pack_panel, padded_k
from terrazzo.ops.gemm.operands import BLOCK_K, AnyEpilogue, Epilogue, Matrix
from terrazzo.ops.packing import CACHE_LINE, panel_rows

# A workgroup's accumulators, and one K block of its rows of A, stay in L2.
MC, NC = 288, 128
_MAX_PACKED_M = 4 * MC  # bounds the workspace
_WORKGROUPS_PER_WORKER = 4


class BlockedPlan(NamedTuple):
    """The microkernel's atom and register tile: `mr` or `mr_tail` rows of A by `nr_panels` panels of B."""

    atom: tz.MatrixAtom
    format: PackFormat
    nr_panels: int
    mr: int
    mr_tail: int
    # How much of K one iteration of the microkernel's loop takes.
    k_step: int


@tz.function
def _fits_bfloat16(matrix: Matrix) -> bool:
    """Whether bfloat16 holds the operand's codes exactly, times any fine scales."""
    if matrix.has_fine_scales() and matrix.scale.dtype.bits > 8:
        return False
    element = matrix.element()
    return element is tz.bfloat16 or (element.bits <= 8 and element is not tz.float8_e4m3fnuz)


@tz.function
def _choose_atom(x: Matrix, w: Matrix, fast: bool) -> tz.MatrixAtom:
    target = tz.target()
    bf16, int16 = target.matrix_atom(tz.bfloat16), target.matrix_atom(tz.int16)
    has_int16 = int16.operand_dtype is tz.int16
    if is_integer_gemm(x, w):
        # `matrix_atom` offers no byte atoms, since some take B unsigned and need a zero point.
        atoms = [each for each in target.atoms if isinstance(each, tz.MatrixAtom)]
        for atom in [each for each in atoms if each.operand_dtype is tz.int8] + [int16] * has_int16:
            if atom.shape[0] >= bf16.shape[0]:  # a bfloat16 tile unit beats any vector instruction
                return atom
    if _fits_bfloat16(x) and _fits_bfloat16(w) and not x.has_offset() and bf16.operand_dtype is tz.bfloat16:
        return bf16
    return int16 if fast and has_int16 and not w.has_fine_scales() else target.matrix_atom(tz.float32)


@tz.function
def plan_for(x: Matrix, w: Matrix, precision: str) -> BlockedPlan:
    as_bytes = int8.format_for(w, MC) if precision == "int8" and not is_integer_gemm(x, w) else None
    atom, config = (
        _choose_atom(x, w, precision == "fast") if as_bytes is None else as_bytes.atom,
        cpu_config(),
    )
    (atom_m, _, atom_k), dtype = atom.shape, atom.operand_dtype
    decoder = quickest_decoder(w.element()) if dtype is tz.float32 and not w.has_fine_scales() else PORTABLE
    tile = atom_m, atom_k if atom_m > 1 else BLOCK_K
    sum_group = BLOCK_K if is_integer_gemm(x, w) and atom.operands[1][0] is tz.uint8 else w.offset_group()
    format = PackFormat(dtype, decoder, tile, 0, is_integer_gemm(x, w), sum_group, as_bytes)
    # A tile atom unrolls all of a sum: LLVM keeps tile registers only through straight-line code.
    k_step = as_bytes.group if as_bytes is not None else BLOCK_K if atom_m > 1 else K_UNROLL * atom_k
    if atom_m > 1:
        mr = atom.block[0] * atom_m
        return BlockedPlan(atom, format, atom.block[1], mr, mr // 2, k_step)
    return BlockedPlan(atom, format, config.nr_vectors, config.mr, config.mr_tail, k_step)


@tz.function
def balanced_mc(M: tz.Index, plan: BlockedPlan) -> tz.Index:
    """The multiple of MR, at most MC, that cuts M into equal tiles."""
    return tz.cdiv(M, tz.cdiv(M, MC) * plan.mr) * plan.mr


@tz.function
def padded_m(M: tz.Index, plan: BlockedPlan) -> tz.Index:
    """The most rows of A that the register tiles for M can reach."""
    return tz.cdiv(M, plan.mr_tail) * plan.mr_tail if plan.mr % plan.mr_tail == 0 else M + plan.mr_tail - 1


@tz.function
def _prefetch_view(w: Matrix, n: tz.Index, k_block: tz.Index) -> Matrix:
    """A view of w's data from row n and a K block, which need not exist, for `_prefetch_b`."""
    unit = 1 if w.packing is None else panel_rows()
    data = w.data.unchecked()[n // unit :, k_block * (BLOCK_K // w.codes_per_element()) * unit :]
    return Matrix(data, None, w.scheme, w.packing, 0, 0)


@tz.function
def _prefetch_b(next_b: Matrix, k: tz.Index, plan: BlockedPlan) -> None:
    """Prefetch one K step's part of the next B tile. The whole tile at once would stall the core."""
    lanes, line, codes = panel_rows(), CACHE_LINE // next_b.data.dtype.itemsize, next_b.codes_per_element()
    if next_b.packing is not None:
        for panel in tz.unrolled(plan.nr_panels):
            for offset in tz.unrolled(0, plan.k_step * lanes // codes, line):
                tz.prefetch(next_b.data, (panel, k * (lanes // codes) + offset))
    elif not next_b.is_column_major():
        nr = plan.nr_panels * lanes
        for row in tz.unrolled(tz.cdiv(nr * plan.k_step, BLOCK_K)):
            for offset in tz.unrolled(0, BLOCK_K // codes, line):
                tz.prefetch(next_b.data, (k * nr // BLOCK_K + row, offset))


@tz.function
def _prefetch_a(a: tz.Tensor, block_stride: tz.Index, mr: int, n_tile: tz.Index, plan: BlockedPlan) -> None:
    """Prefetch one B tile's part of the next K block of `mr` rows of A, which lies in L3 or beyond."""
    part = mr * BLOCK_K * plan.nr_panels * panel_rows() // NC
    for offset in tz.unrolled(0, part, CACHE_LINE // a.dtype.itemsize):
        tz.prefetch(a, block_stride + n_tile * part + offset)


@tz.function
def _mma_row(atom: tz.MatrixAtom, a: tz.Vector, b: list[tz.Vector], acc: list[tz.Vector]) -> list[tz.Vector]:
    acc = [atom(a, each, total) for each, total in zip(b, acc, strict=True)]
    if atom.operand_dtype is tz.int16:
        return [pin(each.bitcast(tz.int16)).bitcast(tz.int32) for each in acc]
    return acc


@tz.function
def _mma_step(a: tz.Tensor, b: tz.Tensor, acc: Accumulators, k0: tz.Index, plan: BlockedPlan) -> Accumulators:
    """Add the products of one K step to a register tile."""
    atom, (atom_m, lanes, atom_k) = plan.atom, plan.atom.shape
    for k in [k0 + offset for offset in range(0, plan.k_step, atom_k)]:
        b_row = [b[panel, tz.lanes(k * lanes, atom_k * lanes)] for panel in range(plan.nr_panels)]
        acc = [
            _mma_row(atom, a[tz.lanes((i * BLOCK_K + k) * atom_m, atom_m * atom_k)], b_row, row)
            for i, row in enumerate(acc)
        ]
    return acc


@tz.function
def _promote(
    c: tz.Tensor,
    acc: Accumulators,
    b_scales: tz.Tensor,
    a: PackedA,
    k_block: tz.Index,
    m0: tz.Index,
    atom: tz.MatrixAtom,
) -> None:
    """Add a register tile to the workgroup's accumulators `c`, with the scales of one K block or group."""
    atom_m, lanes, _ = atom.shape
    acc = [[int8.widen(each) for each in row] for row in acc]
    mr, nr_panels = len(acc) * atom_m, len(acc[0])
    spill = tz.private((nr_panels, mr * lanes), acc[0][0].dtype).unchecked()
    for i, row in enumerate(acc):
        for panel, sums in enumerate(row):
            spill[panel, tz.lanes(i * len(sums), len(sums))] = sums
    scales = [b_scales[panel, tz.lanes(0, lanes)] for panel in range(nr_panels)]
    # AMX's tiles go through memory. Unrolled, the indices are constants, and vectors stay in registers.
    for m in range(mr) if atom_m >= 16 else tz.unrolled(mr):
        for panel in tz.unrolled(nr_panels):
            n, partial = tz.lanes(panel * lanes, lanes), spill[panel, tz.lanes(m * lanes, lanes)]
            c[m, n] = a.promote(c[m, n], partial, scales[panel], k_block, m0 + m)


class _PackedB(NamedTuple):
    """One K block of NR rows of w, in L1."""

    values: tz.Tensor  # [panel, k * lane]
    scales: tz.Tensor  # [k group, panel, lane]

    @tz.function
    def pack(self, w: Matrix, n: tz.Index, k_block: tz.Index, plan: BlockedPlan) -> None:
        lanes = panel_rows()
        for j in range(plan.nr_panels):
            panel = min(n + j * lanes, w.rows - 1) // lanes
            if plan.format.int8 is None:
                scales = pack_panel(w, panel, k_block, self.values[j], plan.k_step == BLOCK_K)
                self.scales[0, j, tz.lanes(0, lanes)] = scales
            else:
                pack_int8_panel(w, panel, k_block, self.values[j], self.scales[:, j], plan.format.int8)


@tz.function
def _microkernel(
    c: tz.Tensor,
    a: PackedA,
    m_range: tuple[tz.Index, int],
    b: _PackedB,
    k_range: tuple[tz.Index, tz.Index],
    next_b: Matrix,
    plan: BlockedPlan,
) -> None:
    """Add to `c` the products of rows (start, mr) of A over (K block, kc), and prefetch the next B tile."""
    (m0, mr), (k_block, kc), atom = m_range, k_range, plan.atom
    a_tile, rows = a.values.unchecked()[k_block, m0 * BLOCK_K :], range(0, mr, atom.shape[0])
    if plan.format.int8 is None:
        acc = [[a.first_sums(atom, k_block, m0 + i)] * plan.nr_panels for i in rows]
        for k0 in [0] if plan.k_step == BLOCK_K else range(0, kc, plan.k_step):
            _prefetch_b(next_b, k0, plan)
            acc = _mma_step(a_tile, b.values, acc, k0, plan)
        _promote(c, acc, b.scales[0], a, k_block, m0, atom)
    else:  # each K step is a group, with scales of its own
        for step in range(kc // plan.k_step):
            group, k0 = k_block * (BLOCK_K // plan.k_step) + step, step * plan.k_step
            _prefetch_b(next_b, k0, plan)
            acc = [[a.first_sums(atom, group, m0 + i)] * plan.nr_panels for i in rows]
            _promote(c, _mma_step(a_tile, b.values, acc, k0, plan), b.scales[step], a, group, m0, atom)


@tz.function
def _goes_next(mr: int, m_left: tz.Index, plan: BlockedPlan) -> bool:
    """Whether a register tile of `mr` rows goes next. Two tails beat a full tile and a mostly empty one."""
    tail = plan.mr_tail
    return m_left > 0 if mr == tail else m_left > 2 * tail or tail < m_left <= plan.mr


@tz.function
def macrokernel(
    w: Matrix,
    a: PackedA,
    epilogue: AnyEpilogue,
    m0: tz.Index,
    mc: tz.Index,
    n0: tz.Index,
    nc: tz.Index,
    plan: BlockedPlan,
) -> None:
    """Compute the output tile of mc <= MC by nc <= NC at (m0, n0). Whole panels go to the epilogue."""
    lanes, nr, k_blocks = panel_rows(), plan.nr_panels * panel_rows(), a.values.shape[0]
    n_tiles = tz.cdiv(nc, nr)
    c = tz.shared((NC // nr, MC + plan.mr, nr), plan.format.accumulator_dtype()).unchecked()
    groups = 1 if plan.format.int8 is None else BLOCK_K // plan.k_step
    b = _PackedB(
        tz.shared((plan.nr_panels, BLOCK_K * lanes), plan.atom.operands[1][0]).unchecked(),
        tz.shared((groups, plan.nr_panels, lanes), tz.float32).unchecked(),
    )
    for n_tile in range(n_tiles if k_blocks == 0 else 0):
        for i in range(mc):
            c[n_tile, i, tz.lanes(0, nr)] = 0

    for k_block in range(k_blocks):
        for n_tile in range(n_tiles):
            n, is_last = n0 + n_tile * nr, k_block + 1 == k_blocks
            b.pack(w, n, k_block, plan)
            next_n, next_k_block = (n + nc, 0) if is_last else (n, k_block + 1)
            next_b = _prefetch_view(w, next_n, next_k_block)
            for j in tz.unrolled(plan.nr_panels):
                w.prefetch_scales(next_n + j * lanes, next_k_block)
            # Sweep A past the B tile.
            m = 0
            for mr in (plan.mr, plan.mr_tail):
                while _goes_next(mr, mc - m, plan):
                    a_tile = a.values.unchecked()[k_block, (m0 + m) * BLOCK_K :]
                    _prefetch_a(a_tile, a.values.shape[1], mr, n_tile, plan)
                    if w.is_column_major():  # each register tile prefetches its part of the next K block
                        ahead = [(n_tile * mc + each) * BLOCK_K // (n_tiles * mc) for each in (m, m + mr)]
                        gemv_kn.prefetch(w, n0, nc, *[(k_block + 1) * BLOCK_K + k for k in ahead])
                    if k_block == 0:  # here, and not beforehand, so that the tile is in L1 when it is used
                        c[n_tile, m:].reshape(mr * nr)[tz.lanes(0, mr * nr)] = 0
                    k_range = k_block, padded_k(w, k_block)
                    _microkernel(c[n_tile, m:], a, (m0 + m, mr), b, k_range, next_b, plan)
                    m += mr

    for i in range(mc):
        for j in range(tz.cdiv(nc, lanes)):
            n, total = n0 + j * lanes, c[j // plan.nr_panels, i, tz.lanes(j % plan.nr_panels * lanes, lanes)]
            epilogue.store(m0 + i, tz.lanes(n, lanes), a.finish(total, w, n, m0 + i))


@tz.kernel
def _gemm_kernel(
    w: Matrix, a: PackedA, epilogue: Epilogue, nc: int, mc: int, plan: tz.Const[BlockedPlan]
) -> None:
    n0, m0 = tz.program_id(0) * nc, tz.program_id(1) * mc
    macrokernel(w, a, epilogue, m0, min(mc, epilogue.out.shape[0] - m0), n0, min(nc, w.rows - n0), plan)


@tz.function
def _launch(w: Matrix, a: PackedA, epilogue: Epilogue, plan: BlockedPlan) -> None:
    nr, M = plan.nr_panels * panel_rows(), epilogue.out.shape[0]
    mc, workgroups = balanced_mc(M, plan), tz.num_workers() * _WORKGROUPS_PER_WORKER
    m_tiles = tz.cdiv(M, mc)
    nc = min(tz.cdiv(w.rows * m_tiles, workgroups * nr) * nr, NC)
    if w.packing is None and M <= 2 * plan.mr:
        nc = nr  # memory sets the pace, and the hardware prefetcher follows only so many rows at once
    _gemm_kernel[tz.cdiv(w.rows, nc), m_tiles](w, a, epilogue, nc, mc, plan)


@tz.function
def gemm(x: Matrix, w: Matrix, epilogue: Epilogue, plan: BlockedPlan) -> None:
    """Pack x and launch `x @ w.T`. Column-major weights are packed too, a slab of rows at a time."""
    a = allocate_a(x, padded_m(min(x.rows, _MAX_PACKED_M), plan), plan.format)
    slab = gemv_kn.allocate_slab(w) if w.is_column_major() else None
    for m0 in range(0, x.rows, _MAX_PACKED_M):
        M = min(x.rows - m0, _MAX_PACKED_M)
        pack_rows(x, m0, padded_m(M, plan), a, plan.format)
        out = epilogue.out[m0 : m0 + M]
        if slab is None:
            _launch(w, a, Epilogue(out, epilogue.bias), plan)
        else:
            n0: tz.Index = 0
            while n0 < w.rows:
                packed = gemv_kn.pack_slab(w, n0, slab)
                bias = None if epilogue.bias is None else epilogue.bias[n0:]
                _launch(packed, a, Epilogue(out[:, n0 : n0 + packed.rows], bias), plan)
                n0 += packed.rows
