"""Converts a float checkpoint to a quantised one, tensor by tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from terrazzo.checkpoints.files import CONFIG, copy_companions, write_json
from terrazzo.checkpoints.quantizing import Quantized, Target
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, Array, StoredTensor
from terrazzo.checkpoints.weights import Weight
from terrazzo.checkpoints.writer import staged, write_weights

_CHECKED_VALUES = 1 << 20


@dataclass(frozen=True)
class Report:
    """What a conversion wrote. Sizes count tensors only; errors are relative L2, overall and by weight.

    `misfits` are weights that were left as floats because the scheme's groups do not divide their rows.
    """

    output: str
    scheme: str
    format: str
    source_bytes: int
    output_bytes: int
    float_tensors: int
    misfits: list[str]
    error: float
    errors: dict[str, float]


@dataclass(frozen=True)
class Conversion:
    """Which weights to quantise, and to what. `settings` is the `quantization_config` that says so.

    `unbounded` names the tensors in which an infinity has a meaning, such as masks.
    """

    target: Target
    weights: dict[str, Weight]
    misfits: list[str]
    settings: dict[str, Any]
    unbounded: frozenset[str]


def convert(
    source: Checkpoint,
    output: Path,
    conversion: Conversion,
    *,
    force: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Write `source` to `output`. Progress is in bytes of the source."""
    norms: dict[str, Array] = {}
    replaced = {name for weight in conversion.weights.values() for name in weight.names}
    kept = [tensor for name, tensor in source.tensors.items() if name not in replaced]

    def groups() -> Iterator[tuple[dict[str, Array], int]]:
        for tensor in kept:
            yield {tensor.name: _read_finite(tensor, tensor.name in conversion.unbounded)}, tensor.nbytes
        for key, weight in conversion.weights.items():
            sizes = (value.tensor.nbytes for value in weight.values)
            yield from zip(Quantized.of(key, weight, conversion.target, norms).tensors(), sizes, strict=True)

    def with_progress() -> Iterator[dict[str, Array]]:
        done = 0
        for group, size in groups():
            yield group
            group.clear()  # Before the next is read.
            done += size
            on_progress(done, source.nbytes)

    with staged(output, force=force, source=source.folder) as folder:
        copy_companions(source.folder, folder)
        output_bytes = write_weights(folder, with_progress())
        write_json(folder / CONFIG, source.config | {"quantization_config": conversion.settings})

    return Report(
        output=str(output),
        scheme=conversion.target.scheme.name,
        format=conversion.settings["quant_method"],
        source_bytes=source.nbytes,
        output_bytes=output_bytes,
        float_tensors=len(kept),
        misfits=conversion.misfits,
        error=_relative([*norms.values()]),
        errors={name: _relative([squares]) for name, squares in norms.items()},
    )


def _read_finite(tensor: StoredTensor, may_be_infinite: bool) -> Array:
    array = tensor.read()
    if tensor.dtype in FLOATS:
        for piece in np.array_split(array.reshape(-1), 1 + array.size // _CHECKED_VALUES):
            if np.isnan(piece).any() if may_be_infinite else not np.isfinite(piece).all():
                raise ValueError(f"{tensor} holds NaN{'' if may_be_infinite else ' or infinity'}")
    return array


def _relative(squares: Sequence[Array]) -> float:
    error, norm = map(sum, zip(*squares, strict=True))
    return math.sqrt(error / (norm or 1))
