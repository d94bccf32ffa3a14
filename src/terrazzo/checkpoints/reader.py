"""Finds or downloads a checkpoint, and checks it as a whole before any tensor is read."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from terrazzo.checkpoints.files import (
    COMPANIONS,
    CONFIG,
    INDEX,
    LICENCES,
    MAX_TENSORS,
    MODELOPT_CONFIG,
    WEIGHTS,
    check_config,
    check_limit,
    matches_any,
    read_json,
    read_weight_map,
    refuse_gguf,
    version_of,
)
from terrazzo.checkpoints.methods import Method
from terrazzo.checkpoints.registry import method_of, with_modelopt_settings
from terrazzo.checkpoints.tensors import StoredTensor, list_tensors
from terrazzo.checkpoints.values import Value, encoded_value
from terrazzo.diagnostics import printable, warn_once

_SCALE = re.compile(r"(.*(?:\.weight|_proj))_(?:scale_inv|scales?|scale_2|global_scale|zero_point)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Checkpoint:
    """A checked checkpoint: `tensors` by stored name, and `values`, which join codes with their scales."""

    def __init__(self, name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> None:
        self.folder = locate(name_or_folder, revision)
        refuse_gguf(str(self.folder), [file.name for file in self.folder.glob("*")])
        self.config_file = self.folder / CONFIG
        if not self.config_file.is_file():
            raise FileNotFoundError(f"{self.folder} is not a checkpoint: it has no {CONFIG}")
        self.config = with_modelopt_settings(read_json(self.config_file), self.folder)
        check_config(self.config, self.config_file)
        method = method_of(self.config, self.config_file)
        # Taken before the headers are read, so that no write can slip in between.
        versions = {file: version_of(file) for file in self.folder.glob("*.safetensors*") if file.is_file()}
        self.weights_file, self.tensors = _list_weights(self.folder)
        used = {self.weights_file, *(tensor.file for tensor in self.tensors.values())}
        self.versions = {file: versions.get(file) or version_of(file) for file in used}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.is_quantized = method is not None
        self.kv_scales = (method or Method).kv_scales
        self.values = _gather(self.tensors, method)

    def check_unchanged(self) -> None:
        """Raise if a file has changed since its header was read, so that what was read since is suspect."""
        for file, version in self.versions.items():
            if version_of(file) != version:
                raise ValueError(f"{file} changed while it was read")


def _gather(tensors: Mapping[str, StoredTensor], method: Method | None) -> dict[str, Value]:
    values = {}
    for name, tensor in tensors.items():
        if method and (encoding := method.encoding_of(tensor, tensors)):
            weight = encoding.weight_name(name)
            values[weight] = encoded_value(weight, encoding, tensors)
        elif not method and tensor.dtype == "F8_E4M3":
            raise ValueError(f"{tensor} is FP8, but config.json has no quantization_config")
        elif not method and name.endswith(".qweight"):
            raise ValueError(f"{tensor} is quantised, but config.json has no quantization_config")
    taken = {part.name for value in values.values() for part in value.parts.values()}
    for name, tensor in tensors.items():
        if name in taken:
            continue
        if name in values:
            raise ValueError(f"{tensor} is there twice: also as {values[name].tensor.name}")
        if method and (match := _SCALE.fullmatch(name)):
            _check_spare_scale(tensor, match[1], tensors, values)
        else:
            values[name] = Value.plain(tensor)
    return values


def _check_spare_scale(
    scale: StoredTensor, weight: str, tensors: Mapping[str, StoredTensor], values: Mapping[str, Value]
) -> None:
    """Refuse a scale that no weight uses, except the all-zero zero points that older writers stored."""
    if weight not in values or values[weight].encoding is None:
        found = f"{tensors[weight].dtype}, which is not quantised" if weight in tensors else "missing"
        raise ValueError(f"{scale} is a scale, but its weight is {found}")
    if not scale.name.endswith("_zero_point") or scale.read().any():
        raise ValueError(f"{scale} has no use in the quantisation that config.json describes")


def _list_weights(folder: Path) -> tuple[Path, dict[str, StoredTensor]]:
    # The single file wins over an index, as in transformers.
    if (folder / WEIGHTS).is_file():
        tensors = list_tensors(folder / WEIGHTS)
        _refuse_other_shards(folder, tensors)
        return folder / WEIGHTS, tensors
    if (folder / INDEX).is_file():
        return folder / INDEX, _list_shards(folder / INDEX)
    raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}; pickled weights are never read")


def _refuse_other_shards(folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Refuse a single file that differs from the shards beside it: saving in shards leaves one behind."""
    try:
        shards = _list_shards(folder / INDEX)
    except (OSError, ValueError):  # there is no second checkpoint
        return
    ours, theirs = ({(t.name, t.dtype, t.shape) for t in each.values()} for each in (tensors, shards))
    if ours != theirs:
        raise ValueError(
            f"{folder} holds two checkpoints, {WEIGHTS} and the shards in {INDEX}, which differ in "
            f"{min(ours ^ theirs)[0]}; remove the one that is out of date"
        )


def _list_shards(index: Path) -> dict[str, StoredTensor]:
    shards: dict[str, dict[str, StoredTensor]] = {}
    tensors, listed = {}, 0
    for name, shard in read_weight_map(index).items():
        if shard not in shards:
            if not (file := index.parent / shard).is_file():
                raise FileNotFoundError(printable(f"{file} is missing; {INDEX} says that it holds {name}"))
            shards[shard] = list_tensors(file)
            listed += len(shards[shard])
            check_limit(listed, MAX_TENSORS, index.parent, "tensors or more")
        if name not in shards[shard]:
            raise ValueError(
                printable(f"{index.parent / shard} has no tensor {name}, though {INDEX} says so")
            )
        tensors[name] = shards[shard][name]
    return tensors


def locate(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return a checkpoint's folder. An existing folder wins over a hub name; a `Path` is never one."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder should be a hub name or a path, not {name_or_folder!r}")
    if name_or_folder == "":
        raise ValueError("name_or_folder should be a hub name or a path, not an empty string")
    if not isinstance(revision, str | None):
        raise TypeError(f"revision should be a branch, a tag or a commit hash, not {revision!r}")
    if revision == "":
        raise ValueError("revision should be a branch, a tag or a commit hash, not an empty string")
    path = Path(os.path.expanduser(name_or_folder))
    if path.is_dir():
        if revision is not None:
            raise ValueError(
                f"revision is {revision!r}, but {path} is a folder; only hub models have revisions"
            )
        return path
    if path.exists():
        refuse_gguf(str(path), [path.name])
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG} and the weights")
    if isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder):
        return _download(name_or_folder, revision)
    raise FileNotFoundError(f"there is no folder {path}")


def _download(name: str, revision: str | None) -> Path:
    # Two steps, because repositories often hold the weights again in other formats.
    folder = _snapshot(name, revision, [CONFIG, MODELOPT_CONFIG, INDEX, WEIGHTS, *COMPANIONS])
    listing = _listing(name, folder.name)
    refuse_gguf(name, listing)
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        _snapshot(name, folder.name, sorted(set(read_weight_map(folder / INDEX).values())))
    absent = [
        file
        for file in listing
        if matches_any(file, COMPANIONS) and not matches_any(file, LICENCES) and not (folder / file).exists()
    ]
    if absent:
        warn_once("the hub cannot be reached, and the cached %s lacks %s", name, ", ".join(absent))
    return folder


def _snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except IncompleteSnapshotError as error:
        # transformers caches only the files that it reads. `Checkpoint` names any needed one that is absent.
        return Path(error.snapshot_path)
    except Exception as error:  # The HTTP client's own errors share no base class with the hub's.
        wanted = "could not be" if revision is None else f"its revision {revision!r} could not be"
        raise OSError(f"{name} is not a folder, and {wanted} downloaded from the hub: {error}") from error


def _listing(name: str, commit: str) -> list[str]:
    """List a hub repository's files, if the cache has a list of them."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return sorted(file.path for file in get_cached_repo_tree(name, revision=commit))
    except CachedRepoTreeNotFoundError:
        return []
