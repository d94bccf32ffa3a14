"""A bundle on disk. Its `build` folder is replaced in one step, so that it is always whole."""

import ctypes
import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.manifest import BUILD, INDEX, MANIFEST, METADATA, PACKAGE, Manifest, sha256

_NEXT, _PREVIOUS = ".terrazzo-next", ".terrazzo-previous"
# What a repository on the Hub has beside its builds.
_NEIGHBOURS = (".git", ".gitattributes", ".gitignore", "README.md", _NEXT, _PREVIOUS)
_AT_FDCWD, _SWAP = -100, 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a bundle against other commands, and clear what a killed command left."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another command is changing {folder}; try again when it has ended") from None
        except OSError:  # this file system has no locks
            pass
        _tidy(folder)
        yield
    finally:
        os.close(descriptor)


def _tidy(folder: Path) -> None:
    if (folder / _PREVIOUS).exists() and not (folder / BUILD).exists():
        (folder / _PREVIOUS).rename(folder / BUILD)
    for name in (_NEXT, _PREVIOUS):
        shutil.rmtree(folder / name, ignore_errors=True)


def extra_files(folder: Path, manifest: Manifest | None) -> list[str]:
    """The files that the manifest does not list, but for the bytecode that importing leaves."""
    known = {f"{BUILD}/{path}" for path in (MANIFEST, *manifest["files"])} if manifest else set()
    extras = []
    for root, folders, files in os.walk(folder):
        here = Path(root).relative_to(folder)
        folders[:] = [name for name in folders if here.parts or name not in _NEIGHBOURS]
        for name in [*files, *(each for each in folders if Path(root, each).is_symlink())]:
            source = (here.parent / f"{name.partition('.')[0]}.py").as_posix()
            is_bytecode = here.name == "__pycache__" and name.endswith(".pyc") and source in known
            path = (here / name).as_posix()
            if not is_bytecode and path not in _NEIGHBOURS and path not in known:
                extras.append(path)
        if extras and manifest is None:  # it may be anyone's home
            break
    return sorted(extras)


def previous_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, if any. Refuses a folder where replacing the bundle would lose a file."""
    try:
        manifest = manifests.read(folder)
    except FileNotFoundError:
        manifest = None
    except manifests.DamagedManifest as error:
        raise ValueError(f"{error}; restore it, or remove {folder / BUILD} and its history with it") from None
    if extras := extra_files(folder, manifest):
        raise FileExistsError(
            f"{folder} holds {extras[0]}, which is no part of a bundle; move it, or choose another folder"
        )
    return manifest


def read_intact(folder: Path, path: str, digest: str) -> bytes | None:
    """A file's contents, or None if it is missing or does not have this hash."""
    file = folder / BUILD / path
    with suppress(OSError):
        if file.is_file() and sha256(data := file.read_bytes()) == digest:
            return data
    return None


def write_files(root: Path, files: Mapping[str, bytes], *, is_durable: bool) -> None:
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    # After all the writes, so that the disk takes them together.
    for path in [root, *root.rglob("*")] if is_durable else ():
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def completed(manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`files`, plus the index, the metadata and the manifest, which is updated to list them all."""
    result = {**files, INDEX: manifests.index(manifest)}
    hashes = {path: sha256(data) for path, data in result.items()}
    result[METADATA] = manifests.metadata(manifest, hashes)
    manifest["files"] = hashes | {METADATA: sha256(result[METADATA])}
    return result | {MANIFEST: manifests.to_bytes(manifest)}


def replace_bundle(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Replace the bundle in a locked folder, in one step."""
    try:
        write_files(folder / _NEXT, completed(manifest, files), is_durable=True)
        if not (folder / BUILD).exists():
            (folder / _NEXT).rename(folder / BUILD)
        elif not _exchange(folder / _NEXT, folder / BUILD):
            (folder / BUILD).rename(folder / _PREVIOUS)
            (folder / _NEXT).rename(folder / BUILD)
    except OSError as error:
        raise OSError(f"cannot write the bundle, so {folder} is as it was: {error}") from None
    finally:
        with suppress(OSError):
            _flush(folder)
        _tidy(folder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Returns False where the file system cannot, as on NFS."""
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        status = libc.renamex_np(bytes(first), bytes(second), _SWAP)
    elif hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP)
    else:
        return False
    if status and ctypes.get_errno() not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return not status


class Finding(NamedTuple):
    """One problem that `terrazzo verify` reports."""

    problem: str
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.problem}: {self.subject}{f' ({self.detail})' if self.detail else ''}"


def check_files(folder: Path) -> tuple[Manifest | None, list[Finding]]:
    """Compare a bundle's files with its manifest, which is returned unless it is missing or damaged."""
    try:
        manifest = manifests.read(folder)
    except manifests.DamagedManifest as error:
        return None, [Finding("changed", f"{BUILD}/{MANIFEST}", str(error))]
    except FileNotFoundError:
        if not (folder / BUILD / PACKAGE).is_dir():
            raise
        return None, [Finding("missing", f"{BUILD}/{MANIFEST}")]
    findings = [
        Finding("changed" if (folder / BUILD / path).exists() else "missing", f"{BUILD}/{path}")
        for path, digest in manifest["files"].items()
        if read_intact(folder, path, digest) is None
    ]
    return manifest, findings + [Finding("extra", path) for path in extra_files(folder, manifest)]
