"""`terrazzo diff`."""

import json
import os
from typing import Annotated

import typer

from terrazzo.cli.errors import EXIT_STATUSES

SHOWN = 20

# Git gives a driver a path, then the file, the hash and the mode of each side; for a rename, two more.
_FROM_GIT = (7, 9)


def diff(
    files: Annotated[list[str], typer.Argument(metavar="OLD NEW", help="Code objects or offload bundles.")],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than {SHOWN} entries of a kind.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every entry.")] = False,
) -> None:
    """Show what changed between two builds of an AMD GPU binary. It also serves git as a diff driver.

    Exit status: 0 no finding gained, 1 findings gained, 2 bad input, 3 could not decide.
    """
    from terrazzo.verify.amd.diff import diff_code_objects

    def show(*paths: str) -> str:
        changes = diff_code_objects(*(None if path in (os.devnull, "/dev/null") else path for path in paths))
        text = (
            json.dumps(changes.as_json(), indent=2, default=str)
            if as_json
            else changes.describe(None if show_all else SHOWN)
        )
        typer.echo(text)
        return changes.verdict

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
