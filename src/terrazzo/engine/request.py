"""One request's progress: its tokens become text and `Update`s, and those a `Completion`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from terrazzo.engine.sampler import Sample, SamplingState
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.sequence import Sequence

if TYPE_CHECKING:
    from terrazzo.engine.grammar import Matcher
    from terrazzo.engine.runner import Draw
    from terrazzo.engine.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Update:
    """What one step has added to a request.

    Attributes:
        request: What `Engine.submit` returned.
        token_id: The new token, if there is one. An end-of-sequence token counts, but has no text.
        text: The new text. What may be the start of a stop string, or of a character, is held back.
        logprob: The new token's log-probability, if `logprobs` was asked for.
        top_logprobs: That of each of the likeliest tokens, best first, if `top_logprobs` was asked for.
        prompt_logprobs: In the first update, if asked for, one for each prompt token; None for the first.
        prompt_top_logprobs: The likeliest tokens at each of those places.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        finish_reason: In the last update: "stop", "length", "abort" or "error".
        error: What went wrong, if that is "error".
    """

    request: Request
    token_id: int | None = None
    text: str = ""
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: Exception | None = None


@dataclass
class Completion:
    """All of a request's `Update`s, joined. `token_ids` are the new tokens, with a logprob each."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason | None
    top_logprobs: list[dict[int, float]] | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None] | None
    prompt_top_logprobs: list[dict[int, float] | None] | None
    cached_tokens: int
    error: Exception | None

    @classmethod
    def of(cls, updates: list[Update]) -> Completion:
        first, last, params = updates[0], updates[-1], updates[0].request.params
        logprobs = [each.logprob for each in updates if each.logprob is not None]
        tops = [each.top_logprobs for each in updates if each.top_logprobs is not None]
        return cls(
            "".join(each.text for each in updates),
            [each.token_id for each in updates if each.token_id is not None],
            logprobs if params.logprobs else None,
            last.finish_reason,
            tops if params.top_logprobs else None,
            first.request.prompt_token_ids,
            first.prompt_logprobs,
            first.prompt_top_logprobs,
            last.cached_tokens,
            last.error,
        )


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever may turn out to begin one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops, self._held, self.is_found = stops, "", False

    def add(self, new: str, *, is_last: bool) -> str:
        text, self._held = self._held + new, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_found = True
            return text[: min(found)]
        for at in range(0 if is_last or not self._stops else len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        return text


class Request(Sequence):
    """A prompt that the engine has accepted. Its public parts are `prompt_token_ids` and `params`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        deliver: Callable[[Update], object],
        *,
        max_context: int,
        eos_token_ids: Collection[int],
        tokenizer: Tokenizer | None,
        matcher: Matcher | None,
    ) -> None:
        max_length = min(len(prompt) + params.max_new_tokens, max_context)
        super().__init__(prompt, max_length, is_scored=params.prompt_logprobs)
        self.prompt_token_ids, self.params, self.deliver, self.matcher = prompt, params, deliver, matcher
        self.sampling = SamplingState(params, prompt)
        self._is_plain = not (self.sampling.is_penalized or params.logprobs or params.top_logprobs or matcher)
        self.is_scheduled = self.is_aborted = False
        # From when a token is added until its update is delivered. Ctrl-C in between cannot be undone.
        self.is_torn = False
        self._ends = () if params.ignore_eos else eos_token_ids
        self._scores: list[Sample] | None = [] if params.prompt_logprobs else None
        # If no one reads the text before its end, it is decoded in one call.
        self.is_streamed, self._unshown = True, list[int]()
        self._stops, self._detokenizer = StopStrings(params.stop), None
        if tokenizer is not None:
            self._detokenizer = tokenizer.detokenizer(
                prompt if params.continues_prompt else (), params.keep_tokens
            )

    @property
    def needs_only_a_draw(self) -> bool:
        """Whether its next step is decode, with no logprobs, penalties or grammar: a graph does all that."""
        return self._is_plain and self.prompt_length <= self.computed == len(self.tokens) - 1

    def next_draw(self) -> Draw:
        params = self.params
        return self.sampling.random.random(), params.temperature, params.top_p, params.min_p, params.top_k

    def rewind_sampling(self) -> None:
        """Forget a draw whose token was never added, so that a seed still gives the same text."""
        self.sampling = SamplingState(self.params, self.prompt_token_ids)
        for token in self.tokens[self.prompt_length :]:
            self.sampling.random.random()
            self.sampling.count(token)

    def add_scores(self, scores: Iterable[Sample]) -> None:
        """Take the logprobs of the prompt's next tokens."""
        assert self._scores is not None
        self._scores[self.scored - 1 :] = scores
        self.scored = len(self._scores) + 1

    def add_token(self, sample: Sample) -> Update:
        token, params, matcher = sample.token, self.params, self.matcher
        self.tokens.append(token)
        is_end = token in self._ends
        if matcher is not None and not is_end:
            matcher.advance(token)
        reason: FinishReason | None = "length" if len(self.tokens) == self.max_length else None
        if is_end or (matcher is not None and matcher.is_finished):
            reason = "stop"
        update = self._update([] if is_end else [token], reason)
        update.token_id = token
        update.logprob = sample.logprob if params.logprobs else None
        update.top_logprobs = dict(sample.top) if params.top_logprobs else None
        return update

    def end(self, reason: FinishReason, error: Exception | None = None) -> Update:
        """The last update, when there is no new token."""
        if reason == "length":
            return self._update([], reason)
        update = Update(self, cached_tokens=self.cached_tokens or 0, finish_reason=reason, error=error)
        if self._detokenizer is not None:
            with suppress(Exception):  # the detokeniser may be what has failed
                update.text = self._stops.add(
                    self._detokenizer.add(self._unshown, is_last=True), is_last=True
                )
        return update

    def _update(self, shown: list[int], reason: FinishReason | None) -> Update:
        update = Update(self, cached_tokens=self.cached_tokens or 0, finish_reason=reason)
        self._unshown += shown
        is_last = reason is not None
        if self._detokenizer is not None and (is_last or self.is_streamed or self.params.stop):
            new, self._unshown = self._detokenizer.add(self._unshown, is_last=is_last), []
            update.text = self._stops.add(new, is_last=is_last)
            if self._stops.is_found:
                update.finish_reason = "stop"
        if self._scores is not None:
            update.prompt_logprobs = [None, *(each.logprob for each in self._scores)]
            if self.params.top_logprobs:
                update.prompt_top_logprobs = [None, *(dict(each.top) for each in self._scores)]
            self._scores = None
        return update

    def __repr__(self) -> str:
        return f"Request({self.prompt_length} prompt tokens, {len(self.tokens) - self.prompt_length} new)"
