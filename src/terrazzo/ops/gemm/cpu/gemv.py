"""The CPU GEMV for small M: weights go from memory through the registers once, and are decoded there.

A core reads several distant addresses faster than one, so NR rows of `w.data` are read side by side. In
packed weights such a row is a panel, with N along the lanes; in others K runs along the lanes.
Accumulators are indexed `acc[j][m]`, for j below NR.
"""

import math
from collections.abc import Sequence

import terrazzo as tz
from terrazzo.ops.decoders import NAN_MAGNITUDE, PORTABLE, Decoder, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu import gemv_kn, int8
from terrazzo.ops.gemm.cpu.microkernel import Accumulators, cpu_config
from terrazzo.ops.gemm.cpu.pack_a import PackedA, PackFormat, allocate_a, is_integer_gemm, pack_rows
from terrazzo.ops.gemm.cpu.pack_b import byte_operands, is_rounded_to_int8
from terrazzo.ops.gemm.operands import BLOCK_K, AnyEpilogue, Epilogue, Matrix, Scale
from terrazzo.ops.packing import CACHE_LINE, panel_rows, rearrange

_PREFETCH_BYTES = 2560
# A workgroup should outlast the microsecond that handing it to another thread takes.
_MIN_WORKGROUP_PRODUCTS = 1 << 15
# Each workgroup's streams of weights start cold, which costs a tenth of the time at 50 kB.
_WORKGROUP_BYTES, _MAX_WORKGROUPS_PER_WORKER = 256 << 10, 8


@tz.function
def _nr_by_m(w: Matrix, format: PackFormat) -> tuple[int, ...]:
    config, is_common = cpu_config(), w.element().bits == (16 if w.packing is None else 8)
    if format.int8 is not None:
        return config.int8_gemv_nr
    return config.gemv_nr + (config.more_gemv_nr if is_common else ())


@tz.function
def max_m(w: Matrix, format: PackFormat, gemm_dtype: tz.DType) -> int:
    """The largest M at which this GEMV beats a blocked GEMM that multiplies `gemm_dtype`."""
    if w.is_column_major():
        return gemv_kn.MAX_M
    passes = cpu_config().gemv_passes if w.packing is not None and gemm_dtype is tz.float32 else 1
    return len(_nr_by_m(w, format)) * passes


@tz.function
def format_for(x: Matrix, w: Matrix, precision: str) -> PackFormat:
    """Bytes, if the precision allows and the weights are packed and need no rounding; or else floats."""
    as_bytes = int8.format_for(w, 1) if precision == "int8" and not is_integer_gemm(x, w) else None
    if as_bytes is not None and w.packing is not None and not is_rounded_to_int8(w, as_bytes):
        return PackFormat(tz.int8, sum_group=w.offset_group(), int8=as_bytes)
    decoder, interleave = quickest_decoder(w.element()), 0
    if decoder.hides_nan and w.packing is not None and w.packing.has_nan:
        decoder = PORTABLE
    if w.packing is None and decoder.parts > 1 and not w.is_column_major():
        interleave = tz.target().vector_bytes * w.codes_per_element()
    return PackFormat(tz.float32, decoder, (1, BLOCK_K), interleave, is_integer_gemm(x, w), w.offset_group())


@tz.function
def _zeros(nr: int, M: int, dtype: tz.DType = tz.float32) -> Accumulators:
    return [[tz.splat(0, panel_rows(), dtype)] * M] * nr


@tz.function
def _outer_fma(b: list[tz.Vector], a: list[tz.Vector], acc: Accumulators) -> Accumulators:
    """Return `acc[j][m] + b[j] * a[m]`."""
    return [[tz.fma(b[j], a[m], total) for m, total in enumerate(row)] for j, row in enumerate(acc)]


@tz.function
def _promote(
    acc: Accumulators, partial: Accumulators, b_scales: Sequence[Scale], a: PackedA, k_block: tz.Index
) -> Accumulators:
    return [
        [a.promote(total, partial[j][m], b_scales[j], k_block, m) for m, total in enumerate(row)]
        for j, row in enumerate(acc)
    ]


@tz.function
def _load_cell(w: Matrix, panel: tz.Tensor, offset: tz.Index, decoder: Decoder) -> tz.Vector:
    """Load a cell of a packed panel, in the order that decodes to one vector for each k, end to end."""
    cell = panel[tz.lanes(offset, tz.target().vector_bytes)]
    return rearrange(cell, w.cell_layout(), tz.Layout((panel_rows(), 4))) if decoder is PORTABLE else cell


@tz.function
def _add_cells(cells: list[tz.Vector], a: tz.Tensor, acc: Accumulators, decoder: Decoder) -> Accumulators:
    """Add the products of one cell of each panel."""
    lanes, decoded = panel_rows(), [decoder.decode(cell) for cell in cells]
    for k in tz.unrolled(len(decoded[0]) // lanes):
        a_column = [tz.splat(a[m * BLOCK_K + k], lanes) for m in range(len(acc[0]))]
        acc = _outer_fma([each[k * lanes : (k + 1) * lanes] for each in decoded], a_column, acc)
    return acc


@tz.function
def _add_cell_m1(
    cell: tz.Vector, a: list[tz.Vector], acc: list[tz.Vector], decoder: Decoder
) -> list[tz.Vector]:
    """Add one cell's products for M = 1, alternating between two accumulators to hide the FMA's latency."""
    lanes, decoded, (even, odd) = panel_rows(), decoder.decode(cell), acc
    for k, value in enumerate(a):
        even, odd = odd, tz.fma(decoded[k * lanes : (k + 1) * lanes], value, even)
    return [even, odd]


@tz.function
def _packed_mainloop(
    w: Matrix, panels: list[tz.Index], a: PackedA, M: int, format: PackFormat
) -> Accumulators:
    """Multiply M rows of A by some panels of packed weights, over all of K."""
    lanes, width = panel_rows(), tz.target().vector_bytes
    codes, group_size = w.codes_per_element(), w.group_size()
    sources, cell_k = [w.data.unchecked()[panel] for panel in panels], 4 * codes
    acc = _zeros(len(panels), M, format.accumulator_dtype())
    unroll = max(1, min(2, CACHE_LINE // width) // codes)
    tensor_scales = [w.tensor_scales(panel * lanes, lanes) for panel in panels]
    for group in range(tz.cdiv(w.K, group_size)):
        (k_block, inner), k0 = divmod(group, BLOCK_K // group_size), group * group_size
        partial, a_group = _zeros(len(panels), max(2, M)), a.values.unchecked()[k_block, inner * group_size :]
        for k in range(0, min(group_size, w.K - k0), cell_k * unroll):
            offset, a_step = (k0 + k) * (lanes // codes), a_group[k:]
            for source in sources:
                tz.prefetch(source, offset + _PREFETCH_BYTES)
            for i in tz.unrolled(unroll):
                cells = [_load_cell(w, source, offset + i * width, format.decoder) for source in sources]
                if M == 1:
                    a_row = [tz.splat(a_step[cell_k * i + each], lanes) for each in range(cell_k)]
                    partial = [
                        _add_cell_m1(cell, a_row, partial[j], format.decoder) for j, cell in enumerate(cells)
                    ]
                else:
                    partial = _add_cells(cells, a_step[cell_k * i :], partial, format.decoder)
        # Promote with scales.
        partial = [[even + odd] for even, odd in partial] if M == 1 else partial
        scales = [
            w.block_scales(panel * lanes, lanes, group) * tensor_scales[j] for j, panel in enumerate(panels)
        ]
        acc = _promote(acc, partial, scales, a, k_block)
    return acc


@tz.function
def _int8_mainloop(
    w: Matrix, panels: list[tz.Index], a: PackedA, M: int, format: int8.Int8Format
) -> Accumulators:
    """As `_packed_mainloop`, in byte products."""
    lanes, width, atom, codes = panel_rows(), tz.target().vector_bytes, format.atom, w.codes_per_element()
    sources, size = [w.data.unchecked()[panel] for panel in panels], format.group * lanes // codes
    acc, ahead = _zeros(len(panels), M), (M <= 2 and cpu_config().int8_prefetch_bytes) or _PREFETCH_BYTES
    tensor_scales = [w.tensor_scales(panel * lanes, lanes) for panel in panels]
    for group in range(tz.cdiv(w.K, format.group)):
        (k_block, inner), blocks = (
            divmod(group, BLOCK_K // format.group),
            [s[group * size :] for s in sources],
        )
        a_group = a.values.unchecked()[k_block, inner * format.group :]
        for block in blocks:
            for line in tz.unrolled(0, size, CACHE_LINE):
                tz.prefetch(block, ahead + line)
        sums = [[a.first_sums(atom, group, m) for m in range(M)]] * len(panels)
        for cell in tz.unrolled(size // width):
            cells = [block[tz.lanes(cell * width, width)] for block in blocks]
            b = [byte_operands(each, w.cell_layout(), format) for each in cells]
            for part in tz.unrolled(codes):
                a_words = [a_group[tz.lanes(m * BLOCK_K + 4 * (cell * codes + part), 4)] for m in range(M)]
                sums = [
                    [atom(a_words[m], b[j][part], total) for m, total in enumerate(row)]
                    for j, row in enumerate(sums)
                ]
        b_group = group // (w.group_size() // format.group)
        scales = [
            w.block_scales(panel * lanes, lanes, b_group) * tensor_scales[j] for j, panel in enumerate(panels)
        ]
        acc = _promote(acc, sums, scales, a, group)
    return acc


@tz.function
def _add_registers(decoded: list[tz.Vector], a: tz.Tensor, acc: Accumulators) -> Accumulators:
    """Add the products of one decoded register of each row of unpacked weights."""
    lanes = panel_rows()
    for k in tz.unrolled(0, len(decoded[0]), lanes):
        a_vectors = [a[tz.lanes(m * BLOCK_K + k, lanes)] for m in range(len(acc[0]))]
        acc = _outer_fma([each[k : k + lanes] for each in decoded], a_vectors, acc)
    return acc


@tz.function
def _add_fine_scaled(
    acc: Accumulators,
    w: Matrix,
    rows: list[tz.Index],
    registers: list[tz.Vector],
    k: tz.Index,
    a: PackedA,
    decoder: Decoder,
    is_inside: bool,
) -> Accumulators:
    """Add the products of one register of each row, from k, where a register spans several scale groups.

    A decoder of several parts keeps each lane within one group, so the whole register makes one partial sum.
    """
    lanes, decoded, k_block = panel_rows(), [decoder.decode(each) for each in registers], k // BLOCK_K
    size, zeros = len(decoded[0]), _zeros(len(rows), len(acc[0]))
    groups = tz.lanes(k // w.group_size(), tz.cdiv(size, w.group_size()))
    stored = [w.scale.unchecked()[n, groups] if is_inside else w.scale[n].load(groups, 1.0) for n in rows]
    step = size if decoder.parts > 1 else min(size, w.group_size())
    for i in tz.unrolled(0, size, step):
        a_step = a.values.unchecked()[k_block, k % BLOCK_K + i :]
        partial = _add_registers([each[i : i + step] for each in decoded], a_step, zeros)
        by_lane = [(i + lane * decoder.parts) // w.group_size() for lane in range(lanes)]
        scales = [
            tz.permute(stored[j].to(tz.float32), by_lane) * w.tensor_scales(n, 1) for j, n in enumerate(rows)
        ]
        acc = _promote(acc, partial, scales, a, k_block)
    return acc


@tz.function
def _row_major_mainloop(
    w: Matrix, rows: list[tz.Index], a: PackedA, M: int, format: PackFormat, amax_out: tz.Tensor
) -> Accumulators:
    """Multiply M rows of A by some rows of unpacked weights, over the part of K that fills whole registers.

    The lanes are not yet summed. `amax_out` gets each row's largest codes, in which to look for NaN.
    """
    step, itemsize, decoder = tz.target().vector_bytes, w.data.dtype.itemsize, format.decoder
    sources, zeros = [w.data.unchecked()[n] for n in rows], _zeros(len(rows), M)
    acc, amax = _zeros(len(rows), M, format.accumulator_dtype()), [tz.splat(0, step, tz.uint8)] * len(rows)
    whole, stored = w.data.shape[1] - w.data.shape[1] % step, BLOCK_K // w.codes_per_element()
    for k_block in range(tz.cdiv(whole, stored)):
        partial, blocks = zeros, [source[k_block * stored :] for source in sources]
        for block in blocks:
            for line in tz.unrolled(0, stored * itemsize, CACHE_LINE):
                tz.prefetch(block, (_PREFETCH_BYTES + line) // itemsize)
        for start in range(0, min(stored, whole - k_block * stored), step):
            registers, k = [block[tz.lanes(start, step)] for block in blocks], start * w.codes_per_element()
            if w.has_fine_scales():
                acc = _add_fine_scaled(acc, w, rows, registers, k_block * BLOCK_K + k, a, decoder, True)
            else:
                decoded = [decoder.decode(each) for each in registers]
                partial = _add_registers(decoded, a.values.unchecked()[k_block, k:], partial)
            if decoder.hides_nan:
                amax = [tz.maximum(amax[j], magnitude_codes(each)) for j, each in enumerate(registers)]
        if not w.has_fine_scales():
            acc = _promote(acc, partial, [w.scales(n, 1, k_block) for n in rows], a, k_block)
    for j, each in enumerate(amax):
        amax_out[j, tz.lanes(0, step)] = each
    return acc


@tz.function
def _finish_row(
    w: Matrix, n: tz.Index, a: PackedA, m: tz.Index, acc: tz.Vector, amax: tz.Vector, decoder: Decoder
) -> tz.Scalar:
    """Add the K tail of row n, reduce the lanes, and restore a NaN that the decoder has hidden."""
    whole = w.data.shape[1] - w.data.shape[1] % len(amax)
    if whole < w.data.shape[1]:
        tail, k = w.data[n, tz.lanes(whole, len(amax))], whole * w.codes_per_element()
        a_row, k_block = a.from_row(m), k // BLOCK_K
        if w.has_fine_scales():
            acc = _add_fine_scaled([[acc]], w, [n], [tail], k, a_row, decoder, False)[0][0]
        else:
            decoded = [decoder.decode(tail)]
            partial = _add_registers(decoded, a_row.values[k_block, k % BLOCK_K :], _zeros(1, 1))
            acc = a_row.promote(acc, partial[0][0], w.scales(n, 1, k_block), k_block, 0)
        amax = tz.maximum(amax, magnitude_codes(tail)) if decoder.hides_nan else amax
    result = a.finish(tz.sum(acc), w, n, m)
    return tz.where(decoder.hides_nan and tz.max(amax) == NAN_MAGNITUDE, math.nan, result)


@tz.function
def _gemv_pass(
    w: Matrix,
    a: PackedA,
    epilogue: AnyEpilogue,
    m_range: tuple[tz.Index, tz.Index],
    data_rows: tuple[tz.Index, tz.Index, tz.Index],
    format: PackFormat,
    nr_by_m: tuple[int, ...],
) -> None:
    """Multiply rows (start, count) of A by NR rows of `w.data`, spread over (start, extent, stride).

    Only the mainloop is specialised for each M. The accumulators reach the shared epilogue through memory.
    """
    (m0, M), (first, extent, stride), lanes = m_range, data_rows, panel_rows()
    a, max_nr, floats, codes = a.from_row(m0), max(nr_by_m), tz.lanes(0, lanes), tz.lanes(0, 4 * lanes)
    spill = tz.private((max_nr, len(nr_by_m), lanes), format.accumulator_dtype()).unchecked()
    amax = tz.private((max_nr, len(codes)), tz.uint8).unchecked()
    rows = [first + min(j * stride, extent - 1) for j in range(max_nr)]
    for static_m, nr in enumerate(nr_by_m, 1):
        if static_m == M:
            if format.int8 is not None:
                acc = _int8_mainloop(w, rows[:nr], a, static_m, format.int8)
            elif w.packing is None:
                acc = _row_major_mainloop(w, rows[:nr], a, static_m, format, amax)
            else:
                acc = _packed_mainloop(w, rows[:nr], a, static_m, format)
            for j, each in enumerate(acc):
                spill[j].reshape(len(nr_by_m) * lanes)[tz.lanes(0, static_m * lanes)] = tz.concat(*each)
    for j in range(tz.cdiv(extent, stride)):
        row = first + j * stride
        for m in range(M):
            total = spill[j, m, floats]
            if w.packing is None:
                epilogue.store(m0 + m, row, _finish_row(w, row, a, m, total, amax[j, codes], format.decoder))
            else:
                epilogue.store(m0 + m, tz.lanes(row * lanes, lanes), a.finish(total, w, row * lanes, m))


@tz.function
def gemv_slice(
    w: Matrix,
    a: PackedA,
    epilogue: AnyEpilogue,
    M: tz.Index,
    first: tz.Index,
    count: tz.Index,
    format: PackFormat,
    max_m: int,
) -> None:
    """Multiply M <= `max_m` rows of A by `count` rows of `w.data`, from `first`."""
    if w.is_column_major():
        return gemv_kn.gemv_slice(w, a, epilogue, M, first, count)
    nr_by_m = _nr_by_m(w, format)[:max_m]
    per_pass = len(nr_by_m)
    stride = tz.cdiv(count, tz.vector(nr_by_m)[min(M, per_pass) - 1])
    for i in range(stride):
        for m0 in range(0, M, per_pass) if max_m > per_pass else [0]:
            m_range = m0, min(M - m0, per_pass)
            _gemv_pass(w, a, epilogue, m_range, (first + i, count - i, stride), format, nr_by_m)


@tz.kernel
def _gemv_kernel(
    w: Matrix, a: PackedA, epilogue: Epilogue, count: int, format: tz.Const[PackFormat], max_m: tz.Const[int]
) -> None:
    first, M = tz.program_id(0) * count, epilogue.out.shape[0]
    gemv_slice(w, a, epilogue, M, first, min(count, w.data.shape[0] - first), format, max_m)


@tz.function
def workgroup_count(w: Matrix, M: tz.Index) -> tz.Index:
    """How many slices to cut w into: the same number for each worker, and more only if they stay long."""
    workers, size = tz.num_workers(), w.data.shape[0] * w.data.shape[1] * w.data.dtype.itemsize
    if workers == 1 or w.is_column_major():  # [K, N] weights want long reads
        return workers
    return workers * tz.clamp(M * size // (workers * _WORKGROUP_BYTES), 1, _MAX_WORKGROUPS_PER_WORKER)


@tz.function
def rows_per_workgroup(w: Matrix, M: tz.Index, nr: tz.Index) -> tz.Index:
    """How many rows of `w.data` a workgroup takes. It is a multiple of `nr`."""
    count = tz.cdiv(w.data.shape[0], workgroup_count(w, M))
    count = max(count, tz.cdiv(_MIN_WORKGROUP_PRODUCTS, M * w.data.shape[1] + 1))
    return tz.cdiv(count, nr) * nr


@tz.function
def gemv(x: Matrix, w: Matrix, epilogue: Epilogue, format: PackFormat, max_m: int) -> None:
    """Pack x and launch `x @ w.T`, for M from 1 to `max_m`."""
    a, nr_by_m = allocate_a(x, x.rows, format), _nr_by_m(w, format)
    pack_rows(x, 0, x.rows, a, format)
    nr = gemv_kn.MIN_NC if w.is_column_major() else tz.vector(nr_by_m)[min(x.rows, len(nr_by_m)) - 1]
    count = rows_per_workgroup(w, x.rows, nr)
    _gemv_kernel[tz.cdiv(w.data.shape[0], count)](w, a, epilogue, count, format, max_m)
