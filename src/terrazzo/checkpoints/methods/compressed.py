"""The compressed-tensors format."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.checkpoints.encodings import Block, Encoding
from terrazzo.checkpoints.methods.base import EXPONENTS, SCALES, Method, Tensors, find_scale
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import float8_e4m3fn

_FORMATS = {
    "fp8-row": "float-quantized",
    "int8-row": "pack-quantized",
    "int4-group128": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_ONLY_READ = ("int-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")
_READABLE = (*dict.fromkeys(_FORMATS.values()), *_ONLY_READ)
_PACKED = "_packed"


class _Group(NamedTuple):
    """One of `config_groups`."""

    targets: list[str]
    kind: str
    bits: int
    block: Block
    is_symmetric: bool


class CompressedTensors(Method):
    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        self.choice(settings, "format", _READABLE)
        self.choice(self._object(settings, "sparsity_config"), "format", ("dense",))
        if any(self._object(settings, "transform_config").values()):
            raise ValueError(f"{file}: transform_config is not supported")
        groups = self._object(settings, "config_groups")
        described = (self._object(groups, name) for name in groups)
        self.groups = [self._group(group) for group in described if group.get("weights") is not None]

    def _object(self, settings: Mapping[str, Any], key: str) -> dict[str, Any]:
        value = {} if settings.get(key) is None else settings[key]
        if not isinstance(value, dict):
            raise ValueError(f"{self.file}: {key} should be an object, not {value!r}")
        return value

    def _group(self, group: Mapping[str, Any]) -> _Group:
        self.choice(group, "format", _READABLE)
        weights, targets = self._object(group, "weights"), group.get("targets")
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise ValueError(f"{self.file}: targets is {targets!r}; it should be a list of names")
        kind, bits = self.choice(weights, "type", ("int", "float")), self.choice(weights, "num_bits", (8, 4))
        is_symmetric = self.choice(
            weights, "symmetric", (True, False) if (kind, bits) == ("int", 4) else (True,)
        )
        return _Group(targets, kind, bits, self._block_of(weights), is_symmetric)

    def _block_of(self, weights: Mapping[str, Any]) -> Block:
        width = weights.get("group_size")
        default = "tensor" if width is None else "channel" if width == -1 else "group"
        choices = dict.fromkeys((default, "tensor", "channel", "group", "tensor_group", "block"))
        strategy = self.choice(weights, "strategy", tuple(choices))
        if strategy == "block":
            sizes = weights.get("block_structure")
            if isinstance(sizes, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", sizes):
                sizes = [int(size) for size in sizes.split("x")]
            return self.block(sizes, "block_structure")
        if strategy.endswith("group"):
            return 1, self.width(width, "group_size")
        return (1 if strategy == "channel" else None), None

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        is_packed = codes.name.endswith(_PACKED)
        is_companion = codes.name.endswith(("_scale", "_zero_point"))
        if not is_packed and (is_companion or codes.dtype not in ("F8_E4M3", "I8")):
            return None
        name = codes.name.removesuffix(_PACKED)
        if order := tensors.get(f"{name}_g_idx"):
            raise ValueError(f"{order} reorders the columns (actorder), which is not supported")
        group = self._group_of(codes)
        family, dtype = _family(group, is_packed)
        scales = {"mxfp4": EXPONENTS, "nvfp4": ("F8_E4M3",), "fp8-row": SCALES}.get(family, FLOATS)
        _, scale_dtype = find_scale(codes, name, ("_scale",), scales, tensors)
        if not group.is_symmetric and (not is_packed or group.block[0] != 1):
            raise ValueError(f"{codes} has zero points, which are supported only in packed rows or groups")
        suffix = _PACKED if is_packed else ""
        return Encoding(family, group.block, dtype, scale_dtype, "_scale", suffix, not group.is_symmetric)

    def _group_of(self, codes: StoredTensor) -> _Group:
        """As in the library, a module's name comes before a pattern, and that before its class."""
        module = codes.name.rpartition(".")[0]
        targets = [(target, group) for group in self.groups for target in group.targets]
        for target, group in sorted(targets, key=lambda pair: (pair[0].startswith("re:"), pair[0])):
            try:
                if re.match(target[3:], module) if target.startswith("re:") else target == module:
                    return group
            except re.error as error:
                raise ValueError(f"{self.file}: the target {target!r} is no pattern: {error}") from None
        for group in self.groups:
            if "Linear" in group.targets or len(self.groups) == 1:
                return group
        raise ValueError(f"{codes} is quantised, but none of the config_groups in config.json targets it")


def _family(group: _Group, is_packed: bool) -> tuple[str, str]:
    """And the dtype of the codes. Integers of any width take a byte each, unless they are packed."""
    if group.kind == "int" and is_packed:
        return ("int4-group128" if group.bits == 4 else "int8-row"), "I32"
    if group.kind == "int":
        return "int8-row", "I8"
    if group.bits == 8:
        return "fp8-row", "F8_E4M3"
    return ("nvfp4" if group.block == (1, 16) else "mxfp4"), "U8"


def encoding_for(scheme: Scheme, block: Block) -> Encoding:
    kind = "float" if scheme.element.is_float else "int"
    is_packed = scheme.element is not float8_e4m3fn
    family, dtype = _family(_Group([], kind, scheme.element.bits, block, True), is_packed)
    scale_dtype = "U8" if scheme.scale.is_power_of_two else "F8_E4M3" if family == "nvfp4" else "F32"
    return Encoding(family, block, dtype, scale_dtype, "_scale", _PACKED if is_packed else "")


def settings_for(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    """Only the weights are quantised."""
    (height, width), element = encoding.block, encoding.scheme.element
    family, has_exponents = encoding.family, encoding.scale_dtype == "U8"
    grouped = "tensor_group" if family == "nvfp4" else "group"
    weights = {
        "num_bits": element.bits,
        "type": "float" if element.is_float else "int",
        "symmetric": True,
        "dynamic": False,
        "strategy": grouped if width else "channel" if height else "tensor",
        "group_size": width,
    }
    if encoding.scale_dtype != "F32":
        weights["scale_dtype"] = "torch.uint8" if has_exponents else "torch.float8_e4m3fn"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": _FORMATS[family]}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _FORMATS[family],
        "config_groups": {"group_0": group},
        "ignore": list(float_modules),
    }
