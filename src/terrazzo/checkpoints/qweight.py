"""GPTQ and AWQ, which store a layer's transposed matrix as `qweight`, `qzeros` and `scales`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from terrazzo.checkpoints.methods import Method, Tensors, find_scale
from terrazzo.checkpoints.tensors import FLOATS, Array, StoredTensor
from terrazzo.checkpoints.values import (
    WORD_BITS,
    Encoding,
    Part,
    Role,
    pack_fields,
    scale_name,
    unpack_fields,
)
from terrazzo.diagnostics import warn_once

_CODES = ".qweight"
_FAMILIES = {4: "int4-group128", 8: "int8-row"}
# The field of an AWQ word that holds each of its eight rows.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class GptqEncoding(Encoding):
    """Codes in words along K, [K / fields, N]; scales, [groups, N]; and zero points in words along N.

    The first version of the format stores each zero point less one, which is its `zero_shift`.
    """

    zero_shift: int = 0

    @property
    def _fields(self) -> int:
        return WORD_BITS // self.scheme.element.bits

    def weight_name(self, codes: str) -> str:
        return scale_name(codes, ".weight")

    def shape_of(self, name: str, codes: StoredTensor, tensors: Tensors) -> tuple[int, ...]:
        return codes.shape[1], codes.shape[0] * self._fields

    def _codes_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return columns // self._fields, rows

    def parts(self, name: str, shape: tuple[int, ...]) -> dict[Role, Part]:
        parts, (rows, groups) = super().parts(name, shape), self.grid(shape)
        del parts["shape"]
        return parts | {
            "codes": Part(scale_name(name, _CODES), "I32", self._codes_shape(*shape)),
            "scale": parts["scale"]._replace(shape=(groups, rows)),
            "zero_point": Part(scale_name(name, ".qzeros"), "I32", (groups, -(-rows // self._fields))),
        }

    def read_rows(self, codes: StoredTensor, start: int, stop: int) -> Array:
        return codes.read()[:, start:stop].T.copy()

    def encode_codes(self, codes: Array, part: Part) -> Array:
        return super().encode_codes(codes, part._replace(shape=part.shape[::-1])).T

    def upright(self, scale: Array) -> Array:
        return scale.T

    def decode_zero_points(self, part: StoredTensor) -> Array:
        points = unpack_fields(part.read(), self.scheme.element.bits).T + self.zero_shift
        if (points == 2 * self.midpoint).any():
            warn_once(
                "%s has zero points of 0, which GPTQ's first format cannot hold, so its writer may have "
                "changed those beside them; a checkpoint in gptq_v2 has no such fault",
                part.file.parent,
            )
        signed: Array = points % (2 * self.midpoint) - self.midpoint
        return signed

    def encode_zero_points(self, points: Array) -> Array:
        return pack_fields(points.T + self.midpoint - self.zero_shift, self.scheme.element.bits)


@dataclass(frozen=True)
class AwqEncoding(GptqEncoding):
    """As GPTQ's, but the codes too are in words along N, [K, N / 8], and a word's rows are interleaved."""

    def shape_of(self, name: str, codes: StoredTensor, tensors: Tensors) -> tuple[int, ...]:
        return codes.shape[1] * self._fields, codes.shape[0]

    def _codes_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return columns, rows // self._fields

    def read_rows(self, codes: StoredTensor, start: int, stop: int) -> Array:
        first, skipped = divmod(start, self._fields)
        rows = _awq_rows(codes.read()[:, first : -(-stop // self._fields)])[skipped : skipped + stop - start]
        pairs: Array = rows[:, 0::2] | rows[:, 1::2] << 4
        return pairs

    def encode_codes(self, codes: Array, part: Part) -> Array:
        return _awq_words(np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1) ^ self.midpoint)

    def decode_zero_points(self, part: StoredTensor) -> Array:
        return _awq_rows(part.read()).astype(np.int32) - self.midpoint

    def encode_zero_points(self, points: Array) -> Array:
        return _awq_words(points + self.midpoint)


def _awq_rows(words: Array) -> Array:
    """Unpack AWQ's words, [K, N / 8], to unsigned codes of a byte each, [N, K]."""
    words = np.ascontiguousarray(words.T)
    rows = np.stack([(words >> 4 * field).astype(np.uint8) & 15 for field in _AWQ_FIELDS], 1)
    return rows.reshape(-1, words.shape[1])


def _awq_words(rows: Array) -> Array:
    words = np.zeros((len(rows) // len(_AWQ_FIELDS), rows.shape[1]), np.int32)
    for row, field in enumerate(_AWQ_FIELDS):
        words |= rows[row :: len(_AWQ_FIELDS)].astype(np.int32) << 4 * field
    return words.T


class _Qweight(Method):
    """A method whose layers are all in one `encoding`, but for the dtype of their scales."""

    encoding: Encoding

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        self.choice(settings, "pack_dtype", ("int32",))
        self.refuse(settings, "is_marlin_format", "adapter", "rotation")
        overrides = self.section(settings, "dynamic")
        for pattern in overrides:
            # One that starts with a minus only says which layers are floats, as the tensors do.
            changes = {} if pattern.startswith("-:") else self.section(overrides, pattern)
            for key in ("bits", "group_size", "sym", "desc_act"):
                if changes.get(key, settings.get(key)) != settings.get(key):
                    raise ValueError(
                        f"{file}: dynamic gives {pattern!r} its own {key}, which is not supported"
                    )
        width = settings.get("group_size", 128)
        self.group = 1, None if width == -1 else self.size(width, "group_size")

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if not codes.name.endswith(_CODES):
            return None
        if len(codes.shape) != 2 or 0 in codes.shape:
            raise ValueError(f"{codes} has shape {list(codes.shape)}; it should be a matrix")
        _, dtype = find_scale(codes, codes.name, (".scales",), FLOATS, tensors)
        return replace(self.encoding, scale_dtype=dtype)


class Gptq(_Qweight):
    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        key = "format" if settings.get("checkpoint_format") is None else "checkpoint_format"
        shift = int(self.choice(settings, key, ("gptq", "gptq_v2")) == "gptq")
        bits, is_symmetric = (
            self.choice(settings, "bits", (4, 8)),
            self.choice(settings, "sym", (True, False)),
        )
        self.encoding = GptqEncoding(
            _FAMILIES[bits], self.group, "I32", "F16", ".scales", _CODES, not is_symmetric, zero_shift=shift
        )
        self.may_reorder = self.choice(settings, "desc_act", (True, False))

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        encoding = super().encoding_of(codes, tensors)
        if encoding is None or not (groups := tensors.get(scale_name(codes.name, ".g_idx"))):
            return encoding
        encoding = replace(encoding, groups_suffix=".g_idx")
        # Otherwise `g_idx` is checked only as the matrix is read, which a warm start does not do.
        return encoding.with_order_of(groups) if self.may_reorder else encoding


class Awq(_Qweight):
    """AutoAWQ's `gemm` layout."""

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        super().__init__(settings, file)
        for key in ("version", "format", "checkpoint_format"):
            self.choice(settings, key, ("gemm",))
        for key, only in {"bits": 4, "zero_point": True, "pack_method": "reorder"}.items():
            self.choice(settings, key, (only,))
        if settings.get("backend") == "llm-awq":
            raise ValueError(f"{file}: backend is 'llm-awq', whose layout is not supported")
        self.encoding = AwqEncoding(_FAMILIES[4], self.group, "I32", "F16", ".scales", _CODES, True)

    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        encoding = super().encoding_of(codes, tensors)
        if encoding and codes.shape[0] % 2:
            raise ValueError(f"{codes} has shape {list(codes.shape)}; its first size should be even")
        return encoding
