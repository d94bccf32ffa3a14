"""Hugging Face's FP8 format: what it puts in config.json, and how it pairs weights with scales."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.formats import Scheme, get_scheme

_SCHEMES = ("fp8-block128", "fp8-group128")

# Despite the name, codes are multiplied by this scale.
SCALE_SUFFIX = "_scale_inv"


def storable_scheme(name: str) -> Scheme:
    scheme = get_scheme(name)
    if scheme.name not in _SCHEMES:
        raise ValueError(f"scheme is {name!r}, but checkpoints can hold only {' or '.join(_SCHEMES)}")
    return scheme


def quantization_config(scheme: Scheme, float_modules: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": list(float_modules),
    }


def scheme_of(config: Mapping[str, Any], file: Path) -> Scheme | None:
    """The scheme that a config declares. Shapes cannot tell: 192 rows in 2 blocks are not 96 a block."""
    settings = config.get("quantization_config")
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: quantization_config should be an object, not {settings!r}")
    settings = {"quant_method": None, "weight_block_size": [128, 128], **settings}
    for key, supported in (("quant_method", "fp8"), ("fmt", "e4m3"), ("activation_scheme", "dynamic")):
        if settings.get(key, supported) != supported:
            raise ValueError(f"{file}: {key} is {settings[key]!r}; only {supported!r} is supported")
    schemes = [get_scheme(name) for name in _SCHEMES]
    for scheme in schemes:
        if settings["weight_block_size"] == list(scheme.block):
            return scheme
    blocks = " and ".join(str(list(scheme.block)) for scheme in schemes)
    raise ValueError(
        f"{file}: weight_block_size is {settings['weight_block_size']!r}; supported are {blocks}"
    )


def pair_scales(tensors: Mapping[str, StoredTensor], scheme: Scheme | None) -> dict[str, StoredTensor]:
    """The scale of each FP8 weight, by the weight's name."""
    scales = {}
    for name, tensor in tensors.items():
        if name.endswith(SCALE_SUFFIX):
            weight = tensors.get(name.removesuffix(SCALE_SUFFIX))
            if weight is None or weight.dtype != "F8_E4M3":
                found = "missing" if weight is None else f"{weight.dtype}, not F8_E4M3"
                raise ValueError(f"{tensor} is a scale, but its weight is {found}")
        elif tensor.dtype == "F8_E4M3":
            if scheme is None:
                raise ValueError(f"{tensor} is FP8, but config.json has no quantization_config")
            scales[name] = _scale_of(tensor, tensors, scheme)
    return scales


def _scale_of(weight: StoredTensor, tensors: Mapping[str, StoredTensor], scheme: Scheme) -> StoredTensor:
    if len(weight.shape) != 2:
        raise ValueError(f"{weight} has shape {list(weight.shape)}; only matrices are supported in FP8")
    scale = tensors.get(weight.name + SCALE_SUFFIX)
    if scale is None:
        raise ValueError(f"{weight} is FP8, but its scale {weight.name}{SCALE_SUFFIX} is missing")
    if scale.dtype not in FLOATS:
        raise ValueError(f"{scale} has type {scale.dtype}; supported are {', '.join(FLOATS)}")
    expected = list(scheme.scale_shape(weight.shape))
    if list(scale.shape) != expected:
        raise ValueError(
            f"{scale} has shape {list(scale.shape)}, but a {list(weight.shape)} weight "
            f"in blocks of {list(scheme.block)} needs {expected}"
        )
    return scale
