"""The block-scaled FP8 `linear`, as a TensorFlow op."""

from typing import Any, NamedTuple

import numpy as np

from terrazzo.host import dlpack
from terrazzo.host.tensors import numpy_dtype
from terrazzo.integrations.tensorflow.kernels.products import SCHEME
from terrazzo.integrations.tensorflow.plugin import DEVICE, loaded_ops, tensorflow
from terrazzo.ops import QuantizedTensor


class Weight(NamedTuple):
    """An fp8-block128 matrix, as TensorFlow tensors or variables."""

    codes: Any  # [N, K], the bytes of float8_e4m3fn as uint8
    scale: Any  # [ceil(N / 128), ceil(K / 128)], float32


def _as_numpy(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return tensor
    memory = dlpack.borrow(tensor, "w", None)
    return dlpack.as_unsigned(memory).view(numpy_dtype(memory.dtype))


def upload(w: QuantizedTensor) -> Weight:
    """Copies an fp8-block128 matrix to the device."""
    loaded_ops()
    if not isinstance(w, QuantizedTensor):
        raise TypeError(f'w is a {type(w).__name__}; it should be the result of tz.quantize(w, "{SCHEME}")')
    if w.scheme != SCHEME or len(w.shape) != 2:
        raise ValueError(f"w is {w.scheme}, of shape {w.shape}; it should be an {SCHEME} matrix")
    codes, scale = (_as_numpy(part) for part in (w.data, w.scale))
    if codes.dtype.name != SCHEME.storage.name:
        raise TypeError(f"the codes of w are {codes.dtype}; they should be {SCHEME.storage}")
    tf = tensorflow()
    with tf.device(DEVICE):
        return Weight(tf.identity(codes.view(np.uint8)), tf.identity(scale.astype(np.float32)))


def _tensor(name: str, value: Any, *dtypes: Any) -> Any:
    """TensorFlow's own conversion would cast an array by value, and so turn FP8 codes into other codes."""
    tf = tensorflow()
    if not isinstance(value, tf.Tensor):
        value = tf.convert_to_tensor(value, dtype_hint=None if hasattr(value, "dtype") else dtypes[0])
    if value.dtype not in dtypes:
        allowed = " or ".join(dtype.name for dtype in dtypes)
        raise TypeError(f"{name} is {value.dtype.name}; it should be {allowed}")
    return value


def linear(x: Any, w: Weight, bias: Any = None) -> Any:
    """`x @ w.T + bias`, for float32 or bfloat16 x of shape [..., K], and a bias of x's dtype and shape [N].

    It runs on the device, and the result has x's dtype. x and the bias have gradients; w has none.
    """
    if not isinstance(w, Weight):
        raise TypeError(f"w is a {type(w).__name__}; it should be a Weight, such as upload() returns")
    ops, tf = loaded_ops(), tensorflow()
    x = _tensor("x", x, tf.float32, tf.bfloat16)
    codes, scale = _tensor("w.codes", w.codes, tf.uint8), _tensor("w.scale", w.scale, tf.float32)
    y = ops.terrazzo_linear(x, codes, scale, [] if bias is None else [_tensor("bias", bias, x.dtype)])
    if tf.is_symbolic_tensor(y) and codes.shape.rank == 2:
        y.set_shape(x.shape[:-1].concatenate(codes.shape[:1]))
    return y
