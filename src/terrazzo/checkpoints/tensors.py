"""Tensors in a safetensors file. The library's own NumPy reader has no FP8 types."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from terrazzo.checkpoints.files import MAX_FILE_TENSORS, MAX_JSON_VALUES, check_limit
from terrazzo.diagnostics import printable
from terrazzo.formats import dtypes
from terrazzo.host.memory import aligned_empty
from terrazzo.host.tensors import numpy_dtype

Array: TypeAlias = npt.NDArray[Any]

DTYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E8M0": dtypes.float8_e8m0fnu,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
}
# By the name that NumPy gives each.
DTYPE_NAMES = {dtype.name: name for name, dtype in DTYPES.items()}
FLOATS = ("F32", "BF16", "F16")

LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SLAB_BYTES = 1 << 20


def stored_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype for a safetensors type. Only a narrow float imports ml_dtypes, which is slow."""
    dtype: np.dtype[Any] = numpy_dtype(DTYPES[name])
    return dtype


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's location, on disk or in `memory`. Its `str` names file and tensor, for messages."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    nbytes: int = 0
    memory: Array | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return printable(f"{self.file}: {self.name}")

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self} has type {self.dtype}; supported are {', '.join(DTYPES)}")
        return stored_dtype(self.dtype)

    def with_data(self, array: Array) -> "StoredTensor":
        """Return this tensor with `array` as its content."""
        if (array.dtype, array.shape) != (self.numpy_dtype, self.shape):
            raise ValueError(
                f"{self.name} is {array.dtype} of shape {list(array.shape)}; "
                f"it should be {self.numpy_dtype} of shape {list(self.shape)}"
            )
        return replace(self, offset=0, nbytes=array.nbytes, memory=as_bytes(array))

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """Return a range of the tensor's first axis, without reading it."""
        stride, count = self.nbytes // max(1, self.shape[0]), min(stop, self.shape[0]) - start
        offset = self.offset + start * stride
        return replace(self, shape=(count, *self.shape[1:]), offset=offset, nbytes=count * stride)

    def member(self, index: int) -> "StoredTensor":
        return replace(self.rows(index, index + 1), shape=self.shape[1:])

    def slabs(self) -> Iterator["StoredTensor"]:
        """Yield ranges of rows that cover the tensor, each of about a megabyte."""
        if not self.shape or not self.nbytes:
            yield self
            return
        step = max(1, self.shape[0] * _SLAB_BYTES // self.nbytes)
        for start in range(0, self.shape[0], step):
            yield self.rows(start, start + step)

    def read(self) -> Array:
        """Read the tensor into a new array. A mapping would kill the process if the file were overwritten."""
        array: Array = aligned_empty(self.shape, self.numpy_dtype)
        if self.memory is not None:
            as_bytes(array)[:] = self.memory[self.offset : self.offset + self.nbytes]
            return array
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(as_bytes(array).data) != self.nbytes:
                raise ValueError(f"{self} is cut short; the file changed while it was read")
        return array

    def read_widened(self) -> Array:
        """Read floats as float32, which is exact, and integers as they are. ml_dtypes is not imported."""
        if self.dtype == "BF16":
            return np.left_shift(replace(self, dtype="I16").read(), 16, dtype=np.int32).view(np.float32)
        return self.read().astype(np.float32) if self.dtype == "F16" else self.read()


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
        length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        start = LENGTH_BYTES + length
        if start > size or length > _MAX_HEADER_BYTES:
            raise ValueError(f"{file} is truncated, or is not a safetensors file (a Git LFS pointer?)")
        header = stream.read(length)
    # Counted before parsing, which takes ten times the header's size in memory.
    check_limit(header.count(b'"data_offsets"'), MAX_FILE_TENSORS, file, "tensors")
    check_limit(header.count(b","), MAX_JSON_VALUES, f"the header of {file}", "comma-separated values")
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                shape = tuple(entry["shape"])
                dtype = entry["dtype"]
                if dtype == "F4":  # Its shape counts the codes, which lie two to a byte.
                    dtype, shape = "I8", (*shape[:-1], shape[-1] // 2)
                tensors[name] = StoredTensor(file, name, dtype, shape, start + begin, end - begin)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ValueError(f"{file} is damaged: its header does not describe tensors") from None
    return tensors
