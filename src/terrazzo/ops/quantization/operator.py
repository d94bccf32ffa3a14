"""`tz.quantize`."""

from typing import Any

from terrazzo.formats import Scheme, get_scheme
from terrazzo.ops.arguments import check_float, matrices_shape
from terrazzo.ops.quantization.kernels import convert_blocks
from terrazzo.ops.quantized_tensor import QuantizedTensor
from terrazzo.runtime.tensors import adopt, like


def quantize(weight: Any, scheme: str | Scheme) -> QuantizedTensor:
    """Quantises a float32, bfloat16 or float16 tensor, in blocks of its last two axes.

    A block's scale is its largest magnitude over the format's, or 1 if it is all zeros. Each code is the
    nearest to `value / scale`, computed in float32. A block that is not finite becomes NaN throughout.
    """
    scheme = get_scheme(scheme)
    tensor, library = adopt(weight, "weight")
    reading = library.read(tensor, "weight")
    check_float(reading[0].dtype, "the dtype of weight")
    shape, place = matrices_shape(reading, "weight"), reading[0].place
    codes = library.empty(shape, scheme.element, place)
    scales = library.empty(scheme.scale_shape(shape), scheme.scale, place)
    convert_blocks(tensor, codes, scales, scheme, True)
    return QuantizedTensor(like(weight, codes), like(weight, scales), scheme)
