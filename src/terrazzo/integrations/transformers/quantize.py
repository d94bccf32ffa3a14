"""Quantising a checkpoint on disk, with transformers to say what each tensor is."""

from collections.abc import Callable
from pathlib import Path

from terrazzo.checkpoints.convert import Report, convert
from terrazzo.checkpoints.destination import check_destination
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.formats import get_scheme
from terrazzo.integrations.transformers.selection import select
from terrazzo.integrations.transformers.skeleton import build_skeleton


def quantize_checkpoint(
    name_or_folder: str | Path,
    output: Path,
    scheme: str,
    *,
    force: bool = False,
    revision: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    # Refuse what can be refused before a long download.
    wanted = get_scheme(scheme)
    output = output.expanduser()
    folder = Path(name_or_folder).expanduser()
    check_destination(output, force=force, source=folder if folder.is_dir() else None)

    source = Checkpoint(name_or_folder, revision=revision)
    if source.is_quantized:
        raise ValueError(f"{source.folder} is already quantised; start from the float checkpoint")
    conversion = select(build_skeleton(source), wanted)
    return convert(source, output, conversion, force=force, on_progress=on_progress)
