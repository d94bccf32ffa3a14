"""`terrazzo generate` for the models and settings that the engine lacks, through transformers' `generate`."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from terrazzo.checkpoints import files
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.engine.interactive.answer import (
    TEMPLATE_FAILED,
    Generation,
    NonFiniteLogits,
    check_prompt,
    warn_if_cut,
)
from terrazzo.engine.interactive.settings import bounded_temperature, token_ids, warn_of_cache
from terrazzo.engine.tokenizer import Detokenizer
from terrazzo.host.threads import set_num_threads, torch_on_one_thread
from terrazzo.integrations.transformers.adapter.forward import has_graph
from terrazzo.integrations.transformers.architectures import (
    error_context,
    read_config,
    read_tokenizer,
)
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import load_model

# These types of RoPE stretch the context by `factor`, and may leave `max_position_embeddings` as it was.
_CONTEXT_SCALING = ("linear", "dynamic", "yarn")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")


class _FiniteLogits(LogitsProcessor):
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not math.isfinite(scores.numpy().max()):  # -inf only masks a token
            model = self._model
            bad = next((name for name, each in model.named_parameters() if not each.isfinite().all()), None)
            is_float16 = any(each.dtype == torch.float16 for each in (*model.parameters(), *model.buffers()))
            raise NonFiniteLogits(input_ids.shape[1], bad, is_float16)
        return scores


class _TimedStreamer(BaseStreamer):
    """Records the time of each step, and passes its text on if there is a detokenizer."""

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
    """Run a loaded model on a prompt's tokens, for `terrazzo generate` and its benchmark alike.

    The model's generation settings should be the defaults, or have passed through `prepare_settings`.

    Args:
        tokenizer: None gives timings, and no text.
        continues_prompt: Whether the text goes on from the prompt's, and is not a new message.
    """
    temperature = bounded_temperature(temperature)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    detokenizer = None
    if tokenizer is not None:
        # The clean-up rewrites text that is out already, and changes code.
        decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        detokenizer = Detokenizer(decode, prompt if continues_prompt else [])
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
    """Load a checkpoint and answer one prompt, with the options of `terrazzo generate`."""
    temperature = bounded_temperature(temperature)
    if threads is not None:
        set_num_threads(threads)
        torch.set_num_threads(threads)
    checkpoint = Checkpoint(name_or_folder, revision=revision)
    tokenizer = read_tokenizer(checkpoint)
    chat = chat and bool(tokenizer.chat_template)
    tokens = _encode(tokenizer, prompt, chat)
    config = read_config(checkpoint).get_text_config()
    context = context_length(config) or math.inf
    check_prompt(tokens, config.vocab_size, context, checkpoint)

    model = load(checkpoint.folder, scheme, getattr(torch, dtype), precision=precision)
    prepare_settings(model, tokenizer, checkpoint.folder)
    if seed is not None:
        torch.manual_seed(seed)
    run = partial(generate_tokens, model, tokenizer, temperature=temperature)
    count = int(min(max_new_tokens, context - len(tokens)))
    try:
        result = run(tokens, count, continues_prompt=not chat, on_text=on_text)
    except (OSError, NonFiniteLogits):
        raise
    except Exception as error:
        if (key := find_faulty_setting(model, partial(run, tokens[-2:], 2))) is None:
            raise
        value = getattr(model.generation_config, key)
        raise ValueError(
            f"{files.settings_file(checkpoint.folder)}: {key} is {value!r:.80}: {error}"
        ) from error
    warn_if_cut(result, max_new_tokens, context)
    return result


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat:
        with error_context(TEMPLATE_FAILED):
            message = {"role": "user", "content": prompt}
            tokens = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_dict=False)
    else:
        tokens = tokenizer.encode(prompt)
    return list(tokens)


def context_length(config: Any) -> int | None:
    """Return the most tokens that a text config allows, with RoPE scaling; None if it states no limit."""
    stated = getattr(config, "max_position_embeddings", None)
    if stated is None or stated <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope.get("factor")
    if (
        rope.get("rope_type") not in _CONTEXT_SCALING
        or not isinstance(factor, int | float)
        or math.isinf(factor)
    ):
        return int(stated)
    return int(max(stated, (rope.get("original_max_position_embeddings") or stated) * factor))


def _token_ids(settings: Any, key: str, file: Path) -> list[int]:
    return token_ids(getattr(settings, key, None), key, file)


def prepare_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """Check the model's generation settings, and set them for one streamed answer."""
    settings, config, file = (
        model.generation_config,
        model.config.get_text_config(),
        files.settings_file(folder),
    )
    for key in ("bos_token_id", "pad_token_id", *_FORCED):
        ids = _token_ids(settings, key, file)
        if key in _FORCED and not all(0 <= each < config.vocab_size for each in ids):
            raise ValueError(
                f"{file}: {key} is {getattr(settings, key)!r:.80}, but there are {config.vocab_size} tokens"
            )
    # A fine-tune often names its end of turn in only one of its files.
    stops = _token_ids(settings, "eos_token_id", file) + _token_ids(tokenizer, "eos_token_id", folder)
    stops = stops or _token_ids(config, "eos_token_id", folder / files.CONFIG)
    settings.eos_token_id = list(dict.fromkeys(stops)) or None
    if settings.pad_token_id is None and stops:
        settings.pad_token_id = stops[0]  # unused, but warned about
    warn_of_cache(settings.cache_implementation, file)
    settings.cache_implementation = settings.max_length = None
    settings.num_beams = settings.num_return_sequences = 1
    # Fine-tunes keep `use_cache: false` from training, where each token would then cost a whole prompt.
    settings.use_cache = True
    settings.return_dict_in_generate = settings.output_attentions = settings.output_hidden_states = False


def find_faulty_setting(model: Any, trial: Callable[[], object]) -> str | None:
    """Return the first generation setting with which `trial` raises, if it passes without any.

    transformers checks few of them, and a bad one fails deep inside `generate`, under another name.
    """
    original, key = model.generation_config, None
    try:
        with suppress(Exception):
            model.generation_config = settings = GenerationConfig()  # type: ignore[no-untyped-call]
            trial()
            for key in original.to_diff_dict():
                setattr(settings, key, copy.deepcopy(getattr(original, key)))
                trial()
            return None
        return key
    finally:
        model.generation_config = original
