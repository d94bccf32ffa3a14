"""Writing tensors as one safetensors file, or as shards with an index.

The library's writer takes a whole file's tensors in memory. Here each goes to disk as it comes.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from terrazzo.checkpoints.files import INDEX, WEIGHTS, write_json
from terrazzo.checkpoints.tensors import DTYPE_NAMES, LENGTH_BYTES, Array, StoredTensor, as_bytes

SHARD_BYTES = 2_000_000_000
_COPY_BYTES = 1 << 20


def write_weights(folder: Path, groups: Iterable[dict[str, Array]]) -> int:
    """Write the tensors and return their size. A group, such as a weight and its scale, is never split."""
    shards: list[list[StoredTensor]] = [[]]
    # A file begins with the list of its tensors, so until that is complete they wait in another.
    with TemporaryFile(dir=folder) as spool:
        for group in groups:
            if shards[-1] and spool.tell() + sum(array.nbytes for array in group.values()) > SHARD_BYTES:
                _write_shard(shards[-1], spool)
                shards.append([])
            part = folder / f"part-{len(shards)}"
            shards[-1] += [_spooled(part, name, array, spool) for name, array in group.items()]
        _write_shard(shards[-1], spool)

    # Names include the number of shards, which is known only now.
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard[0].file.rename(folder / name)
        weight_map |= {tensor.name: name for tensor in shard}
    total = sum(tensor.nbytes for shard in shards for tensor in shard)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _spooled(part: Path, name: str, array: Array, spool: IO[bytes]) -> StoredTensor:
    tensor = StoredTensor(part, name, DTYPE_NAMES[array.dtype], array.shape, spool.tell(), array.nbytes)
    spool.write(as_bytes(array).data)
    return tensor


def _write_shard(tensors: list[StoredTensor], spool: IO[bytes]) -> None:
    # The format allows no gaps, so wide types come first to keep each tensor aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.numpy_dtype.itemsize)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    with tensors[0].file.open("wb") as stream:
        stream.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        for tensor in tensors:
            spool.seek(tensor.offset)
            for done in range(0, tensor.nbytes, _COPY_BYTES):
                stream.write(spool.read(min(_COPY_BYTES, tensor.nbytes - done)))
    spool.seek(0)
