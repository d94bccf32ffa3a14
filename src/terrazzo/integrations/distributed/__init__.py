"""Tensor-parallel and expert-parallel models, over the processes of `torch.distributed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from terrazzo.diagnostics import needing_extra

with needing_extra("models"):
    from terrazzo.integrations.distributed.engine import Engine
    from terrazzo.integrations.distributed.ranks import RankError

__all__ = ["Engine", "ParallelExperts", "RankError", "load_model"]

# These import torch's compiler and transformers, which take seconds, and which the engine does not need.
_HOMES = {"ParallelExperts": "expert_parallel", "load_model": "load"}

if TYPE_CHECKING:
    from terrazzo.integrations.distributed.expert_parallel import ParallelExperts
    from terrazzo.integrations.distributed.load import load_model
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needing_extra("models"):
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
