"""Streams and times one answer."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS
from terrazzo.diagnostics import warn_once
from terrazzo.engine.engine import Engine
from terrazzo.engine.interactive.settings import read_sampling
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from terrazzo.formats.dtypes import float16
from terrazzo.models.config import Config, Unsupported
from terrazzo.models.registry import architecture_of
from terrazzo.models.rope import rope_settings

TEMPLATE_FAILED = "the chat template failed (--no-chat skips it)"


@dataclass(frozen=True)
class Generation:
    """A timed answer. The rate omits two tokens, which pay for the prefill and for the first decode step."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None


class NonFiniteLogits(ValueError):
    """The model gave NaN or infinite logits, from which no token can be chosen."""

    def __init__(
        self, tokens: int, bad_tensor: str | None, is_float16: bool, has_float16_cache: bool = False
    ) -> None:
        cause = (
            "a quantised weight or its scale is NaN, activations overflowed, or settings forbid every token"
        )
        if bad_tensor is not None:
            cause = f"{bad_tensor} holds a NaN or an infinity"
        elif is_float16:
            cause = "activations may have overflowed float16; try --dtype bfloat16 or float32"
        elif has_float16_cache:
            cause = "keys or values may have overflowed float16; try --kv-cache-dtype bfloat16 or float32"
        super().__init__(f"the logits are NaN or infinite after {tokens} tokens: {cause}")


def check_prompt(tokens: Sequence[int], vocab_size: int, context: float, checkpoint: Checkpoint) -> None:
    if not tokens:
        raise ValueError("the prompt is empty")
    if max(tokens) >= vocab_size:
        file = checkpoint.config_file
        raise ValueError(f"the tokenizer gives token {max(tokens)}, but {file} has vocab_size {vocab_size}")
    if len(tokens) >= context:
        raise ValueError(f"the prompt has {len(tokens)} tokens, but the model's context is {context}")


def warn_if_cut(result: Generation, max_new_tokens: int, context: float) -> None:
    if result.new_tokens == context - result.prompt_tokens < max_new_tokens:
        warn_once("the answer was cut short at the end of the model's context, %d tokens", context)


def load_with_tokenizer(
    checkpoint: Checkpoint, load: Callable[[Checkpoint], Engine]
) -> tuple[Engine, Tokenizer]:
    if not has_tokenizer(checkpoint.folder):
        load_tokenizer(checkpoint.folder)  # which says what is missing, before any weight is read
    engine = load(checkpoint)
    assert engine.tokenizer is not None
    return engine, engine.tokenizer


def stream_answer(
    engine: Engine,
    prompt: Sequence[int],
    params: SamplingParams,
    on_text: Callable[[str], None],
    *,
    continues_prompt: bool,
    dtype: str,
) -> Generation:
    """Pass an answer's text on as it comes. As in transformers, a stop string is a part of that text.

    Args:
        continues_prompt: Whether the text goes on from the prompt's, and is not a new message.
        dtype: That of the activations, for explaining logits that are not finite.
    """
    text, start, times = "", time.perf_counter(), list[float]()
    with closing(
        engine.stream(prompt, replace(params, stop=(), continues_prompt=continues_prompt))
    ) as updates:
        for update in updates:
            if isinstance(update.error, FloatingPointError):
                raise NonFiniteLogits(
                    len(prompt) + len(times),
                    _not_finite(engine.checkpoint),
                    dtype == "float16",
                    engine.kv_cache_dtype is float16,
                )
            if update.error is not None:
                raise update.error
            times.append(time.perf_counter())
            if piece := update.text:
                text += piece
                on_text(piece)
                if any(stop in text[-len(piece) - len(stop) :] for stop in params.stop):
                    break
    rate = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
    return Generation(text, len(prompt), len(times), times[0] - start, rate)


def _not_finite(checkpoint: Checkpoint) -> str | None:
    """Name the smallest float tensor that holds a NaN or an infinity."""
    floats = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype in FLOATS]
    for tensor in sorted(floats, key=lambda tensor: tensor.nbytes):
        if not all(np.isfinite(slab.read_widened()).all() for slab in tensor.slabs()):
            return tensor.name
    return None


def generate_on_engine(
    checkpoint: Checkpoint,
    prompt: str,
    load: Callable[[Checkpoint], Engine],
    *,
    chat: bool,
    dtype: str,
    on_text: Callable[[str], None],
    **sampling: Any,
) -> Generation:
    """Answer one prompt, with the options of `terrazzo generate`.

    Raises:
        Unsupported: Before any text, if the model, its tokenizer or its settings need transformers.
    """
    _, config = architecture_of(Config(checkpoint.config, str(checkpoint.config_file)))
    params, foreign = read_sampling(checkpoint.folder, sampling)
    if foreign:
        raise Unsupported(foreign[0])
    engine, tokenizer = load_with_tokenizer(checkpoint, load)
    message = _as_message(checkpoint, tokenizer, prompt) if chat else None
    tokens = tokenizer.encode(prompt) if message is None else message
    is_past_context = len(tokens) + params.max_new_tokens > engine.max_context
    if is_past_context and rope_settings(config).settings["rope_type"] == "dynamic":
        raise Unsupported(f"the engine does not follow dynamic RoPE scaling past {engine.max_context} tokens")
    check_prompt(tokens, engine.vocab_size, engine.max_context, checkpoint)
    result = stream_answer(engine, tokens, params, on_text, continues_prompt=message is None, dtype=dtype)
    warn_if_cut(result, params.max_new_tokens, engine.max_context)
    return result


def _as_message(checkpoint: Checkpoint, tokenizer: Tokenizer, prompt: str) -> list[int] | None:
    from terrazzo.engine.chat_template import load_chat_template

    try:
        template = load_chat_template(checkpoint.folder, tokenizer)
        return template.encode([{"role": "user", "content": prompt}]) if template else None
    except ValueError as error:
        raise ValueError(
            f"{TEMPLATE_FAILED}: {str(error).removeprefix('the chat template failed: ')}"
        ) from None
