"""Tensor-parallel and expert-parallel models, over the processes of `torch.distributed`."""

# isort: off
# This one says what to install, if anything is missing.
import terrazzo.integrations.transformers  # noqa: F401

# isort: on
from terrazzo.integrations.distributed.expert_parallel import ParallelExperts
from terrazzo.integrations.distributed.load import load_model
from terrazzo.integrations.distributed.ranks import RankError

__all__ = ["ParallelExperts", "RankError", "load_model"]
