"""`tz.ops.batched_linear` and `tz.ops.grouped_linear`, and their program."""

from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.tensors import like
from terrazzo.ops.arguments import Operand
from terrazzo.ops.gemm.cpu import batched as cpu_stacks
from terrazzo.ops.gemm.gpu import batched as gpu_stacks
from terrazzo.ops.gemm.operands import Matrix, Output, require_shape
from terrazzo.ops.gemm.operator import check_operand, read_bias, result_dtype
from terrazzo.ops.inputs import INDICES, Input, refuse_gradient
from terrazzo.ops.packing import Packing
from terrazzo.ops.quantized_tensor import read_operand
from terrazzo.ops.slow_paths import warn_of_slow_weights


@tz.program
def stacked_program(
    x: tz.Tensor,
    x_scale: tz.Tensor | None,
    x_extra: tz.Tensor | None,
    w: tz.Tensor,
    w_scale: tz.Tensor | None,
    w_extra: tz.Tensor | None,
    rows: int,
    depth: int,
    group_sizes: tz.Tensor | None,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    x_scheme: tz.Const[Scheme | None],
    w_scheme: tz.Const[Scheme | None],
    w_packing: tz.Const[Packing | None],
) -> None:
    """w is a stack of `rows` by `depth`. Without `group_sizes`, x and out are stacks too."""
    members, count = w.shape[0], x.shape[-2]
    leading = (members,) if group_sizes is None else ()
    tokens = Matrix(x, x_scale, x_scheme, None, count, depth, x_extra).checked("x", *leading)
    weights = Matrix(w, w_scale, w_scheme, w_packing, rows, depth, w_extra).checked("w", members)
    require_shape("group_sizes", group_sizes, (members,))
    require_shape("bias", bias, (rows,) if bias is None or bias.ndim == 1 else (members, rows))
    require_shape("out", out, (*leading, count, rows))
    if rows == 0 or (group_sizes is None and members * count == 0):
        return
    if tz.target().wave_size == 1:
        cpu_stacks.multiply(tokens, weights, Output(out, bias), group_sizes)
    elif group_sizes is None:
        gpu_stacks.multiply_batches(tokens, weights, Output(out, bias))
    else:
        gpu_stacks.multiply_groups(tokens, weights, Output(out, bias), group_sizes)


def batched_linear(x: Any, w: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """`x[b] @ w[b].T + bias[b]`, for x of shape [B, M, K], w of [B, N, K] and bias of [B, N] or [N].

    The operands and the result are otherwise those of `linear`.
    """
    return _multiply(x, w, None, bias, out_dtype)


def grouped_linear(x: Any, w: Any, group_sizes: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """Multiplies the next `group_sizes[g]` rows of x, [M, K], by `w[g].T`, for w of shape [G, N, K].

    `group_sizes` holds counts, as int32 or int64 beside x. Rows after the last group give zeros. `bias` has
    shape [G, N] or [N]. The operands and the result are otherwise those of `linear`.
    """
    return _multiply(x, w, Input(group_sizes, "group_sizes", INDICES), bias, out_dtype)


def _tensors(operand: Operand | None) -> list[Any]:
    """The data, the scale and the extra."""
    return [*(tensor for tensor, _ in (operand.memory if operand else ())), None, None, None][:3]


def _multiply(x: Any, w: Any, sizes: Input | None, bias: Any, out_dtype: Any) -> Any:
    refuse_gradient(w, "w")
    refuse_gradient(bias, "bias")
    tokens = check_operand(read_operand(x, "x", unpacked=True), "x")
    weights, offsets = check_operand(read_operand(w, "w"), "w"), read_bias(bias)
    if len(weights.shape) != 3:
        raise ValueError(f"w has shape {weights.shape}; it should be a stack of matrices, with three axes")
    members, rows, depth = weights.shape
    leading = (members,) if sizes is None else ()
    if len(tokens.shape) != len(leading) + 2 or (*tokens.shape[:-2], tokens.shape[-1]) != (*leading, depth):
        wanted = ", ".join(map(str, (*leading, "M", depth)))
        raise ValueError(
            f"x has shape {tokens.shape}; for w of shape {weights.shape} it should be [{wanted}]"
        )
    if offsets is not None and offsets.shape not in ((rows,), (members, rows)):
        raise ValueError(f"bias has shape {offsets.shape}; it should be {(members, rows)} or {(rows,)}")
    counts = None if sizes is None else sizes.with_shape(members).tensor
    dtype = result_dtype(x, tokens, out_dtype)
    warn_of_slow_weights(weights, "w", takes_columns=True)
    out = tokens.library.empty((*tokens.shape[:-1], rows), dtype, tokens.form.data.place)
    forms = tokens.form.scheme, weights.form.scheme, weights.form.packing
    stacked_program(
        *_tensors(tokens), *_tensors(weights), rows, depth, counts, _tensors(offsets)[0], out, *forms
    )
    return like(tokens.origin, out)
