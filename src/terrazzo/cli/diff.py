"""`terrazzo diff`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from terrazzo.cli.check import WorkgroupSize
from terrazzo.cli.errors import EXIT_STATUSES

SHOWN = 20

# Git gives a driver a path, then the file, the hash and the mode of each side; for a rename, two more.
_FROM_GIT = (7, 9)


def diff(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="OLD NEW", help="Code objects, offload bundles, or the folders of two bundles."
        ),
    ],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than {SHOWN} entries of a kind.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every entry.")] = False,
    workgroup_size: WorkgroupSize = None,
) -> None:
    """Show what changed between two AMD GPU binaries, or two bundles. It also serves git as a diff driver.

    Exit status: 0 no finding gained, 1 findings gained, 2 bad input, 3 could not decide.
    """

    def show(*paths: str) -> str:
        changes = _compared(*paths, workgroup_size=workgroup_size)
        text = (
            json.dumps(changes.as_json(), indent=2, default=str)
            if as_json
            else changes.describe(None if show_all else SHOWN)
        )
        typer.echo(text)
        return str(changes.verdict)

    if len(files) == 2:
        raise typer.Exit(EXIT_STATUSES[show(*files)])
    if len(files) == 1 and "GIT_DIFF_PATH_TOTAL" in os.environ:
        typer.echo(f"* Unmerged path {files[0]}")
    elif len(files) in _FROM_GIT:
        # Git gives up at a driver's first failure, so here the status is always 0.
        typer.echo(f"diff --terrazzo a/{files[0]} b/{files[7] if len(files) > 7 else files[0]}")
        try:
            show(files[1], files[4])
        except ValueError as error:
            typer.echo(f"Cannot compare: {error}")
    else:
        raise ValueError(f"diff takes two files, OLD and NEW, but got {len(files)}")


def _compared(*paths: str, workgroup_size: int | None) -> Any:
    if any(map(os.path.isdir, paths)):
        from terrazzo.bundle.store.comparison import BundleDiff

        return BundleDiff(*map(Path, paths))
    from terrazzo.verify.amd.diff import diff_code_objects

    old, new = (None if path in (os.devnull, "/dev/null") else path for path in paths)
    return diff_code_objects(old, new, workgroup_size)
