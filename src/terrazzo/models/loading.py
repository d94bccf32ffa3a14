"""Builds the model that a checkpoint describes."""

import re
from collections.abc import Callable

from terrazzo.checkpoints.names import is_router, summarize
from terrazzo.checkpoints.quantizing import (
    Quantized,
    check_stored_scheme,
    choose_transposed_experts,
    choose_weights,
    quantized_head,
    warn_of_misfits,
)
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import DType, float32
from terrazzo.models.catalog import HEAD, Catalog
from terrazzo.models.config import Config
from terrazzo.models.model import Model
from terrazzo.models.registry import architecture_of
from terrazzo.models.stored import Place, StoredWeights
from terrazzo.ops.checks import one_of
from terrazzo.ops.gemm.operator import PRECISIONS

# The Linear layers that transformers keeps in float32, and that `terrazzo quantize` therefore leaves alone.
_SENSITIVE = re.compile(r"\.(weights_proj|compressor\.(indexer\.)?(kv|gate)_proj)\.weight$")


def outline_model(checkpoint: Checkpoint, dtype: DType = float32) -> Model:
    """Check a checkpoint without reading a matrix, and return a model that has its sizes but cannot run.

    Raises:
        Unsupported: If the checkpoint may be valid, but no architecture here runs it.
        ValueError: If its config and its tensors disagree.
    """
    architecture, config = _architecture(checkpoint)
    return _outline(config, StoredWeights(Catalog(checkpoint, architecture), dtype, "exact", None))


def load_model(
    checkpoint: Checkpoint,
    *,
    scheme: str | Scheme | None = None,
    head_scheme: str | Scheme | None = None,
    dtype: DType = float32,
    precision: str = "exact",
    place: Place | None = None,
    weights: Callable[[Catalog, DType, str, Place | None], StoredWeights] = StoredWeights,
) -> Model:
    """Check a checkpoint as `outline_model` does, and then load it.

    Args:
        checkpoint: The config and the tensors.
        scheme: What to quantise a float checkpoint's matrices to, exactly as `terrazzo quantize` would.
        head_scheme: What to quantise the output matrix to. A table that it is tied to stays in floats.
        dtype: The dtype of the activations.
        precision: As in `tz.ops.linear`.
        place: Copies a NumPy array to the GPU that the model runs on; None for the CPU.
        weights: Makes the `Weights`, such as those of one rank, with the arguments of `StoredWeights`.
    """
    one_of(precision, "precision", PRECISIONS)
    body_scheme, head_scheme = (None if each is None else get_scheme(each) for each in (scheme, head_scheme))
    architecture, config = _architecture(checkpoint)
    stored = weights(catalog := Catalog(checkpoint, architecture), dtype, precision, place)
    _outline(config, stored)
    if body_scheme is not None:
        _quantize_body(catalog, body_scheme)
    if head_scheme is not None:
        catalog.sources[HEAD] = quantized_head(HEAD, catalog.sources[HEAD], head_scheme)
    if precision != "exact" and not any(each.encoding for each in catalog.sources.values()):
        warn_once("precision=%r is ignored in matrix products, since the model has only floats", precision)
    stored.load()
    model = architecture(config, stored)
    checkpoint.check_unchanged()
    return model


def _architecture(checkpoint: Checkpoint) -> tuple[type[Model], Config]:
    return architecture_of(Config(checkpoint.config, str(checkpoint.config_file)))


def _outline(config: Config, weights: StoredWeights) -> Model:
    catalog = weights.catalog
    outline = catalog.architecture(config, weights)
    if unused := catalog.unused():
        message = "%s: skipped %s, which the text model does not use"
        warn_once(message, catalog.checkpoint.folder, summarize(unused))
    return outline


def _quantize_body(catalog: Catalog, scheme: Scheme) -> None:
    keys = [key for key in catalog.matrices if key != HEAD and not is_router(key)]
    candidates = {key: catalog.sources[key] for key in keys if not _SENSITIVE.search(key)}
    if catalog.checkpoint.is_quantized:
        check_stored_scheme(candidates.values(), scheme)
        return
    transposed = {key: weight for key, weight in candidates.items() if weight.is_transposed}
    target, chosen, misfits = (
        choose_transposed_experts(transposed, scheme) if transposed else choose_weights(candidates, scheme)
    )
    warn_of_misfits(misfits, scheme)
    catalog.sources |= {key: Quantized.of(key, weight, target) for key, weight in chosen.items()}
