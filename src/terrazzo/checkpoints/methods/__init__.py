"""The values of `quant_method`: what each puts in config.json, and how it names and types its tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from terrazzo.checkpoints.methods.base import Method
from terrazzo.checkpoints.methods.compressed import CompressedTensors
from terrazzo.checkpoints.methods.fp8 import Fp8
from terrazzo.checkpoints.methods.mxfp4 import Mxfp4

METHODS: dict[str, type[Method]] = {
    "fp8": Fp8,
    "mxfp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
}


def settings_of(config: Mapping[str, Any]) -> Any:
    """Return the `quantization_config` of a config, or of the text model inside it."""
    settings, text_config = config.get("quantization_config"), config.get("text_config")
    if settings is None and isinstance(text_config, dict):
        return text_config.get("quantization_config")
    return settings


def method_of(config: Mapping[str, Any], file: Path) -> Method | None:
    """Return the quantisation method that a config declares, or None for a float checkpoint."""
    settings = settings_of(config)
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: quantization_config should be an object, not {settings!r}")
    name = settings.get("quant_method")
    if not isinstance(name, str) or name not in METHODS:
        raise ValueError(f"{file}: quant_method is {name!r}; supported are {', '.join(METHODS)}")
    return METHODS[name](settings, file)


__all__: list[str] = []
