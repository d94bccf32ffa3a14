"""A few tokens times several matrices in one launch, such as a layer's q, k and v projections. For CPUs.

It gains what concatenating the matrices would: the tokens are packed once, and the threads meet once. But no
weights are copied, and each matrix keeps its own blocks of scales, which need not divide its rows.
"""

from collections.abc import Sequence

import terrazzo as tz
from terrazzo.host.operands import Operand, as_operand
from terrazzo.host.provider import current_target
from terrazzo.ops.gemm.cpu import dispatch
from terrazzo.ops.gemm.cpu.dispatch import PackedGroups, Plan, plan_for
from terrazzo.ops.gemm.cpu.gemv import workgroup_count
from terrazzo.ops.gemm.operands import Epilogue, Matrix
from terrazzo.ops.gemm.operator import check_weights, linear, precision_for, warn_of_slow_weights
from terrazzo.ops.gemm.program import as_matrix
from terrazzo.ops.packing import panel_rows
from terrazzo.ops.quantized_tensor import QuantizedOperand

# With more tokens, a launch of its own for each matrix costs next to nothing.
_MAX_TOKENS = 16
# A workgroup's panels divide evenly among the three, four or six that a GEMV reads at a time.
_PANELS_TOGETHER = 12


@tz.kernel
def _pack_tokens(x: Matrix, packed: PackedGroups, plan: tz.Const[Plan]) -> None:
    for m in range(x.rows):
        dispatch.pack_row(x, m, packed, 0, x.rows, m, plan)


@tz.kernel
def _gemm_slices(
    products: Sequence[tuple[Matrix, Epilogue]], packed: PackedGroups, M: int, plan: tz.Const[Plan]
) -> None:
    """The grid is [matrices, slices], so a thread takes the same part of each, which its NUMA node holds."""
    w, epilogue = products[0]
    for index, following in enumerate(products[1:], 1):
        if index == tz.program_id(0):
            w, epilogue = following
    unit, part = _PANELS_TOGETHER * panel_rows(), tz.program_id(1)
    n0, end = [tz.cdiv(w.rows, unit) * each // tz.num_programs(1) * unit for each in (part, part + 1)]
    if n0 < end:
        dispatch.gemm_slice(w, packed, 0, M, n0, min(end, w.rows) - n0, epilogue, plan)


@tz.program
def fused_qkv_program(
    x: tz.Tensor,
    weights: tuple[QuantizedOperand, ...],
    biases: tuple[tz.Tensor | None, ...],
    outs: tuple[tz.Tensor, ...],
    precision: tz.Const[str],
) -> None:
    """The operator has checked the shapes, and that all the products compile alike."""
    M, K = x.shape
    products = [
        (as_matrix(w, w.rows, K), Epilogue(out, bias))
        for w, bias, out in zip(weights, biases, outs, strict=True)
    ]
    tokens = Matrix(x, None, None, None, M, K)
    plan = plan_for(tokens, products[0][0], precision)
    packed = dispatch.allocate_groups(tokens, products[0][0], plan.slots_for(M), plan)
    _pack_tokens[1](tokens, packed, plan)
    _gemm_slices[len(products), workgroup_count(products[0][0], M)](products, packed, M, plan)


def _can_fuse(x: Operand, pairs: Sequence[tuple[QuantizedOperand, Operand | None]]) -> bool:
    """Whether x is a few tokens on a CPU, and the products are valid and would compile alike."""
    forms = {
        (w.scheme, w.packing, *(each and each.signature for each in (w.data, w.scale, w.extra, bias)))
        for w, bias in pairs
    }
    is_small = len(x.shape) == 2 and 0 < x.shape[0] <= _MAX_TOKENS and not current_target(x.device).is_gpu
    return (is_small and len(pairs) > 1 and len(forms) == 1) and all(
        w.shape[1:] == x.shape[1:]
        and 0 not in w.shape
        and w.data.signature.has_unit_stride
        and (bias is None or bias.check(...).shape == w.shape[:1])
        for w, bias in pairs
    )


@tz.operator
def fused_qkv(
    x: Operand,
    weights: Sequence[Operand | QuantizedOperand],
    biases: Sequence[Operand | None],
    precision: str = "exact",
) -> tuple[Operand, ...]:
    """`linear(x, w, bias)` for each pair, bit for bit. For a few tokens on a CPU, all take one launch."""
    matrices = tuple(
        check_weights(w if isinstance(w, QuantizedOperand) else as_operand(w, "w")) for w in weights
    )
    if not _can_fuse(x.check(...), [*zip(matrices, biases, strict=True)]):
        return tuple(linear(x, w, bias, precision=precision) for w, bias in zip(weights, biases, strict=True))
    warn_of_slow_weights(matrices[0])
    outs = tuple(x.empty((x.shape[0], w.rows)) for w in matrices)
    fused_qkv_program(x, matrices, tuple(biases), outs, precision_for(matrices[0], precision))
    return outs
