"""Between the NumPy arrays of checkpoints and PyTorch's tensors, without copies."""

from typing import Any

import numpy as np
import torch

from terrazzo.checkpoints.tensors import Array
from terrazzo.ops import QuantizedTensor


def to_torch(array: Array) -> torch.Tensor:
    # torch does not know ml_dtypes' types, but gives its own the same names.
    bits = torch.from_numpy(array.view(np.dtype(f"i{array.itemsize}")))
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return bits.view(dtype)


def to_numpy(tensor: torch.Tensor) -> Array:
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(np.dtype(str(tensor.dtype).removeprefix("torch.")))


def weight_to_torch(content: Array | QuantizedTensor) -> Any:
    if not isinstance(content, QuantizedTensor):
        return to_torch(content)
    extras = {"offset": content.offset, "tensor_scale": content.tensor_scale}
    named = {name: to_torch(extra) for name, extra in extras.items() if extra is not None}
    return QuantizedTensor(to_torch(content.data), to_torch(content.scale), content.scheme, **named)
