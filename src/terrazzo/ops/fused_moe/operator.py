"""`tz.ops.moe`. It checks its arguments and allocates the result; the program does the rest."""

from functools import cache
from math import inf
from typing import Any, NamedTuple

from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import bfloat16, float32
from terrazzo.host.context import call_in_context
from terrazzo.host.tensors import adopt, as_dtype, glances, like
from terrazzo.ops.arguments import FLOATS, Operand, check_float
from terrazzo.ops.fused_moe.activations import ACTIVATIONS, Activation
from terrazzo.ops.fused_moe.arguments import (
    MAX_EXPERTS,
    one_of,
    read_choices,
    read_live_tokens,
    read_mask,
    whole_number,
)
from terrazzo.ops.fused_moe.operands import Variant
from terrazzo.ops.fused_moe.program import moe_program
from terrazzo.ops.inputs import Input, finite_number, flag, refuse_gradient
from terrazzo.ops.packing import check_target
from terrazzo.ops.quantized_tensor import QuantizedTensor, read_operand
from terrazzo.ops.slow_paths import warn_of_slow_weights
from terrazzo.runtime.devices import chosen_target, current_target
from terrazzo.runtime.jit.compile_key import Constant
from terrazzo.runtime.jit.specialization import Specialization

_SOFTCAPS = 4.0, 25.0
_ALIGNMENT = 128

# Calls that were checked, by all that matters in them but the addresses: how to allocate, and how to run.
_checked: dict[object, tuple[Any, Any, Any]] = {}
_MAX_CHECKED = 4096


class _Options(NamedTuple):
    activation: str
    limit: float | None
    softcaps: tuple[float, float] | None
    quantize_activations: str | Scheme | None
    weigh_first: bool
    out_dtype: Any


def moe(
    x: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    topk_ids: Any,
    *,
    expert_mask: Any = None,
    live_tokens: Any = None,
    bias1: Any = None,
    bias2: Any = None,
    activation: str = "silu",
    limit: float | None = None,
    softcaps: tuple[float, float] | None = None,
    quantize_activations: str | Scheme | None = None,
    weigh_first: bool = False,
    out_dtype: Any = None,
) -> Any:
    """Each token of x [T, D] goes through the experts in its row of `topk_ids`, and their results are summed.

    w1 is [E, 2I, D] with the gate's rows first, or [E, I, D] without a gate; w2 is [E, D, I]. Each of x, w1
    and w2 is a float tensor or a QuantizedTensor. Negative ids, experts that `expert_mask` leaves out, and
    tokens from `live_tokens` on add nothing. The result is a new [T, D] tensor of x's kind, by default in
    x's dtype, or bfloat16 if x is quantised. There is no gradient.
    """
    tensors = x, w1, w2, topk_weights, topk_ids, expert_mask, live_tokens, bias1, bias2
    options = activation, limit, softcaps, quantize_activations, weigh_first, out_dtype
    # This runs for each layer of each token, so a call like an earlier one skips the checks.
    try:
        key: Any = (options, chosen_target.get())
        addresses: tuple[int, ...] = ()
        for each in tensors:
            form, at = (None, ()) if each is None else glances[type(each)](each)
            key += (form,)
            addresses += at
        known = _checked.get(key)
    except (KeyError, TypeError, RuntimeError):  # of a new kind, or wrong: the checks will say
        key = known = None
    if known is None:
        return _check_and_run(tensors, _Options(*options), key)
    allocate, address_of, program = known
    out = allocate()
    call_in_context(program, (*addresses, address_of(out)), (tensors, out))
    return out


def _check_and_run(tensors: tuple[Any, ...], options: _Options, key: object) -> Any:
    x, w1, w2, topk_weights, topk_ids, expert_mask, live_tokens, bias1, bias2 = tensors
    for name, tensor in {"x": x, "w1": w1, "w2": w2, "bias1": bias1, "bias2": bias2}.items():
        refuse_gradient(tensor, name, is_activation=name == "x")
    inputs, first, second = operands = _read_operands(x, w1, w2)
    (tokens, depth), (experts, rows, _), width = inputs.shape, first.shape, second.shape[2]
    weights, ids = read_choices(topk_weights, topk_ids, tokens)
    others = {
        "topk_weights": weights.tensor,
        "topk_ids": ids.tensor,
        "expert_mask": read_mask(expert_mask),
        "live_tokens": read_live_tokens(live_tokens),
        "bias1": None if bias1 is None else Input(bias1, "bias1").with_shape(experts, rows).tensor,
        "bias2": None if bias2 is None else Input(bias2, "bias2").with_shape(experts, depth).tensor,
    }
    scheme = _read_scheme(options.quantize_activations, (depth, width))
    is_gated = rows != width
    variant = Variant(
        _read_activation(options, is_gated),
        flag(options.weigh_first, "weigh_first"),
        not is_gated or width % _ALIGNMENT == 0 or current_target(first.form.data.place).wave_size == 1,
    )
    dtype = inputs.form.data.dtype if inputs.form.scheme is None else bfloat16
    if options.out_dtype is not None:
        dtype = check_float(as_dtype(options.out_dtype, "out_dtype", FLOATS), "out_dtype")
    allocate = inputs.library.allocator((tokens, depth), dtype, inputs.form.data.place)
    out = allocate()

    kinds = [kind for each in operands for kind in (each.form.data, each.form.scale, each.form.extra)]
    slots = (*inputs.slots, *first.slots, *second.slots)
    for name, tensor in (*others.items(), ("out", out)):
        kind, words = (None, ()) if tensor is None else adopt(tensor, name)[1].read(tensor, name)
        kinds, slots = [*kinds, kind], slots + words
    formats = tuple((each.form.scheme, each.form.packing) for each in operands)
    program = _compiled(tuple(kinds), formats, scheme, variant, chosen_target.get())
    program.run(*slots, width, tensors=([each.tensors for each in operands], [*others.values()], out))

    result = like(inputs.origin, out)
    if key is not None and result is out and not inputs.is_copy and not getattr(x, "_hides_gradient", False):
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        _checked[key] = allocate, inputs.library.address, program.with_other_addresses((*slots, width))
    return result


def _read_operands(x: Any, w1: Any, w2: Any) -> tuple[Operand, Operand, Operand]:
    if not isinstance(x, QuantizedTensor):
        Input(x, "x")
    inputs, first, second = read_operand(x, "x", as_rows=True), read_operand(w1, "w1"), read_operand(w2, "w2")
    for name, each in ("w1", first), ("w2", second):
        if each.form.scheme is None:
            check_float(
                each.form.data.dtype, f"the dtype of {name}", f", or {name} should be a QuantizedTensor"
            )
        if each.form.packing is not None:
            check_target(each.form.packing, each.form.data.place)
    if len(inputs.shape) != 2:
        raise ValueError(f"x has shape {inputs.shape}; it should be [T, D]")
    if inputs.form.scheme is not None:
        _check_by_token(inputs.form.scheme, "the scheme of x")
        if inputs.form.extra is not None and inputs.form.scheme.extra == "offset":
            raise ValueError("x has offsets; it should be quantised without them")
        if inputs.form.extra is not None and x.tensor_scale.shape[0] > 1:
            raise ValueError("x has a tensor scale for each row; it should have one for all")
    depth = inputs.shape[1]
    if len(second.shape) != 3 or second.shape[1] != depth or second.shape[2] == 0:
        raise ValueError(f"w2 has shape {second.shape}; it should be [E, {depth}, I], where I is not 0")
    experts, _, width = second.shape
    whole_number(experts, "the number of experts in w2", 1, MAX_EXPERTS)
    if first.shape not in ((experts, 2 * width, depth), (experts, width, depth)):
        raise ValueError(
            f"w1 has shape {first.shape}; beside w2 of shape {second.shape} it should be "
            f"{(experts, 2 * width, depth)}, or {(experts, width, depth)} without a gate"
        )
    warn_of_slow_weights(first, "w1")
    warn_of_slow_weights(second, "w2")
    return inputs, first, second


def _check_by_token(scheme: Scheme, name: str) -> None:
    if scheme.block[0] != 1 and scheme.block != (None, None):
        raise ValueError(f"{name} is {scheme}; its blocks should lie within a token, or cover all the tokens")


def _read_scheme(given: str | Scheme | None, sizes: tuple[int, int]) -> Scheme | None:
    if given is None:
        return None
    scheme = get_scheme(given)
    _check_by_token(scheme, "quantize_activations")
    if scheme.extra == "tensor_scale":
        raise ValueError(f"quantize_activations is {scheme}; it should have no second level of scales")
    if any(size % scheme.codes_per_byte for size in sizes):
        raise ValueError(f"D and I are {sizes}; for activations in {scheme} they should be even")
    return scheme


def _positive(value: Any, name: str, most: float = float32.max) -> float:
    if finite_number(value, name, most=most) < 2.0**-126:
        raise ValueError(f"{name} is {value}; it should be positive, in float32")
    return float(value)


def _read_activation(options: _Options, is_gated: bool) -> Activation:
    factors, softcaps = one_of(options.activation, "activation", ACTIVATIONS), options.softcaps
    if options.activation == "situv2":
        softcaps = _SOFTCAPS if softcaps is None else softcaps
        if not isinstance(softcaps, tuple | list) or len(softcaps) != 2:
            raise TypeError(f"softcaps is {softcaps!r:.80}; it should be a pair of numbers")
        softcaps = _positive(softcaps[0], "softcaps[0]"), _positive(softcaps[1], "softcaps[1]")
    elif softcaps is not None:
        raise ValueError(f"softcaps is {softcaps!r:.80}; it should be None unless activation is 'situv2'")
    limit = None if options.limit is None else _positive(options.limit, "limit", inf)
    return Activation(factors, is_gated, limit, softcaps)


@cache
def _compiled(
    tensors: tuple[Any, ...], formats: Any, scheme: Scheme | None, variant: Variant, target: object
) -> Specialization:
    """`tensors` has a signature or None for each of the program's. `target` is here only to key the cache."""
    names = [each.name for each in moe_program.parameters]
    kinds = [*(each or Constant(None) for each in tensors), int, *map(Constant, (formats, scheme, variant))]
    return moe_program.specialize(**dict(zip(names, kinds, strict=True)))
