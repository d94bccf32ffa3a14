"""Constrained decoding: which tokens a JSON schema or a Lark grammar allows next, by llguidance."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from terrazzo.checkpoints.files import check_limit
from terrazzo.engine.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 << 10
_KEPT_GRAMMARS = 16
# Unbounded white space lets a weak model pad its JSON until it runs out of tokens.
JSON_OPTIONS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}", "lenient": False}


class Matcher:
    """One sequence's place in a grammar. A method raises ValueError if the grammar gets too complex."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def bitmask(self) -> NDArray[np.int32]:
        """Return the tokens that may come next: token `t` is bit `t % 32` of word `t // 32`."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_finished(self) -> bool:
        """Whether the text is complete, and nothing but an end of sequence may follow."""
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema or grammar cannot be enforced: {self._matcher.get_error():.500}")


class Grammars:
    """Compiles grammars for one vocabulary. It is slow to make, so keep it. Any thread may use it.

    Args:
        vocab_size: The number of the model's logits.
        eos_token_ids: The tokens that may end a text that satisfies its grammar.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        if not eos_token_ids:
            raise ValueError("a schema or grammar needs an end-of-sequence token, and the model names none")
        self._vocabulary = llguidance.LLTokenizer(
            tokenizer.backend.to_str(), max(vocab_size, tokenizer.size), sorted(eos_token_ids)
        )
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def is_special(self, token: int) -> bool:
        """Whether a grammar has to name a token as `<[id]>`, since no text matches it."""
        return self._vocabulary.is_special_token(token)

    def matcher(self, json_schema: Mapping[str, Any] | None = None, grammar: str | None = None) -> Matcher:
        """Compile a JSON schema or a Lark grammar, without the GIL. A bad one raises ValueError."""
        source = json.dumps(json_schema, allow_nan=False) if grammar is None else grammar
        check_limit(len(source), MAX_GRAMMAR_CHARACTERS, "the schema or grammar", "characters")
        return self._compiled(source, grammar is None).copy()

    def _compile(self, source: str, is_schema: bool) -> Matcher:
        if is_schema:
            compiled = llguidance.LLMatcher.grammar_from_json_schema(source, overrides=JSON_OPTIONS)
        else:
            compiled = llguidance.LLMatcher.grammar_from_lark(source)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._vocabulary, compiled, log_level=0, limits=limits))
        matcher.bitmask()  # Some grammars fail only here.
        return matcher
