"""What every architecture is to the engine and to transformers' adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from terrazzo.models.batch import Batch, Need
from terrazzo.models.config import Config
from terrazzo.models.rope import context_length
from terrazzo.models.weights import Tensor, Weights


class Model(ABC):
    """A causal language model, built from a config and weights.

    Attributes:
        defaults: The values of keys that a config may leave out, which are transformers'.
        renames: Regular expressions and their replacements, which in turn map the names in a published
            checkpoint to those that the model asks for.
        unused: Regular expressions for the renamed tensors that a checkpoint may hold to no purpose.
        layer_needs: For each layer, its caches and RoPEs.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    renames: ClassVar[Mapping[str, str]] = {}
    unused: ClassVar[Sequence[str]] = ()
    layer_needs: Sequence[Sequence[Need]]

    def __init__(self, config: Config, weights: Weights) -> None:
        self.vocab_size = config.size("vocab_size")
        self.max_length = context_length(config)

    @property
    def needs(self) -> list[Need]:
        return list(dict.fromkeys(need for layer in self.layer_needs for need in layer))

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Extend the caches by the batch's tokens, and return float32 logits for `batch.outputs`."""
