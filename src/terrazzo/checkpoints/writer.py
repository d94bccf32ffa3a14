"""Writing tensors as one safetensors file, or as shards with an index."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from terrazzo.checkpoints.files import INDEX, WEIGHTS, write_json
from terrazzo.checkpoints.tensors import Array

# One shard is all that is held in memory.
SHARD_BYTES = 2_000_000_000


def write_weights(folder: Path, groups: Iterable[dict[str, Array]]) -> int:
    """Write the tensors and return their size. A group, such as a weight and its scale, is never split."""
    parts: dict[Path, list[str]] = {}
    total = 0
    for shard in _fill_shards(groups):
        part = folder / f"part-{len(parts)}"
        _save(shard, part)
        parts[part] = list(shard)
        total += _size(shard)
        shard.clear()

    # Names include the number of shards, which is known only now.
    weight_map: dict[str, str] = {}
    for number, (part, names) in enumerate(parts.items(), start=1):
        name = WEIGHTS if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        part.rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(parts) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _fill_shards(groups: Iterable[dict[str, Array]]) -> Iterator[dict[str, Array]]:
    shard: dict[str, Array] = {}
    for group in groups:
        if shard and _size(shard) + _size(group) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= group
    yield shard


def _size(tensors: dict[str, Array]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _save(tensors: dict[str, Array], file: Path) -> None:
    # safetensors makes files that only their owner can read; keep what the umask gives instead.
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write {file}: {error}") from None
    file.chmod(mode)
