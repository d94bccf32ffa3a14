"""From a hub name or a path to a folder on this machine."""

import os
import re
from pathlib import Path

from terrazzo.checkpoints.files import COMPANIONS, CONFIG, INDEX, WEIGHTS, read_weight_map

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(name_or_folder: str | os.PathLike[str]) -> Path:
    """A folder that exists wins over a hub name, and a `Path` is never a hub name."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder should be a hub name or a path, not {name_or_folder!r}")
    if name_or_folder == "":
        raise ValueError("name_or_folder should be a hub name or a path, not an empty string")
    path = Path(os.path.expanduser(name_or_folder))
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG} and the weights")
    if isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder):
        return _download(name_or_folder)
    raise FileNotFoundError(f"there is no folder {path}")


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    # Two steps, because repositories often hold the weights again in other formats.
    try:
        folder = Path(snapshot_download(name, allow_patterns=[CONFIG, INDEX, WEIGHTS, *COMPANIONS]))
        if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
            shards = sorted(set(read_weight_map(folder / INDEX).values()))
            snapshot_download(name, revision=folder.name, allow_patterns=shards)
    except Exception as error:  # The HTTP client's own errors share no base class with the hub's.
        raise OSError(f"{name} is not a folder, and could not be downloaded from the hub: {error}") from error
    return folder
