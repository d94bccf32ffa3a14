"""Answering a prompt: streamed, and timed."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import warn_once
from terrazzo.host.threads import set_num_threads, torch_on_one_thread
from terrazzo.integrations.transformers.detokenizer import Detokenizer
from terrazzo.integrations.transformers.generation_settings import (
    context_length,
    faulty_setting,
    settle_settings,
)
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import load_model
from terrazzo.integrations.transformers.metadata import blaming, read_config, read_tokenizer, settings_file
from terrazzo.integrations.transformers.running.forward import has_graph

# Past these, dividing by the temperature leaves float32's range, and sampling is greedy or uniform anyway.
_COLDEST, _HOTTEST = 1e-20, 1e20


@dataclass(frozen=True)
class Generation:
    """The rate leaves out two tokens: the first pays for the prompt, the second for recording the step."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None


class NonFiniteLogits(ValueError):
    """The model gave NaN or infinite logits, from which no token can be chosen."""


class _FiniteLogits(LogitsProcessor):
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not math.isfinite(scores.numpy().max()):  # -inf only masks a token
            place = f"after {input_ids.shape[1]} tokens"
            raise NonFiniteLogits(f"the logits are NaN or infinite {place}: {self._cause()}")
        return scores

    def _cause(self) -> str:
        for name, parameter in self._model.named_parameters():
            if not parameter.isfinite().all():
                return f"{name} holds a NaN or an infinity"
        if any(each.dtype == torch.float16 for each in (*self._model.parameters(), *self._model.buffers())):
            return "activations may have overflowed float16; try --dtype bfloat16 or float32"
        return (
            "a quantised weight or its scale is NaN, activations overflowed, or settings forbid every token"
        )


class _TimedStreamer(BaseStreamer):
    """With no detokenizer, it only times."""

    def __init__(
        self, detokenizer: Detokenizer | None, stops: Sequence[int], on_text: Callable[[str], None]
    ) -> None:
        self._detokenizer, self._stops, self._on_text = detokenizer, stops, on_text
        self.pieces: list[str] = []
        self.times: list[float] = []  # Of the prompt, then of each step.
        self.counts: list[int] = []  # A step that speculates may give several tokens.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(value.numel())
        if len(self.times) > 1:
            self._show([each for each in value.flatten().tolist() if each not in self._stops], is_last=False)

    def end(self) -> None:
        self._show([], is_last=True)

    def _show(self, tokens: list[int], is_last: bool) -> None:
        if self._detokenizer and (text := self._detokenizer.add(tokens, is_last=is_last)):
            self.pieces.append(text)
            self._on_text(text)


def generate_tokens(
    model: Any,
    tokenizer: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 0,
    continues_prompt: bool = True,
    on_text: Callable[[str], None] = lambda text: None,
) -> Generation:
    """Runs a loaded model on a prompt's tokens, for `terrazzo generate` and its benchmark alike.

    The model's generation settings should be the defaults, or have passed through `settle_settings`.

    Args:
        tokenizer: None gives timings, and no text.
        continues_prompt: Whether the text goes on from the prompt's, and is not a new message.
    """
    sampling: dict[str, Any] = {"do_sample": temperature >= _COLDEST}
    if sampling["do_sample"]:
        sampling["temperature"] = min(temperature, _HOTTEST)
    detokenizer = None if tokenizer is None else Detokenizer(tokenizer, prompt if continues_prompt else [])
    streamer = _TimedStreamer(detokenizer, model.generation_config.eos_token_id or (), on_text)
    tokens, start = torch.tensor([prompt]), time.perf_counter()
    with torch.inference_mode(), torch_on_one_thread() if has_graph(model) else nullcontext():
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            logits_processor=LogitsProcessorList([_FiniteLogits(model)]),
            streamer=streamer,
            tokenizer=tokenizer,  # for the model's stop strings
            **sampling,
        )
    _, first, *later = streamer.times
    return Generation(
        text="".join(streamer.pieces),
        prompt_tokens=len(prompt),
        new_tokens=output.shape[1] - len(prompt),
        first_token_seconds=first - start,
        tokens_per_second=sum(streamer.counts[3:]) / (later[-1] - later[0]) if len(later) > 1 else None,
    )


def generate_text(
    name_or_folder: str,
    prompt: str,
    *,
    revision: str | None = None,
    scheme: str | None,
    dtype: str,
    precision: Precision,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    chat: bool,
    threads: int | None,
    on_text: Callable[[str], None],
    load: Callable[..., Any] = load_model,
) -> Generation:
    """Loads a checkpoint and answers one prompt, with the options of `terrazzo generate`."""
    if not math.isfinite(temperature):
        raise ValueError(f"temperature is {temperature}; it should be a finite number")
    if threads is not None:
        set_num_threads(threads)
        torch.set_num_threads(threads)
    checkpoint = Checkpoint(name_or_folder, revision=revision)
    tokenizer = read_tokenizer(checkpoint)
    chat = chat and bool(tokenizer.chat_template)
    tokens = _encode(tokenizer, prompt, chat)
    config = read_config(checkpoint).get_text_config()
    if max(tokens) >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gives token {max(tokens)}, but {checkpoint.config_file} has vocab_size "
            f"{config.vocab_size}"
        )
    context = context_length(config) or math.inf
    if len(tokens) >= context:
        raise ValueError(f"the prompt has {len(tokens)} tokens, but the model's context is {context}")

    model = load(checkpoint.folder, scheme, getattr(torch, dtype), precision=precision)
    settle_settings(model, tokenizer, checkpoint.folder)
    if seed is not None:
        torch.manual_seed(seed)
    run = partial(generate_tokens, model, tokenizer, temperature=temperature)
    count = int(min(max_new_tokens, context - len(tokens)))
    try:
        result = run(tokens, count, continues_prompt=not chat, on_text=on_text)
    except (OSError, NonFiniteLogits):
        raise
    except Exception as error:
        if (key := faulty_setting(model, partial(run, tokens[-2:], 2))) is None:
            raise
        value = getattr(model.generation_config, key)
        raise ValueError(f"{settings_file(checkpoint.folder)}: {key} is {value!r:.80}: {error}") from error
    if result.new_tokens == count < max_new_tokens:
        warn_once("the answer was cut short at the end of the model's context, %d tokens", context)
    return result


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat:
        with blaming("the chat template failed (--no-chat skips it)"):
            message = {"role": "user", "content": prompt}
            tokens = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_dict=False)
    else:
        tokens = tokenizer.encode(prompt)
    if not tokens:
        raise ValueError("the prompt is empty")
    return list(tokens)
