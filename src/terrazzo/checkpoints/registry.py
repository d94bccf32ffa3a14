"""Finds a checkpoint's `quantization_config`, and the method that it names."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from terrazzo.checkpoints.files import MODELOPT_CONFIG, read_json
from terrazzo.checkpoints.methods import Method

# Each method's module and class. A module is imported only when it is needed, to keep start-up short.
METHODS = {
    "fp8": ("methods", "Fp8"),
    "mxfp8": ("methods", "Fp8"),
    "compressed-tensors": ("methods", "CompressedTensors"),
    "mxfp4": ("methods", "Mxfp4"),
    "modelopt": ("vendors", "ModelOpt"),
    "quark": ("vendors", "Quark"),
    "fbgemm_fp8": ("vendors", "FbgemmFp8"),
    "awq": ("qweight", "Awq"),
    "gptq": ("qweight", "Gptq"),
}


def settings_of(config: Mapping[str, Any]) -> Any:
    """Return the `quantization_config` of a config, or of the text model inside it."""
    settings, text_config = config.get("quantization_config"), config.get("text_config")
    if settings is None and isinstance(text_config, dict):
        return text_config.get("quantization_config")
    return settings


def with_modelopt_settings(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Complete a config from older releases of ModelOpt, which name no method, or use a file of their own."""
    settings = settings_of(config)
    if settings is None and (file := folder / MODELOPT_CONFIG).is_file():
        settings = read_json(file).get("quantization")
        if not isinstance(settings, dict) or "quant_algo" not in settings:
            raise ValueError(f"{file} has no quantization.quant_algo")
    if isinstance(settings, dict) and "quant_algo" in settings and "quant_method" not in settings:
        return config | {"quantization_config": settings | {"quant_method": "modelopt"}}
    return config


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
    module, kind = METHODS[name]
    method: Method = getattr(import_module(f"terrazzo.checkpoints.{module}"), kind)(settings, file)
    return method
