"""What differs between two passes through a decoder. It lies in tensors, so that one graph serves many."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from terrazzo.ops import gather_scale

Indices = np.ndarray[Any, np.dtype[np.int64]]


class Step:
    """B sequences each gain T tokens. Activations are [B * T, width].

    It is written through NumPy, which is quicker than torch and takes no notice of inference mode.
    """

    def __init__(self, sequences: int, tokens: int, factors: Iterable[float]) -> None:
        self.shape, count = (sequences, tokens), sequences * tokens
        self.tokens = torch.zeros(count, dtype=torch.int64)
        # Cosines and sines, [P, pairs], and each token's row of them.
        self.angles: Any = None
        # The places that the cache has filled, without and with the new tokens; and how many are masked.
        self.past, self.lengths, self.padding = (
            torch.zeros(size, dtype=torch.int64) for size in (1, sequences, sequences)
        )
        self._arrays = [each.numpy() for each in (self.tokens, self.past, self.lengths, self.padding)]
        # These are made beforehand, since torch may compute nothing while a graph records.
        self.rows = torch.arange(count)
        self.factors = {each: torch.full((count,), each, dtype=torch.float32) for each in factors}
        self.latent: Any = None

    def write(self, tokens: Indices, past: int, padding: Indices | int) -> None:
        values = tokens.ravel(), past, past + self.shape[1], padding
        for array, value in zip(self._arrays, values, strict=True):
            array[:] = value

    def heads(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return x.view(*self.shape, -1, width)

    def last(self, x: torch.Tensor, count: int) -> torch.Tensor:
        """The rows of each sequence's last tokens."""
        return x.view(*self.shape, -1)[:, -count:].flatten(0, 1).contiguous()

    def scaled(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        result: torch.Tensor = x if factor == 1 else gather_scale(x, self.rows, self.factors[factor])
        return result
