"""Registers every `tz.operator` with PyTorch, and holds what is special to those of `torch.ops.terrazzo`.

There, an op that has results writes to no argument. So where `tz.ops` takes `out`, the op returns a new
tensor, and the traced call copies it.
"""

from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.diagnostics import warn_once
from terrazzo.host.operands import Operand, refuse_gradient, wants_gradient
from terrazzo.host.operator import Operator, declarations, listeners
from terrazzo.integrations.torch.library import KINDS, CustomOp, Kind, library, optional_tensors, trace_as
from terrazzo.ops.attn.mla.kv_cache import VALUE_WIDTH
from terrazzo.ops.attn.mla.operator import Rows
from terrazzo.ops.checks import DTypeLike
from terrazzo.ops.gemm.autograd import gradients
from terrazzo.ops.gemm.operator import linear_transposed

Function = Callable[..., Any]


def _split_rows(value: Any) -> tuple[Any, ...]:
    return (*value, None)[:3] if isinstance(value, tuple) else (value, None, None)


def _join_rows(codes: Tensor, rope: Tensor | None, scales: Tensor | None) -> Any:
    return codes if rope is None and scales is None else ops.PackedRows(codes, rope, scales)


def _split_keys(value: Any) -> tuple[Any, ...]:
    return (None,) * 5 if value is None else (*_split_rows(value[0]), *value[1:])


def _join_keys(codes: Any, rope: Any, scales: Any, indices: Any, indptr: Any) -> Any:
    if all(each is None for each in (codes, rope, scales, indices, indptr)):
        return None
    return _join_rows(codes, rope, scales), indices, indptr


KINDS[Rows] = Kind("Tensor", _split_rows, _join_rows, optional_tensors("rope", "scales"))
KINDS[tuple[Rows, Operand, Operand | None]] = Kind(
    "Tensor", _split_keys, _join_keys, optional_tensors("rope", "scales", "indices", "indptr")
)


def _run_linear(function: Function, **arguments: Any) -> Any:
    """Autograd has already seen the op, and should not see the function too."""
    if not wants_gradient(arguments["x"], arguments["w"], arguments["bias"]):
        return function(**arguments)
    with torch.no_grad():
        return function(**arguments)


def _run_mla(function: Function, q: Any, out_dtype: Any, **others: Any) -> Any:
    codes = q if isinstance(q, Tensor) else q.codes
    shape = *codes.shape[:2], max(others["value_width"] or VALUE_WIDTH, 0)
    out = None if out_dtype is None else codes.new_empty(shape, dtype=out_dtype)
    return function(q=q, out=out, **others)


def _run_top_k(function: Function, logits: Tensor, k: int, return_values: bool, **others: Any) -> Any:
    values = logits.new_empty((*logits.shape[:1], max(k, 0)), dtype=torch.float32) if return_values else None
    columns = function(logits=logits, k=k, values=values, **others)
    return (columns, values) if return_values else columns


_OUT_DTYPE = Parameter("out_dtype", Parameter.KEYWORD_ONLY, default=None, annotation=DTypeLike | None)
_RETURN_VALUES = Parameter("return_values", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
# The arguments of CustomOp, for the ops that are not just their declarations.
_SPECIAL: dict[str, dict[str, Any]] = {
    "linear": {"adapter": _run_linear, "has_gradient": True},
    "moe": {"appended": ("precision", "hidden_scale")},
    "sparse_mla": {"replaced": {"out": _OUT_DTYPE}, "adapter": _run_mla, "appended": ("value_width",)},
    "paged_mla": {
        "replaced": {"out": _OUT_DTYPE},
        "adapter": _run_mla,
        "appended": ("value_width", "global_indptr", "ranks", "rank"),
    },
    "indexer_logits": {"replaced": {"out": None}},
    "paged_indexer_logits": {"replaced": {"out": None}},
    "top_k_indices": {
        "replaced": {"out": None, "values": _RETURN_VALUES, "return": (Any,)},
        "adapter": _run_top_k,
    },
}
OPERATORS = {
    each.__name__: CustomOp(declarations[each], **_SPECIAL.get(each.__name__, {}))
    for each in (linear_transposed, *(getattr(ops, name) for name in ops.__all__ if name.islower()))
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


torch.library.register_autograd(
    "terrazzo::linear", _backward, setup_context=_keep_for_backward, lib=library("terrazzo")
)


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
        return _into(out, OPERATORS[name].call(logits, *args, **kwargs))
    refuse_gradient(logits, "logits")
    columns, chosen = OPERATORS[name].call(logits, *args, return_values=True, **kwargs)
    _into(values, chosen, "values")
    return _into(out, columns)


def _trace_quantize(name: str, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = OPERATORS[name].call(weight, *args, **kwargs)
    result._hides_gradient = wants_gradient(weight)
    return result


_TRACE: dict[str, Function] = {
    "sparse_mla": _trace_mla,
    "paged_mla": _trace_mla,
    "indexer_logits": _trace_logits,
    "paged_indexer_logits": _trace_logits,
    "top_k_indices": _trace_top_k,
    "quantize": _trace_quantize,
}


def traced(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function of `tz.ops` that has this name, through its PyTorch op."""
    return _TRACE[name](name, *args, **kwargs) if name in _TRACE else OPERATORS[name].call(*args, **kwargs)


def _register(declaration: Operator) -> None:
    """Make an op of a user's operator. Terrazzo's own internal ones have none."""
    if not declaration.is_builtin:
        try:
            trace_as(declaration, CustomOp(declaration).call)
        except (TypeError, NameError) as error:
            warn_once("torch.compile cannot trace the operator %s: %s", declaration.name, error)


for _name, _op in OPERATORS.items():
    trace_as(_op.declaration, partial(traced, _name))
for _declaration in [*declarations.values()]:
    _register(_declaration)
listeners.append(_register)
