"""`tz.ops.linear`. It reads its arguments and allocates the result; the program does the rest."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn
from terrazzo.host.context import call_in_context
from terrazzo.host.tensors import as_dtype, glances, like, signature_of
from terrazzo.ops.arguments import FLOATS, Form, Operand, check_float
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.gemm.tuning import tuned
from terrazzo.ops.inputs import refuse_gradient, wants_gradient
from terrazzo.ops.packing import check_target
from terrazzo.ops.quantized_tensor import QuantizedTensor, read_operand
from terrazzo.ops.slow_paths import warn_if_fast_is_ignored, warn_of_slow_weights
from terrazzo.runtime.devices import chosen_target
from terrazzo.runtime.jit.compile_key import Constant
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.runtime.tuning.choices import mode

_PRECISIONS = ("exact", "fast")
_NO_BIAS = None, ()

# Calls that were checked, by all that matters in them but the addresses: how to allocate, and how to run.
_checked: dict[object, tuple[Any, Any, Any]] = {}
_MAX_CHECKED = 4096


def linear(x: Any, w: Any, bias: Any = None, out_dtype: Any = None, precision: str = "exact") -> Any:
    """`x @ w.T + bias`, for x of shape [..., K], w of shape [N, K] and bias of shape [N].

    Each of `x` and `w` is a float32, bfloat16 or float16 tensor, or a QuantizedTensor. The result is a new
    tensor of x's kind. Its dtype is `out_dtype`; by default x's, or bfloat16 if x is quantised.
    `precision="fast"` allows 16-bit integer arithmetic where that is quicker. Under PyTorch's autograd,
    each float tensor has a gradient.
    """
    # This runs for each layer of each token, so a call like an earlier one skips the checks.
    try:
        x_key, x_at = glances[type(x)](x)
        w_key, w_at = glances[type(w)](w)
        bias_key, bias_at = _NO_BIAS if bias is None else glances[type(bias)](bias)
        key: object = x_key, w_key, bias_key, out_dtype, precision, chosen_target.get()
        known = _checked.get(key)
    except (KeyError, TypeError, RuntimeError):  # of a new kind, or wrong: the checks will say
        key = known = None
    if known is None:
        if wants_gradient(x, w, bias):
            return _with_gradient(x, w, bias, out_dtype, precision)
        return _check_and_run(x, w, bias, out_dtype, precision, key)
    allocate, address_of, program = known
    out = allocate()
    call_in_context(program, x_at + w_at + bias_at + (address_of(out),), (x, w, bias, out))
    return out


def _with_gradient(x: Any, w: Any, bias: Any, out_dtype: Any, precision: str) -> Any:
    from terrazzo.ops.gemm.autograd import Linear

    if isinstance(x, QuantizedTensor):
        refuse_gradient(x, "x", is_activation=True)
    return Linear.apply(x, w, bias, partial(linear, out_dtype=out_dtype, precision=precision))  # type: ignore[no-untyped-call]


def _check_and_run(x: Any, w: Any, bias: Any, out_dtype: Any, precision: str, key: object) -> Any:
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ValueError(f"precision is {precision!r}; it should be 'exact' or 'fast'")
    tokens = check_operand(read_operand(x, "x", as_rows=True), "x")
    weights, offsets = check_operand(read_operand(w, "w"), "w"), read_bias(bias)
    if len(weights.shape) != 2:
        raise ValueError(f"w has shape {weights.shape}; it should be a matrix, [N, K]")
    if offsets is not None and len(offsets.shape) != 1:
        raise ValueError(f"bias has shape {offsets.shape}; it should have one axis, [N]")
    dtype = result_dtype(x, tokens, out_dtype)
    warn_of_slow_weights(weights, "w", takes_columns=True)
    if precision == "fast":
        warn_if_fast_is_ignored(weights.form)

    fast = precision == "fast" and weights.form.data.dtype is float8_e4m3fn
    forms = tokens.form, weights.form, offsets and offsets.form, dtype, fast, chosen_target.get()
    program = _compiled(*forms)
    rows, place = weights.shape[0], tokens.form.data.place
    allocate = tokens.library.allocator((*tokens.shape[:-1], rows), dtype, place)
    address_of = tokens.library.address
    out = allocate()
    (x_slots, x_extra), (w_slots, w_extra) = _without_extra(tokens), _without_extra(weights)
    slots = (*x_slots, *w_slots, *weights.shape, *(offsets.slots if offsets else ()))
    slots += (address_of(out), tokens.slots[1], rows, rows, 1, *x_extra, *w_extra)
    tensors = tokens.tensors, weights.tensors, offsets and offsets.tensors, out
    program.run(*slots, tensors=tensors)
    if mode() == "operators":
        shipped, program = program, tuned(partial(_compiled, *forms), slots, out, tokens, weights)
        if program is not shipped:
            program.run(*slots, tensors=tensors)

    result = like(tokens.origin, out)
    if key is not None and result is out and not tokens.is_copy and not getattr(x, "_hides_gradient", False):
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        repeat = program.with_other_addresses(slots, _extras_last(tokens, weights, 2 if offsets else 1))
        _checked[key] = allocate, address_of, repeat
    return result


def _without_extra(operand: Operand) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its slots, and apart from them those of its extra tensor, which the program takes last."""
    extra = operand.memory[2][1][1] if operand.form.extra else ()
    return operand.slots[: len(operand.slots) - len(extra)], extra


def _extras_last(x: Operand, w: Operand, others: int) -> list[int]:
    """For each address of a call, which of the program's tensors it is of."""
    is_extra = [part == 2 for count in (len(x.memory), len(w.memory), others) for part in range(count)]
    taken = sorted(range(len(is_extra)), key=is_extra.__getitem__)
    return [taken.index(number) for number in range(len(taken))]


def check_operand(operand: Operand, name: str) -> Operand:
    """All that compiling depends on. The program checks the sizes."""
    form = operand.form
    if form.scheme is None:
        is_codes = form.data.dtype.bits == 8 and name != "bias"
        check_float(
            form.data.dtype, f"the dtype of {name}", f", or {name} should be a QuantizedTensor" * is_codes
        )
    if form.packing is not None:
        check_target(form.packing, form.data.place)
    return operand


def read_bias(bias: Any) -> Operand | None:
    if isinstance(bias, QuantizedTensor):
        raise TypeError("bias is a QuantizedTensor; it should be a float tensor")
    return None if bias is None else check_operand(read_operand(bias, "bias"), "bias")


def result_dtype(x: Any, tokens: Operand, out_dtype: Any) -> DType:
    refuse_gradient(x, "x", is_activation=True)
    if out_dtype is not None:
        return check_float(as_dtype(out_dtype, "out_dtype", FLOATS), "out_dtype")
    return tokens.form.data.dtype if tokens.form.scheme is None else bfloat16


@cache
def _compiled(
    x: Form, w: Form, bias: Form | None, out: DType, fast: bool, target: object, configs: Any = None
) -> Specialization:
    """`target` is here only to key the cache."""
    absent = Constant(None)
    return linear_program.specialize(
        x=x.data,
        x_scale=x.scale or absent,
        w=w.data,
        w_scale=w.scale or absent,
        rows=int,
        depth=int,
        bias=bias.data if bias else absent,
        out=signature_of(out, 2, True, x.data.place),
        x_scheme=Constant(x.scheme),
        w_scheme=Constant(w.scheme),
        w_packing=Constant(w.packing),
        fast=Constant(fast),
        configs=Constant(configs),
        x_extra=x.extra or absent,
        w_extra=w.extra or absent,
    )
