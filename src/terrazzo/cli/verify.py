"""`terrazzo verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from terrazzo.cli.build import Jobs, building
from terrazzo.cli.errors import EXIT_STATUSES


def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")],
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build it again, and compare every file.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option(help="For --rebuild: the project's folder.", show_default="the current one")
    ] = None,
    jobs: Jobs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Find changed, missing and extra files in a bundle.

    Exit status: 0 none, 1 findings, 2 bad input.
    """
    from terrazzo.bundle.store.folder import check_files

    if source is not None and not rebuild:
        raise ValueError("--source is given, but it serves only --rebuild")
    manifest, findings = check_files(folder)
    if rebuild and manifest is not None:
        from terrazzo.bundle.builder.build import check_rebuild

        with building(jobs, "The source does not build") as (workers, progress):
            findings += check_rebuild(manifest, source, workers, progress)
    verdict = "findings" if findings else "clean"
    if as_json:
        typer.echo(
            json.dumps({"verdict": verdict, "findings": [each._asdict() for each in findings]}, indent=2)
        )
    elif findings or manifest is None:
        typer.echo("\n".join(map(str, findings)))
    else:
        typer.echo(
            f"{folder}: all {len(manifest['files'])} files match the manifest{', and a rebuild' * rebuild}"
        )
    raise typer.Exit(EXIT_STATUSES[verdict])
