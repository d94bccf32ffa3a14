"""Routes plain `from_pretrained` to Terrazzo's loader, through transformers' table of quantisers.

transformers finds the files and builds the model without memory. While it loads, the model shows it an empty
state dict, so that it reads nothing. Then the model is filled as `load_model` fills its own.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig, modeling_utils
from transformers.quantizers import auto
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from terrazzo.checkpoints.files import CONFIG, check_config, parse_json
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.registry import settings_of, with_modelopt_settings
from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.adapter import accelerate
from terrazzo.integrations.transformers.architectures import with_known_type
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import check_dtype, check_precision, fill
from terrazzo.integrations.transformers.skeleton import Skeleton

# transformers keeps the other methods that `load_model` reads: it has loaders for them, also on GPUs.
METHODS = ("fp8", "mxfp8", "compressed-tensors", "mxfp4", "modelopt")
_TABLES = ("AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING")
_HOOKS: dict[Any, tuple[str, ...]] = {
    auto: _TABLES,
    modeling_utils: ("get_hf_quantizer",),
    HfQuantizer: ("update_device_map", "preprocess_model", "postprocess_model", "remove_quantization_config"),
    AutoHfQuantizer: ("supports_quant_method",),
    PreTrainedConfig: ("_dict_from_json_file", "_decode_special_floats"),
    GenerationConfig: ("_dict_from_json_file",),
}

_patches = ExitStack()


def enable(*, precision: Precision = "exact") -> None:
    """Make `from_pretrained` load FP8, compressed-tensors, MXFP4 and ModelOpt as `load_model` does.

    Args:
        precision: "exact", "fast" or "int8", as in `terrazzo.ops.linear`.
    """
    check_precision(precision)
    for owner, names in _HOOKS.items():
        for name in names:
            if name not in vars(owner):
                raise _moved(f"has no {owner.__name__}.{name}")
    disable()
    _Quantizer.precision = precision
    for table, ours in zip(_TABLES, (_Quantizer, _Settings), strict=True):
        for method in METHODS:
            _register(getattr(auto, table), method, ours)
    _wrap(AutoHfQuantizer, "supports_quant_method", _refusing_unknown_methods)
    _wrap(modeling_utils, "get_hf_quantizer", _warning_if_declined)
    _wrap(GenerationConfig, "_dict_from_json_file", lambda _, file: _read_config(Path(file)))
    decode = PreTrainedConfig._decode_special_floats
    _wrap(PreTrainedConfig, "_dict_from_json_file", lambda _, file: _read_config(Path(file), decode))
    if not isinstance(AutoHfQuantizer.from_config({"quant_method": "fp8"}), _Quantizer):
        disable()
        raise _moved(f"no longer picks its quantiser from {_TABLES[0]}")


def disable() -> None:
    """Undo `enable`: give `from_pretrained` its own loaders back. Loaded models stay as they are."""
    _patches.close()


def _register(table: dict[str, Any], method: str, ours: type) -> None:
    if method in table:
        _patches.callback(table.update, {method: table[method]})
    else:
        _patches.callback(table.pop, method)
    table[method] = ours


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    _patches.callback(setattr, owner, name, vars(owner)[name])
    wrapped = partial(wrapper, getattr(owner, name))
    setattr(owner, name, staticmethod(wrapped) if isinstance(owner, type) else wrapped)


def _warning_if_declined(choose: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    quantizer, *_ = chosen = choose(config, *args, **kwargs)
    if not isinstance(quantizer, _Quantizer):
        warn_once(
            "from_pretrained leaves %s to transformers and PyTorch, since %s",
            config.name_or_path or config.model_type,
            "it is not quantised; terrazzo.load_model runs float checkpoints too"
            if quantizer is None
            else f"its quant_method is none of {', '.join(METHODS)}",
        )
    return chosen


def _refusing_unknown_methods(is_known: Callable[[Any], bool], settings: Any) -> bool:
    """Raise for an unknown `quant_method`, where transformers would load codes without their scales."""
    if not is_known(settings):
        raise ValueError(
            f"{CONFIG}: quant_method is {settings.get('quant_method')!r}; "
            f"supported are {', '.join(METHODS)}, and transformers' own"
        )
    return True


def _read_config(file: Path, decode: Callable[[Any], Any] = dict) -> Any:
    """Read a config in place of transformers, which refuses a byte-order mark and sets no limits."""
    settings = decode(parse_json(file.read_bytes(), file))
    if file.name == CONFIG:
        settings = with_modelopt_settings(settings, file.parent)
    if settings_of(settings) is None:
        return settings
    check_config(settings, file)
    return with_known_type(settings)


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"transformers {transformers.__version__} {what}, so from_pretrained cannot use Terrazzo; "
        "call terrazzo.load_model instead"
    )


class _Settings(QuantizationConfigMixin):
    """Carries a `quantization_config` through transformers unchanged, for `Checkpoint` to interpret."""

    def __init__(self, **settings: Any) -> None:
        self.settings, self.quant_method = settings, settings["quant_method"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)


class _Quantizer(HfQuantizer):
    precision: Precision = "exact"
    skeleton: Skeleton | None = None
    keeps_attention = False

    def update_device_map(self, device_map: dict[str, Any] | str | None) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        if any(str(device) not in ("cpu", "auto") for device in devices):
            raise ValueError(f"device_map is {device_map!r}, but Terrazzo loads models on the CPU")

    def update_attn_implementation(self, config: Any) -> Any:
        self.keeps_attention = config._attn_implementation is not None  # the caller chose it
        return config

    def preprocess_model(self, model: Any, dtype: Any = None, **given: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("to quantise a float checkpoint, call terrazzo.load_model with a scheme")
        if "checkpoint_files" not in given or dtype is None:
            raise _moved("does not tell its quantisers the checkpoint's files and the dtype")
        check_dtype(dtype)
        self.dtype, self.skeleton = dtype, Skeleton(_checkpoint_of(given["checkpoint_files"]), model)
        self.hiding = ExitStack()
        self.hiding.enter_context(model.register_state_dict_post_hook(lambda _, state, *rest: state.clear()))
        ignored = "_keys_to_ignore_on_load_unexpected"
        self.hiding.callback(setattr, model, ignored, getattr(model, ignored))
        setattr(model, ignored, {""})
        # Our operators take the place of the hub's kernels, which are remote code.
        self.hiding.callback(delattr, model, "set_use_kernels")
        model.set_use_kernels = lambda *args, **kwargs: None

    def postprocess_model(self, model: Any, **given: Any) -> Any:
        if self.skeleton is None or self.skeleton.model is not model:
            raise _moved("did not call preprocess_model")
        if not all(parameter.is_meta for parameter in model.parameters()):
            raise _moved("has read weights that were hidden from it")
        self.hiding.close()
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        model.config.quantization_config = self.quantization_config.to_dict()
        fill(self.skeleton, self.dtype, self.precision, {})
        accelerate(model, keep_attention=self.keeps_attention)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def _checkpoint_of(files: list[str] | None) -> Checkpoint:
    if not files:
        raise ValueError("Terrazzo loads quantised models from files, not from a state_dict")
    checkpoint = Checkpoint(Path(files[0]).parent)
    if others := set(map(Path, files)) - {tensor.file for tensor in checkpoint.tensors.values()}:
        raise ValueError(f"{min(others)} is not among the files that {checkpoint.weights_file} stands for")
    return checkpoint
