"""An engine's step: schedule, run, postprocess. And how it survives a request's failure, or Ctrl-C."""

from __future__ import annotations

import traceback
from typing import Any, TypeAlias

from terrazzo.engine.cache_layout import keeps
from terrazzo.engine.kv_cache import KVCache
from terrazzo.engine.request import Request, Update
from terrazzo.engine.runner import Runner, Step
from terrazzo.engine.sampler import Sample, Sampler, SamplingState
from terrazzo.engine.scheduler import Scheduler
from terrazzo.formats.dtypes import float16
from terrazzo.models.weights import Tensor

# A prompt whose logprobs are wanted is cut into chunks that have about this many logits.
MAX_LOGITS = 1 << 24
# What a step's logits mean for one request: scores of tokens in its prompt, its new token, or its failure.
_Outcome: TypeAlias = tuple[list[Sample], Sample | None, Exception | None]


class Loop:
    """The unfinished requests, and the steps that advance them.

    Any thread may `add` and `abort`, which only leave a note. One at a time may call the other methods.
    """

    def __init__(self, runner: Runner, sampler: Sampler, *, keeps_prefixes: bool) -> None:
        self.runner, self._sampler, self._keeps_prefixes = runner, sampler, keeps_prefixes
        self.requests: dict[Request, None] = {}
        self.scheduler = self._new_scheduler()
        self.steps = self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._has_news = False
        # Set while the scheduler is being changed. If it is found set, Ctrl-C has cut that short.
        self._is_torn = False

    def _new_scheduler(self) -> Scheduler[Request]:
        cache = KVCache(self.runner.layout, self.runner.copy_page, keeps_prefixes=self._keeps_prefixes)
        return Scheduler(cache, MAX_LOGITS // self.runner.model.vocab_size)

    def add(self, request: Request) -> None:
        self.requests[request], self._has_news = None, True

    def abort(self, request: Request) -> None:
        request.is_aborted = self._has_news = True

    def restart_on(self, runner: Runner) -> None:
        """Go on with another runner, whose pools are empty."""
        self.runner, self._is_torn = runner, True

    def take_news(self) -> None:
        """Hand new requests to the scheduler, and end those that have been aborted."""
        if self._is_torn:
            self._recover()
        if self._has_news:
            self._is_torn, self._has_news = True, False
            for request in list(self.requests):
                if not request.is_scheduled:
                    self.scheduler.waiting.append(request)
                    request.is_scheduled = True
                if request.is_aborted:
                    self._deliver(request.end("abort"))
                elif request.is_torn:
                    self._fail(request, RuntimeError("the step that was adding a token was interrupted"))
            self._is_torn = False

    def step(self) -> None:
        self.take_news()
        self._is_torn = True
        for counts in self.scheduler.schedule():
            try:
                outcomes = self._run(counts)
            except BaseException as error:
                self._abandon(counts, error)
                if isinstance(error, Exception):
                    continue
                self._is_torn = False
                raise
            self.steps += 1
            for (request, count), outcome in zip(counts.items(), outcomes, strict=True):
                self._postprocess(request, count, *outcome)
        self._is_torn = False

    def _run(self, counts: dict[Request, int]) -> list[_Outcome]:
        step = Step.of(counts, self.runner.layout)
        for request in counts:
            if not request.needs_only_a_draw:
                return self._sample(counts, step, self.runner.run(step))
        tokens = self.runner.decode(step, [request.next_draw() for request in counts])
        return [([], Sample(token), None) for token in tokens]

    def _sample(self, counts: dict[Request, int], step: Step, logits: Tensor) -> list[_Outcome]:
        """Score the prompt tokens that want it, and draw for each request that has no more to compute."""
        states: list[SamplingState | None] = [None] * len(step.outputs)
        masks: list[Any] = [None] * len(step.outputs)
        parts, end = [], 0
        for request, length, rows in zip(counts, step.lengths, step.output_counts, strict=True):
            start, end, scores, error = end, end + rows, [], None
            if tokens := request.tokens[request.scored : min(length + 1, request.prompt_length)].tolist():
                scores = self._sampler.score(
                    logits[start : start + len(tokens)], tokens, request.params.top_logprobs
                )
            if length == len(request.tokens) < request.max_length:
                try:
                    masks[end - 1] = request.matcher and request.matcher.bitmask()
                    states[end - 1] = request.sampling
                except ValueError as failure:
                    error = failure
            parts.append((scores, end - 1, error))
        samples = self._sampler.sample(logits, states, masks) if any(states) else []
        return [(scores, samples[row] if states[row] else None, error) for scores, row, error in parts]

    def _postprocess(
        self,
        request: Request,
        count: int,
        scores: list[Sample],
        sample: Sample | None,
        error: Exception | None,
    ) -> None:
        if (sample and sample.token < 0) or (scores and min(each.token for each in scores) < 0):
            also = ", or its grammar allows no token" if request.matcher else ""
            if keeps(self.runner.layout.groups, float16):
                also += "; if keys or values overflow float16, choose another kv_cache_dtype or dtype"
            self._fail(request, FloatingPointError(f"the logits are NaN or infinite{also}"), is_sound=False)
            return
        self.scheduler.cache.advance(request, count)
        if scores:
            request.add_scores(scores)
        if error is not None:
            self._fail(request, error)
        elif request.computed == len(request.tokens):
            if request.computed == request.prompt_length:
                self.prompt_tokens += request.prompt_length
                self.cached_tokens += request.cached_tokens or 0
            request.is_torn = True
            try:
                update = request.end("length") if sample is None else request.add_token(sample)
            except Exception as failure:  # of its grammar or its detokeniser
                self._fail(request, failure)
            else:
                self.generated_tokens += sample is not None
                self._deliver(update)

    def _deliver(self, update: Update, *, is_sound: bool = True) -> None:
        request = update.request
        if update.finish_reason is not None:
            self.scheduler.remove(request, is_sound=is_sound)
            del self.requests[request]
        # Python looks for Ctrl-C only after a call, so these happen together with the line above.
        request.is_torn = False
        request.deliver(update)

    def _fail(self, request: Request, error: Exception, *, is_sound: bool = True) -> None:
        traceback.clear_frames(error.__traceback__)  # which hold the step's tensors
        self._deliver(request.end("error", error), is_sound=is_sound)

    def _abandon(self, counts: dict[Request, int], error: BaseException) -> None:
        """Undo a step that has raised. A request fails only if it has raised with no other beside it."""
        for request in counts:
            request.rewind_sampling()
        if not isinstance(error, Exception):
            self.scheduler.restart(counts)
            return
        self.scheduler.retry_alone(counts)
        if len(counts) == 1:
            self._fail(next(iter(counts)), error)

    def _recover(self) -> None:
        """Start again from the requests' tokens, with an empty cache, since the books may not balance."""
        scheduler = self._new_scheduler()
        scheduler.preemptions, self.scheduler = self.scheduler.preemptions, scheduler
        for request in list(self.requests):
            request.forget_cache()
            request.rewind_sampling()
            request.is_scheduled = False
        self._has_news, self._is_torn = True, False
