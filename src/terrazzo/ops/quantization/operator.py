"""`tz.quantize`."""

from typing import Any, Unpack

from terrazzo.formats import Scheme, get_scheme
from terrazzo.ops.inputs import Input, wants_gradient
from terrazzo.ops.quantization.kernels import quantize_program
from terrazzo.ops.quantization.results import Options, Result
from terrazzo.ops.quantized_tensor import QuantizedTensor


def quantize(weight: Any, scheme: str | Scheme, **options: Unpack[Options]) -> QuantizedTensor:
    """Quantises a float32, bfloat16 or float16 tensor, in blocks of its last two axes.

    A block's scale is its largest magnitude, amax, over the format's, or 1 if amax is 0. Each code is the
    nearest to `value / scale`, computed in float32. A block that is not finite becomes NaN throughout.

    Options:
        scale: the scales to use, instead of computing any.
        min_amax, max_amax: bounds on amax. `max_amax` may also be a float32 tensor of one element.
        scale_rounding: "up", "floor", "even" or "ceil", the rule that makes each scale a power of two.
        code_rounding: "nearest", or for integer codes "toward-zero".
        code_dtype: float8_e4m3fnuz, in place of float8_e4m3fn.
    """
    scheme, values = get_scheme(scheme), Input(weight, "weight")
    result = Result(values, values.shape, None, scheme, options)
    quantize_program(values.tensor, *result.for_matrices())
    quantized: QuantizedTensor = result.finished()
    return quantized._hiding_gradient() if wants_gradient(weight) else quantized
