"""Tensors in a safetensors file. The library's own NumPy reader has no FP8 types."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

Array: TypeAlias = npt.NDArray[Any]

_DTYPES: dict[str, type[np.generic]] = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
}
FLOATS = ("F32", "BF16", "F16")

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_CACHE_LINE = 64


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies on disk. As a string it names file and tensor, for messages."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"

    def read(self) -> Array:
        """Read rather than map: a mapped file that is overwritten would kill the process."""
        if self.dtype not in _DTYPES:
            raise ValueError(f"{self} has type {self.dtype}; supported are {', '.join(_DTYPES)}")
        # Kernels use float matrices where they lie, and aligned rows split no cache lines.
        memory = np.empty(self.nbytes + _CACHE_LINE, np.uint8)
        content: Array = memory[-memory.ctypes.data % _CACHE_LINE :][: self.nbytes]
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(content.data) != self.nbytes:
                raise ValueError(f"{self} is cut short; the file changed while it was read")
        return content.view(_DTYPES[self.dtype]).reshape(self.shape)


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    """Check a file's header against its size, without reading any tensor."""
    size = file.stat().st_size
    tensors = _parse_header(file, size)
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset + tensor.nbytes > size:
            raise ValueError(f"{tensor} is cut short; the file is truncated at {size} bytes")
    try:
        with safe_open(file, framework="numpy"):
            return tensors
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None


def _parse_header(file: Path, size: int) -> dict[str, StoredTensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        start = _LENGTH_BYTES + length
        if start > size or length > _MAX_HEADER_BYTES:
            raise ValueError(f"{file} is truncated, or is not a safetensors file (a Git LFS pointer?)")
        header = stream.read(length)
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                shape = tuple(entry["shape"])
                tensors[name] = StoredTensor(file, name, entry["dtype"], shape, start + begin, end - begin)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{file} is damaged: its header does not describe tensors") from None
    return tensors
