"""Chooses which of a model's matrices to quantise, and to what format; and quantises checkpoints on disk."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import nn

from terrazzo.checkpoints.names import is_obsolete, is_router
from terrazzo.checkpoints.quantizing import (
    Choice,
    Conversion,
    Report,
    choose_transposed_experts,
    choose_weights,
    convert,
)
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import SplitStack, Weight
from terrazzo.checkpoints.writer import check_destination
from terrazzo.formats import Scheme, get_scheme
from terrazzo.integrations.transformers.architectures import build_multimodal_model
from terrazzo.integrations.transformers.experts import can_be_listed, is_llama4_experts
from terrazzo.integrations.transformers.naming import Renamer
from terrazzo.integrations.transformers.skeleton import Skeleton, build_skeleton
from terrazzo.integrations.transformers.texts import read_texts, tokenized, with_divergence
from terrazzo.models.calibration import calibrate


def quantize_checkpoint(
    name_or_folder: str | Path,
    output: Path,
    scheme: str,
    *,
    force: bool = False,
    revision: str | None = None,
    calibration_text: Path | None = None,
    calibration_tokens: int | None = None,
    evaluation_text: Path | None = None,
    measure: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Write a float checkpoint to `output` in a scheme, with transformers to say what each tensor is.

    The texts are those of `--calibrate` and `--evaluate`. With `measure`, the report has the KL divergence.
    """
    # Refuse what can be refused before a long download.
    wanted = get_scheme(scheme)
    output = output.expanduser()
    folder = Path(name_or_folder).expanduser()
    check_destination(output, force=force, source=folder if folder.is_dir() else None)
    texts = read_texts(calibration_text, evaluation_text, calibration_tokens)

    source = Checkpoint(name_or_folder, revision=revision)
    if source.is_quantized:
        raise ValueError(f"{source.folder} is already quantised; start from the float checkpoint")
    conversion = select(skeleton := build_skeleton(source), wanted)
    if conversion.target.is_fp8 and any(map(is_llama4_experts, skeleton.model.modules())):
        raise ValueError(
            f"scheme is {wanted.name!r}, but transformers reads Llama 4's experts only from "
            "compressed-tensors; use another, such as 'fp8-row'"
        )
    seen, unseen = tokenized(source, *texts)
    calibrating = None if seen is None else partial(calibrate, source, seen.tokens)
    report = convert(source, output, conversion, force=force, calibrate=calibrating, on_progress=on_progress)
    if seen is not None:
        report = replace(report, calibration_text=seen.name, calibration_tokens=seen.size)
    return with_divergence(report, source, unseen) if measure else report


def select(skeleton: Skeleton, scheme: Scheme) -> Conversion:
    """Plan the conversion of a model to a scheme. The plan's weights are by state-dict key."""
    if skeleton.is_recurrent:
        name = type(skeleton.model).__name__
        raise ValueError(f"{name} cannot be quantised: recurrent models are not supported")
    _refuse_other_matrices(skeleton)
    if not (candidates := {key: skeleton.weights[key] for key in _candidates(skeleton)}):
        raise ValueError(f"{skeleton.checkpoint.folder} has no Linear layers or experts to quantise")
    target, weights, misfits = _choose(skeleton, candidates, scheme)
    settings = target.settings(target.encoding, _float_modules(skeleton, set(weights)))
    return Conversion(target, weights, misfits, settings, _unbounded(skeleton))


def _candidates(skeleton: Skeleton) -> list[str]:
    model = skeleton.model
    keep_float = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    output = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    return [
        key
        for key in skeleton.slots
        if skeleton.is_matrix(key)
        and key not in skeleton.tied
        and skeleton.owner(key) is not output
        and not is_router(key)  # They are tiny, and a small error in one picks another expert.
        and skeleton.reads.get(key) != "values"
        and not any(f".{name}." in f".{key}" for name in keep_float)
    ]


def _choose(skeleton: Skeleton, candidates: dict[str, Weight], scheme: Scheme) -> Choice:
    transposed = {key: weight for key, weight in candidates.items() if skeleton.is_transposed(key)}
    is_llama4 = any(is_llama4_experts(skeleton.owner(key)) for key in transposed)
    if transposed and not is_llama4:
        return choose_transposed_experts(transposed, scheme)
    unsplit = {key for key in candidates if not can_be_listed(skeleton.owner(key))}
    choice = choose_weights(candidates, scheme, unsplit)
    if is_llama4 and choice.target.is_fp8:  # a stack would be read back as transposed
        choice.weights.update(
            {key: SplitStack.of(each) for key, each in transposed.items() if not each.is_listed}
        )
    return choice


def _float_modules(skeleton: Skeleton, quantized: set[str]) -> list[str]:
    """List the modules left in floats, by their names in the checkpoint, the text model and the whole."""
    stored = {value.name for key in quantized for value in skeleton.weights[key].values}
    shapes = {name: value.shape for name, value in skeleton.checkpoint.values.items()} | skeleton.shapes
    taken = quantized | stored
    if whole := build_multimodal_model(skeleton.checkpoint, torch.float32):
        rename = Renamer(whole)
        taken |= {rename(name)[0] for name in stored}
        shapes |= {
            key: tuple(parameter.shape) for key, parameter in whole.named_parameters(remove_duplicate=False)
        }
    floats = {name for name, shape in shapes.items() if name.endswith(".weight") or len(shape) == 3} - taken
    # Readers skip everything beneath a listed module.
    words = [name.split(".") for name in taken]
    parents = {".".join(each[:count]) for each in words for count in range(len(each))}
    return sorted({name.rpartition(".")[0] for name in floats} - parents)


def _unbounded(skeleton: Skeleton) -> frozenset[str]:
    """Name the tensors that may hold infinities: masks and clamping bounds, but no weight or bias."""
    buffers = {
        weight.first.name for key, weight in skeleton.weights.items() if not skeleton.is_parameter(key)
    }
    return frozenset(
        name
        for name in skeleton.checkpoint.tensors
        if name in buffers or is_obsolete(name) or not name.endswith((".weight", "bias", "_proj"))
    )


def _refuse_other_matrices(skeleton: Skeleton) -> None:
    """Raise if most of the weights lie in matrices that are neither Linear layers nor experts."""
    sizes = {key: prod(shape) for key, shape in skeleton.shapes.items() if key in skeleton.weights}
    ours = {key for key in sizes if skeleton.is_matrix(key)}
    others = [
        key
        for key in sizes
        if len(skeleton.shapes[key]) > 1
        and key not in ours
        and not isinstance(skeleton.owner(key), nn.Embedding)
    ]
    output = skeleton.model.get_output_embeddings()  # type: ignore[no-untyped-call]
    if sum(sizes[key] for key in others) > sum(
        sizes[key] for key in ours if skeleton.owner(key) is not output
    ):
        largest = max(others, key=sizes.__getitem__)
        raise ValueError(
            f"{type(skeleton.model).__name__} cannot be quantised: {skeleton.weights[largest]} belongs to a "
            f"{type(skeleton.owner(largest)).__name__}, but only Linear layers and experts are supported"
        )
