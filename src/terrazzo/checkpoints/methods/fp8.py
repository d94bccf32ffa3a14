"""Hugging Face's FP8 format, with DeepSeek's FP4 experts."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

from terrazzo.checkpoints.encodings import Block, Encoding, scale_name
from terrazzo.checkpoints.methods.base import EXPONENTS, SCALES, Method, Tensors, find_scale
from terrazzo.checkpoints.tensors import StoredTensor
from terrazzo.formats import Scheme

# Whatever its name, codes are multiplied by the scale.
_SUFFIXES = ("_scale_inv", ".scale", "_scale")
# When transformers saves Granite's experts, it gives their codes the old names back, but not their scales.
_RENAMED = {
    "input_linear.weight": ("..experts.gate_up_proj_scale_inv",),
    "output_linear.weight": ("..experts.down_proj_scale_inv",),
}
_MX_BLOCK = (1, 32)


class Fp8(Method):
    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        self.choice(settings, "fmt", ("e4m3",))
        self.choice(settings, "activation_scheme", ("dynamic", "static"))
        self.choice(settings, "scale_fmt", ("float", "ue8m0"))
        self.names_block = "weight_block_size" in settings
        default = _MX_BLOCK if settings["quant_method"] == "mxfp8" else (128, 128)
        # Shapes cannot tell: 192 rows in 2 blocks are not 96 a block.
        sizes = settings.get("weight_block_size", default)
        self.weight_block: Block = (None, None) if sizes is None else self.block(sizes, "weight_block_size")

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if codes.dtype == "I8" and len(codes.shape) > 1:
            suffix, dtype = find_scale(codes, codes.name, _SUFFIXES, EXPONENTS, tensors)
            return Encoding("mxfp4", _MX_BLOCK, "I8", dtype, suffix)
        if codes.dtype != "F8_E4M3":
            return None
        suffixes = _SUFFIXES + _RENAMED.get(".".join(codes.name.split(".")[-2:]), ())
        suffix, dtype = find_scale(codes, codes.name, suffixes, SCALES, tensors)
        # Checkpoints with one scale a matrix often leave the block out of their config.
        is_single = prod(tensors[scale_name(codes.name, suffix)].shape) == prod(codes.shape[:-2])
        block = (
            (None, None) if is_single and suffix == "_scale" and not self.names_block else self.weight_block
        )
        return Encoding("fp8-row", block, "F8_E4M3", dtype, suffix)


def encoding_for(scheme: Scheme) -> Encoding:
    scale_dtype = "U8" if scheme.scale.is_power_of_two else "F32"
    return Encoding("fp8-row", scheme.block, "F8_E4M3", scale_dtype, _SUFFIXES[0])


def settings_for(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        **({"scale_fmt": "ue8m0"} if encoding.scale_dtype in EXPONENTS else {}),
        "activation_scheme": "dynamic",
        "weight_block_size": list(encoding.block),
        "modules_to_not_convert": list(float_modules),
    }
