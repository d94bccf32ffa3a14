"""The two ends of a text: checks on a prompt's tokens, and the tokens at which a checkpoint stops."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from terrazzo.checkpoints.files import GENERATION_CONFIG, read_json
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import needing_extra
from terrazzo.models.config import Config

if TYPE_CHECKING:
    from terrazzo.engine.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]


class ContextOverflow(ValueError):
    """A prompt that is longer than the engine's `max_context` allows."""


def checked_tokens(prompt: Any, name: str, vocab_size: int, max_context: int, generates: bool) -> list[int]:
    """Return a prompt's token ids as a list. If it `generates`, it has to leave room for a token."""
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(tokens, list | tuple | range):
        raise TypeError(f"{name} is {prompt!r:.80}; it should be a string or a list of token ids")
    if not tokens:
        raise ValueError(f"{name} is empty; it should have at least one token")
    if len(tokens) + generates > max_context:
        room = ", and one is needed for the output" if len(tokens) == max_context else ""
        raise ContextOverflow(
            f"{name} has {len(tokens):,} tokens, but the context holds {max_context:,}{room}"
        )
    for kind in set(map(type, tokens)):
        if kind is bool or not issubclass(kind, Integral):
            raise TypeError(f"{name} holds a {kind.__name__}; token ids should be integers")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{name} has the token {token}; ids should be from 0 to {vocab_size - 1}")
    return list(map(int, tokens))


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    """Load a checkpoint's tokenizer, if it has one that needs no transformers."""
    with needing_extra("engine"):
        from terrazzo.engine.tokenizer import has_tokenizer, load_tokenizer

    return load_tokenizer(checkpoint.folder) if has_tokenizer(checkpoint.folder) else None


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The end-of-sequence tokens of generation_config.json, config.json and the tokenizer."""
    config = Config(checkpoint.config, str(checkpoint.config_file))
    configs = [config, config.section("text_config")]
    if (file := checkpoint.folder / GENERATION_CONFIG).is_file():
        configs.append(Config(read_json(file), str(file)))
    tokens = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for each in configs:
        given = each.settings.get("eos_token_id")
        tokens += [given] if type(given) is int else each.integers("eos_token_id")
    return frozenset(token for token in tokens if token >= 0)
