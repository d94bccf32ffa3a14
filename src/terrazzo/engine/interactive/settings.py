"""A checkpoint's generation_config.json, as `SamplingParams`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from terrazzo.checkpoints import files
from terrazzo.diagnostics import warn_once
from terrazzo.engine.sampling import SamplingParams
from terrazzo.models.config import Config

# Past these, dividing by the temperature leaves float32's range, and sampling is greedy or uniform anyway.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-20, 1e20
_TRANSFORMERS_TOP_K = 50
# The settings that the engine has, with their names there. Filters apply only to sampling.
_KNOWN = {"repetition_penalty": "repetition_penalty", "stop_strings": "stop"}
_KNOWN_FILTERS = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# Settings that only transformers has, and the value at which each does nothing.
_FOREIGN = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_FOREIGN_FILTERS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


def token_ids(value: Any, key: str, file: Path) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in ids):
        raise ValueError(f"{file}: {key} is {value!r:.80}; it should be a token id, or a list of them")
    return ids


def bounded_temperature(temperature: float) -> float:
    if not math.isfinite(temperature):
        raise ValueError(f"temperature is {temperature}; it should be a finite number")
    return min(temperature, _MAX_TEMPERATURE) if temperature >= _MIN_TEMPERATURE else 0.0


def warn_of_cache(name: object, file: Path) -> None:
    # Gemma's checkpoints say "hybrid", which transformers itself reads as "dynamic".
    if name not in (None, "dynamic", "hybrid"):
        warn_once("%s: cache_implementation %r is ignored; the KV cache is always dynamic", file, name)


def read_sampling(folder: Path, given: Mapping[str, Any]) -> tuple[SamplingParams, list[str]]:
    """Return the model's settings, overridden by the fields that are `given` and not None.

    The second result describes each setting that would change the answer, but that the engine lacks.
    """
    config = Config(files.read_json(file := files.settings_file(folder)), str(file))
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        token_ids(config.settings.get(key), key, file)
    warn_of_cache(config.settings.get("cache_implementation"), file)
    given = {name: value for name, value in given.items() if value is not None}
    if "temperature" not in given:
        given["temperature"] = config.number("temperature", 1, is_positive=False) * config.flag("do_sample")
    given["temperature"] = bounded_temperature(given["temperature"])

    is_sampled = given["temperature"] > 0
    params = SamplingParams(top_k=_TRANSFORMERS_TOP_K * is_sampled)
    for key, name in (_KNOWN | _KNOWN_FILTERS if is_sampled else _KNOWN).items():
        if key in config and name not in given:
            try:
                params = replace(params, **{name: config.settings[key]})
            except (TypeError, ValueError) as error:
                raise ValueError(f"{file}: {key} cannot be used: {error}") from None
    foreign = [
        f"{file}: {key} is {config.settings[key]!r:.80}, which the engine does not apply"
        for key, neutral in (_FOREIGN | _FOREIGN_FILTERS if is_sampled else _FOREIGN).items()
        if key in config and config.settings[key] != neutral
    ]
    return replace(params, **given), foreign
