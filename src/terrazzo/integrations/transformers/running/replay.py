"""A decode step as one graph, which serves every cache that lies in the same memory."""

import numpy as np
import torch

import terrazzo as tz
from terrazzo.integrations.transformers.running.decoder import Decoder
from terrazzo.integrations.transformers.running.step import Indices
from terrazzo.integrations.transformers.running.watch import is_steady

# RoPE's angles are computed for this many steps at a time.
_STEPS_AHEAD = 128


class Replay:
    def __init__(self, decoder: Decoder, cache: torch.Tensor) -> None:
        self._decoder, self._cache, sequences = decoder, cache, cache.shape[1]
        self._step = decoder.new_step(sequences, 1)
        self._ahead = _STEPS_AHEAD if is_steady(decoder.rotary) else 1
        self._tables = np.zeros((2, sequences * self._ahead, len(decoder.rotary.inv_freq)), np.float32)
        self._first_rows = np.arange(sequences) * self._ahead
        self._rows = self._first_rows.copy()
        self._step.angles = *torch.from_numpy(self._tables), torch.from_numpy(self._rows)
        self._first_positions: Indices | None = None
        self._frequencies = decoder.rotary.inv_freq.clone()
        self._graph: tz.Graph | None = None

    def _turn_to(self, positions: Indices) -> None:
        frequencies = self._decoder.rotary.inv_freq
        if self._first_positions is not None and self._ahead > 1 and frequencies.equal(self._frequencies):
            steps = positions - self._first_positions
            if all(0 <= each < self._ahead for each in steps.tolist()):
                np.add(self._first_rows, steps, out=self._rows)
                return
        tables = self._decoder.angles(torch.from_numpy(positions[:, None] + np.arange(self._ahead)))
        self._first_positions = None  # so that an interrupt leaves the tables invalid, and not mislabelled
        self._tables[:], self._rows[:] = [each.numpy() for each in tables], self._first_rows
        self._frequencies = frequencies.clone()
        self._first_positions = positions.copy()

    def __call__(
        self, tokens: Indices, positions: Indices, past: int, padding: Indices | int
    ) -> torch.Tensor:
        """The unscaled logits."""
        decoder, step = self._decoder, self._step
        step.write(tokens, past, padding)
        decoder.attention.prepare(step, self._cache.shape[-2])
        self._turn_to(positions[:, 0])
        if self._graph is None:
            graph = tz.Graph()
            with graph.record():
                self._logits = decoder.unscaled_logits(decoder.hidden_states(step, self._cache))
            self._graph = graph
        else:
            self._graph.replay()
        return self._logits.clone()
