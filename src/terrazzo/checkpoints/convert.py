"""From a float checkpoint to an FP8 one, tensor by tensor."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from terrazzo.checkpoints import fp8
from terrazzo.checkpoints.destination import staged
from terrazzo.checkpoints.files import CONFIG, copy_companions, write_json
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.writer import write_weights
from terrazzo.formats import Scheme
from terrazzo.ops import QuantizedTensor


@dataclass(frozen=True)
class Report:
    """Sizes count tensors only. Errors are relative L2: over all quantised weights, and for each."""

    output: str
    scheme: str
    source_bytes: int
    output_bytes: int
    float_tensors: int
    error: float
    errors: dict[str, float]


def convert(
    source: Checkpoint,
    output: Path,
    scheme: Scheme,
    weights: Collection[str],
    float_modules: Sequence[str],
    *,
    force: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Write `source` to `output` with `weights` quantised. Progress is in bytes of the source."""
    norms: dict[str, tuple[float, float]] = {}

    def converted() -> Iterator[dict[str, Array]]:
        done = 0
        for name, tensor in source.tensors.items():
            if name in weights:
                quantized = source.read_quantized(name, scheme)
                norms[name] = _error_and_norm(quantized, tensor.read())
                yield {
                    name: np.ascontiguousarray(quantized.data),
                    name + fp8.SCALE_SUFFIX: np.ascontiguousarray(quantized.scale),
                }
            else:
                yield {name: tensor.read()}
            done += tensor.nbytes
            on_progress(done, source.nbytes)

    with staged(output, force=force, source=source.folder) as folder:
        copy_companions(source.folder, folder)
        output_bytes = write_weights(folder, converted())
        settings = fp8.quantization_config(scheme, float_modules)
        write_json(folder / CONFIG, source.config | {"quantization_config": settings})

    total_error = math.hypot(*(error for error, _ in norms.values()))
    total_norm = math.hypot(*(norm for _, norm in norms.values()))
    return Report(
        output=str(output),
        scheme=scheme.name,
        source_bytes=source.nbytes,
        output_bytes=output_bytes,
        float_tensors=len(source.tensors) - len(norms),
        error=total_error / (total_norm or 1),
        errors={name: error / (norm or 1) for name, (error, norm) in norms.items()},
    )


def _error_and_norm(quantized: QuantizedTensor, original: Array) -> tuple[float, float]:
    original = original.astype(np.float32, copy=False)
    return _norm(quantized.dequantize() - original), _norm(original)


def _norm(matrix: Array) -> float:
    return math.sqrt(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64))
