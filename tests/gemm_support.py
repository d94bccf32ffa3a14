"""Operands that expose mistakes, and the float64 references that judge the operators."""

import ml_dtypes
import numpy as np

import terrazzo as tz
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ops.gemm.reference import worst_row_error
from terrazzo.ops.quantization.reference import dequantize

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
BLOCK_HEIGHTS = {"fp8-block128": 128, "fp8-group128": 1}
NAN_CODES = (0x7F, 0xFF)


def random_quantized(rng, shape, scheme="fp8-block128", has_extra=True):
    """Every finite code is as likely as any other, and neighbouring scales differ by up to 2**12."""
    scheme, extra = tz.formats.get_scheme(scheme), {}
    finite = [code for code in range(256) if code not in NAN_CODES or scheme.storage.is_integer]
    codes = rng.choice(finite, scheme.data_shape(shape)).astype(np.uint8)
    lowest = -9 if scheme.extra == "tensor_scale" else -14
    scale = 2.0 ** rng.uniform(lowest, lowest + 12, scheme.scale_shape(shape))
    if scheme.extra and has_extra:
        sizes = 3 * scale if scheme.extra == "offset" else 0.01
        extra[scheme.extra] = (rng.standard_normal(scheme.extra_shape(shape)) * sizes).astype(np.float32)
    scale = scale.astype(np.float32).astype(numpy_dtype(scheme.scale))
    return tz.QuantizedTensor(codes.view(numpy_dtype(scheme.storage)), scale, scheme, **extra)


def exact_values(operand):
    if not isinstance(operand, tz.QuantizedTensor):
        return np.asarray(operand).astype(np.float64)
    extra = operand.tensor_scale if operand.offset is None else operand.offset
    return dequantize(operand.data, operand.scale, operand.scheme, extra)


def worst_row(result, x, w, bias=None):
    assert result.shape == (*x.shape[:-1], w.shape[0])
    return worst_row_error(result, exact_values(x), exact_values(w), bias)


def random_operands(x_kind, w_kind, m, n, k):
    rng = np.random.default_rng(m)
    return [
        random_quantized(rng, (rows, k), kind)
        if isinstance(kind, str)
        else rng.standard_normal((rows, k)).astype(kind)
        for kind, rows in ((x_kind, m), (w_kind, n))
    ]


def block_scaled_operands(m, n, k):
    rng = np.random.default_rng(m)
    sizes = 2.0 ** rng.uniform(-3, 3, k // 128 + 1).repeat(128)[:k]
    return [
        tz.quantize(np.float32(rng.standard_normal((rows, k)) * sizes), s)
        for rows, s in ((m, "fp8-group128"), (n, "fp8-block128"))
    ]
