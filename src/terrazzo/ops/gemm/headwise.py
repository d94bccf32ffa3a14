"""A GEMM for each head of a token, as in MLA's absorbed up-projection."""

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import flag
from terrazzo.ops.gemm.operator import check_weights, warn_of_slow_weights
from terrazzo.ops.gemm.program import stacked_linear_program, transposed_program
from terrazzo.ops.quantized_tensor import QuantizedOperand


@tz.function
def _heads_first(x: tz.Tensor) -> tz.Tensor:
    (T, H, width), (token, head, column) = x.shape, x.layout.stride
    return tz.Tensor(x.pointer, tz.Layout((H, T, width), (head, token, column)))


@tz.program
def _headwise_program(x: tz.Tensor, w: QuantizedOperand, out: tz.Tensor, transposed: tz.Const[bool]) -> None:
    if transposed:
        transposed_program(_heads_first(x), w, _heads_first(out))
    else:
        stacked_linear_program(QuantizedOperand(_heads_first(x)), w, None, None, _heads_first(out))


@tz.operator
def headwise_linear(x: Operand, w: Operand | QuantizedOperand, transposed: bool = False) -> Operand:
    """`out[:, h] = x[:, h] @ w[h].T`, for x [T, H, K] and w [H, N, K]. Returns a new tensor [T, H, N].

    With `transposed`, w is [H, K, N], and the product is the slower `x[:, h] @ w[h]`.
    """
    w = check_weights(w)
    if len(w.shape) != 3:
        raise ValueError(f"w has shape {w.shape}; it should be a stack of matrices, with three axes")
    N, K = (w.columns, w.rows) if flag(transposed, "transposed") else (w.rows, w.columns)
    T, H, _ = x.check("T", w.shape[0], K).shape
    out = x.empty((T, H, N))
    warn_of_slow_weights(w, takes_columns=True)
    _headwise_program(x, w, out, transposed)
    return out
