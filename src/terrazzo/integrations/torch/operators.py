"""Defines `torch.ops.terrazzo`, and has `torch.compile` trace calls of `tz.ops` as those operators.

A PyTorch operator that has results writes to no argument. So where `tz.ops` takes `out`, the operator gives a
new tensor, and the traced call copies it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.integrations.torch import shapes
from terrazzo.integrations.torch.library import LIBRARY, Operator
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH
from terrazzo.ops.gemm.autograd import gradients
from terrazzo.ops.gemm.transposed import linear_transposed
from terrazzo.ops.inputs import wants_gradient


def _run_linear(**arguments: Any) -> Any:
    """Autograd has already seen the operator, and should not see the function too."""
    if not wants_gradient(arguments["x"], arguments["w"], arguments["bias"]):
        return ops.linear(**arguments)
    with torch.no_grad():
        return ops.linear(**arguments)


def _run_mla(function: Callable[..., Any], q: Any, out_dtype: Any, **others: Any) -> Any:
    codes = q if isinstance(q, Tensor) else q.codes
    out = None if out_dtype is None else codes.new_empty((*codes.shape[:2], VALUE_WIDTH), dtype=out_dtype)
    return function(q, out=out, **others)


def _run_top_k(logits: Tensor, k: int, return_values: bool, **others: Any) -> Any:
    values = logits.new_empty((*logits.shape[:1], max(k, 0)), dtype=torch.float32) if return_values else None
    columns = ops.top_k_indices(logits, k, values=values, **others)
    return (columns, values) if return_values else columns


_RUN: dict[str, Callable[..., Any]] = {name: getattr(ops, name) for name in ops.__all__ if name.islower()} | {
    "linear": _run_linear,
    "linear_transposed": linear_transposed,
    "sparse_mla": partial(_run_mla, ops.sparse_mla),
    "paged_mla": partial(_run_mla, ops.paged_mla),
    "top_k_indices": _run_top_k,
}
OPERATORS = {
    name: Operator(run, getattr(shapes, name), has_gradient=name == "linear")
    for name, run in _RUN.items()
    if hasattr(shapes, name)
}


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    named = OPERATORS["linear"].named(inputs)
    wanted = {name for name, is_wanted in zip(named, ctx.needs_input_grad, strict=False) if is_wanted}
    floats = {"bias", *(name for name in ("x", "w") if named[f"{name}_scheme"] is None)}
    if refused := wanted - (floats if "x" in floats else {"bias"}):
        raise ValueError(f"{min(refused)} requires a gradient, which linear has only among float operands")
    ctx.dtypes = [named[name].dtype if name in wanted else None for name in ("x", "w", "bias")]
    ctx.form = named["w_scheme"], named["w_packing"]
    ctx.save_for_backward(
        named["x"] if "w" in wanted else None, named["w"], named["w_scale"], named["w_extra"]
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, *parts = ctx.saved_tensors
    w = OPERATORS["linear"].kinds["w"].join(*parts, *ctx.form)
    results = gradients(grad, x, w, ctx.dtypes, OPERATORS["linear_transposed"].call)
    return (*results, *[None] * len(ctx.needs_input_grad))[: len(ctx.needs_input_grad)]


torch.library.register_autograd("terrazzo::linear", _backward, setup_context=_keep_for_backward, lib=LIBRARY)


def _into(out: Tensor | None, result: Tensor, name: str = "out") -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(f"{name} should have the result's shape and dtype")
    return out.copy_(result)


def _trace_mla(name: str, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    result = OPERATORS[name].call(*args, out_dtype=None if out is None else out.dtype, **kwargs)
    return (_into(out, result[0]), result[1]) if isinstance(result, tuple) else _into(out, result)


def _trace_logits(name: str, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    if name == "paged_indexer_logits" and out is not None and kwargs.get("max_len") is None:
        kwargs["max_len"] = out.shape[-1]
    return _into(out, OPERATORS[name].call(*args, **kwargs))


def _trace_top_k(
    name: str, logits: Tensor, *args: Any, out: Any = None, values: Any = None, **kwargs: Any
) -> Any:
    if values is None:
        return _into(out, OPERATORS[name].call(logits.detach(), *args, **kwargs))
    columns, chosen = OPERATORS[name].call(logits, *args, return_values=True, **kwargs)
    _into(values, chosen, "values")
    return _into(out, columns)


def _trace_quantize(name: str, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = OPERATORS[name].call(weight.detach(), *args, **kwargs)
    result._hides_gradient = wants_gradient(weight)
    return result


_TRACE: dict[str, Callable[..., Any]] = {
    "sparse_mla": _trace_mla,
    "paged_mla": _trace_mla,
    "indexer_logits": _trace_logits,
    "paged_indexer_logits": _trace_logits,
    "top_k_indices": _trace_top_k,
    "quantize": _trace_quantize,
}


def traced(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The function of `tz.ops` of this name, through its PyTorch operator."""
    return _TRACE[name](name, *args, **kwargs) if name in _TRACE else OPERATORS[name].call(*args, **kwargs)


def _keep_compiler_out(function: Callable[..., Any]) -> None:
    """Where a caller is left uncompiled, `torch.compile` would try its callees: all of our runtime.

    `torch.compiler.disable` would slow every call. Without these private names, such calls are only slower.
    """
    with suppress(ImportError):
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _substitute(name: str) -> None:
    @torch.compiler.substitute_in_graph(getattr(ops, name))
    def _(*args: Any, **kwargs: Any) -> Any:
        return traced(name, *args, **kwargs)

    _keep_compiler_out(getattr(ops, name))


for _name in OPERATORS.keys() & ops.__all__:
    _substitute(_name)
