"""Quantises float weights as they are read, for a model or for a new checkpoint, one tensor at a time."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from terrazzo.checkpoints import methods
from terrazzo.checkpoints.files import CONFIG, copy_companions, write_json
from terrazzo.checkpoints.names import summarize
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, Array, StoredTensor
from terrazzo.checkpoints.values import Block, Encoding, Scales, Value
from terrazzo.checkpoints.weights import SplitStack, Weight
from terrazzo.checkpoints.writer import spooled, staged, write_weights
from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import float8_e4m3fn, float16, float32
from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.ops import QuantizedTensor
from terrazzo.ops.quantization.search import quantize_weight

# About how many values are read at a time.
_SLAB, _CALIBRATED_SLAB = 1 << 19, 1 << 24
_CHECKED_VALUES = 1 << 20

Quantizer: TypeAlias = Callable[[Array, Scheme], QuantizedTensor]


@dataclass(frozen=True)
class Target:
    """A scheme and its file format. `settings` makes the config, given the modules left in floats."""

    scheme: Scheme
    encoding: Encoding
    settings: Callable[[Encoding, Sequence[str]], dict[str, Any]]

    @property
    def is_fp8(self) -> bool:
        return self.settings is methods.fp8_settings

    def can_hold(self, columns: int) -> bool:
        """Whether rows of this length can be stored: only the FP8 format has shorter blocks at the edges."""
        return self.is_fp8 or columns % (self.encoding.block[1] or 1) == 0


def target_for(scheme: Scheme, row_lengths: Collection[int]) -> Target:
    """Choose a scheme's file format. Groups that do not divide the rows are stored as narrower ones."""
    height, width = scheme.block
    if scheme.element is float8_e4m3fn and width is not None:
        return Target(scheme, methods.fp8_encoding(scheme), methods.fp8_settings)
    if width is not None and scheme.scale is float32:
        width = math.gcd(width, *(length for length in row_lengths if length % GROUP_WIDTHS[-1] == 0))
    return Target(scheme, methods.compressed_encoding(scheme, (height, width)), methods.compressed_settings)


class Choice(NamedTuple):
    """A file format, the weights to quantise to it, and the names of the tensors that it cannot hold."""

    target: Target
    weights: dict[str, Weight]
    misfits: list[str]


def choose_weights(candidates: Mapping[str, Weight], scheme: Scheme, unsplit: Collection[str] = ()) -> Choice:
    """Choose among a model's matrices, which are the same for `terrazzo quantize` and for either loader.

    Stacks are split by expert for compressed-tensors, whose readers drop a stack's scales, but for `unsplit`.
    """
    target = target_for(scheme, {weight.shape[-1] for weight in candidates.values()})
    return _fitting(candidates, target, unsplit)


def choose_transposed_experts(stacks: Mapping[str, Weight], scheme: Scheme) -> Choice:
    """As `choose_weights`, for gpt-oss, whose format holds only the experts, and only in MXFP4."""
    if scheme != "mxfp4":
        raise ValueError(
            f"scheme is {scheme.name!r}, but {next(iter(stacks.values()))} is transposed, "
            "and checkpoints hold such experts only in mxfp4"
        )
    return _fitting(stacks, Target(scheme, methods.mxfp4_encoding(), methods.mxfp4_settings), stacks)


def _fitting(candidates: Mapping[str, Weight], target: Target, unsplit: Collection[str]) -> Choice:
    weights: dict[str, Weight] = {}
    misfits: list[str] = []
    for key, weight in candidates.items():
        is_stack = weight.first.name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        if not target.can_hold(weight.shape[-1]):
            misfits += [value.name for value in weight.values]
        elif is_stack and not target.is_fp8 and key not in unsplit:
            weights[key] = SplitStack.of(weight)
        else:
            weights[key] = weight
    if candidates and not weights:
        raise ValueError(
            f"{weight.first.tensor.file.parent} has no Linear layers or experts "
            f"whose rows are a multiple of {target.encoding.block[1]} long"
        )
    return Choice(target, weights, misfits)


def warn_of_misfits(misfits: Sequence[str], scheme: Scheme) -> None:
    if misfits:
        message = "%s: left in floats, since the groups of %s do not divide the rows"
        warn_once(message, summarize(misfits), scheme.name)


def check_stored_scheme(weights: Collection[Weight], scheme: Scheme, argument: str = "scheme") -> None:
    """Raise if any of the weights is stored in a scheme other than the one that `argument` asks for."""
    stored = [(weight, weight.encoding) for weight in weights if weight.encoding]
    blocks = scheme.block, target_for(scheme, {weight.shape[-1] for weight, _ in stored}).encoding.block
    for weight, encoding in stored:
        if encoding.scheme.element is not scheme.element or encoding.block not in blocks:
            raise ValueError(f"{argument} is {scheme.name!r}, but {weight} is already in another")


@dataclass(frozen=True, kw_only=True)
class Quantized(Weight):
    """A weight that is quantised from `floats` as it is read, under the names that a checkpoint would use.

    If `norms` is given, each value's squared error and squared norm are summed into it. `calibrated` gives
    the quantiser for the matrix of each index, in place of `quantize_weight`.
    """

    floats: Weight
    scheme: Scheme
    norms: dict[str, Array] | None = field(default=None, compare=False)
    calibrated: Callable[[int], Quantizer] | None = None

    @classmethod
    def of(
        cls, key: str, floats: Weight, target: Target, norms: dict[str, Array] | None = None
    ) -> "Quantized":
        """Plan the quantisation of the model's weight `key`. transformers needs a stack named to match."""

        def planned(value: Value) -> Value:
            if floats.is_listed:
                return _planned(value, value.shape, target.encoding)
            if floats.is_stack and target.is_fp8 and value.name.split(".")[-1] != key.split(".")[-1]:
                value = replace(value, name=key)
            return _planned(value, floats.shape, target.encoding)

        members = tuple(tuple(map(planned, member)) for member in floats.members)
        return cls(
            members, floats.is_listed, floats.is_interleaved, floats=floats, scheme=target.scheme, norms=norms
        )

    def matrix(self, index: int) -> Sequence[Value]:
        """Quantise one matrix by way of its stored form, so that loading and converting agree exactly."""
        sources = self.floats.matrix(index)
        # An expert's gate and up share one tensor scale, for readers that fuse them.
        together = [sources] if self.scheme.extra == "tensor_scale" else [[value] for value in sources]
        quantizer = quantize_weight if self.calibrated is None else self.calibrated(index)
        results = [result for values in together for result in self._quantize(values, quantizer)]
        planned = super().matrix(index)
        return [
            value.with_data(value.encode(*result)) for value, result in zip(planned, results, strict=True)
        ]

    def _quantize(self, values: Sequence[Value], quantizer: Quantizer) -> Iterator[tuple[Array, Scales]]:
        slabs = [self._quantize_slab(values, floats, quantizer) for floats in self._slabs(values)]
        codes = np.concatenate([slab.data for slab in slabs])
        scale = np.concatenate([slab.scale for slab in slabs])
        tensor_scale = slabs[0].tensor_scale
        del slabs
        assert self.encoding is not None
        if (width := self.encoding.block[1]) and width != self.scheme.block[1]:
            repeats = (self.scheme.block[1] or 0) // width
            scale = scale.repeat(repeats, axis=1)[:, : values[0].shape[1] // width]
        ends = np.cumsum([value.shape[0] for value in values])[:-1]
        for piece, piece_scale in zip(np.split(codes, ends), np.split(scale, ends), strict=True):
            yield piece, Scales(piece_scale, tensor_scale)

    def _slabs(self, values: Sequence[Value]) -> Iterator[Array]:
        (rows, columns), height = values[0].shape, self.scheme.block[0]
        if height is None or self.scheme.extra == "tensor_scale":
            pieces = [value.tensor.read() for value in values]
            yield pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            return
        step = height * max(1, (_SLAB if self.calibrated is None else _CALIBRATED_SLAB) // (height * columns))
        for start in range(0, rows, step):
            yield values[0].read_rows(start, start + step)

    def _quantize_slab(self, values: Sequence[Value], floats: Array, quantizer: Quantizer) -> QuantizedTensor:
        result = quantizer(floats, self.scheme)
        # A value that is not finite makes its block's scale NaN.
        if not np.isfinite(result.scale).all():
            raise ValueError(f"{' or '.join(map(str, values))} holds NaN or infinity")
        if result.scale.dtype == np.float16 and abs(result.scale).max() > float16.max / 8:
            raise ValueError(
                f"{values[0]} holds values too large for {self.scheme}, whose range is float16's"
            )
        if self.norms is not None:
            error = result.dequantize()
            error -= floats
            ends = np.cumsum([value.shape[0] for value in values])[:-1]
            for value, *pair in zip(values, np.split(error, ends), np.split(floats, ends), strict=True):
                self.norms[value.name] = self.norms.get(value.name, 0) + np.array([*map(_squares, pair)])
        return result

    def tensors(self) -> Iterator[dict[str, Array]]:
        """Yield the checkpoint's tensors, in groups that keep each weight beside its scales."""
        if self.is_stack and not self.is_listed:
            yield self.stored(self.read())
            return
        for index in range(len(self.members)):
            for value in self.matrix(index):
                yield {part.name: part.read() for part in value.parts.values()}


# Takes a weight that has been calibrated, and its content.
Keep: TypeAlias = Callable[[Quantized, QuantizedTensor], None]


def scale_block(weight: Weight) -> Block:
    """Return the rows and columns of a weight that share a scale, once it has been read."""
    if isinstance(weight, Quantized):
        return weight.scheme.block
    return (1, 1) if weight.encoding is None else weight.encoding.block


def quantized_head(key: str, head: Weight, scheme: Scheme) -> Weight:
    """Plan the quantisation of a model's output matrix, or check the scheme of one that is quantised."""
    if head.encoding is not None:
        check_stored_scheme([head], scheme, "head_scheme")
        return head
    target = target_for(scheme, [head.shape[-1]])
    if not target.can_hold(head.shape[-1]):
        raise ValueError(f"head_scheme is {scheme.name!r}, but its groups do not divide the rows of {head}")
    return Quantized.of(key, head, target)


def _planned(floats: Value, shape: tuple[int, ...], encoding: Encoding) -> Value:
    parts = encoding.parts(floats.name, shape)
    tensors = {role: StoredTensor(floats.tensor.file, *part) for role, part in parts.items()}
    return replace(floats, shape=shape, encoding=encoding, parts=tensors)


def _squares(matrix: Array) -> float:
    # In float64, so that large weights do not overflow; einsum converts a buffer at a time.
    return float(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64))


@dataclass(frozen=True)
class Report:
    """What a conversion wrote. Sizes count tensors only; errors are relative L2, overall and by weight.

    `misfits` are weights that were left as floats because the scheme's groups do not divide their rows.
    `uncalibrated` are those that calibration could not reach. `kl_divergence` is the mean from the original,
    in nats, over `kl_tokens` of `kl_text`; where it could not be measured, `kl_skipped` says why.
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
    uncalibrated: list[str]
    calibration_text: str | None = None
    calibration_tokens: int = 0
    kl_divergence: float | None = None
    kl_text: str | None = None
    kl_tokens: int = 0
    kl_skipped: str | None = None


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
    calibrate: Callable[[Collection[Quantized], Keep], None] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Write `source` to `output`. Progress is in bytes of the source.

    `calibrate` quantises any of the planned weights, in an order of its own.
    """
    norms: dict[str, Array] = {}
    replaced = {name for weight in conversion.weights.values() for name in weight.names}
    kept = [tensor for name, tensor in source.tensors.items() if name not in replaced]
    planned = [Quantized.of(key, each, conversion.target, norms) for key, each in conversion.weights.items()]
    calibrated: dict[str, StoredTensor] = {}
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        on_progress(done, source.nbytes)

    def groups(spool: IO[bytes]) -> Iterator[dict[str, Array]]:
        def keep(weight: Quantized, content: QuantizedTensor) -> None:
            for name, array in weight.stored(content).items():
                calibrated[name] = spooled(Path(spool.name), name, array, spool)
            advance(sum(value.tensor.nbytes for value in weight.floats.values))

        for tensor in kept:
            yield {tensor.name: _read_finite(tensor, tensor.name in conversion.unbounded)}
            advance(tensor.nbytes)
        if calibrate is not None:
            calibrate(planned, keep)
            spool.flush()
        for weight in planned:
            if weight.first.tensor.name in calibrated:
                for value in weight.values:
                    yield {part.name: calibrated[part.name].read() for part in value.parts.values()}
                continue
            for group, value in zip(weight.tensors(), weight.floats.values, strict=True):
                yield group
                advance(value.tensor.nbytes)

    with staged(output, force=force, source=source.folder) as folder:
        copy_companions(source.folder, folder)
        with NamedTemporaryFile(dir=folder) as spool:
            output_bytes = write_weights(folder, _one_at_a_time(groups(spool)))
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
        uncalibrated=[
            value.name
            for weight in planned
            for value in weight.values
            if calibrate is not None and value.tensor.name not in calibrated
        ],
    )


def _one_at_a_time(groups: Iterator[dict[str, Array]]) -> Iterator[dict[str, Array]]:
    for group in groups:
        yield group
        group.clear()  # Before the next is read.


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
