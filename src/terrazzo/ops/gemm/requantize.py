"""Round 8-bit weights once, as `precision="int8"` otherwise would on every call."""

from dataclasses import astuple, replace

import numpy as np

import terrazzo as tz
from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, int8
from terrazzo.host.provider import current_target
from terrazzo.host.scopes import on_host
from terrazzo.host.tensors import as_dtype, opaque_dtype
from terrazzo.ops.gemm.cpu.int8 import MAX_GROUP, format_for
from terrazzo.ops.gemm.cpu.pack_b import pack_int8_panel, padded_k
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix
from terrazzo.ops.gemm.operator import matrix_dtypes
from terrazzo.ops.gemm.program import as_matrix
from terrazzo.ops.packing import Packing, panel_rows
from terrazzo.ops.quantized_tensor import QuantizedOperand, QuantizedTensor, put_together, taken_apart


@tz.kernel
def _requantize_panel(w: Matrix, codes: tz.Tensor, scales: tz.Tensor) -> None:
    if codes.ndim == 3:
        w, codes, scales = w.member(tz.program_id(1)), codes[tz.program_id(1)], scales[tz.program_id(1)]
    panel, lanes, width, format = tz.program_id(0), panel_rows(), tz.target().vector_bytes, format_for(w, 1)
    assert format is not None
    b = tz.private(BLOCK_K * lanes, format.atom.operands[1][0])
    b_scales = tz.private((BLOCK_K // MAX_GROUP, lanes), tz.float32)
    for k_block in range(tz.cdiv(w.K, BLOCK_K)):
        pack_int8_panel(w, panel, k_block, b, b_scales, format)
        for start in range(0, padded_k(w, k_block) * lanes, width):
            signed = (b[tz.lanes(start, width)].bitcast(tz.uint8) - format.zero_point()).bitcast(tz.int8)
            codes[panel, tz.lanes(k_block * BLOCK_K * lanes + start, width)] = signed
        for group in range(padded_k(w, k_block) // MAX_GROUP):
            index = tz.lanes((k_block * b_scales.shape[0] + group) * lanes, lanes)
            scales[panel, index] = b_scales[group, tz.lanes(0, lanes)]


@tz.program
def _requantize_program(w: QuantizedOperand, codes: tz.Tensor, scales: tz.Tensor) -> None:
    members = codes.shape[0] if codes.ndim == 3 else 1
    _requantize_panel[codes.shape[-2], members](as_matrix(w, w.rows, w.columns), codes, scales)


def has_wide_byte_sums() -> bool:
    """Whether the current target sums byte products in 32 bits, so that rounding need not bound norms.

    Hosts of one path differ in this. Weights that are rounded where it holds would overflow on the others.
    """
    return int8 in matrix_dtypes(current_target())


def _is_rounded_on_every_call(w: QuantizedTensor) -> bool:
    """Whether the current target rounds these weights, and the result would fit "int8-group32"."""
    operands, element = matrix_dtypes(current_target()), w.scheme.element
    if w.scheme.extra == "offset" and len(taken_apart(w)[0]) > 2:
        return False
    fits = (w.scheme.block[1] or BLOCK_K) >= MAX_GROUP and 0 not in w.shape
    if has_wide_byte_sums():
        return fits and element is float8_e4m3fn
    return fits and tz.int16 in operands and element in (float8_e4m3fn, int8)


def requantized(w: QuantizedTensor) -> QuantizedTensor:
    """Return NumPy weights [N, K] or [E, N, K] packed for `precision="int8"` on this CPU.

    Those that it would round become "int8-group32" with bfloat16 scales, which take 8.5 bits a weight.
    """
    w = w.packed()
    (stored, *_), (_, shape, facts) = taken_apart(w)
    if not _is_rounded_on_every_call(w) or as_dtype(stored.dtype, "w") is not w.scheme.element:
        return w
    groups, lanes = tz.cdiv(shape[-1], MAX_GROUP), current_target().vector_bytes // 4
    codes = np.empty(stored.shape, np.int8)
    scales = np.empty((*stored.shape[:-1], groups * lanes), opaque_dtype(bfloat16))
    with on_host("packing"):
        _requantize_program(w.__terrazzo_argument__(), codes, scales)
    packing = replace(Packing(*facts), has_nan=False, has_banded_scales=True, is_requantized=True)
    return put_together([codes, scales], ["int8-group32", shape, astuple(packing)])
