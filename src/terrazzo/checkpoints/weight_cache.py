"""Weights as kernels read them, stacked, quantised and packed, in files that are mapped into memory.

A checkpoint's own files are never mapped: they have another layout, and a write to one would change a running
model, or end its process with SIGBUS. An entry here is written once and only ever unlinked, which a mapping
survives. It holds the arrays, then a JSON index, the index's hash and its length.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from errno import ENOSPC
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from terrazzo.checkpoints import tensors
from terrazzo.checkpoints.files import version_of
from terrazzo.checkpoints.quantizing import Quantized
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array, as_bytes
from terrazzo.checkpoints.weights import Shard, Weight
from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import DTYPES
from terrazzo.host import cache
from terrazzo.host.memory import CACHE_LINE
from terrazzo.host.numa import Spreader
from terrazzo.host.tensors import as_dtype, opaque_dtype
from terrazzo.ops.gemm.requantize import has_wide_byte_sums, requantized
from terrazzo.ops.packing import layout_for
from terrazzo.ops.quantized_tensor import QuantizedTensor, put_together, taken_apart

LIMIT_VARIABLE = "TERRAZZO_WEIGHT_CACHE_GIB"
_DIGEST_BYTES, _LENGTH_BYTES = 32, 8
_NOTICED_BYTES = 4 << 30
# A draft that has not grown for this long was left by a process that was killed.
_DRAFT_SECONDS = 3600
# The coarsest clock of any file system, FAT's.
_TICK_NS = 2 * 10**9


class Wanted(NamedTuple):
    """A weight, or a rank's shard of it. A table is not packed, so that its rows can be looked up.

    `sections` counts the matrices that are stacked in its rows, and that a kernel reads side by side. With
    `is_for_int8`, weights that `precision="int8"` rounds are kept rounded.
    """

    weight: Weight
    shard: Shard | None
    is_table: bool = False
    sections: int = 1
    is_for_int8: bool = False

    def packed(self) -> Array | QuantizedTensor:
        content = self.weight.read(self.shard)
        if not isinstance(content, QuantizedTensor) or self.is_table:
            return content
        return requantized(content) if self.is_for_int8 else content.packed()

    def spread(self, array: Array, spreader: Spreader) -> Array:
        """Place one of the weight's arrays by NUMA node. A step reads too little of a table to gain."""
        return array if self.is_table else spreader.spread(array, self.sections)

    @property
    def nbytes(self) -> int:
        """An estimate, which leaves out padding, and allows for scales."""
        encoding, stored = self.weight.encoding, self.weight.first.tensor
        bits = encoding.scheme.element.bits + 1 if encoding else tensors.DTYPES[stored.dtype].bits
        return math.prod(self.weight.shape_of(self.shard)) * bits // 8


def mapped_weights(
    checkpoint: Checkpoint, wanted: Mapping[str, Wanted]
) -> dict[str, Array | QuantizedTensor]:
    """Map read-only weights for this CPU from the cache, first writing them there if need be.

    Arrays have `opaque_dtype`s. If the cache cannot take them, they are read into memory instead. On
    several NUMA nodes, they are then copied to those.
    """
    with Spreader(sum(each.nbytes for each in wanted.values())) as spreader:
        return _load(checkpoint, wanted, spreader)


def _load(
    checkpoint: Checkpoint, wanted: Mapping[str, Wanted], spreader: Spreader
) -> dict[str, Array | QuantizedTensor]:
    # Packing copies a matrix. With the largest first, that memory is not yet needed for the others.
    wanted = dict(sorted(wanted.items(), key=lambda item: -math.prod(item[1].weight.shape)))
    schemes = [each.weight.scheme if isinstance(each.weight, Quantized) else None for each in wanted.values()]
    rounded = [(name, has_wide_byte_sums()) for name, each in wanted.items() if each.is_for_int8]
    key = cache.key_of(str(checkpoint.folder.resolve()), list(wanted), schemes, rounded, layout_for(None))
    entry, limit = shelf() / key, _chosen_limit()
    sources = sorted([str(file.absolute()), *version] for file, version in checkpoint.versions.items())
    stamp = cache.key_of(key, cache.package_key(), checkpoint.config, sources)
    if limit != 0:
        with suppress(OSError, ValueError), entry.open("rb") as file:
            if (index := _read_index(file))["stamp"] == stamp:
                with suppress(OSError):  # a read-only cache is still of use
                    os.utime(entry)
                return _mapped(file, index, wanted, spreader)
        try:
            _make_room(entry, size := sum(each.nbytes for each in wanted.values()), limit)
            if size > _NOTICED_BYTES:
                warn_once(
                    "laying out %.1f GiB of weights in %s; later starts will be quick", size / 2**30, shelf()
                )
            return _write(entry, checkpoint, wanted, {"stamp": stamp, "sources": sources}, spreader)
        except OSError as error:
            checkpoint.check_unchanged()
            warn_once(
                "cannot keep the weights in %s (%s), so they are read into memory; see TERRAZZO_CACHE and %s",
                *(entry.parent, error.strerror, LIMIT_VARIABLE),
            )
    return {name: _read(each, spreader) for name, each in wanted.items()}


def _read(wanted: Wanted, spreader: Spreader) -> Array | QuantizedTensor:
    arrays, description = _parts_of(wanted.packed())
    return _whole([wanted.spread(each, spreader) for each in arrays], description)


def _parts_of(content: Array | QuantizedTensor) -> tuple[list[Array], Any]:
    return taken_apart(content) if isinstance(content, QuantizedTensor) else ([content], None)


def _whole(arrays: Sequence[Array], description: Any) -> Array | QuantizedTensor:
    return put_together(arrays, description) if description else arrays[0]


def shelf() -> Path:
    return cache.folder() / "weights"


def _chosen_limit() -> float | None:
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return None
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise ValueError(f"{LIMIT_VARIABLE} is {text!r:.80}; it should be a number, 0 or more")


def _write(
    entry: Path,
    checkpoint: Checkpoint,
    wanted: Mapping[str, Wanted],
    index: dict[str, Any],
    spreader: Spreader,
) -> dict[str, Array | QuantizedTensor]:
    started = time.time_ns()
    with tempfile.NamedTemporaryFile(dir=entry.parent, prefix=".", delete=False) as file:
        try:
            index["weights"] = {name: _append(file, each.packed()) for name, each in wanted.items()}
            checkpoint.check_unchanged()
            text = json.dumps(index).encode()
            file.write(text + hashlib.sha256(text).digest() + len(text).to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())  # or a crash could leave a whole index behind missing data
            os.fchmod(file.fileno(), 0o400)
            # With times in whole seconds, another write to a file that is this new might not change them.
            if not any(
                ctime % 10**9 == 0 and abs(started - ctime) < _TICK_NS for *_, ctime in index["sources"]
            ):
                os.replace(file.name, entry)
            return _mapped(file, index, wanted, spreader)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _append(file: IO[bytes], content: Array | QuantizedTensor) -> list[Any]:
    """Write a weight's arrays, and return its record in the index."""
    arrays, description = _parts_of(content)
    places = []
    for array in arrays:
        file.write(bytes(-file.tell() % CACHE_LINE))
        places.append([file.tell(), as_dtype(array.dtype, "a weight's dtype").name, array.shape])
        file.write(as_bytes(array).data)
    return [places, description]


def _read_index(file: IO[bytes]) -> dict[str, Any]:
    """Raise OSError or ValueError if an entry is cut short, or its index is damaged."""
    end = file.seek(-_DIGEST_BYTES - _LENGTH_BYTES, os.SEEK_END)
    digest, length = file.read(_DIGEST_BYTES), int.from_bytes(file.read(), "little")
    file.seek(max(end - length, 0))
    if length > end or hashlib.sha256(text := file.read(length)).digest() != digest:
        raise ValueError(f"{file.name} is damaged")
    index: dict[str, Any] = json.loads(text)
    return index


def _mapped(
    file: IO[bytes], index: Mapping[str, Any], wanted: Mapping[str, Wanted], spreader: Spreader
) -> dict[str, Array | QuantizedTensor]:
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # not Linux, or no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)

    def array(weight: Wanted, offset: int, dtype: str, shape: Sequence[int]) -> Array:
        mapped = np.frombuffer(pages, opaque_dtype(DTYPES[dtype]), math.prod(shape), offset).reshape(shape)
        placed = weight.spread(mapped, spreader)
        if placed is not mapped and spreader.is_crowded:
            start = offset - offset % mmap.PAGESIZE
            with suppress(OSError):  # the page cache drops only what is not mapped
                pages.madvise(mmap.MADV_DONTNEED, start, offset + mapped.nbytes - start)
                os.posix_fadvise(file.fileno(), offset, mapped.nbytes, os.POSIX_FADV_DONTNEED)
        return placed

    return {
        name: _whole([array(wanted[name], *each) for each in places], description)
        for name, (places, description) in index["weights"].items()
    }


def _make_room(entry: Path, size: int, limit: float | None) -> None:
    """Remove what is out of date, and then the entries unused for longest, until one of `size` fits."""
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.parent.mkdir(exist_ok=True)
    kept = []
    for other in entry.parent.iterdir():
        with suppress(FileNotFoundError):  # another process is at work too
            if other == entry or _is_out_of_date(other):
                other.unlink()
            else:
                kept.append((other.stat().st_mtime, other.stat().st_size, other))
    used = sum(size for _, size, _ in kept)
    space = used + shutil.disk_usage(entry.parent).free
    limit = space / 2 if limit is None else min(limit, space)
    if size > limit:
        raise OSError(ENOSPC, f"they take {size / 2**30:.3g} GiB, and the limit is {limit / 2**30:.3g}")
    for _, other_size, other in sorted(kept):
        if used + size > limit and not other.name.startswith("."):
            other.unlink(missing_ok=True)
            used -= other_size


def _is_out_of_date(entry: Path) -> bool:
    if entry.name.startswith("."):
        return time.time() - entry.stat().st_mtime > _DRAFT_SECONDS
    try:
        with entry.open("rb") as file:
            return any(list(version_of(Path(name))) != rest for name, *rest in _read_index(file)["sources"])
    except PermissionError:  # another user's
        return False
    except (OSError, ValueError):
        return True
