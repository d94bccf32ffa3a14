"""Continuous batching: which sequences run in the next step, and how many tokens of each.

Sequences are served in their order of arrival. When pages run out, the newest gives up its own, and is
computed again later. The oldest always fits, so it always advances.
"""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from terrazzo.engine.cache_layout import BLOCK
from terrazzo.engine.kv_cache import MIN_REUSE, KVCache
from terrazzo.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """The waiting and the running sequences. A step gives logits for about `max_outputs` tokens at most."""

    def __init__(self, cache: KVCache, max_outputs: int) -> None:
        self.cache, self._layout, self._max_outputs = cache, cache.layout, max_outputs
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0

    def schedule(self) -> list[dict[S, int]]:
        """Reserve pages, and return the tokens of each sequence in each batch. Usually there is one batch."""
        counts: dict[S, int] = {}
        self._tokens_left, self._outputs_left = self._layout.max_step_tokens, self._max_outputs
        preemptions, running = self.preemptions, self.running
        while len(counts) < len(running):
            sequence = running[len(counts)]
            # A long prompt leaves a token for each later sequence, so that none stalls.
            if not self._take(sequence, self._tokens_left - (len(running) - len(counts) - 1), counts):
                self.cache.free(running[-1])
                self.waiting.appendleft(running.pop())
                self.preemptions += 1
        if self.waiting and self.preemptions == preemptions:
            self._admit(counts)
        suspects = [each for each in counts if each.computed < each.alone_until]
        alone = [{each: counts.pop(each)} for each in suspects]
        return [counts, *alone] if counts else alone

    def _take(self, sequence: S, most: int, counts: dict[S, int]) -> bool:
        count = len(sequence.tokens) - sequence.computed
        if count > 1:
            unread = max(sequence.first_output - sequence.computed, 0)
            count = self.cache.until_snapshot(sequence, min(count, most, unread + max(self._outputs_left, 1)))
        if not self.cache.reserve(sequence, count):
            return False
        counts[sequence] = count
        self._tokens_left -= count
        if sequence.scored < sequence.prompt_length:
            self._outputs_left -= count
        return True

    def _admit(self, counts: dict[S, int]) -> None:
        while self.waiting and self._tokens_left and len(self.running) < self._layout.max_sequences:
            sequence = self.waiting[0]
            match = self.cache.match(sequence)
            if self._waits_for_twin(sequence, match.hit.length, counts):
                return
            if not self.cache.can_admit(sequence, match, self.running):
                return
            self.running.append(self.waiting.popleft())
            self.cache.admit(sequence, match)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            is_reserved = self._take(sequence, self._tokens_left, counts)
            assert is_reserved

    def _waits_for_twin(self, sequence: S, hit: int, counts: dict[S, int]) -> bool:
        """Whether a running sequence is about to compute a prefix that this one could then reuse."""
        for other in self.running if self.cache.keeps_prefixes else ():
            if len(other.tokens) - other.computed > 1:
                shared = _common_length(sequence, other) // BLOCK * BLOCK
                if shared > other.computed and shared >= hit + MIN_REUSE:
                    other.marks.add(shared)
                    counts[other] = self.cache.until_snapshot(other, counts[other])
                    return True
        return False

    def retry_alone(self, counts: dict[S, int]) -> None:
        """After their batch has failed, compute these sequences again apart, to find the one at fault."""
        for sequence, count in counts.items():
            sequence.alone_until = sequence.computed + count
        self.restart(counts)

    def restart(self, sequences: Iterable[S]) -> None:
        """Send sequences back to wait, after a step that has been left half done."""
        for sequence in reversed(list(sequences)):
            self.running.remove(sequence)
            self.cache.free(sequence, is_between_steps=False)
            self.waiting.appendleft(sequence)

    def remove(self, sequence: S, *, is_sound: bool = True) -> None:
        """Let go of a sequence. What it has computed stays cached only if it `is_sound`."""
        if not sequence.path:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        (self.cache.free if is_sound else self.cache.discard)(sequence)


def _common_length(sequence: Sequence, other: Sequence) -> int:
    """How many tokens the two share, of those that `sequence` could take from the prefix cache."""
    length = min(sequence.first_output, len(other.tokens))
    differs = np.flatnonzero(np.not_equal(sequence.tokens[:length], other.tokens[:length]))
    return int(differs[0]) if differs.size else length
