"""An output folder that appears whole or not at all, and replaces only what may be replaced."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from terrazzo.checkpoints.files import CONFIG, is_checkpoint_file


def check_destination(folder: Path, *, force: bool, source: Path | None = None) -> None:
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
