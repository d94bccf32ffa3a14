"""One token times several matrices in one launch, such as a layer's q, k and v. For CPUs.

It gains what joining the matrices would: the token is staged once, and the threads meet once. But nothing is
copied, and each matrix keeps its own blocks of scales, which need not divide its rows.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.gemm.cpu import grouped as cpu_shares
from terrazzo.ops.gemm.cpu.dispatch import Schedules, schedules_for
from terrazzo.ops.gemm.operands import Matrix, Output
from terrazzo.ops.gemm.operator import check_operand, linear
from terrazzo.ops.inputs import Input
from terrazzo.ops.packing import Packing, band_rows
from terrazzo.ops.quantized_tensor import read_operand
from terrazzo.ops.slow_paths import warn_of_slow_weights
from terrazzo.runtime.devices import current_target

_MOST = 3
_WORKGROUPS_PER_WORKER = 4
# A workgroup's bands divide evenly among three streams, or four, or six.
_BANDS_TOGETHER = 12


@tz.kernel
def _stage(x: Matrix, staging: cpu_shares.Staging, schedules: tz.Const[Schedules]) -> None:
    cpu_shares.stage(x, 0, staging, 0, 1, 0, schedules)


@tz.kernel
def _multiply(products: Any, staging: cpu_shares.Staging, share: int, schedules: tz.Const[Schedules]) -> None:
    (w, out), top = products[0], tz.program_id(0) * share
    for following in products[1:]:
        if top < w.rows:
            break
        top -= tz.cdiv(w.rows, share) * share
        w, out = following
    cpu_shares.multiply_share(w, staging, 0, 1, top, min(share, w.rows - top), out, schedules)


@tz.program
def _program(
    x: tz.Tensor,
    out: tz.Tensor,
    first: tz.Tensor,
    first_scale: tz.Tensor | None,
    first_extra: tz.Tensor | None,
    first_bias: tz.Tensor | None,
    second: tz.Tensor,
    second_scale: tz.Tensor | None,
    second_extra: tz.Tensor | None,
    second_bias: tz.Tensor | None,
    third: tz.Tensor,
    third_scale: tz.Tensor | None,
    third_extra: tz.Tensor | None,
    third_bias: tz.Tensor | None,
    second_start: int,
    third_start: int,
    scheme: tz.Const[Scheme | None],
    packing: tz.Const[Packing | None],
) -> None:
    """The results lie side by side in `out`. The shapes have been checked, and the last may have no rows."""
    depth, edges = x.shape[1], (0, second_start, third_start, out.shape[1])
    operands = (
        (first, first_scale, first_extra, first_bias),
        (second, second_scale, second_extra, second_bias),
        (third, third_scale, third_extra, third_bias),
    )
    products = [
        (Matrix(data, scale, scheme, packing, end - start, depth, extra), Output(out[:, start:end], bias))
        for (data, scale, extra, bias), start, end in zip(operands, edges[:-1], edges[1:], strict=True)
    ]
    token = Matrix(x, None, None, None, 1, depth)
    schedules = schedules_for(token, products[0][0])
    staging = cpu_shares.allocate_staging(token, products[0][0], 1, schedules)
    _stage[1](token, staging, schedules)
    unit = _BANDS_TOGETHER * band_rows()
    share = tz.cdiv(out.shape[1], tz.num_workers() * _WORKGROUPS_PER_WORKER * unit) * unit
    _multiply[sum(tz.cdiv(w.rows, share) for w, _ in products)](products, staging, share, schedules)


def _shared_launch(x: Input, weights: Sequence[Any], biases: Sequence[Any]) -> list[Any] | None:
    """None unless they all compile alike. `linear` says what is wrong with any."""
    matrices = [check_operand(read_operand(each, "w"), "w") for each in weights]
    offsets = [None if each is None else Input(each, "bias") for each in biases]
    pairs = list(zip(matrices, offsets, strict=True))
    if len({(w.form, bias and (bias.dtype, bias.strides)) for w, bias in pairs}) > 1 or not all(
        w.shape[1:] == x.shape[1:]
        and 0 not in w.shape
        and w.form.data.has_unit_stride
        and (bias is None or bias.shape == w.shape[:1])
        for w, bias in pairs
    ):
        return None
    warn_of_slow_weights(matrices[0], "w")
    tensors = []
    for w, bias in (*pairs, pairs[-1])[:_MOST]:
        tensors += [*[*(tensor for tensor, _ in w.memory), None, None][:3], bias and bias.tensor]
    edges, form = [0, *accumulate(w.shape[0] for w in matrices)], matrices[0].form
    out = x.empty((1, edges[-1]), x.dtype)
    _program(x.tensor, out, *tensors, edges[1], edges[2], form.scheme, form.packing)
    return [x.result(out)[:, start:end] for start, end in pairwise(edges)]


def sibling_linears(x: Any, weights: Sequence[Any], biases: Sequence[Any]) -> list[Any]:
    """`linear(x, w, bias)` for each pair, bit for bit. One row of floats takes one launch for up to three."""
    token = Input(x, "x").without_gradient()
    is_one_token = len(token.shape) == 2 and token.shape[0] == 1
    may_share = is_one_token and 1 < len(weights) <= _MOST and current_target(token.place).wave_size == 1
    if may_share and (results := _shared_launch(token, weights, biases)):
        return results
    return [linear(x, w, bias) for w, bias in zip(weights, biases, strict=True)]
