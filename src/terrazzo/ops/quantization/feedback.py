"""GPTQ's inner loop: round columns in turn, and add each one's error to those that are still to come."""

import terrazzo as tz
from terrazzo.ops.quantization.blocks import nearest
from terrazzo.ops.rowwise.rows import THREADS

BLOCK_N = 64


@tz.kernel
def _round_columns(
    errors: tz.Tensor, values: tz.Tensor, scales: tz.Tensor, feedback: tz.Tensor, element: tz.Const[tz.DType]
) -> None:
    tz.set_workgroup(THREADS)
    K, n = values.shape[0], tz.span(tz.program_id(0) * BLOCK_N, BLOCK_N)
    for k in range(K - 1, -1, -1):
        value, scale = values[k, n], scales.load((k, n), 1.0)
        for j in range(k + 1, K):
            value = tz.fma(errors[j, n], feedback[j, k], value)
        values[k, n] = value
        errors[k, n] -= nearest(value / scale, element) * scale


@tz.program
def round_columns(
    errors: tz.Tensor, values: tz.Tensor, scales: tz.Tensor, feedback: tz.Tensor, element: tz.Const[tz.DType]
) -> None:
    """Round a panel of K columns, the last first. All tensors are float32, and hold a column in each row.

    Args:
        errors: [K, N], the weights. Their rounded values are subtracted in place.
        values: [K, N], the weights plus the feedback from other panels. They become what was rounded.
        scales: [K, N], each weight's scale.
        feedback: [K, K], at (j, k) the share of column j's error that column k takes on, for j > k.
        element: The format of the codes.
    """
    _round_columns[tz.cdiv(values.shape[1], BLOCK_N)](errors, values, scales, feedback, element)
