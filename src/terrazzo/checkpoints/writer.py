"""Writes safetensors files into an output folder that appears whole or not at all.

The library's writer takes a whole file's tensors in memory. Here each goes to disk as it comes.
"""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from terrazzo.checkpoints.files import CONFIG, INDEX, WEIGHTS, is_checkpoint_file, write_json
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
            shards[-1] += [spooled(part, name, array, spool) for name, array in group.items()]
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


def spooled(part: Path, name: str, array: Array, spool: IO[bytes]) -> StoredTensor:
    """Append an array to `spool`, and return its place there, as a tensor of the file `part`."""
    tensor = StoredTensor(part, name, DTYPE_NAMES[array.dtype.name], array.shape, spool.tell(), array.nbytes)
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


def check_destination(folder: Path, *, force: bool, source: Path | None = None) -> None:
    """Raise unless `folder` is new, empty, or with `force` holds only a checkpoint other than `source`."""
    folder = folder.resolve()
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the output should be a folder")
    # The source's files may be links into the folder.
    if source is not None and any(_is_within(path, folder) for path in (source, *source.iterdir())):
        raise ValueError(f"{folder} holds the source checkpoint; choose another output folder")
    if folder.samefile(".") or os.path.ismount(folder):
        raise ValueError(f"{folder} is the current folder or a mount point; name a new folder inside it")
    if not any(folder.iterdir()):
        return
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if not path.is_dir() and not is_checkpoint_file(name):
            raise FileExistsError(
                f"{folder} holds {name}, which is no checkpoint file; choose another folder"
            )
    if not (folder / CONFIG).is_file() or not any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} is not empty and not a checkpoint; choose another folder")
    if not force:
        raise FileExistsError(f"{folder} already holds a checkpoint; pass --force to replace it")


def _is_within(path: Path, folder: Path) -> bool:
    # Compared by identity, since names may differ in case only.
    path = path.resolve()
    return path.exists() and any(folder.samefile(parent) for parent in (path, *path.parents))


@contextmanager
def staged(folder: Path, *, force: bool, source: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `folder` if the block ends without an error."""
    try:
        yield from _stage(folder.resolve(), force, source)
    except OSError as error:
        # A failed write names no file, or one in the scratch folder, which is gone.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, f"{error.strerror} while writing", str(folder)) from error


def _stage(folder: Path, force: bool, source: Path) -> Iterator[Path]:
    check_destination(folder, force=force, source=source)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A sibling is on the same file system, where renaming is atomic.
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        # Otherwise a power cut could keep the renaming, and lose the content.
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as stream:
                os.fsync(stream)
        # Writing takes minutes, in which the folder may have appeared or changed.
        check_destination(folder, force=force, source=source)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and new.exists():
            old.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)
