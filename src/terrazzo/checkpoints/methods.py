"""What a `quant_method` is, and the three that are written as well as read: their configs and tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from terrazzo.checkpoints.files import MAX_GROUPS, check_limit
from terrazzo.checkpoints.tensors import DTYPE_NAMES, FLOATS, StoredTensor
from terrazzo.checkpoints.values import Block, Encoding, Value, encoded_value, scale_name
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import float8_e4m3fn
from terrazzo.ops.quantization.search import stored_scale_dtype

Tensors: TypeAlias = Mapping[str, StoredTensor]

# ue8m0 scales come in their own type, or as its bytes.
EXPONENTS = ("F8_E8M0", "U8")
SCALES = (*FLOATS, *EXPONENTS)
# Whatever its name, codes are multiplied by the scale.
_FP8_SUFFIXES = ("_scale_inv", ".scale", "_scale")
# When transformers saves Granite's experts, it gives their codes the old names back, but not their scales.
_RENAMED = {
    "input_linear.weight": ("..experts.gate_up_proj_scale_inv",),
    "output_linear.weight": ("..experts.down_proj_scale_inv",),
}
MX_BLOCK = (1, 32)
# compressed-tensors' name for the format of each scheme family.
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


class Method(ABC):
    """A checked `quantization_config`. Keys that the method does not know are ignored."""

    # The names, within an attention layer, that the scales of an FP8 cache's keys and values may have.
    kv_scales: tuple[Sequence[str], Sequence[str]] = (), ()

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        self.file = file

    @abstractmethod
    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        """Return the encoding of the weight whose codes this tensor holds; None for any other tensor."""

    def choice(self, settings: Mapping[str, Any], key: str, choices: Sequence[Any]) -> Any:
        """Return a setting, which must be one of `choices`; the first is the default."""
        value = choices[0] if settings.get(key) is None else settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise ValueError(f"{self.file}: {key} is {value!r}; supported: {', '.join(map(repr, choices))}")
        return value

    def block(self, sizes: Any, key: str) -> tuple[int, int]:
        if not (isinstance(sizes, list | tuple) and len(sizes) == 2 and all(map(_is_size, sizes))):
            raise ValueError(f"{self.file}: {key} is {sizes!r}; it should be two positive integers")
        return int(sizes[0]), int(sizes[1])

    def size(self, value: Any, key: str) -> int:
        if not _is_size(value):
            raise ValueError(f"{self.file}: {key} is {value!r}; it should be a positive integer")
        return int(value)

    def section(self, settings: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Return a setting that is an object, or an empty one if it is absent."""
        value = {} if settings.get(key) is None else settings[key]
        if not isinstance(value, dict):
            raise ValueError(f"{self.file}: {key} should be an object, not {value!r}")
        return value

    def refuse(self, settings: Mapping[str, Any], *keys: str) -> None:
        """Raise if any of these settings is in use."""
        for key in keys:
            if settings.get(key):
                raise ValueError(f"{self.file}: {key} is not supported")


def is_fp8_scheme(scheme: Any) -> bool:
    """Whether a `kv_cache_scheme` describes a cache in FP8."""
    return isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**31 and value % 1 == 0


def find_scale(
    codes: StoredTensor, weight: str, suffixes: Sequence[str], dtypes: Collection[str], tensors: Tensors
) -> tuple[str, str]:
    """Return the suffix and the dtype of a weight's scale tensor."""
    for suffix in suffixes:
        if scale := tensors.get(scale_name(weight, suffix)):
            if scale.dtype not in dtypes:
                raise ValueError(f"{scale} has type {scale.dtype}; supported are {', '.join(dtypes)}")
            return suffix, scale.dtype
    raise ValueError(f"{codes} is quantised, but its scale {scale_name(weight, suffixes[0])} is missing")


class Fp8(Method):
    """Hugging Face's FP8 format, with DeepSeek's FP4 experts."""

    kv_scales = ("k_scale", "kv_scale"), ("v_scale", "kv_scale")

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        self.choice(settings, "fmt", ("e4m3", "float8_e4m3fn"))
        self.choice(settings, "activation_scheme", ("dynamic", "static"))
        self.choice(settings, "scale_fmt", ("float", "ue8m0"))
        self.names_block = "weight_block_size" in settings
        default = MX_BLOCK if settings["quant_method"] == "mxfp8" else (128, 128)
        # Shapes cannot tell: 192 rows in 2 blocks are not 96 a block.
        sizes = settings.get("weight_block_size", default)
        self.weight_block: Block = (None, None) if sizes is None else self.block(sizes, "weight_block_size")

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if codes.dtype == "I8" and len(codes.shape) > 1:
            suffix, dtype = find_scale(codes, codes.name, _FP8_SUFFIXES, EXPONENTS, tensors)
            return Encoding("mxfp4", MX_BLOCK, "I8", dtype, suffix)
        if codes.dtype != "F8_E4M3":
            return None
        suffixes = _FP8_SUFFIXES + _RENAMED.get(".".join(codes.name.split(".")[-2:]), ())
        suffix, dtype = find_scale(codes, codes.name, suffixes, SCALES, tensors)
        # Checkpoints with one scale a matrix often leave the block out of their config.
        is_single = prod(tensors[scale_name(codes.name, suffix)].shape) == prod(codes.shape[:-2])
        block = (
            (None, None) if is_single and suffix == "_scale" and not self.names_block else self.weight_block
        )
        return Encoding("fp8-row", block, "F8_E4M3", dtype, suffix)


def fp8_encoding(scheme: Scheme) -> Encoding:
    scale_dtype = "U8" if scheme.scale.is_power_of_two else "F32"
    return Encoding("fp8-row", scheme.block, "F8_E4M3", scale_dtype, _FP8_SUFFIXES[0])


def fp8_settings(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        **({"scale_fmt": "ue8m0"} if encoding.scale_dtype in EXPONENTS else {}),
        "activation_scheme": "dynamic",
        "weight_block_size": list(encoding.block),
        "modules_to_not_convert": list(float_modules),
    }


class Mxfp4(Method):
    """The format of gpt-oss: experts in MXFP4, and all else in floats."""

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if not codes.name.endswith("_blocks"):
            return None
        _, dtype = find_scale(codes, codes.name.removesuffix("_blocks"), ("_scales",), EXPONENTS, tensors)
        return mxfp4_encoding(dtype)


def mxfp4_encoding(scale_dtype: str = "U8") -> Encoding:
    return Encoding("mxfp4", (1, 32), "U8", scale_dtype, "_scales", "_blocks")


def mxfp4_settings(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(float_modules)}


class _Group(NamedTuple):
    """How one of `config_groups` stores its weights."""

    kind: str
    bits: int
    block: Block
    is_symmetric: bool


class CompressedTensors(Method):
    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        self.choice(settings, "format", _READABLE)
        self.choice(self.section(settings, "sparsity_config"), "format", ("dense",))
        if any(self.section(settings, "transform_config").values()):
            raise ValueError(f"{file}: transform_config is not supported")
        if is_fp8_scheme(settings.get("kv_cache_scheme")):
            self.kv_scales = ("k_scale",), ("v_scale",)
        groups = self.section(settings, "config_groups")
        # Some writers make a group for each layer. Those that store their weights alike count as one.
        numbers: dict[_Group, int] = {}
        targets = []
        for name in groups:
            group = self.section(groups, name)
            if group.get("weights") is not None:
                number = numbers.setdefault(self._group(group), len(numbers))
                targets += [(target, number) for target in self._targets(group)]
        self.groups = list(numbers)
        check_limit(len(self.groups), MAX_GROUPS, file, "kinds of config_groups")
        targets.sort()
        self.by_name = dict(reversed(targets))
        self.by_pattern = [(self._pattern(target), n) for target, n in targets if target.startswith("re:")]

    def _targets(self, group: Mapping[str, Any]) -> list[str]:
        targets = group.get("targets")
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise ValueError(f"{self.file}: targets is {targets!r}; it should be a list of names")
        return targets

    def _group(self, group: Mapping[str, Any]) -> _Group:
        self.choice(group, "format", _READABLE)
        weights = self.section(group, "weights")
        kind, bits = self.choice(weights, "type", ("int", "float")), self.choice(weights, "num_bits", (8, 4))
        is_symmetric = self.choice(weights, "symmetric", (True, False) if kind == "int" else (True,))
        return _Group(kind, bits, self._block_of(weights), is_symmetric)

    def _block_of(self, weights: Mapping[str, Any]) -> Block:
        width: Any = weights.get("group_size")
        default = "tensor" if width is None else "channel" if width == -1 else "group"
        choices = dict.fromkeys((default, "tensor", "channel", "group", "tensor_group", "block"))
        strategy = self.choice(weights, "strategy", tuple(choices))
        if strategy == "block":
            sizes = weights.get("block_structure")
            if isinstance(sizes, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", sizes):
                sizes = [int(size) for size in sizes.split("x")]
            return self.block(sizes, "block_structure")
        if strategy.endswith("group"):
            return 1, self.size(width, "group_size")
        return (1 if strategy == "channel" else None), None

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        is_packed = codes.name.endswith(_PACKED)
        is_companion = codes.name.endswith(("_scale", "_zero_point"))
        if not is_packed and (is_companion or codes.dtype not in ("F8_E4M3", "I8")):
            return None
        if len(self.groups) == 1:
            encoding = _encoding(self.groups[0], codes, tensors)
        else:
            encoding = self._encoding_among_groups(codes, tensors)
        if not (groups := tensors.get(f"{encoding.weight_name(codes.name)}_g_idx")):
            return encoding
        if len(codes.shape) != 2 or encoding.block[0] != 1:
            raise ValueError(f"{groups} reorders the columns, which is supported only for a matrix in groups")
        return replace(encoding, groups_suffix="_g_idx").with_order_of(groups)

    def _encoding_among_groups(self, codes: StoredTensor, tensors: Tensors) -> Encoding:
        """Pick the group by its targets, or else by the tensors.

        Targets name modules as the writer held them in memory, where experts are fused and wrappers add
        prefixes. So the name on disk may match no target, or the wrong one.
        """
        module = codes.name.rpartition(".")[0]
        fits: dict[int, Value] = {}
        errors: dict[int, ValueError] = {}
        for number, group in enumerate(self.groups):
            try:
                encoding = _encoding(group, codes, tensors)
                fits[number] = encoded_value(codes.name.removesuffix(_PACKED), encoding, tensors)
            except ValueError as error:
                errors[number] = error
        targeted = self._targeting(module)
        if not fits:
            if targeted:
                raise errors[targeted[0]]
            raise ValueError(f"{codes} is quantised, but none of the config_groups in config.json fits it")

        # A symmetric group also fits an asymmetric weight, but leaves its zero points over.
        most = max(len(value.parts) for value in fits.values())
        fits = {number: value for number, value in fits.items() if len(value.parts) == most}
        chosen = [number for number in targeted if number in fits][:1] or list(fits)
        if len({effective_encoding(fits[number]) for number in chosen}) > 1:
            raise ValueError(
                f"{codes} fits several of the config_groups in config.json, and none has its name among "
                "its targets; add the name to the right one"
            )
        return _encoding(self.groups[chosen[0]], codes, tensors)

    def _targeting(self, module: str) -> list[int]:
        """List the groups that target a module, in the library's order: by name, pattern, then class."""
        numbers = [self.by_name[module]] if module in self.by_name else []
        numbers += [number for pattern, number in self.by_pattern if pattern.match(module)]
        # Experts may not have been Linear layers in memory.
        if "Linear" in self.by_name and not re.search(r"\bexperts\b", module):
            numbers.append(self.by_name["Linear"])
        return numbers

    def _pattern(self, target: str) -> re.Pattern[str]:
        try:
            return re.compile(target.removeprefix("re:"))
        except re.error as error:
            raise ValueError(f"{self.file}: the target {target!r} is no pattern: {error}") from None


def _encoding(group: _Group, codes: StoredTensor, tensors: Tensors) -> Encoding:
    is_packed = codes.name.endswith(_PACKED)
    family, dtype = _family(group, is_packed)
    scales = {"mxfp4": EXPONENTS, "nvfp4": ("F8_E4M3",), "fp8-row": SCALES}.get(family, FLOATS)
    _, scale_dtype = find_scale(codes, codes.name.removesuffix(_PACKED), ("_scale",), scales, tensors)
    if not group.is_symmetric and (not is_packed or group.block[0] != 1):
        raise ValueError(f"{codes} has zero points, which are supported only in packed rows or groups")
    suffix = _PACKED if is_packed else ""
    return Encoding(family, group.block, dtype, scale_dtype, "_scale", suffix, not group.is_symmetric)


def effective_encoding(value: Value) -> Encoding:
    """The value's encoding, with blocks clamped to its shape, so that equivalent ones compare equal."""
    assert value.encoding is not None
    (height, width), (rows, columns) = value.encoding.block, value.shape[-2:]
    return replace(value.encoding, block=(min(height or rows, rows), min(width or columns, columns)))


def _family(group: _Group, is_packed: bool) -> tuple[str, str]:
    """Return a group's scheme family and the dtype of its codes. Unpacked integers take a byte each."""
    if group.kind == "int" and is_packed:
        return ("int4-group128" if group.bits == 4 else "int8-row"), "I32"
    if group.kind == "int":
        return "int8-row", "I8"
    if group.bits == 8:
        return "fp8-row", "F8_E4M3"
    return ("nvfp4" if group.block == (1, 16) else "mxfp4"), "U8"


def compressed_encoding(scheme: Scheme, block: Block) -> Encoding:
    kind = "float" if scheme.element.is_float else "int"
    is_packed = scheme.element is not float8_e4m3fn
    family, dtype = _family(_Group(kind, scheme.element.bits, block, True), is_packed)
    scales = "U8" if scheme.scale.is_power_of_two else DTYPE_NAMES[stored_scale_dtype(scheme).name]
    return Encoding(family, block, dtype, scales, "_scale", _PACKED if is_packed else "")


def compressed_settings(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    """Return the `quantization_config` of a checkpoint in which only weights are quantised."""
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
    if encoding.scale_dtype not in FLOATS:
        weights["scale_dtype"] = "torch.uint8" if has_exponents else "torch.float8_e4m3fn"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": _FORMATS[family]}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _FORMATS[family],
        "config_groups": {"group_0": group},
        "ignore": list(float_modules),
    }
