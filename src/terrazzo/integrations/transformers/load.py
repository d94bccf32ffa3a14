"""Loads a model from a checkpoint, one tensor at a time, and warns of parts that will be slow or large."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NoReturn, get_args

import torch
from torch import nn
from transformers import PreTrainedModel

from terrazzo.checkpoints.names import is_router, summarize
from terrazzo.checkpoints.quantizing import (
    Quantized,
    check_stored_scheme,
    quantized_head,
    scale_block,
    warn_of_misfits,
)
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import Shard, Weight
from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme, get_scheme
from terrazzo.integrations.transformers.adapter import accelerate
from terrazzo.integrations.transformers.architectures import read_generation_config
from terrazzo.integrations.transformers.experts import Experts, Llama4Moe, is_llama4_experts
from terrazzo.integrations.transformers.layers import (
    FLOATS,
    CastLinear,
    CastQuantizedLinear,
    FloatEmbedding,
    FloatLinear,
    GroupedFloatLinear,
    GroupedQuantizedLinear,
    Precision,
    QuantizedEmbedding,
    QuantizedLinear,
    ReorderedLinear,
)
from terrazzo.integrations.transformers.quantize import select
from terrazzo.integrations.transformers.saving import keep_stored_form, weight_to_torch
from terrazzo.integrations.transformers.skeleton import Skeleton, build_skeleton
from terrazzo.integrations.transformers.stock import is_grouped_linear
from terrazzo.ops import QuantizedTensor

_CHECKED_VALUES = 1 << 20
# Repeating f32 scales over groups narrower than this adds a quarter of a byte, or more, to each weight.
_NARROW_GROUP = 32
# Short convolutions, position biases and the like make up less of a model, and are not worth a warning.
_NEGLIGIBLE_SHARE = 0.01


def load_model(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    precision: Precision = "exact",
    revision: str | None = None,
    head_scheme: str | None = None,
) -> PreTrainedModel:
    """Load a causal language model for inference, with its matrices kept as they are stored.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face hub, with float or quantised safetensors.
        scheme: Quantise a float checkpoint to this scheme while loading, such as "fp8-block128".
        dtype: The type of the activations: torch.float32, torch.bfloat16 or torch.float16.
        precision: "exact", "fast" or "int8", as in `terrazzo.ops.linear`.
        revision: A branch, tag or commit hash of the model on the hub.
        head_scheme: Quantise the output matrix to this scheme. A table that it is tied to stays in floats.
            Such a model cannot be saved with `save_pretrained`.

    Returns:
        A transformers model on the CPU, in eval mode, that runs on Terrazzo's operators.
    """
    skeleton = prepare(name_or_folder, scheme, dtype, precision, revision)
    if head_scheme is not None:
        _apply_head_scheme(skeleton, get_scheme(head_scheme))
    fill(skeleton, dtype, precision, {})
    accelerate(skeleton.model)
    return skeleton.model


def prepare(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None,
    dtype: torch.dtype,
    precision: Precision,
    revision: str | None,
) -> Skeleton:
    """Check the arguments of `load_model`, and match its model to the checkpoint without reading weights."""
    check_dtype(dtype)
    check_precision(precision)
    wanted = None if scheme is None else get_scheme(scheme)
    checkpoint = Checkpoint(name_or_folder, revision=revision)
    skeleton = build_skeleton(checkpoint, dtype)
    skeleton.model.generation_config = read_generation_config(checkpoint)
    if wanted is not None:
        apply_scheme(skeleton, wanted)
    return skeleton


def check_dtype(dtype: Any) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"dtype is {dtype!r}; it should be one of {FLOATS}")


def check_precision(precision: Any) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"precision is {precision!r}; it should be one of {get_args(Precision)}")


def apply_scheme(skeleton: Skeleton, scheme: Scheme) -> None:
    """Arrange to quantise a float checkpoint's matrices as they are read, or check a quantised one's."""
    if not skeleton.checkpoint.is_quantized:
        conversion = select(skeleton, scheme)
        for key, weight in conversion.weights.items():
            skeleton.weights[key] = Quantized.of(key, weight, conversion.target)
        skeleton.model.config.quantization_config = conversion.settings
        warn_of_misfits(conversion.misfits, scheme)
    else:
        check_stored_scheme(skeleton.weights.values(), scheme)


def _apply_head_scheme(skeleton: Skeleton, scheme: Scheme) -> None:
    """Arrange to quantise the output matrix as it is read, apart from any table that it is tied to."""
    model = skeleton.model
    output = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    keys = (key for key in skeleton.weights if skeleton.owner(key) is output and skeleton.is_matrix(key))
    if (key := next(keys, None)) is None or skeleton.reads.get(key) == "values":
        raise ValueError(
            f"head_scheme is {scheme.name!r}, but the head of a {type(model).__name__} stays in floats"
        )
    head = skeleton.weights[key]
    if head.encoding is None:
        model.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
        if key in skeleton.tied:  # weights of one name would be read once
            head = replace(head, members=((replace(head.first, name=key),),))
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    skeleton.weights[key] = quantized_head(key, head, scheme)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("the model's config does not describe its head_scheme; save one that is loaded without")


def fill(skeleton: Skeleton, dtype: torch.dtype, precision: Precision, shards: Mapping[str, Shard]) -> None:
    """Read the weights into the model, and swap in Terrazzo's layers. Keys without a shard are read whole."""
    if unknown := shards.keys() - skeleton.weights.keys():
        raise ValueError(f"there is a shard of {min(unknown)}, but the model has no such tensor")
    if skeleton.unused:
        warn_once(
            "%s: skipped %s, which the text model does not use",
            skeleton.checkpoint.folder,
            summarize(skeleton.unused),
        )
    loaded = _read(skeleton, shards, dtype)
    warn_of_slow_paths(skeleton, loaded)
    if not shards:
        keep_stored_form(skeleton)
    for key, value in loaded.items():
        if not isinstance(value, QuantizedTensor):
            setattr(skeleton.owner(key), key.rpartition(".")[2], value)
    _replace_layers(skeleton, loaded, dtype, precision)
    skeleton.model.requires_grad_(False)
    skeleton.model.eval()  # type: ignore[no-untyped-call]


def _read(skeleton: Skeleton, shards: Mapping[str, Shard], dtype: torch.dtype) -> dict[str, Any]:
    # Only our layers take a type other than the activations', so sharing with any other layer converts.
    types = {
        weight.first.name: _parameter_type(skeleton, key)
        for key, weight in skeleton.weights.items()
        if not _can_stay_as_stored(skeleton, key)
    }

    tables = {key for key in skeleton.weights if FloatEmbedding.can_replace(skeleton.owner(key))}

    def read(key: str) -> Any:
        weight = skeleton.weights[key]
        value = weight_to_torch(weight.read(shards.get(key)))
        if isinstance(value, QuantizedTensor):
            if key in tables:
                return value
            if skeleton.reads.get(key) != "values":
                return value.packed()
            value = value.dequantize()
        kind = types.get(weight.first.name, value.dtype)
        if not skeleton.is_parameter(key):
            return value.to(kind)  # A mask may well become infinite.
        # An embedding's rows are cast as they are looked up.
        _check_range(value, dtype if key in tables and weight.first.name not in types else kind, weight)
        return nn.Parameter(value.to(kind), requires_grad=False)

    # Packing copies a matrix. With the largest first, that memory is not yet needed for the others.
    def order(key: str) -> tuple[bool, int]:
        return skeleton.weights[key].encoding is None, -prod(skeleton.shapes[key])

    loaded: dict[str, Any] = {}
    first_keys: dict[tuple[str, str], str] = {}
    for key in sorted(skeleton.weights, key=order):
        first = first_keys.setdefault((skeleton.weights[key].first.name, repr(shards.get(key))), key)
        loaded[key] = read(key) if first == key else loaded[first]
    return loaded


def _check_range(value: torch.Tensor, dtype: torch.dtype, weight: Weight) -> None:
    """Raise if casting would turn a finite value into an infinity."""
    if not (value.is_floating_point() and dtype.is_floating_point):
        return
    if torch.finfo(dtype).max < torch.finfo(value.dtype).max:
        for piece in torch.split(value.flatten(), _CHECKED_VALUES):
            if len(lost := piece[piece.to(dtype).isinf() & piece.isfinite()]):
                raise ValueError(f"{weight} holds {lost[0]:.3g}, which overflows {dtype}; use a wider dtype")


def _can_stay_as_stored(skeleton: Skeleton, key: str) -> bool:
    return key not in skeleton.reads and (skeleton.is_table(key) or skeleton.is_matrix(key))


def _parameter_type(skeleton: Skeleton, key: str) -> torch.dtype:
    """Return the dtype that transformers would give a parameter: models mark what must stay in f32."""
    dtype = skeleton.slots[key].dtype
    keep_f32 = set(skeleton.model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        keep_f32.update(skeleton.model._keep_in_fp32_modules or ())
    return torch.float32 if dtype.is_floating_point and any(name in key for name in keep_f32) else dtype


def _linear(skeleton: Skeleton, key: str, weight: Any, precision: Precision) -> nn.Module:
    bias, is_read = skeleton.owner(key).bias, key in skeleton.reads
    if precision == "int8" and skeleton.owner(key) is skeleton.model.get_output_embeddings():  # type: ignore[no-untyped-call]
        precision = "exact"  # as in the engine
    if is_grouped_linear(skeleton.owner(key)):  # its code ignores any bias
        kind = GroupedQuantizedLinear if isinstance(weight, QuantizedTensor) else GroupedFloatLinear
        return kind(weight, None, precision)
    if not isinstance(weight, QuantizedTensor):
        return (CastLinear if is_read else FloatLinear)(weight, bias, precision)
    if is_read:
        return CastQuantizedLinear(weight, bias, precision, _parameter_type(skeleton, key))
    if (order := skeleton.weights[key].order) is not None:
        return ReorderedLinear(weight, bias, precision, torch.from_numpy(order))
    return QuantizedLinear(weight, bias, precision)


def _replace_layers(
    skeleton: Skeleton, loaded: Mapping[str, Any], dtype: torch.dtype, precision: Precision
) -> None:
    layers: dict[str, nn.Module] = {}
    experts: dict[str, dict[str, Any]] = {path: {} for path in skeleton.experts}
    if precision != "exact" and not any(isinstance(each, QuantizedTensor) for each in loaded.values()):
        needed = "FP8" if precision == "fast" else "quantised"
        warn_once(
            "precision=%r is ignored: it needs %s weights, and the model has only floats", precision, needed
        )
    for key, value in loaded.items():
        path, original = key.rpartition(".")[0], skeleton.owner(key)
        if part := skeleton.expert_part(key):
            experts[path][part] = value
        elif skeleton.is_linear_weight(key):
            layers[path] = _linear(skeleton, key, value, precision)
        elif isinstance(value, QuantizedTensor):
            layers[path] = QuantizedEmbedding(original, dtype, value)
        elif FloatEmbedding.can_replace(original) and key not in skeleton.reads:
            layers[path] = FloatEmbedding(original, dtype)
    for path, parts in experts.items():
        original, parent = skeleton.model.get_submodule(path), path.rpartition(".")[0]
        is_int8 = precision == "int8" and all(
            isinstance(parts[each], QuantizedTensor) for each in ("w1", "w2")
        )
        layers[path] = Experts(original, **parts, precision="int8" if is_int8 else "exact")
        if is_llama4_experts(original):
            skeleton.model.set_submodule(parent, Llama4Moe(skeleton.model.get_submodule(parent)))
    for path, layer in layers.items():
        skeleton.model.set_submodule(path, layer)


def warn_of_slow_paths(skeleton: Skeleton, loaded: Mapping[str, Any]) -> None:
    keys_by_reason = defaultdict(list)
    for key in skeleton.slots:
        if key in loaded and (reason := _slow_path(skeleton, key, loaded[key])):
            keys_by_reason[reason].append(key)
    sizes = {key: prod(shape) for key, shape in skeleton.shapes.items()}
    for reason, keys in keys_by_reason.items():
        if sum(sizes[key] for key in keys) > _NEGLIGIBLE_SHARE * sum(sizes.values()):
            warn_once("%s: %s: %s", type(skeleton.model).__name__, summarize(keys), reason)


def _slow_path(skeleton: Skeleton, key: str, value: Any) -> str | None:
    weight = skeleton.weights[key]
    if isinstance(value, QuantizedTensor):
        stored, width = scale_block(skeleton.weights[key]), value.scheme.block[1]
        if width is not None and width < _NARROW_GROUP and width != stored[1]:
            return (
                f"scales are repeated for every {width} weights, since no wider group fits the stored blocks"
            )
        return None
    if skeleton.is_foreign_matrix(key) and not is_router(key):
        return f"left to PyTorch, in {value.dtype}, since {_why_foreign(skeleton, key)}"
    if (
        (read := skeleton.reads.get(key))
        and value.ndim > 1
        and value.itemsize > weight.first.tensor.numpy_dtype.itemsize
    ):
        return f"expanded to {value.dtype}, since the model's code reads the weight's {read}"
    return None


def _why_foreign(skeleton: Skeleton, key: str) -> str:
    owner = skeleton.owner(key)
    if skeleton.is_recurrent:
        return "recurrent models compute with their matrices directly"
    if len(skeleton.shapes[key]) == 3 and (obstacle := Experts.obstacle(owner)):
        return obstacle
    return f"{type(owner).__name__} is neither a plain Linear layer nor plain experts"
