"""The methods of NVIDIA's ModelOpt, AMD's Quark and FBGEMM, which store `weight` beside `weight_scale`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.checkpoints.files import MAX_GROUPS, check_limit
from terrazzo.checkpoints.methods import (
    EXPONENTS,
    MX_BLOCK,
    Method,
    Tensors,
    effective_encoding,
    find_scale,
    is_fp8_scheme,
)
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.checkpoints.values import Block, Encoding, encoded_value


class _Format(NamedTuple):
    """One way in which a config says that some of its weights are stored."""

    family: str
    block: Block
    codes_dtype: str = "F8_E4M3"
    scale_dtypes: Sequence[str] = FLOATS


_FP8_TENSOR = _Format("fp8-row", (None, None))
_FP8_ROW = _Format("fp8-row", (1, None))
_MXFP8 = _Format("fp8-row", MX_BLOCK, scale_dtypes=EXPONENTS)
_MXFP4 = _Format("mxfp4", MX_BLOCK, "U8", EXPONENTS)
_NVFP4 = _Format("nvfp4", (1, 16), "U8", ("F8_E4M3",))


class _ByTensors(Method):
    """A method whose config lists formats. A weight is in the one that its tensors fit.

    Configs name layers as the writer held them in memory, so their patterns may not match the names on disk.
    """

    def __init__(self, settings: Mapping[str, Any], file: Path, formats: Iterable[_Format]) -> None:
        super().__init__(settings, file)
        self.formats = list(dict.fromkeys(formats))
        check_limit(len(self.formats), MAX_GROUPS, file, "formats of weights")

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if codes.dtype not in ("F8_E4M3", "U8") or len(codes.shape) < 2 or codes.name.endswith("_scale"):
            return None
        if len(codes.shape) > 2:  # each writer has its own axes for the scales of a stack
            raise ValueError(f"{codes} has shape {list(codes.shape)}; this method is supported for matrices")
        formats = [each for each in self.formats if each.codes_dtype == codes.dtype]
        if not formats:
            raise ValueError(f"{codes} has type {codes.dtype}, which no format in config.json has")
        dtypes = dict.fromkeys(dtype for each in formats for dtype in each.scale_dtypes)
        suffix, dtype = find_scale(codes, codes.name, ("_scale",), dtypes, tensors)
        encodings = [
            Encoding(each.family, each.block, codes.dtype, dtype, suffix, global_suffix="_scale_2")
            for each in formats
            if dtype in each.scale_dtypes
        ]
        if len(encodings) == 1:
            return encodings[0]
        fits: dict[Encoding, Encoding] = {}
        for encoding in encodings:
            with suppress(ValueError):
                fits.setdefault(effective_encoding(encoded_value(codes.name, encoding, tensors)), encoding)
        if len(fits) != 1:
            raise ValueError(f"{codes} and its scales fit {len(fits)} of the formats in config.json, not one")
        return fits.popitem()[1]


class FbgemmFp8(_ByTensors):
    """FP8 with a scale for each row."""

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file, [_FP8_ROW])


_ALGORITHMS = {
    "fp8": _FP8_TENSOR,
    "fp8_per_channel_per_token": _FP8_ROW,
    "fp8_pb_wo": _Format("fp8-row", (128, 128)),
    "mxfp8": _MXFP8,
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
}


class ModelOpt(_ByTensors):
    """NVIDIA's format. Its NVFP4 is multiplied by `weight_scale_2`."""

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        self.file = file
        settings = self.section(settings, "quantization") or settings
        layers = [settings]
        if self.choice(settings, "quant_algo", (None, *_ALGORITHMS, "mixed_precision")) == "mixed_precision":
            listed = self.section(settings, "quantized_layers")
            layers = [self.section(listed, name) for name in listed]
        super().__init__(settings, file, (self._format(each) for each in layers if each.get("quant_algo")))
        cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        if cache == "FP8" or is_fp8_scheme(cache):
            self.kv_scales = ("k_proj.k_scale",), ("v_proj.v_scale",)

    def _format(self, layer: Mapping[str, Any]) -> _Format:
        self.refuse(layer, "pre_quant_scale", "has_zero_point")
        format = _ALGORITHMS[name := self.choice(layer, "quant_algo", tuple(_ALGORITHMS))]
        if name == "fp8_pb_wo" and layer.get("group_size"):
            size = self.size(layer["group_size"], "group_size")
            return format._replace(block=(size, size))
        if format in (_NVFP4, _MXFP8):
            self.choice(layer, "group_size", format.block[1:])
        return format

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if codes.name.endswith("pre_quant_scale"):
            raise ValueError(f"{codes} scales a layer's inputs, which is not supported")
        return super().encoding_of(codes, tensors)


# Quark's algorithms that leave only weights behind. Others, such as rotations, also transform activations.
_OFFLINE = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")


class Quark(_ByTensors):
    """AMD's format, in FP8, MXFP8 and MXFP4."""

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        self.file = file
        self.choice(self.section(settings, "export"), "weight_format", ("real_quantized",))
        algorithms = settings.get("algo_config") or []
        for each in algorithms if isinstance(algorithms, list) else [algorithms]:
            name = each.get("name") if isinstance(each, dict) else each
            self.choice({"algo_config": str(name)}, "algo_config", _OFFLINE)
        layers = [self.section(settings, "global_quant_config")]
        for key in ("layer_type_quant_config", "layer_quant_config", "kv_cache_quant_config"):
            listed = self.section(settings, key)
            layers += [self.section(listed, name) for name in listed]
        super().__init__(settings, file, (each for layer in layers if (each := self._format(layer))))
        outputs = [each for layer in layers if (each := layer.get("output_tensors"))]
        if outputs and all(isinstance(each, dict) and each.get("dtype") == "fp8_e4m3" for each in outputs):
            # A range that was measured before the norm and RoPE is not that of the cached keys.
            keys = ("k_proj.output_scale",) if settings.get("kv_cache_post_rope") else ()
            self.kv_scales = keys, ("v_proj.output_scale",)

    def _format(self, layer: Mapping[str, Any]) -> _Format | None:
        if layer.get("bias"):
            raise ValueError(f"{self.file}: a quantised bias is not supported")
        if isinstance(layer.get("weight"), list):
            raise ValueError(f"{self.file}: a weight that is quantised in several stages is not supported")
        weight = self.section(layer, "weight")
        dtype = self.choice(weight, "dtype", ("bfloat16", "float16", "fp8_e4m3", "fp4"))
        if dtype.endswith("float16"):
            return None
        schemes = (
            ("per_group",) if dtype == "fp4" else ("per_tensor", "per_channel", "per_block", "per_group")
        )
        scheme = self.choice(weight, "qscheme", schemes)
        if scheme == "per_tensor":
            return _FP8_TENSOR
        if scheme == "per_channel":
            self.choice(weight, "ch_axis", (0,))
            return _FP8_ROW
        if scheme == "per_block":
            return _Format("fp8-row", self.block(weight.get("block_size"), "block_size"))
        for key, choices in {"ch_axis": (-1, 1), "group_size": (32,), "scale_format": ("e8m0",)}.items():
            self.choice(weight, key, choices)
        return _MXFP4 if dtype == "fp4" else _MXFP8
