"""Tensor-parallel and expert-parallel models, over the processes of `torch.distributed`."""

from typing import TYPE_CHECKING, Any

# isort: off
# This one says what to install, if torch is missing.
import terrazzo.integrations.torch  # noqa: F401

# isort: on
from terrazzo.integrations.distributed.engine import Engine
from terrazzo.integrations.distributed.expert_parallel import ParallelExperts
from terrazzo.integrations.distributed.ranks import RankError

__all__ = ["Engine", "ParallelExperts", "RankError", "load_model"]

if TYPE_CHECKING:
    from terrazzo.integrations.distributed.load import load_model
else:

    def __getattr__(name: str) -> Any:
        """Import transformers only for `load_model`: it takes seconds, and the engine has no use for it."""
        if name != "load_model":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import terrazzo.integrations.transformers  # noqa: F401
        from terrazzo.integrations.distributed.load import load_model

        return load_model
