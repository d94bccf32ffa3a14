"""`terrazzo build`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from terrazzo.cli.building import Jobs, building


def build(
    recipe: Annotated[
        Path | None, typer.Argument(metavar="[build.toml]", help="The project's file, or its folder.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The bundle's folder.")] = None,
    ops: Annotated[str | None, typer.Option(help="Terrazzo's operators, such as linear,moe, or all.")] = None,
    targets: Annotated[
        str | None,
        typer.Option(
            help="Such as avx2,gfx950,sm_90, or the groups cpu, rocm, cuda and all.",
            show_default="the file's, or host",
        ),
    ] = None,
    init: Annotated[
        bool, typer.Option("--init", help="Start a project, here or in the folder given.")
    ] = False,
    jobs: Jobs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Compile and test kernels for many targets, into a bundle that loads without Terrazzo.

    Exit status: 0 built, 1 a test failed or a hazard was found, 2 bad input.
    """
    if init:
        from terrazzo.bundle.starter import start_project

        if output or ops or targets:
            raise ValueError("--init takes only a folder; set the rest in the build.toml that it writes")
        folder = recipe.parent if recipe and recipe.suffix == ".toml" else recipe or Path()
        written = ", ".join(map(str, start_project(folder)))
        typer.echo(f"Wrote {written}. Next: terrazzo build {folder / 'build.toml'} -o {folder / 'bundle'}")
        return
    from terrazzo.bundle.builder.build import describe, ship
    from terrazzo.bundle.builder.recipe import read_recipe

    chosen = read_recipe(recipe, ops, targets)
    if output is None:
        raise ValueError("--output is missing; name the bundle's folder, as in -o bundle")
    with building(jobs, f"{output} is as it was") as (workers, progress):
        report = ship(chosen, output, workers, progress)
    typer.echo(json.dumps(report, indent=2) if as_json else describe(report))
