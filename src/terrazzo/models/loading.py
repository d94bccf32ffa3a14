"""Builds the model that a checkpoint describes."""

from collections.abc import Callable

from terrazzo.checkpoints.names import is_router, summarize
from terrazzo.checkpoints.quantizing import (
    Quantized,
    check_stored_scheme,
    choose_transposed_experts,
    choose_weights,
    target_for,
    warn_of_misfits,
)
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import DType, float32
from terrazzo.models.config import Config
from terrazzo.models.model import Model
from terrazzo.models.registry import architecture_of
from terrazzo.models.stored import HEAD, Place, StoredWeights, Survey
from terrazzo.models.weights import Weights


def outline_model(checkpoint: Checkpoint, dtype: DType = float32) -> Model:
    """Check a checkpoint without reading a matrix, and return a model that has its sizes but cannot run.

    Raises:
        Unsupported: If the checkpoint may be valid, but no architecture here runs it.
        ValueError: If its config and its tensors disagree.
    """
    return _survey(checkpoint, dtype)[0]


def load_model(
    checkpoint: Checkpoint,
    *,
    scheme: str | Scheme | None = None,
    head_scheme: str | Scheme | None = None,
    dtype: DType = float32,
    precision: str = "exact",
    place: Place | None = None,
    weights: Callable[[Survey, str, Place | None], Weights] = StoredWeights,
) -> Model:
    """Check a checkpoint as `outline_model` does, and then load it.

    Args:
        checkpoint: The config and the tensors.
        scheme: What to quantise a float checkpoint's matrices to, exactly as `terrazzo quantize` would.
        head_scheme: What to quantise the output matrix to. A table that it is tied to stays in floats.
        dtype: The dtype of the activations.
        precision: As in `tz.ops.linear`.
        place: Copies a NumPy array to the GPU that the model runs on; None for the CPU.
        weights: Makes the `Weights`, such as those of one rank, from the survey, `precision` and `place`.
    """
    schemes = [None if each is None else get_scheme(each) for each in (scheme, head_scheme)]
    _, survey, config = _survey(checkpoint, dtype)
    if schemes[0] is not None:
        _quantize_body(survey, schemes[0])
    if schemes[1] is not None:
        _quantize_head(survey, schemes[1])
    return survey.architecture(config, weights(survey, precision, place))


def _survey(checkpoint: Checkpoint, dtype: DType) -> tuple[Model, Survey, Config]:
    architecture, config = architecture_of(Config(checkpoint.config, str(checkpoint.config_file)))
    outline = architecture(config, survey := Survey(checkpoint, architecture, dtype))
    if unused := survey.unused():
        warn_once("%s: skipped %s, which the text model does not use", checkpoint.folder, summarize(unused))
    return outline, survey, config


def _quantize_body(survey: Survey, scheme: Scheme) -> None:
    candidates = {key: survey.sources[key] for key in survey.matrices if not is_router(key)}
    if survey.checkpoint.is_quantized:
        check_stored_scheme(candidates.values(), scheme)
        return
    transposed = {key: weight for key, weight in candidates.items() if weight.is_transposed}
    target, chosen, misfits = (
        choose_transposed_experts(transposed, scheme) if transposed else choose_weights(candidates, scheme)
    )
    warn_of_misfits(misfits, scheme)
    survey.sources |= {key: Quantized.of(key, weight, target) for key, weight in chosen.items()}


def _quantize_head(survey: Survey, scheme: Scheme) -> None:
    head = survey.sources[HEAD]
    if head.encoding is not None:
        check_stored_scheme([head], scheme, "head_scheme")
        return
    target = target_for(scheme, [head.shape[-1]])
    if not target.can_hold(head.shape[-1]):
        raise ValueError(f"head_scheme is {scheme.name!r}, but its groups do not divide the rows of {head}")
    survey.sources[HEAD] = Quantized.of(HEAD, head, target)
