"""Resolves a hub name or a path to a folder on this machine, downloading only the files that are needed."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from terrazzo.checkpoints.files import (
    COMPANIONS,
    CONFIG,
    INDEX,
    LICENCES,
    WEIGHTS,
    matches_any,
    read_weight_map,
    refuse_gguf,
)
from terrazzo.diagnostics import warn_once

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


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
    folder = _snapshot(name, revision, [CONFIG, INDEX, WEIGHTS, *COMPANIONS])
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
