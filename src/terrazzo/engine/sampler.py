"""Turns a step's logits into each request's next token, with the sampling operators."""

import math
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from terrazzo.engine.sampling import SamplingParams
from terrazzo.models.weights import Tensor, view
from terrazzo.ops.attn.indexer.operator import top_k_indices
from terrazzo.ops.sampling.draw import sample
from terrazzo.ops.sampling.logprobs import token_logprobs
from terrazzo.ops.sampling.penalties import penalize

Array: TypeAlias = np.ndarray[Any, Any]
_GREEDY = SamplingParams()
_NOT_SEEN = -1


class Sample(NamedTuple):
    """A token, or -1 if the logits had no valid one; and, if asked for, log-probabilities, best first."""

    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


class SamplingState:
    """One request's random stream, and the tokens that its penalties and its bias apply to."""

    def __init__(self, params: SamplingParams, prompt_ids: Iterable[int]) -> None:
        self.params = params
        self.random = Random(None if params.seed is None else int(params.seed) % 2**64)
        penalties = params.repetition_penalty != 1, params.presence_penalty, params.frequency_penalty
        self.is_penalized = any(penalties) or bool(params.logit_bias)
        counts = dict.fromkeys(params.logit_bias, _NOT_SEEN)
        if params.repetition_penalty != 1:
            counts |= dict.fromkeys(prompt_ids, 0)
        # The rows of `table` are `penalize`'s tokens and counts. The biased tokens come first.
        self.places = {token: place for place, token in enumerate(counts)}
        self.table: Array = np.array([list(counts), list(counts.values())], np.int32)
        self.bias = np.array(list(params.logit_bias.values()), np.float32)

    def count(self, token: int) -> None:
        """Note that a token has been generated."""
        place = self.places.setdefault(token, len(self.places))
        if place == self.table.shape[1]:
            self.table = np.pad(self.table, [(0, 0), (0, place + 1)], constant_values=_NOT_SEEN)
        self.table[:, place] = token, max(self.table[1, place], 0) + 1


def _unchanged(array: Any) -> Any:
    return array


class Sampler:
    """Samples on the model's device. `upload` copies a NumPy array there, and `download` copies one back."""

    def __init__(
        self, upload: Callable[[Array], Tensor] = _unchanged, download: Callable[[Tensor], Array] = _unchanged
    ) -> None:
        self._upload, self._download = upload, download

    def sample(
        self,
        logits: Tensor,
        states: Sequence[SamplingState | None],
        masks: Sequence[Array | None] | None = None,
    ) -> list[Sample]:
        """Draw a token for each row of logits, and advance its state. A row whose state is None is ignored.

        Args:
            logits: [B, V].
            states: One for each row.
            masks: For each row, None or the bits of the tokens that its grammar allows, in words of int32.
        """
        params = [each.params if each else _GREEDY for each in states]
        if masks is not None and all(each is None for each in masks):
            masks = None
        changed = logits
        if masks is not None or any(each and each.is_penalized for each in states):
            changed = self._penalize(logits, states, params, masks)
        chosen = self._draw(changed, states, params)
        tokens: list[int] = self._download(chosen).tolist()
        for state, token in zip(states, tokens, strict=True):
            if state and state.is_penalized and token >= 0:
                state.count(token)
        if not any(each.logprobs or each.top_logprobs for each in params):
            return [Sample(token) for token in tokens]
        scored = self._score(logits, chosen, tokens, [each.top_logprobs for each in params])
        return [
            each if wanted.logprobs or wanted.top_logprobs else Sample(each.token)
            for each, wanted in zip(scored, params, strict=True)
        ]

    def score(self, logits: Tensor, token_ids: Sequence[int], top_logprobs: int) -> list[Sample]:
        """Return the log-probability that each row of logits gives to its token."""
        chosen = self._upload(np.array(token_ids, np.int32))
        return self._score(logits, chosen, token_ids, [top_logprobs] * len(token_ids))

    def _penalize(
        self,
        logits: Tensor,
        states: Sequence[SamplingState | None],
        params: Sequence[SamplingParams],
        masks: Sequence[Array | None] | None,
    ) -> Tensor:
        B, V = logits.shape
        # A power of two, so that the operator seldom meets a new shape.
        width = 1 << max(len(each.places) if each else 0 for each in states).bit_length()
        table, bias = np.full((2, B, width), _NOT_SEEN, np.int32), np.zeros((B, width), np.float32)
        for row, state in enumerate(states):
            if state:
                used = len(state.places)
                table[:, row, :used], bias[row, : len(state.bias)] = state.table[:, :used], state.bias
        allowed = np.full((B, -(-V // 32)), -1, np.int32)
        for words, mask in zip(allowed, masks or (), strict=False):
            if mask is not None:
                words[: len(mask)], words[len(mask) :] = mask[: len(words)], 0
        rows = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in params]
        factors, lists = self._upload(np.array(rows, np.float32).T.copy()), self._upload(table)
        return penalize(
            logits,
            lists[0],
            lists[1],
            repetition=factors[0],
            presence=factors[1],
            frequency=factors[2],
            bias=self._upload(bias),
            allowed=self._upload(allowed),
        )

    def _draw(
        self, logits: Tensor, states: Sequence[SamplingState | None], params: Sequence[SamplingParams]
    ) -> Tensor:
        if not any(each.temperature for each in params):
            return sample(logits)
        uniforms = [each.random.random() if each else 0 for each in states]
        options = zip(*((each.temperature, each.top_p, each.min_p) for each in params), strict=True)
        floats = self._upload(np.array([uniforms, *options], np.float32))
        top_k = self._upload(np.array([each.top_k for each in params], np.int32))
        return sample(logits, floats[0], temperature=floats[1], top_k=top_k, top_p=floats[2], min_p=floats[3])

    def _score(
        self, logits: Tensor, chosen: Tensor, tokens: Sequence[int], counts: Sequence[int]
    ) -> list[Sample]:
        logprobs = self._download(token_logprobs(logits, view(chosen, -1, 1)))[:, 0].tolist()
        tops: list[list[tuple[int, float]]] = [[] for _ in tokens]
        if max(counts):
            best = top_k_indices(logits, max(counts))
            rows = self._download(best).tolist(), self._download(token_logprobs(logits, best)).tolist()
            for top, count, ids, values in zip(tops, counts, *rows, strict=True):
                pairs = [pair for pair in zip(ids, values, strict=True) if pair[0] >= 0]
                top += sorted(pairs, key=lambda pair: -pair[1])[:count]
        return [
            Sample(-1) if math.isnan(logprob) else Sample(token, logprob, top)
            for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
        ]
