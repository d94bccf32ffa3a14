"""Answering a prompt: streamed, and timed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import load_model
from terrazzo.integrations.transformers.metadata import blaming, read_config, read_tokenizer
from terrazzo.runtime import set_num_threads


@dataclass(frozen=True)
class Generation:
    """The rate leaves out two tokens: the first pays for the prompt, the second for recording the step."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text = on_text
        self.times: list[float] = []  # Of the prompt, then of each step.
        self.counts: list[int] = []  # A step that speculates may give several tokens.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(value.numel())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(text)


def generate_text(
    name_or_folder: str,
    prompt: str,
    *,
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
    if not math.isfinite(temperature):
        raise ValueError(f"temperature is {temperature}; it should be a finite number")
    if threads is not None:
        set_num_threads(threads)
        torch.set_num_threads(threads)
    checkpoint = Checkpoint(name_or_folder)
    tokenizer = read_tokenizer(checkpoint)
    tokens = torch.tensor([_encode(tokenizer, prompt, chat)])
    prompt_tokens = tokens.shape[1]
    context = getattr(read_config(checkpoint).get_text_config(), "max_position_embeddings", None)
    if context is not None and context > 0:
        if prompt_tokens >= context:
            raise ValueError(f"the prompt has {prompt_tokens} tokens, but the model's context is {context}")
        max_new_tokens = min(max_new_tokens, context - prompt_tokens)

    model = load(checkpoint.folder, scheme, getattr(torch, dtype), precision=precision)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.eos_token_id  # Unused, but warned about.
    model.generation_config.max_length = None
    if seed is not None:
        torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False}
    streamer = _TimedStreamer(tokenizer, on_text)
    with torch.inference_mode():
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            streamer=streamer,
            tokenizer=tokenizer,  # for the model's stop strings
            **sampling,
        )

    start, first, *later = streamer.times
    return Generation(
        text=tokenizer.decode(output[0, prompt_tokens:], skip_special_tokens=True),
        prompt_tokens=prompt_tokens,
        new_tokens=output.shape[1] - prompt_tokens,
        first_token_seconds=first - start,
        tokens_per_second=sum(streamer.counts[3:]) / (later[-1] - later[0]) if len(later) > 1 else None,
    )


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat and tokenizer.chat_template:
        with blaming("the chat template failed (--no-chat skips it)"):
            message = {"role": "user", "content": prompt}
            tokens = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_dict=False)
    else:
        tokens = tokenizer.encode(prompt)
    if not tokens:
        raise ValueError("the prompt is empty")
    return list(tokens)
