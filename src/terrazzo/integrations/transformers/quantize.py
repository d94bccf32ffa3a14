"""Quantising a checkpoint on disk, with transformers to say what each tensor is."""

from collections.abc import Callable
from pathlib import Path

from terrazzo.checkpoints import fp8
from terrazzo.checkpoints.convert import Report, convert
from terrazzo.checkpoints.destination import check_destination
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.transformers.selection import select
from terrazzo.integrations.transformers.skeleton import Skeleton


def quantize_checkpoint(
    name_or_folder: str | Path,
    output: Path,
    scheme: str,
    *,
    force: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    # Refuse what can be refused before a long download.
    wanted = fp8.storable_scheme(scheme)
    output = output.expanduser()
    folder = Path(name_or_folder).expanduser()
    check_destination(output, force=force, source=folder if folder.is_dir() else None)

    source = Checkpoint(name_or_folder)
    if source.scheme is not None:
        raise ValueError(f"{source.folder} is already {source.scheme.name}; start from the float checkpoint")
    selection = select(Skeleton(source))
    return convert(
        source,
        output,
        wanted,
        selection.weights,
        selection.float_modules,
        force=force,
        on_progress=on_progress,
    )
