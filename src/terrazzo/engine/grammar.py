"""Constrained decoding: which tokens a JSON schema or a Lark grammar allows next, by llguidance."""

import json
import re
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from terrazzo.checkpoints.files import check_limit
from terrazzo.engine.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 << 10
_KEPT_GRAMMARS = 16
# llguidance takes time that is quadratic in these, and cannot be interrupted.
_MAX_LENGTHS = {"properties": 5000, "required": 5000, "patternProperties": 32, "pattern": 4096}
# A space, or a new line and its indent. Given more freedom, a weak model pads its JSON with all its tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A(\x20{0,32}|\x09{0,8})", "lenient": False}
# llguidance recurses along each chain of `$ref`s, and a stack that overflowed would end the process.
_STACK_BYTES, _STACK_BYTES_PER_KIB = 8 << 20, 1 << 20
_setting_stack_size = threading.Lock()


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the Lark expression for the JSON texts that satisfy a schema, if that is within the limits."""
    source = json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    check_limit(len(source), MAX_GRAMMAR_CHARACTERS, "the schema or grammar", "characters")
    json.loads(source, object_hook=_check_lengths)
    return f"%json {source}"


def _check_lengths(schema: dict[str, Any]) -> dict[str, Any]:
    for key, most in _MAX_LENGTHS.items():
        if isinstance(value := schema.get(key), dict | list | str):
            unit = "characters" if isinstance(value, str) else "entries"
            check_limit(len(value), most, f"a JSON schema's {key!r}", unit)
    return schema


class GrammarError(ValueError):
    """A schema or grammar that cannot be enforced. Some prove too complex only in the middle of a text."""


class Matcher:
    """One sequence's place in a grammar. A method raises `GrammarError` if the grammar gets too complex."""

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
            # The lines after the first list the grammar, which for a schema is not the user's text.
            reason = self._matcher.get_error().partition("\n")[0].replace("NoExtensionBias", "no text fits")
            reason = re.sub(r"^at \S+ failed to compile JSON schema: ", "", reason)
            raise GrammarError(f"the schema or grammar cannot be enforced: {reason:.500}")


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
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile_on_deep_stack)

    def is_special(self, token: int) -> bool:
        """Whether a grammar has to name a token as `<[id]>`, since no text matches it."""
        return self._vocabulary.is_special_token(token)

    def matcher(self, json_schema: Mapping[str, Any] | None = None, grammar: str | None = None) -> Matcher:
        """Compile a JSON schema or a Lark grammar, without the GIL. A bad one raises ValueError."""
        source = f"start: {json_rule(json_schema or {})}" if grammar is None else grammar
        check_limit(len(source), MAX_GRAMMAR_CHARACTERS, "the schema or grammar", "characters")
        return self._compiled(source).copy()

    def _compile_on_deep_stack(self, source: str) -> Matcher:
        with ThreadPoolExecutor(1) as pool:
            with _setting_stack_size:
                usual = threading.stack_size(_STACK_BYTES + len(source) // 1024 * _STACK_BYTES_PER_KIB)
                try:
                    compiled = pool.submit(self._compile, source)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, source: str) -> Matcher:
        compiled = llguidance.LLMatcher.grammar_from_lark(source)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._vocabulary, compiled, log_level=0, limits=limits))
        matcher.bitmask()  # Some grammars fail only here.
        return matcher
