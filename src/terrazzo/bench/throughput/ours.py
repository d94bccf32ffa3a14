"""Terrazzo's side of a case: requests to the engine, with scheduling and sampling in the time."""

import time
from collections.abc import Sequence
from random import Random

from terrazzo.bench.throughput.cases import Case
from terrazzo.checkpoints.tensors import Array
from terrazzo.engine.engine import Engine
from terrazzo.engine.request import Update
from terrazzo.engine.sampling import SamplingParams
from terrazzo.models.divergence import prefill
from terrazzo.models.model import Model

# Greedy sequences can fall into step, and then share their experts. At this temperature tokens are random.
_FLAT = 1e6


class TimedEngine(Engine):
    """An engine that times cases, and shows its model and its logits."""

    @property
    def model(self) -> Model:
        return self._loop.runner.model

    def logits(self, passage: Sequence[int], rows: range) -> Array:
        """Return the logits at some positions of a passage, with caches of the dtypes that are timed."""
        groups = self._loop.runner.layout.groups
        dtypes = {cache: dtype for group in groups for cache, dtype in group.dtypes.items()}
        return prefill(self.model, [passage], rows, dtypes)

    def rate(self, case: Case, seed: int) -> float:
        """Run a case, and return its tokens a second. A prefill needs a seed that it has not had before."""
        # An untimed prompt is always the same, so that it comes from the prefix cache.
        random = Random(f"{case.name} {0 if case.steps else seed}")
        prompts = [
            random.choices(range(self.vocab_size), k=max(case.prompt, 1)) for _ in range(case.sequences)
        ]
        temperature = _FLAT if case.sequences > 1 and not case.is_uniform else 0

        start = time.perf_counter()
        for index in range(case.sequences):
            params = SamplingParams(case.steps + 1, temperature, seed=index, ignore_eos=True)
            self.submit(prompts[0 if case.is_uniform else index], params)
        while not (first := self._checked_step()):
            pass
        if not case.steps:
            return (case.prompt - first[0].cached_tokens) / (time.perf_counter() - start)
        start, tokens = time.perf_counter(), 0
        while self.has_work:
            tokens += len(self._checked_step())
        assert tokens == case.timed_tokens
        return tokens / (time.perf_counter() - start)

    def _checked_step(self) -> list[Update]:
        updates = self.step()
        for update in updates:
            if update.error is not None:
                raise ValueError(f"{self.checkpoint.folder} failed on random tokens: {update.error}")
        return updates
