"""`linear` under PyTorch's autograd. This is imported only when a tensor asks for a gradient."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from terrazzo.ops.quantized_tensor import QuantizedTensor


def gradients(
    grad: Tensor, x: Tensor | None, w: Any, dtypes: Sequence[Any], multiply: Callable[..., Tensor]
) -> list[Tensor | None]:
    """The gradients of x, w and the bias, in `dtypes` or None. `multiply` is `linear_transposed`."""
    rows = grad.reshape(prod(grad.shape[:-1]), grad.shape[-1])
    results: list[Tensor | None] = [None] * 3
    if dtypes[0] is not None:
        results[0] = multiply(grad, w, dtypes[0])
    if dtypes[1] is not None and x is not None:
        results[1] = multiply(rows.T, x.reshape(rows.shape[0], x.shape[-1]), dtypes[1])
    if dtypes[2] is not None:
        results[2] = multiply(rows.new_ones(rows.shape[0]), rows, dtypes[2])
    return results


class Linear(torch.autograd.Function):
    """`linear`, with its backward pass. x is saved only if w needs a gradient, so frozen layers save none."""

    @staticmethod
    def forward(
        ctx: Any, x: Any, w: Any, bias: Any, linear: Callable[..., Tensor], transposed: Callable[..., Tensor]
    ) -> Tensor:
        wanted = zip((x, w, bias), ctx.needs_input_grad, strict=False)
        ctx.dtypes = [each.dtype if is_wanted else None for each, is_wanted in wanted]
        if not isinstance(x, Tensor) and (ctx.dtypes[1] is not None or not isinstance(x, QuantizedTensor)):
            raise ValueError(
                f"w or bias requires a gradient, but x is a {type(x).__name__}, not a PyTorch tensor; "
                "use torch.no_grad() or .detach()"
            )
        is_tensor = isinstance(w, Tensor)
        ctx.save_for_backward(None if ctx.dtypes[1] is None else x, w if is_tensor else None)
        ctx.constant, ctx.transposed = None if is_tensor else w, transposed
        return linear(x, w, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ValueError("linear has no second derivative; it cannot be used with create_graph=True")
        x, w = ctx.saved_tensors
        w = ctx.constant if w is None else w
        return *gradients(grads[0], x, w, ctx.dtypes, ctx.transposed), None, None
