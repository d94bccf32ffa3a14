"""Random operands for the operators' cases, their exact values, and the comparison of results."""

from typing import Any

import numpy as np

from terrazzo.bundle.compiling.arguments import parse_dtype
from terrazzo.formats import SCHEMES, get_scheme
from terrazzo.host.tensors import as_dtype, numpy_dtype
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference

_TOLERANCES = {"torch.float32": 1e-5, "torch.bfloat16": 4e-3, "torch.float16": 1e-3}


def _torch() -> Any:
    """PyTorch, imported on use, since a recipe can be read without it."""
    import torch

    return torch


def dtype_of(name: str) -> Any:
    return getattr(_torch(), parse_dtype(name, "the dtype").name)


def stored(tensor: Any) -> Any:
    """A tensor as a NumPy array of the same dtype."""
    dtype = numpy_dtype(as_dtype(tensor.dtype, "the dtype"))
    return tensor.contiguous().view(_torch().uint8).numpy().view(dtype)


def values(tensor: Any) -> Any:
    """The values of a tensor or a QuantizedTensor, in float64."""
    if hasattr(tensor, "scheme"):
        extra = None if tensor.tensor_scale is None else stored(tensor.tensor_scale)
        return reference.dequantize(
            stored(tensor.data), stored(tensor.scale), get_scheme(tensor.scheme.name), extra
        )
    return None if tensor is None else tensor.double().numpy()


def _from_numpy(array: Any) -> Any:
    contents = _torch().from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return contents.view(dtype_of(array.dtype.name))


def floats(kind: str, *shape: int) -> Any:
    return None if kind == "none" else _torch().randn(shape).to(dtype_of(kind))


def fractions(*shape: int) -> Any:
    return _torch().rand(shape)


def operand(bundle: Any, kind: str, *shape: int) -> tuple[Any, Any]:
    """A GEMM operand and its values. If it is quantised, its neighbouring scales differ."""
    if kind not in SCHEMES:
        return (tensor := floats(kind, *shape)), values(tensor)
    scheme = SCHEMES[kind]
    exact = (_torch().randn(shape) * 2.0 ** (_torch().arange(shape[-1]) // 128 % 3 - 3)).numpy()
    (codes, scale), outer = reference.quantize(exact, scheme), reference.tensor_scale(exact, scheme)
    extra = {} if outer is None else {"tensor_scale": _from_numpy(outer)}
    tensor = bundle.QuantizedTensor(_from_numpy(codes), _from_numpy(scale), kind, **extra)
    return tensor, reference.dequantize(codes, scale, scheme, outer)


def indices(kind: str, *numbers: Any) -> Any:
    return _torch().tensor(numbers, dtype=dtype_of(kind))


def check(result: Any, expected: Any, tolerance: float | None = None) -> None:
    """Check the worst row's relative error. A quantised result may be off by half a step of its codes."""
    if hasattr(result, "scheme"):
        tolerance = 0.2 if result.scheme.codes_per_byte > 1 else 0.05
    tolerance = tolerance or _TOLERANCES[str(result.dtype)]
    if tuple(result.shape) != expected.shape:
        raise AssertionError(f"the result has shape {tuple(result.shape)}, not {expected.shape}")
    if not (error := relative_row_error(values(result), expected, 1e-30)) <= tolerance:
        raise AssertionError(f"a row of the result has a relative error of {error:.2g}, above {tolerance:g}")


def check_equal(result: Any, expected: Any) -> None:
    np.testing.assert_array_equal(result.numpy(), expected)
