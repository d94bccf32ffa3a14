"""What a checkpoint says about generating: its context length, its stop tokens, and its settings' faults."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from terrazzo.checkpoints import files
from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.metadata import settings_file

# These types of RoPE stretch the context by `factor`, and may leave `max_position_embeddings` as it was.
_STRETCHING = ("linear", "dynamic", "yarn")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")


def context_length(config: Any) -> int | None:
    """The most tokens that a text config allows, with its RoPE scaling; None if it states no limit."""
    stated = getattr(config, "max_position_embeddings", None)
    if stated is None or stated <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope.get("factor")
    if rope.get("rope_type") not in _STRETCHING or not isinstance(factor, int | float) or math.isinf(factor):
        return int(stated)
    return int(max(stated, (rope.get("original_max_position_embeddings") or stated) * factor))


def _token_ids(settings: Any, key: str, file: Path) -> list[int]:
    value = getattr(settings, key, None)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in ids):
        raise ValueError(f"{file}: {key} is {value!r:.80}; it should be a token id, or a list of them")
    return ids


def settle_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """Checks the model's generation settings, and makes them those of one streamed answer."""
    settings, config, file = model.generation_config, model.config.get_text_config(), settings_file(folder)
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
    # Gemma's checkpoints say "hybrid", which transformers itself reads as "dynamic".
    if (cache := settings.cache_implementation) not in (None, "dynamic", "hybrid"):
        warn_once("%s: cache_implementation %r is ignored; the KV cache is always dynamic", file, cache)
    settings.cache_implementation = settings.max_length = None
    settings.num_beams = settings.num_return_sequences = 1
    # Fine-tunes keep `use_cache: false` from training, where each token would then cost a whole prompt.
    settings.use_cache = True
    settings.return_dict_in_generate = settings.output_attentions = settings.output_hidden_states = False


def faulty_setting(model: Any, trial: Callable[[], object]) -> str | None:
    """The first of the model's generation settings with which `trial` raises, if it passes without any.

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
