"""Terrazzo in PyTorch: `nn.Module` forms, `torch.ops.terrazzo`, and `tz.ops` under `torch.compile`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'this needs torch: run pip install ".[models]" in the Terrazzo checkout', name="torch"
    )

from terrazzo.integrations.torch.modules import Experts, QuantizedLinear, RMSNorm

__all__ = ["Experts", "QuantizedLinear", "RMSNorm"]
