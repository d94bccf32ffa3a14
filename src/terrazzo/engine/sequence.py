"""A run of tokens, and how much of it the KV cache holds. The scheduler knows no more of a request."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from terrazzo.engine.pages import Prefix


class Sequence:
    """A prompt and the tokens that have been generated after it.

    Attributes:
        tokens: All of them. Between decode steps, the last is not in the cache yet.
        max_length: The most tokens that there may be.
        scored: The prompt's tokens that need no more logits: all, unless their logprobs are wanted.
        cached_tokens: The tokens that the prefix cache had when the sequence first ran.
        alone_until: A step has failed, so it shares none until this many tokens are computed.
        computed: The tokens that the cache holds.
        tables: Its pages in each pool, with -1 for those that have left a window.
        first_pages: For each table, the index of the first page that it still holds.
        state_slot: Its slot in the pools of recurrent states.
        path: Its prefixes in the prefix cache, one for each whole block, from the empty one.
        marks: The lengths from which a later prompt is likely to resume.
    """

    def __init__(self, prompt: Iterable[int], max_length: int, *, is_scored: bool = False) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length, self.max_length = len(self.tokens), max_length
        self.scored = 1 if is_scored else self.prompt_length
        self.cached_tokens: int | None = None
        self.alone_until = 0
        self.forget_cache()

    def forget_cache(self) -> None:
        self.computed = self.state_slot = 0
        self.tables: list[array[int]] = []
        self.first_pages: list[int] = []
        self.path: list[Prefix] = []
        self.marks: set[int] = set()

    @property
    def first_output(self) -> int:
        """The index of the first token whose logits are still needed."""
        return (self.scored if self.scored < self.prompt_length else len(self.tokens)) - 1
