"""`terrazzo rollback`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def rollback(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")],
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="As `terrazzo build` lists it.")],
    target: Annotated[str, typer.Option("--target", "-t", help="Such as gfx950.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="The start of a build's hash.", show_default="the previous build"),
    ] = None,
    reason: Annotated[str, typer.Option("--reason", "-m", help="Why, for the manifest.")] = "no reason given",
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Restore an earlier build of one kernel for one target, and record why."""
    from terrazzo.bundle.store.history import roll_back
    from terrazzo.bundle.store.manifest import SHORT

    record, notes = roll_back(folder, kernel, target, to, reason)
    if as_json:
        typer.echo(json.dumps({**record, "notes": notes}, indent=2))
    else:
        change = f"{record['withdrawn'][:SHORT]} -> {record['restored'][:SHORT]}"
        typer.echo(
            "\n".join([f"{kernel} for {target}: {change} ({reason})", *(f"Note: {each}" for each in notes)])
        )
