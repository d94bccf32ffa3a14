"""Plain `from_pretrained` on our loader, through transformers' table of quantisers.

transformers finds the files and builds the model without memory. While it loads, the model shows it an empty
state dict, so that it reads nothing. Then the model is filled as `load_model` fills its own.
"""

import copy
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import AutoHfQuantizer, HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from terrazzo.checkpoints.methods import METHODS
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import check_dtype, check_precision, fill
from terrazzo.integrations.transformers.running import accelerate
from terrazzo.integrations.transformers.skeleton import Skeleton

_TABLES = ("AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING")
_HOOKS = ("update_device_map", "preprocess_model", "postprocess_model", "remove_quantization_config")

# What the tables held before, by table and method.
_replaced: dict[tuple[str, str], Any] = {}


def enable(*, precision: Precision = "exact") -> None:
    """Has `from_pretrained` load FP8, compressed-tensors and MXFP4 checkpoints as `load_model` does.

    Args:
        precision: "exact" or "fast", as in `terrazzo.ops.linear`.
    """
    check_precision(precision)
    for owner, names in ((auto, _TABLES), (HfQuantizer, _HOOKS)):
        for name in names:
            if not hasattr(owner, name):
                raise _moved(f"has no {owner.__name__}.{name}")
    _Quantizer.precision = precision
    for table, ours in zip(_TABLES, (_Quantizer, _Settings), strict=True):
        for method in METHODS:
            _replaced.setdefault((table, method), getattr(auto, table).get(method))
            getattr(auto, table)[method] = ours
    if not isinstance(AutoHfQuantizer.from_config({"quant_method": "fp8"}), _Quantizer):
        disable()
        raise _moved(f"no longer picks its quantiser from {_TABLES[0]}")


def disable() -> None:
    """Gives `from_pretrained` its own loaders back. Models that are loaded stay as they are."""
    for (table, method), theirs in _replaced.items():
        getattr(auto, table).pop(method, None)
        if theirs is not None:
            getattr(auto, table)[method] = theirs
    _replaced.clear()


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"transformers {transformers.__version__} {what}, so from_pretrained cannot use Terrazzo; "
        "call terrazzo.load_model instead"
    )


class _Settings(QuantizationConfigMixin):
    """A `quantization_config` as the file has it. `Checkpoint` is what reads it."""

    def __init__(self, **settings: Any) -> None:
        self.settings, self.quant_method = settings, settings["quant_method"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)


class _Quantizer(HfQuantizer):
    precision: Precision = "exact"
    skeleton: Skeleton | None = None

    def update_device_map(self, device_map: dict[str, Any] | str | None) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        if any(str(device) not in ("cpu", "auto") for device in devices):
            raise ValueError(f"device_map is {device_map!r}, but Terrazzo loads models on the CPU")

    def preprocess_model(self, model: Any, dtype: Any = None, **given: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("to quantise a float checkpoint, call terrazzo.load_model with a scheme")
        if "checkpoint_files" not in given or dtype is None:
            raise _moved("does not tell its quantisers the checkpoint's files and the dtype")
        check_dtype(dtype)
        self.dtype, self.skeleton = dtype, Skeleton(_checkpoint_of(given["checkpoint_files"]), model)
        self.hiding = model.register_state_dict_post_hook(lambda module, state, *_: state.clear())
        self.ignored, model._keys_to_ignore_on_load_unexpected = (
            model._keys_to_ignore_on_load_unexpected,
            {""},
        )

    def postprocess_model(self, model: Any, **given: Any) -> Any:
        if self.skeleton is None or self.skeleton.model is not model:
            raise _moved("did not call preprocess_model")
        if not all(parameter.is_meta for parameter in model.parameters()):
            raise _moved("has read weights that were hidden from it")
        self.hiding.remove()
        model._keys_to_ignore_on_load_unexpected = self.ignored
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        model.config.quantization_config = self.quantization_config.to_dict()
        fill(self.skeleton, self.dtype, self.precision, {})
        accelerate(model)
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
