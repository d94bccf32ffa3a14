"""What the tests of the mixture of experts share."""

import ml_dtypes
import numpy as np

import terrazzo as tz
from terrazzo.formats import get_scheme
from terrazzo.ops.fused_moe import reference
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization.reference import dequantize, quantize

BF16 = ml_dtypes.bfloat16


def random_values(rng, shape, scheme=None, size=1.0):
    """Gaussian, in patches whose sizes differ by up to 2**4. `scheme` may be a float dtype."""
    patches = 2.0 ** rng.uniform(-3, 1, (*shape[:-2], shape[-2] // 32 + 1, shape[-1] // 32 + 1))
    sizes = patches.repeat(32, -2).repeat(32, -1)[..., : shape[-2], : shape[-1]]
    values = rng.standard_normal(shape) * sizes * size
    if not isinstance(scheme, str):
        return values.astype(scheme or np.float32)
    return tz.QuantizedTensor(*quantize(values, get_scheme(scheme)), scheme)


def random_weights(rng, experts, depth, width, scheme, halves=2):
    shapes = (experts, halves * width, depth), (experts, depth, width)
    return [random_values(rng, shape, scheme, 2 * (shape[2] + 1) ** -0.5) for shape in shapes]


def random_choices(rng, tokens, k, experts):
    """Early experts are crowded and late ones nearly idle. Some slots are -1, and some repeat an expert."""
    ids = (rng.random((tokens, k)) ** 3 * experts).astype(np.int32)
    ids[rng.random(ids.shape) < 0.1] = -1
    return rng.standard_normal((tokens, k), np.float32), ids


def _exact(operand):
    if isinstance(operand, tz.QuantizedTensor):
        return dequantize(operand.data, operand.scale, operand.scheme)
    return operand.astype(np.float64)


def expected(x, w1, w2, weights, ids, quantize_activations=None, live_tokens=None, out_dtype=None, **options):
    """Float64, rounded at the documented points."""

    def requantized(values):
        if quantize_activations is None or not values.size:
            return values
        scheme = get_scheme(quantize_activations)
        return dequantize(*quantize(values, scheme), scheme)

    live, out = len(ids) if live_tokens is None else int(live_tokens.item()), np.zeros(x.shape)
    inputs, dtype = (_exact(x)[:live], BF16) if hasattr(x, "scheme") else (requantized(x[:live]), x.dtype)
    out[:live] = reference.moe(
        inputs,
        _exact(w1),
        _exact(w2),
        weights[:live],
        ids[:live],
        round_hidden=lambda hidden: requantized(hidden.astype(dtype)),
        **options,
    )
    return out


def check(x, w1, w2, weights, ids, **options):
    """Returns the result. With float32 throughout, it is held to a GEMM's accuracy."""
    result = tz.ops.moe(x, w1, w2, weights, ids, **options)
    dtype = getattr(x, "dtype", BF16)
    assert (result.shape, result.dtype) == (x.shape, options.get("out_dtype", dtype))
    is_float32 = dtype == result.dtype == np.float32 and "quantize_activations" not in options
    error = relative_row_error(result, expected(x, w1, w2, weights, ids, **options))
    assert error <= (1e-5 if is_float32 else 4e-3), error
    return result


def check_outside_vector(vectors):
    given = vectors("fused_moe_blockscale")
    w1, w2 = (
        tz.QuantizedTensor(given[name], given[f"{name}_scale"], "fp8-block128") for name in ("w1", "w2")
    )
    arguments = given["hidden_states"], w1, w2, given["topk_weight"], given["topk_ids"]
    result = tz.ops.moe(*arguments, quantize_activations="fp8-group128", out_dtype="float32")
    # Rounding at any other point, or with reciprocals, is 7.8e-3 away or more.
    assert relative_row_error(result.numpy(), given["expected"].numpy()) < 1e-5
