"""`tz.ops.linear`. It reads its arguments and allocates the result; the program does the rest."""

from __future__ import annotations

import sys
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16
from terrazzo.ops.arguments import as_matrix, check_float
from terrazzo.ops.gemm.cpu import linear_program
from terrazzo.ops.packing import check_target
from terrazzo.ops.quantized_tensor import Form, QuantizedTensor, form_of
from terrazzo.runtime.specialization import Constant, Specialization, chosen_target
from terrazzo.runtime.tensors import Signature, adopt, as_dtype, libraries, like, signature_of

_PRECISIONS = ("exact", "fast")
_NO_SLOTS: tuple[int, ...] = ()
_plans: dict[tuple[Any, ...], tuple[Specialization, DType]] = {}


def linear(x: Any, w: Any, bias: Any = None, out_dtype: Any = None, precision: str = "exact") -> Any:
    """`x @ w.T + bias`, for x of shape [..., K], w of shape [N, K] and bias of shape [N].

    Each of `x` and `w` is a float32, bfloat16 or float16 tensor, or a QuantizedTensor. The result is a new
    tensor of x's kind. Its dtype is `out_dtype`; by default x's, or bfloat16 if x is quantised.
    `precision="fast"` allows 16-bit integer arithmetic where that is quicker. There is no gradient.
    """
    # This runs for each layer of each token, so the usual cases avoid calls.
    # x, w and bias keep alive whatever their slots point to.
    x_form: Any
    w_form: Any
    if isinstance(x, QuantizedTensor):
        library, model, leading = x._origin.library, x._origin.given, x.shape[:-1]
        x, x_form, x_slots = _read_quantized_tokens(x)
    else:
        model = x
        x, library = (x, libraries[type(x)]) if type(x) in libraries else adopt(x, "x")
        x_form, x_slots = reading = library.read(x, "x")
        leading = x_slots[1 : x_form.ndim]
        if x_form.ndim != 2:
            x, (x_form, x_slots) = as_matrix(x, library, reading, "x")
        if getattr(model, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                "x requires a gradient, which linear does not have; use torch.no_grad() or x.detach()"
            )

    if isinstance(w, QuantizedTensor):
        codes, scales = w._codes, w._scales
        w_form, w_shape = w._form, w._shape
        w_slots = (codes.address(), *codes.geometry, scales.address(), *scales.geometry)
    else:
        w, w_library = adopt(w, "w")
        w_form, w_slots = w_library.read(w, "w")
        w_shape = w_slots[1:3]

    bias_form, bias_slots = None, _NO_SLOTS
    if bias is not None:
        bias, bias_library = adopt(bias, "bias")
        bias_form, bias_slots = bias_library.read(bias, "bias")

    key = (x_form, w_form, bias_form, out_dtype, precision, chosen_target.get())
    try:
        plan, dtype = _plans[key]
    except (KeyError, TypeError):  # new, or too wrong to hash
        plan = None
    if plan is None:
        plan, dtype = _plans[key] = _plan(
            _form(x_form), _form(w_form), w, bias_form, bias, out_dtype, precision
        )
    rows = w_shape[0]
    out, address = library.empty((*leading, rows), dtype)
    plan.run(*x_slots, *w_slots, *w_shape, *bias_slots, address, x_slots[1], rows, rows, 1)
    return out if model is x else like(model, out)


def _read_quantized_tokens(x: QuantizedTensor) -> tuple[object, Form, tuple[int, ...]]:
    """What has to stay alive, the form, and the slots."""
    if len(x.shape) > 2 and x.scheme.block[0] > 1:
        raise ValueError(
            f"x has shape {x.shape}; in {x.scheme}, whose blocks span rows, it should be a matrix"
        )
    x = QuantizedTensor(x.data, x.scale, x.scheme) if x.is_packed else x
    (codes, (data, data_slots)), (scales, (scale, scale_slots)) = (
        as_matrix(part.tensor, part.library, part.read(), "x") for part in (x._codes, x._scales)
    )
    return (x, codes, scales), form_of(data, scale, x.scheme), data_slots + scale_slots


def _form(form: Form | Signature) -> Form:
    return form if isinstance(form, Form) else Form(form)


def _plan(
    x: Form, w: Form, given_w: Any, bias: Signature | None, given_bias: Any, out_dtype: Any, precision: str
) -> tuple[Specialization, DType]:
    """Checks all that does not depend on sizes, and compiles."""
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ValueError(f"precision is {precision!r}; it should be 'exact' or 'fast'")
    for name, form in (("x", x), ("w", w)):
        if form.scheme is None:
            hint = ", or it should be a QuantizedTensor" if form.data.dtype.bits == 8 else ""
            check_float(form.data.dtype, f"the dtype of {name}", hint)
    if w.data.ndim != 2:
        raise ValueError(f"w has shape {tuple(given_w.shape)}; it should be a matrix, [N, K]")
    if bias is not None:
        check_float(bias.dtype, "the dtype of bias")
        if bias.ndim != 1:
            raise ValueError(f"bias has shape {tuple(given_bias.shape)}; it should have one axis, [N]")
    if w.packing is not None:
        check_target(w.packing)
    default = x.data.dtype if x.scheme is None else bfloat16
    dtype = default if out_dtype is None else check_float(as_dtype(out_dtype, "out_dtype"), "out_dtype")
    absent = Constant(None)
    specialization = linear_program.specialize(
        x=x.data,
        x_scale=x.scale or absent,
        w=w.data,
        w_scale=w.scale or absent,
        rows=int,
        depth=int,
        bias=bias or absent,
        out=signature_of(dtype, 2, True),
        x_scheme=Constant(x.scheme),
        w_scheme=Constant(w.scheme),
        w_packing=Constant(w.packing),
        fast=Constant(precision == "fast" and w.scheme is not None),
    )
    return specialization, dtype
