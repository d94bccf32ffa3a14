"""Models and experts that are split over the processes of `torch.distributed`."""

# isort: off
# This one says what to install, if anything is missing.
import terrazzo.integrations.transformers  # noqa: F401

# isort: on
from terrazzo.integrations.distributed.experts import ParallelExperts
from terrazzo.integrations.distributed.load import load_model
from terrazzo.integrations.distributed.ranks import RankError

__all__ = ["ParallelExperts", "RankError", "load_model"]
